"""Values as text in tables, and as JSON."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rowcall.metrics.task.labels import to_python
from rowcall.text import printable


class Table(NamedTuple):
    """Plain text with no control characters. It holds the user's data, so print it with markup off."""

    title: str
    header: list[str]
    rows: list[list[str]]


def table(title: str, header: Iterable[object], rows: Iterable[Iterable[object]]) -> Table:
    return Table(title, list(map(cell, header)), [list(map(cell, row)) for row in rows])


def cell(value: object) -> str:
    value = to_python(value)
    if value is None:
        return "undefined"
    if isinstance(value, float):
        if 0.9999 < value < 1:
            return f"{value:.10g}"  # "1.0000" would pass for perfect.
        return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1e6 else f"{value:.4g}"
    text = f"{value:,}" if type(value) is int else str(for_json(value))
    return printable(text)


def span(interval: tuple[float, float] | None) -> str:
    return " to ".join(map(cell, interval or ()))


def threshold_table(rows: list[dict[str, float]], title: str = "Thresholds") -> Table:
    return table(title, rows[0], [[f"{cut:.2f}", *others] for cut, *others in map(dict.values, rows)])


def place(source: str, row: int) -> str:
    return f"{source}, row {row}" if source else f"row {row}"


def for_json(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else to_python(value)
    if isinstance(value, Mapping):
        return {str(to_python(key)): for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)

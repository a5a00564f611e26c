"""Values as text in tables, and as JSON."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowcall.metrics.task.labels import to_python
from rowcall.text import printable

MOST_CLASSES_SHOWN = 30  # in a confusion matrix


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
        if 1000 <= abs(value) < 1e15:
            return f"{value:,.{2 if abs(value) < 1e6 else 0}f}"
        return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1000 else f"{value:.4g}"
    text = f"{value:,}" if type(value) is int else str(for_json(value))
    return printable(text)


def span(interval: tuple[float, float] | None) -> str:
    return " to ".join(map(cell, interval or ()))


def threshold_table(title: str, rows: Sequence[Mapping[str, Any]]) -> Table:
    """For the metric `thresholds`, or for operating points, which have marks."""
    names, lines = ["predicted", "precision", "recall", "f1", "accuracy"], []
    for row in rows:
        cut = "the model's own" if row["threshold"] is None else f"{row['threshold']:.13g}"
        marks = ", ".join(
            text for key, text in (("in_use", "in use"), ("best_f1", "best F1")) if row.get(key)
        )
        lines.append([f"{cut} ({marks})" if marks else cut, *(row[name] for name in names)])
    return table(title, ["threshold", *names], lines)


def class_table(title: str, rows: Sequence[Mapping[str, Any]]) -> Table:
    return table(title, rows[0], [[str(name), *others] for name, *others in (row.values() for row in rows)])


def mistakes_table(counts: Iterable[tuple[object, object, float]]) -> Table:
    """`counts` has each label and prediction, with its rows."""
    mistakes = sorted((-rows, str(a), str(b)) for a, b, rows in counts if rows and a != b)[:20]
    return table("Commonest mistakes", ["Label", "Predicted", "Rows"], [(a, b, -n) for n, a, b in mistakes])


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

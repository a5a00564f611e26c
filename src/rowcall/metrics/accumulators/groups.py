"""A batch's rows, sorted into the groups of a column."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rowcall.metrics.accumulators.tallies import Rows
from rowcall.metrics.task.labels import Label, as_matrix, canonical, distinct, to_python
from rowcall.tensors import Array


def split_rows(groups: Array | None, rows: int) -> list[tuple[Any, Rows, int]]:
    """Each group's name, rows and size."""
    if groups is None:
        return [(None, slice(None), rows)]
    values, indices = distinct(as_matrix(groups)[:, 0])
    members = np.split(np.argsort(indices, kind="stable"), np.bincount(indices).cumsum()[:-1])
    return [(_group_name(value), part, len(part)) for value, part in zip(values, members, strict=True)]


def in_reading_order(names: Iterable[Any]) -> list[Any]:
    """Numbers, also those held as text ("2" before "10"), then text, then None."""

    def key(name: Any) -> tuple[object, ...]:
        value = canonical(name)
        is_number = isinstance(value, int | float)
        return name is None, not is_number, value if is_number else 0, str(name), isinstance(name, str)

    return sorted(names, key=key)


def _group_name(value: object) -> Label | None:
    """Text stays as typed. 1.0 becomes 1, or the name would depend on which of the two came first."""
    value = to_python(value)
    if isinstance(value, float):
        return None if value != value else int(value) if value.is_integer() else value
    return value if value is None or isinstance(value, str | int) else str(value)

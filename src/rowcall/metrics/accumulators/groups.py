"""A batch's rows, sorted into the groups of one column or several."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.task.labels import as_matrix, canonical, distinct, group_name
from rowcall.tensors import Array

Rows = Array | slice
MOST_GROUPS = 10_000


def split_rows(groups: Array | None, rows: int) -> list[tuple[Any, Rows, int]]:
    """Each group's name, rows and size. For several columns, a name is a tuple."""
    if groups is None:
        return [(None, slice(None), rows)]
    matrix = as_matrix(groups)
    several = matrix.shape[1] > 1
    values, indices = distinct(
        np.fromiter(map(tuple, matrix.tolist()), object, rows) if several else matrix[:, 0]
    )
    names = [tuple(map(group_name, v)) if isinstance(v, tuple) else group_name(v) for v in values]
    indices = indices.astype(np.min_scalar_type(len(values)))  # NumPy sorts short integers by radix
    members = np.split(np.argsort(indices, kind="stable"), np.bincount(indices).cumsum()[:-1])
    return [(name, part, len(part)) for name, part in zip(names, members, strict=True)]


def in_reading_order(names: Iterable[Any]) -> list[Any]:
    """Numbers, also those held as text ("2" before "10"), then text, then None."""

    def key(name: Any) -> tuple[object, ...]:
        if isinstance(name, tuple):
            return tuple(map(key, name))
        value = canonical(name)
        is_number = isinstance(value, int | float)
        return name is None, not is_number, value if is_number else 0, str(name), isinstance(name, str)

    return sorted(names, key=key)


def group_text(name: Any) -> str:
    if isinstance(name, tuple):
        return ", ".join(map(group_text, name))
    return "(missing)" if name is None else str(name)


def check_groups(names: Collection[Any]) -> None:
    if len(names) > MOST_GROUPS:
        raise InvalidInput(
            Option("by"), f": expected a column of at most {MOST_GROUPS:,} different values, got more"
        )

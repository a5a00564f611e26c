"""Rows lie along axis 0 of every tensor of a request."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors.categorical import Categorical
from rowcall.tensors.json_values import text_lengths
from rowcall.tensors.signature import Array, Tensors, shape_text


def row_count(tensors: Tensors) -> int:
    """The number of rows, which all the tensors must share."""
    rows = -1
    for array in tensors.values():
        if not array.ndim or (rows >= 0 and len(array) != rows):
            shapes = ", ".join(f"{name!r} of shape {shape_text(a.shape)}" for name, a in tensors.items())
            raise InvalidInput(f"expected the same number of rows in every input, got {shapes}")
        rows = len(array)
    return max(rows, 0)


def loose_row_count(tensors: Tensors) -> int:
    """For tensors that need not agree on axis 0: the first one's length, or 1 if all are scalars."""
    return next((len(array) for array in tensors.values() if array.ndim), 1)


def take_rows(tensors: Tensors, rows: slice | Sequence[int] | Array) -> Tensors:
    """Some rows of every tensor: views for a slice, copies otherwise."""
    return {name: array[rows] for name, array in tensors.items()}


def join_rows(parts: Sequence[Tensors]) -> Tensors:
    """The rows of all the parts, in order, in new arrays."""
    return {name: _joined([part[name] for part in parts]) for name in parts[0]}


def _joined(arrays: list[Any]) -> Any:
    if type(arrays[0]) is Categorical and all(type(array) is Categorical for array in arrays):
        return Categorical.joined(arrays)
    return np.concatenate(arrays)


def size_in_bytes(tensors: Tensors) -> int:
    """Roughly the memory that the tensors hold, the text of their strings included."""
    size = 0
    for array in tensors.values():
        size += array.nbytes
        if array.dtype.hasobject:
            size += sum(text_lengths(array.dictionary if isinstance(array, Categorical) else array))
    return size


def row_shapes(tensors: Tensors) -> tuple[object, ...]:
    """Rows with the same shapes can be in one batch."""
    return tuple([array.shape[1:] for array in tensors.values()])


def misaligned(outputs: Tensors, rows: int) -> str | None:
    """What shows that the outputs do not hold one row for each of `rows` input rows, if anything does."""
    for name, array in outputs.items():
        if not array.ndim or len(array) != rows:
            return f"output {name!r} has shape {shape_text(array.shape)} for {rows} input rows"
    return None

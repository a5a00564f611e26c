"""What rows cost to run, in the units by which batches are sized."""

import numpy as np

from rowcall.tensors import Array, Tensors
from rowcall.tensors.json_values import length_array, text_lengths

_UNIT = 16  # characters, or about four tokens
_LONGEST = 4096  # characters of a row that count, since a text model cuts longer texts


def row_costs(inputs: Tensors, rows: int) -> Array:
    """A row costs one unit, and more for its text."""
    lengths = np.zeros(rows, int)
    for array in inputs.values():
        if array.dtype.hasobject and array.size:
            lengths += length_array(array).reshape(rows, -1).sum(axis=1)
    return np.asarray(1 + np.minimum(lengths, _LONGEST) // _UNIT)


def cost_of(inputs: Tensors, rows: int) -> int:
    if rows > 1:
        return int(row_costs(inputs, rows).sum())
    length = sum(sum(text_lengths(array)) for array in inputs.values() if array.dtype.hasobject)
    return rows + min(length, _LONGEST) // _UNIT

"""What rows cost to run, in the units by which batches are sized."""

import numpy as np

from rowcall.tensors import Array, Tensors

_UNIT = 16  # characters, or about four tokens
_LONGEST = 4096  # characters of a row that count, since a text model cuts longer texts


def running_costs(inputs: Tensors, rows: int) -> Array:
    """Element `n` is the cost of the first `n` rows. A row costs one unit, and more for its text."""
    lengths = np.zeros(rows, int)
    for array in inputs.values():
        if array.dtype.hasobject and array.size:
            lengths += np.fromiter(map(len, array.flat), int, array.size).reshape(rows, -1).sum(axis=1)
    return np.concatenate([[0], np.cumsum(1 + np.minimum(lengths, _LONGEST) // _UNIT)])


def cost_of(inputs: Tensors, rows: int) -> int:
    if rows > 1:
        return int(running_costs(inputs, rows)[-1])
    length = sum(sum(map(len, array.flat)) for array in inputs.values() if array.dtype.hasobject)
    return rows + min(length, _LONGEST) // _UNIT

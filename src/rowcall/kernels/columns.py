"""A table's columns through imputers, scalers and lookups, one instruction at a time for a block of rows."""

from collections.abc import Callable, Sequence
from functools import cache

import numba
import numpy as np
from numba import types, uint64

from rowcall.kernels.compiler import kernel, step
from rowcall.tensors import Array

#: `LOAD` reads the numbers' column `source`, and `LOOK_UP` reads `tables[operand + key]` for the keys' column
#: `source`. The others change their `target`. `LOAD` and `BOUND` doubt a value larger than the operand.
LOAD, LOOK_UP, BOUND, REFUSE_GAP, ZERO_IS_GAP, FILL, IS_GAP, ADD, MULTIPLY, DIVIDE, AT_LEAST, AT_MOST = range(
    12
)

_INSTRUCTION = np.dtype([("code", "u4"), ("target", "u4"), ("operand", "f8"), ("source", "u4")], align=True)
_BLOCK = 128  # rows. Those of a matrix stay in the cache while its columns are read


class Program:
    """Makes features from numbers and from keys. It can be pickled."""

    def __init__(
        self, instructions: Sequence[tuple[int, int, float, int]], tables: Array, key_counts: Sequence[int]
    ) -> None:
        """An instruction is (code, target, operand, source). Each column of keys has a count."""
        self._instructions = own = np.array(instructions, _INSTRUCTION)
        self._tables, self._key_counts = np.array(tables, float), np.array(key_counts, np.int64)
        self._numbers = int(own["source"][own["code"] == LOAD].astype(int).max(initial=-1)) + 1
        self._features = int(own["target"].max(initial=0)) + 1
        lookups = own[own["code"] == LOOK_UP]
        starts, counts = lookups["operand"], self._key_counts[lookups["source"]]
        if not ((starts >= 0) & (counts > 0) & (starts + counts <= len(tables))).all():
            raise ValueError("a lookup lies outside the tables")

    def __call__(self, numbers: Array, keys: Array) -> tuple[Array, Array]:
        """The features, and which rows are doubtful. Each array has its rows along its last axis.

        `numbers` are float64, and `keys` int32. A key that is out of range makes its row doubtful.
        """
        rows = keys.shape[1]
        if numbers.shape != (self._numbers, rows) or len(keys) != len(self._key_counts):
            raise ValueError(f"got numbers of shape {numbers.shape}, and keys of shape {keys.shape}")
        features, doubtful = np.empty((self._features, rows)), np.zeros(rows, bool)
        _compiled()(self._instructions, self._tables, self._key_counts, numbers, keys, features, doubtful)
        return features, doubtful


def _run_instructions(
    instructions: Array, tables: Array, counts: Array, numbers: Array, keys: Array, out: Array, doubts: Array
) -> None:
    for begin in range(0, len(doubts), _BLOCK):
        rows = range(uint64(begin), uint64(min(len(doubts), begin + _BLOCK)))
        for each in instructions:
            code, operand, source, values = each.code, each.operand, each.source, out[each.target]
            if code == LOAD:
                for row in rows:
                    values[row] = numbers[source, row]
            if code == LOAD or code == BOUND:  # noqa: SIM109
                for row in rows:
                    doubts[row] |= abs(values[row]) > operand
            elif code == LOOK_UP:
                for row in rows:
                    key = uint64(keys[source, row])
                    is_known = key < uint64(counts[source])
                    values[row] = tables[uint64(operand) + (key if is_known else uint64(0))]
                    doubts[row] |= not is_known
            elif code == REFUSE_GAP:
                for row in rows:
                    doubts[row] |= values[row] != values[row]
            else:
                for row in rows:
                    values[row] = _changed(code, values[row], operand)


@step
def _changed(code: int, value: float, operand: float) -> float:
    """Each leaves a gap a gap, unless it is about gaps."""
    if code == ADD:
        return value + operand
    if code == MULTIPLY:
        return value * operand
    if code == DIVIDE:
        return value / operand
    if code == FILL:
        return operand if value != value else value
    if code == IS_GAP:
        return 1.0 if value != value else 0.0
    if code == ZERO_IS_GAP:
        return np.nan if abs(value) <= operand else value
    if code == AT_LEAST:
        return operand if value < operand else value
    return operand if value > operand else value


@cache
def _compiled() -> Callable[..., None]:
    """One form for all callers, whose numbers may have any layout, and may be read-only."""
    numbers = types.Array(types.float64, 2, "A", readonly=True, aligned=False)
    given = (
        numba.from_dtype(_INSTRUCTION)[::1],
        types.float64[::1],
        types.int64[::1],
        numbers,
        types.int32[:, ::1],
    )
    return kernel(_run_instructions, (*given, types.float64[:, ::1], types.boolean[::1]))

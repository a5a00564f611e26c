"""A table's columns through imputers, scalers and lookups, one instruction at a time for a block of rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types, uint64

from rowcall.kernels.compiler import kernel, step
from rowcall.tensors import Array

#: `LOAD` reads the numbers' column `source`, and `LOOK_UP` reads `tables[operand + key]` for the keys' column
#: `source`. `LOAD` and `BOUND` doubt a value larger than the operand. The others change their `target`.
LOAD, LOOK_UP, BOUND, REFUSE_GAP, ZERO_IS_GAP, FILL, IS_GAP, ADD, MULTIPLY, DIVIDE = range(10)
AT_LEAST, AT_MOST, IS_ABOVE, GAP_FROM, TO_FLOAT32 = range(10, 15)

_INSTRUCTION = np.dtype([("code", "u4"), ("target", "u4"), ("operand", "f8"), ("source", "u4")], align=True)
_BLOCK = 128  # rows. Those of a matrix stay in the cache while its columns are read


@dataclass(frozen=True)
class Call:
    """An instruction's code for a function of NumPy's, whose last bit no other code would give.

    It gets all of its targets at once, in `dtype`, and a column of their operands unless those are None.
    """

    function: Callable[..., Array]
    dtype: Any


Instruction = tuple[int | Call, int, Any, int]  # code, target, operand, source


class Program:
    """Makes features from numbers and from keys. It can be pickled."""

    def __init__(self, instructions: Sequence[Instruction], tables: Array, key_counts: Sequence[int]) -> None:
        """Each column of keys has a count. The target of a `Call` must hold one feature throughout."""
        self._stages = _in_stages(instructions)
        own = np.concatenate([compiled for compiled, _ in self._stages])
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
        for instructions, calls in self._stages:
            _compiled()(instructions, self._tables, self._key_counts, numbers, keys, features, doubtful)
            for call, targets, operands in calls:
                with np.errstate(all="ignore"):
                    values = features.take(targets, 0).astype(call.dtype, copy=False)
                    features[targets] = call.function(values, *operands)
        return features, doubtful


def _in_stages(instructions: Sequence[Instruction]) -> list[tuple[Array, list[tuple[Call, Array, Any]]]]:
    """A stage is one run of the compiled loop and then some calls. A target moves on a stage at each call."""
    stage_of: dict[int, int] = defaultdict(int)
    compiled: dict[int, list[Instruction]] = defaultdict(list)
    calls: dict[int, dict[Call, dict[int, Any]]] = defaultdict(lambda: defaultdict(dict))
    for instruction in instructions:
        code, target, operand, _ = instruction
        if isinstance(code, Call):
            calls[stage_of[target]][code][target] = operand
            stage_of[target] += 1
        else:
            compiled[stage_of[target]].append(instruction)

    def gathered(call: Call, by_target: dict[int, Any]) -> tuple[Call, Array, Any]:
        operands = np.array([*by_target.values()])[:, None]
        return call, np.array([*by_target]), () if operands.dtype.hasobject else (operands,)

    return [
        (np.array(compiled[stage], _INSTRUCTION), [gathered(*each) for each in calls[stage].items()])
        for stage in range(max(stage_of.values(), default=0) + 1)
    ]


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
                _change(code, operand, values, rows)


@step
def _change(code: int, operand: float, values: Array, rows: range) -> None:
    """A gap stays a gap, unless the code is about gaps or gives 0 or 1. One loop would not vectorise."""
    if code == ADD:
        for row in rows:
            values[row] += operand
    elif code == MULTIPLY:
        for row in rows:
            values[row] *= operand
    elif code == DIVIDE:
        for row in rows:
            values[row] /= operand
    elif code == TO_FLOAT32:
        for row in rows:
            values[row] = np.float32(values[row])
    elif code == FILL:
        for row in rows:
            values[row] = operand if values[row] != values[row] else values[row]
    elif code == IS_GAP or code == IS_ABOVE:  # noqa: SIM109
        for row in rows:
            values[row] = values[row] != values[row] if code == IS_GAP else values[row] > operand
    elif code == ZERO_IS_GAP or code == GAP_FROM:  # noqa: SIM109
        for row in rows:
            is_gap = values[row] >= operand if code == GAP_FROM else abs(values[row]) <= operand
            values[row] = np.nan if is_gap else values[row]
    else:
        for row in rows:
            is_past = values[row] < operand if code == AT_LEAST else values[row] > operand
            values[row] = operand if is_past else values[row]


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

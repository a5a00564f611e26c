"""The kinds of batch. A verdict covers only those on which it was checked."""

import math

import numpy as np

from rowcall.tensors import Array, Tensors
from rowcall.tensors.json_values import length_array

Kind = tuple[object, ...]  # what is special, then where and how much
Witness = tuple[int, int]  # the row that makes the batch one of a kind, and the row most unlike it
Kinds = dict[Kind, Witness]

_MISSING = ("NaN", "infinity", "empty")
_MOST_COLUMNS = 64  # in a wider input, the columns are not told apart


def checks_needed(kind: Kind) -> int:
    """A value that is filled from its neighbours may get the right answer by chance, most of all a label."""
    return 3 if kind[0] in _MISSING else 1


def input_kinds(inputs: Tensors, *, witnesses: bool = True) -> Kinds:
    """What is special about the values: missing ones, and the range of the numbers or the texts' lengths.

    Without `witnesses` only the keys are right. That is four times as fast for a read-only array, such as
    Arrow's, which `argmin` would copy.
    """
    kinds: Kinds = {}
    for name, array in inputs.items():
        if not array.size:
            continue
        is_text, width = array.dtype.hasobject, array.size // len(array)
        values = length_array(array) if is_text else array
        least, most = values.min().item(), values.max().item()  # each is a NaN, if there is one
        if is_text and not least:
            kinds |= _missing(("empty", name), values.reshape(-1, width) == 0, values.reshape(-1, width))
        elif not (math.isfinite(least) and math.isfinite(most)):
            table = array.reshape(-1, width)
            values = np.nan_to_num(table, nan=0, posinf=0, neginf=0)
            kinds |= _missing(("NaN", name), np.isnan(table), values)
            kinds |= _missing(("infinity", name), np.isinf(table), values)
            least, most = values.min().item(), values.max().item()
        low, high = (int(values.argmin()) // width, int(values.argmax()) // width) if witnesses else (0, 0)
        # A number far outside the earlier ones, such as -999, may also stand for a missing value.
        least, most = _magnitude(least), _magnitude(most)
        kinds["least", name, least], kinds["most", name, most] = (low, high), (high, low)
        if is_text:
            kinds["spread", name, most - least] = low, high
    return kinds


def output_kinds(outputs: Tensors) -> Kinds:
    return {("shape", name, *map(_magnitude, array.shape[1:])): (0, 0) for name, array in outputs.items()}


def _missing(kind: Kind, found: Array, values: Array) -> Kinds:
    """One kind for each column. A column whose other values are all zero shows little, so it is another."""
    sizes = np.abs(values)
    if found.shape[1] > _MOST_COLUMNS:
        found, sizes = np.asarray(found.any(axis=1, keepdims=True)), sizes.max(axis=1, keepdims=True)
    first, largest = found.argmax(axis=0).tolist(), sizes.argmax(axis=0).tolist()
    columns = np.flatnonzero(found.any(axis=0)).tolist()
    return {(*kind, n, bool(sizes[largest[n], n])): (first[n], largest[n]) for n in columns}


def _magnitude(value: float) -> int:
    """The sign, and one step for each factor of four from 1 up."""
    steps = (max(0, math.frexp(value)[1]) + 1) // 2 + (value != 0)
    return -steps if value < 0 else steps

"""The kinds of batch. A verdict covers only those on which it was checked."""

from collections.abc import Hashable

import numpy as np

from rowcall.tensors import Array, Tensors

Kinds = dict[Hashable, list[int]]  # for each kind, the rows that make the batch one of that kind

_MOST_COLUMNS = 64  # in a wider input, the columns are not told apart


def input_kinds(inputs: Tensors) -> Kinds:
    """What is special about the values: NaN, infinity, and the lengths of texts."""
    kinds: Kinds = {}
    for name, array in inputs.items():
        if array.dtype.kind == "f":
            if not np.isfinite(array).all():
                kinds |= _places((name, "NaN"), np.isnan(array)) | _places((name, "inf"), np.isinf(array))
        elif array.dtype.hasobject and array.size:
            lengths = list(map(len, array.ravel().tolist()))
            ends = min(lengths), max(lengths)
            rows = [lengths.index(length) // (array.size // len(array)) for length in ends]
            short, long = map(_magnitude, ends)
            kinds |= {(name, "shortest", short): rows, (name, "longest", long): rows}
            kinds[name, "spread", long - short] = rows
    return kinds


def output_kinds(outputs: Tensors) -> Kinds:
    return {(name, *map(_magnitude, array.shape[1:])): [0] for name, array in outputs.items()}


def _places(kind: tuple[str, str], found: Array) -> Kinds:
    """A value that fills its whole column is a kind of its own: it has no neighbour to be filled from."""
    found = found.reshape(len(found), -1)
    if found.shape[1] > _MOST_COLUMNS:
        found = np.asarray(found.any(axis=1, keepdims=True))
    everywhere, first = np.asarray(found.all(axis=0)).tolist(), found.argmax(axis=0).tolist()
    return {(*kind, n, everywhere[n]): [first[n]] for n in np.flatnonzero(found.any(axis=0)).tolist()}


def _magnitude(length: int) -> int:
    """0 for none, then one step for each factor of four."""
    return (length.bit_length() + 1) // 2

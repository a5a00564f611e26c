"""Rows for the probe, invented from a signature. Only a model without side effects is sent these."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from rowcall.checks.neighbours import Run
from rowcall.checks.probe import SUBJECTS
from rowcall.errors import RowcallError
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, take_rows

# The subjects' magnitudes, then their neighbours'. The second subject has no negative value, for models
# that take logarithms or roots.
_SCALES = np.array([1.0, 1.0, 0.1, 8.0, 1000.0, 0.001, 100.0])
_RANGES = np.array([0.5, 0.25, 0.1, 0.5, 1.0, 0.02, 1.0])  # the same for integers, as shares of their range
_WIDEST = 4
_NEIGHBOURS = [4, 5, 0, 6]  # with a subject's twin, which shows a model that merges or counts equal rows
_FREE_AXIS_LENGTHS = (8, 64)
_WORDS = ("a", "the cat", "", "Rows are not words", "0", "b", "a much longer text than any of the others")


def made_up_rows(
    run: Run, signature: Signature, categories: Mapping[str, Sequence[Sequence[object]]]
) -> tuple[Tensors, Tensors] | None:
    """Subjects and their neighbours, or None if the model runs nothing that was tried.

    `categories` holds, for some inputs, the values that each of their columns may take.
    """
    if any(spec.shape is None or spec.is_json for spec in signature.inputs):
        return None

    def runs(row: Tensors, *, finite: bool = False) -> bool:
        try:
            outputs = run(row)
        except RowcallError:
            return False
        return not finite or all(np.isfinite(a).all() for a in outputs.values() if a.dtype.kind == "f")

    for length in _FREE_AXIS_LENGTHS:
        rows = {spec.name: _invent(spec, length, seed, 2) for seed, spec in enumerate(signature.inputs)}
        for name, columns in categories.items():
            table = rows[name].reshape(len(_SCALES), -1)
            if table.shape[1] == len(columns):
                with suppress(ValueError):  # text, for an input of numbers
                    table[:] = [[known[row % len(known)] for known in columns] for row in range(len(table))]
        if not runs(first := take_rows(rows, [0])):
            continue
        # Integers are often indices or masks, and only a try tells how far they may go.
        for seed, spec in enumerate(signature.inputs):
            for limit in (120, 10) if spec.dtype.kind in "iu" and spec.name not in categories else ():
                wider = _invent(spec, length, seed, limit)
                if runs(first | {spec.name: wider[[_WIDEST]]}, finite=True):
                    rows[spec.name] = wider
                    break
        return take_rows(rows, slice(SUBJECTS)), take_rows(rows, _NEIGHBOURS)
    return None


def _invent(spec: TensorSpec, length: int, seed: int, integers_below: int) -> Array:
    assert spec.shape is not None
    shape = (len(_SCALES), *(length if n is None else n for n in spec.shape[1:]))
    random = np.random.default_rng(seed)
    if spec.is_string:
        return np.array(_WORDS, dtype=object)[random.integers(len(_WORDS), size=shape)]
    if spec.dtype.kind == "f":
        values = random.standard_normal(shape, dtype=np.float32)
        values[1] = np.abs(values[1])
        return np.ascontiguousarray((values.T * _SCALES).T, spec.dtype)
    integers = (random.random(shape).T * np.maximum(2, _RANGES * integers_below)).T.astype(int)
    integers[_WIDEST:].flat[:1] = integers_below - 1  # this row tests the top of the range
    return np.ascontiguousarray(integers, spec.dtype)

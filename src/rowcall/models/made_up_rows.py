"""Rows for the probe, invented from a signature. Only a model without side effects is sent these."""

import numpy as np

from rowcall.errors import RowcallError
from rowcall.models.independence import SUBJECTS, Run
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, take_rows

# The subjects' magnitudes, then their company's. The second subject has no negative value, for models
# that take logarithms or roots.
_SCALES = np.array([1.0, 1.0, 0.1, 8.0, 1000.0, 0.001, 100.0])
_FREE_AXIS_LENGTHS = (8, 64)
_WORDS = ("a", "the cat", "", "Rows are not words", "0", "b", "a much longer text than any of the others")


def made_up_rows(run: Run, signature: Signature) -> tuple[Tensors, Tensors] | None:
    """Subjects and their company, or None if the model runs nothing that was tried."""
    if any(spec.shape is None for spec in signature.inputs):
        return None

    def runs(rows: Tensors, *, finite: bool = False) -> bool:
        try:
            outputs = run(take_rows(rows, [0]))
        except RowcallError:
            return False
        return not finite or all(np.isfinite(a).all() for a in outputs.values() if a.dtype.kind == "f")

    for length in _FREE_AXIS_LENGTHS:
        rows = {spec.name: _invent(spec, length, seed, 2) for seed, spec in enumerate(signature.inputs)}
        if not runs(rows):
            continue
        # Integers are often indices or masks, and only a try tells how far they may go.
        for seed, spec in enumerate(signature.inputs):
            if spec.dtype.kind in "iu":
                wider = {**rows, spec.name: _invent(spec, length, seed, 100)}
                rows = wider if runs(wider, finite=True) else rows
        return take_rows(rows, slice(SUBJECTS)), take_rows(rows, slice(SUBJECTS, None))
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
    integers = random.integers(2 if spec.dtype.kind == "b" else integers_below, size=shape)
    integers.flat[:1] = integers_below - 1  # the first row vouches for the range
    return integers.astype(spec.dtype)

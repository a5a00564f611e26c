"""Inputs that are invented from a signature. Only a model without side effects is sent these."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np

from rowcall.checks.neighbours import Run
from rowcall.checks.probe import SUBJECTS
from rowcall.errors import RowcallError
from rowcall.models.model import Model, call
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, join_rows, take_rows

# The subjects' magnitudes, then their neighbours'. The second subject has no negative value, for models
# that take logarithms or roots.
_SCALES = np.array([1.0, 1.0, 0.1, 8.0, 1000.0, 0.001, 100.0])
_RANGES = np.array([0.5, 0.25, 0.1, 0.5, 1.0, 0.02, 1.0])  # the same for integers, as shares of their range
_WIDEST = 4
_NEIGHBOURS = [4, 5, 0, 6]  # with a subject's twin, which shows a model that merges or counts equal rows
_FREE_AXIS_LENGTHS = (8, 64)
_USUAL_LENGTH, _USUAL_SIDE = 64, 224  # of a sequence, and of an image
_WORDS = ("a", "the cat", "", "Rows are not words", "0", "b", "a much longer text than any of the others")

Categories = Mapping[str, Sequence[Sequence[object]]]  # for some inputs, the values that each column may take


def made_up_rows(run: Run, signature: Signature, categories: Categories) -> tuple[Tensors, Tensors] | None:
    """The probe's subjects and their neighbours, or None if the model runs nothing that was tried."""
    if any(spec.shape is None or spec.is_json for spec in signature.inputs):
        return None

    for length in _FREE_AXIS_LENGTHS:
        rows = {spec.name: _invent(spec, length, seed, 2) for seed, spec in enumerate(signature.inputs)}
        for name, columns in categories.items():
            table = rows[name].reshape(len(_SCALES), -1)
            if table.shape[1] == len(columns):
                with suppress(ValueError):  # text, for an input of numbers
                    table[:] = [[known[row % len(known)] for known in columns] for row in range(len(table))]
        if not _runs(run, first := take_rows(rows, [0])):
            continue
        # Integers are often indices or masks, and only a try tells how far they may go.
        for seed, spec in enumerate(signature.inputs):
            for limit in (120, 10) if spec.dtype.kind in "iu" and spec.name not in categories else ():
                wider = _invent(spec, length, seed, limit)
                if _runs(run, first | {spec.name: wider[[_WIDEST]]}, finite=True):
                    rows[spec.name] = wider
                    break
        return take_rows(rows, slice(SUBJECTS)), take_rows(rows, _NEIGHBOURS)
    return None


def made_up_requests(model: Model, categories: Categories) -> list[Tensors]:
    """Up to two whole requests of different sizes that the model runs. Its inputs need not have rows."""
    run, specs = partial(call, model), model.signature.inputs
    with_rows = specs and all(spec.has_rows for spec in specs)
    if with_rows and (rows := made_up_rows(run, model.signature, categories)):
        requests = [take_rows(rows[0], [1]), rows[0]]
    else:
        random = np.random.default_rng(0)
        requests = [{spec.name: _harmless(spec, length, random) for spec in specs} for length in (1, 3, 64)]
    return list(islice(filter(partial(_runs, run), requests), 2))


def usual_rows(model: Model) -> list[Tensors]:
    """Rows to time a model on, at a usual size if it runs that."""
    run, signature = partial(call, model), model.signature
    if model.traits.example and any(spec.dtype.kind == "S" for spec in signature.inputs):
        return [model.traits.example]  # random bytes are no file
    if not (found := made_up_rows(run, signature, {})):
        return []
    rows, images = join_rows(found), any((s.shape or ())[1:].count(None) > 1 for s in signature.inputs)
    usual = _resized(signature, rows, lambda _: _USUAL_SIDE if images else _USUAL_LENGTH)
    return [usual if _runs(run, take_rows(usual, [0])) else rows]


def other_lengths(signature: Signature, rows: Tensors) -> list[Tensors]:
    """The same rows cut short and repeated along their free axes, if they have any."""
    if not any(None in (spec.shape or ())[1:] for spec in signature.inputs):
        return []
    return [_resized(signature, rows, length) for length in (lambda n: n // 2 + 1, lambda n: n * 3 // 2 + 1)]


def batches_of_ones(inputs: Sequence[TensorSpec], length: int) -> list[Tensors]:
    """Two batches that differ along every free axis."""
    return [
        {spec.name: np.ones([rows, *_shape(spec, rows * length)[1:]], spec.dtype) for spec in inputs}
        for rows in (1, 2)
    ]


def _runs(run: Run, inputs: Tensors, *, finite: bool = False) -> bool:
    try:
        outputs = run(inputs)
    except RowcallError:
        return False
    return not finite or all(np.isfinite(a).all() for a in outputs.values() if a.dtype.kind == "f")


def _shape(spec: TensorSpec, length: int) -> list[int]:
    """With this length for each free axis. An unknown rank is taken as one."""
    return [length if n is None else n for n in ((None,) if spec.shape is None else spec.shape)]


def _resized(signature: Signature, rows: Tensors, length: Callable[[int], int]) -> Tensors:
    rows = dict(rows)
    for spec in signature.inputs:
        for axis, fixed in enumerate(spec.shape or ()):
            if axis and fixed is None and (now := rows[spec.name].shape[axis]):
                rows[spec.name] = rows[spec.name].take(np.arange(length(now)) % now, axis)
    return rows


def _harmless(spec: TensorSpec, length: int, random: np.random.Generator) -> Array:
    """Values that most operators take: above 0 for roots, and 0 or 1 for indices."""
    values = np.asarray(random.uniform(0.1, 1.9, _shape(spec, length)))
    if spec.is_string:
        return np.where(values > 1, "a", "the cat").astype(object)
    return np.asarray(values if spec.dtype.kind == "f" else values > 1, spec.dtype)


def _invent(spec: TensorSpec, length: int, seed: int, integers_below: int) -> Array:
    shape, random = [len(_SCALES), *_shape(spec, length)[1:]], np.random.default_rng(seed)
    if spec.is_string:
        return np.array(_WORDS, dtype=object)[random.integers(len(_WORDS), size=shape)]
    if spec.dtype.kind == "f":
        values = random.standard_normal(shape, dtype=np.float32)
        values[1] = np.abs(values[1])
        return np.ascontiguousarray((values.T * _SCALES).T, spec.dtype)
    integers = (random.random(shape).T * np.maximum(2, _RANGES * integers_below)).T.astype(int)
    integers[_WIDEST:].flat[:1] = integers_below - 1  # this row tests the top of the range
    return np.ascontiguousarray(integers, spec.dtype)

"""Checks of answers that a model has given: the same rows run again, with other neighbours.

Real rows can show more float rounding than the probe allows: large terms cancel, or two classes tie. Rounding
depends on a batch's size and a row's place in it, but not on the other rows' values. So a difference is put
down to rounding only if a batch of copies of the row gives the same answer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rowcall.errors import InvalidInput, ModelError, OutOfMemory
from rowcall.models.probe.experiment import Run
from rowcall.tensors import Array, Tensors, join_rows, misaligned, row_count, row_shapes, take_rows
from rowcall.tensors.closeness import CANCELLATION, IDENTICAL, Tolerance, differing_rows, first_difference

SHAPE_VARIES = "the shape of its outputs differs from row to row"
_TIES = 200  # one row in so many may be a tie that rounding decides
_COPIES = (3, 16)  # batch sizes that use other kernels than one row does


class Finding(NamedTuple):
    mismatch: str | None = None
    doubt: str | None = None  # a large difference that a tie would explain
    rounds: bool = False  # the answers show float rounding


def recheck_batch(
    run: Run, inputs: Tensors, outputs: Tensors, parts: Sequence[Array], tolerance: Tolerance
) -> Finding:
    """Run `parts`, each some rows of `inputs`, and compare with the `outputs` of the whole batch."""
    count = row_count(inputs)
    try:
        answers = [_with_one_retry(run, take_rows(inputs, part)) for part in parts]
    except OutOfMemory:
        return Finding(doubt="it ran out of memory")
    except (InvalidInput, ModelError):
        return Finding(f"rows that ran in a batch of {count} fail in a smaller one")
    for part, answer in zip(parts, answers, strict=True):
        if misaligned(answer, len(part)) or row_shapes(answer) != row_shapes(outputs):
            return Finding(SHAPE_VARIES)
    rows = np.concatenate(parts)
    whole, apart = take_rows(outputs, rows), join_rows(answers)
    if not (change := first_difference(whole, apart, tolerance)):
        return Finding(rounds=first_difference(whole, apart, IDENTICAL) is not None)

    reason = f"{change} when real rows ran in a batch of {count} instead of in parts"
    far = np.unique(rows[differing_rows(whole, apart, CANCELLATION)])
    if len(far) > max(1, count // _TIES):
        return Finding(reason)
    near = rows[differing_rows(whole, apart, tolerance)]
    for row in {*far[:2].tolist(), int(near[0]), int(near[-1])}:
        try:
            copies = _with_one_retry(run, take_rows(inputs, [row] * count))
        except OutOfMemory:
            return Finding(doubt=reason)
        except (InvalidInput, ModelError):
            return Finding(reason)
        if misaligned(copies, count) or row_shapes(copies) != row_shapes(outputs):
            return Finding(SHAPE_VARIES)
        others = take_rows(outputs, slice(8))  # they give the outputs' usual scale
        expected, got = (join_rows([take_rows(answer, [row]), others]) for answer in (outputs, copies))
        if first_difference(expected, got, tolerance):
            return Finding(reason)
    return Finding(doubt=reason if len(far) else None, rounds=True)


def recheck_cached(run: Run, row: Tensors, cached: Tensors, tolerance: Tolerance, *, rounds: bool) -> Finding:
    """Run one row again. `rounds` says that the model is known to round differently in other batches."""
    alone = run(row)
    if not (change := first_difference(cached, alone, tolerance)):
        return Finding(rounds=first_difference(cached, alone, IDENTICAL) is not None)
    for count in _COPIES:
        copies = run(take_rows(row, [0] * count))
        if problem := misaligned(copies, count):
            return Finding(problem)
        for answer in (take_rows(copies, [place]) for place in range(count)):
            if not first_difference(cached, answer, tolerance):
                return Finding(rounds=True)
            rounds = rounds or first_difference(alone, answer, IDENTICAL) is not None
    reason = f"{change} when a row from the cache ran again"
    if not rounds:
        return Finding(reason)
    return Finding(doubt=reason if first_difference(cached, alone, CANCELLATION) else None, rounds=True)


def parts_of(count: int, witnesses: Sequence[int]) -> list[Array]:
    """Both halves of a batch, and its first, last and `witnesses` rows alone, or in a few groups if many."""
    alone = np.unique([0, count - 1, *witnesses])
    halves = np.array_split(np.arange(count), 2) if count > len(alone) else []
    return [*np.array_split(alone, min(len(alone), 8)), *halves]


def _with_one_retry(run: Run, inputs: Tensors) -> Tensors:
    """A model that fails now and then is not coupled."""
    try:
        return run(inputs)
    except (InvalidInput, ModelError):
        return run(inputs)

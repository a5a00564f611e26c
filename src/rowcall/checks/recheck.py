"""Checks of answers that a model has given: the same rows run again, with other neighbours.

Real rows can show more float rounding than the probe allows: large terms cancel, or two classes tie. Rounding
depends on a batch's size and a row's place in it, but not on the other rows' values. So a difference is put
down to rounding only if batches of copies of the row show it too.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rowcall.checks.closeness import (
    CANCELLATION,
    IDENTICAL,
    SAME_BATCH,
    Tolerance,
    differing_rows,
    first_difference,
    largest_share,
)
from rowcall.checks.kinds import Witness
from rowcall.checks.neighbours import Misaligned, Run, run_rows
from rowcall.checks.probe import SHAPE_VARIES
from rowcall.errors import InvalidInput, ModelError, OutOfMemory
from rowcall.tensors import Array, Tensors, join_rows, misaligned, row_count, row_shapes, take_rows

_TIES = 200  # one row in so many may be a tie that rounding decides
_COPIES = (3, 16)  # batch sizes that use other kernels than one row does
_ROUNDING_SLACK = 30  # times the most rounding that was seen
_GROUPS = 8


class Finding(NamedTuple):
    mismatch: str | None = None
    doubt: str | None = None  # a difference that rounding or a tie might explain
    rounding: float = 0.0  # how much the answers showed, as a share of the largest


def recheck_batch(
    run: Run, inputs: Tensors, outputs: Tensors, parts: Sequence[Array], tolerance: Tolerance
) -> Finding:
    """Run `parts`, each some rows of `inputs`, and compare with the `outputs` of the whole batch."""

    def rerun(rows: Sequence[int] | Array) -> Tensors:
        try:
            answer = run_rows(run, inputs, rows)
        except (InvalidInput, ModelError):  # a model that fails now and then is not coupled
            answer = run_rows(run, inputs, rows)
        if row_shapes(answer) != row_shapes(outputs):
            raise Misaligned
        return answer

    def copies_agree(row: int, answer: Tensors, place: int) -> bool:
        others = take_rows(outputs, slice(8))  # they give the outputs' usual scale
        copies = rerun([row] * row_count(answer))
        expected, got = (join_rows([take_rows(each, [place]), others]) for each in (answer, copies))
        # Rounding does not give equal rows very different numbers. Keeping a batch's best rows does.
        floats = {name: array for name, array in copies.items() if array.dtype.kind == "f"}
        first = take_rows(floats, [0] * row_count(copies))
        spread = first_difference(join_rows([floats, others]), join_rows([first, others]), CANCELLATION)
        return not spread and not first_difference(expected, got, tolerance)

    count, rows = row_count(inputs), np.concatenate(parts)
    try:
        answers = list(map(rerun, parts))
        whole, apart = take_rows(outputs, rows), join_rows(answers)
        if not (change := first_difference(whole, apart, tolerance)):
            return Finding(rounding=largest_share(whole, apart))
        reason = f"{change} when real rows ran in a batch of {count} instead of in parts"
        far, near = (np.flatnonzero(differing_rows(whole, apart, t)) for t in (CANCELLATION, tolerance))
        if len(np.unique(rows[far])) > max(1, count // _TIES):
            return Finding(reason)
        places = [(answer, n) for answer, part in zip(answers, parts, strict=True) for n in range(len(part))]
        for index in {*far[:3].tolist(), int(near[0]), int(near[-1])}:
            row = int(rows[index])
            if not (copies_agree(row, outputs, row) and copies_agree(row, *places[index])):
                return Finding(reason)
    except Misaligned:
        return Finding(SHAPE_VARIES)
    except OutOfMemory:
        return Finding(doubt="it ran out of memory")
    except (InvalidInput, ModelError):
        return Finding(f"rows that ran in a batch of {count} fail in another")
    return Finding(doubt=reason if len(far) else None, rounding=largest_share(whole, apart))


def recheck_row(run: Run, row: Tensors, cached: Tensors, tolerance: Tolerance, rounding: float) -> Finding:
    """Run a cached row again. `rounding` is the most that the model has shown between batch sizes."""
    alone = run(row)
    if not first_difference(cached, alone, _allowing(rounding, tolerance)):
        return Finding()
    for count in _COPIES:
        copies = run(take_rows(row, [0] * count))
        if problem := misaligned(copies, count):
            return Finding(problem)
        for answer in (take_rows(copies, [place]) for place in range(count)):
            rounding = max(rounding, largest_share(alone, answer))
            if not first_difference(cached, answer, _allowing(rounding, tolerance)):
                return Finding(rounding=rounding)
    reason = f"{first_difference(cached, alone, IDENTICAL)} when a row from the cache ran again"
    certain = not rounding and first_difference(cached, alone, tolerance)
    return Finding(reason) if certain else Finding(doubt=reason, rounding=rounding)


def recheck_request(run: Run, inputs: Tensors, cached: Tensors, tolerance: Tolerance) -> Finding:
    """Run a cached request again, whole."""
    fresh = run(inputs)
    if not (change := first_difference(cached, fresh, _allowing(0, tolerance))):
        return Finding()
    reason = f"{change} when a request from the cache ran again"
    if first_difference(cached, fresh, tolerance):
        return Finding(reason)
    return Finding(doubt=None if first_difference(fresh, run(inputs), IDENTICAL) else reason)


def parts_of(count: int, witnesses: Collection[Witness], *, halves: bool) -> list[Array]:
    """Each witness alone, and between two copies of the row most unlike it. Many go in a few groups."""
    alone = np.unique([0, count - 1, *(row for row, _ in witnesses)])
    parts = np.array_split(alone, min(len(alone), _GROUPS))
    if between := sorted({(other, row, other) for row, other in witnesses if row != other}):
        parts += [group.ravel() for group in np.array_split(between, min(len(between), _GROUPS))]
    return parts + (np.array_split(np.arange(count), 2) if halves and count > len(alone) else [])


def _allowing(rounding: float, tolerance: Tolerance) -> Tolerance:
    """The tolerance for a cached answer, widened to the `rounding` that the model has shown.

    For float64 it starts far tighter than between batches: a stale timestamp is off by a tiny share.
    """
    share = min(_ROUNDING_SLACK * rounding, CANCELLATION.single)
    return replace(tolerance, single=max(tolerance.single, share), double=max(SAME_BATCH.double, share))

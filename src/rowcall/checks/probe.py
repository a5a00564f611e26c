"""The probe: the same rows run alone and in batches, and their answers are compared."""

from collections.abc import Callable

import numpy as np

from rowcall.checks.closeness import (
    IDENTICAL,
    OTHER_BATCH,
    Tolerance,
    difference,
    first_difference,
    floats_of,
)
from rowcall.errors import InvalidInput, ModelError
from rowcall.models.verdict import Verdict
from rowcall.tensors import Array, Tensors, join_rows, misaligned, row_count, take_rows

Run = Callable[[Tensors], Tensors]

SUBJECTS = 4
_DRIFT_RUNS = 8


def probe(
    run: Run, subjects: Tensors, neighbours: Tensors, *, kind: str, tolerance: Tolerance = OTHER_BATCH
) -> Verdict | None:
    """Run each subject row alone, then beside others in batches of two sizes.

    Returns None if the rows agree but all got one answer, which shows nothing. An error from a row that
    runs alone is the caller's to handle.
    """
    count = row_count(subjects)
    singles = [run(take_rows(subjects, [index])) for index in range(count)]
    if problem := next(filter(None, (misaligned(single, 1) for single in singles)), None):
        return Verdict("coupled", problem)
    if verdict := repeats(run, take_rows(subjects, [0]), singles[0]):
        return verdict
    if any(a.shape != singles[0][name].shape for single in singles for name, a in single.items()):
        return Verdict("coupled", "the shape of its outputs differs from row to row", row_for_row=True)
    alone = join_rows(singles)
    everyone = join_rows([subjects, neighbours])
    extra = list(range(count, row_count(everyone)))
    # Every subject changes place and gets a neighbour on each side in one batch or the other.
    for order in ([*range(count)], [*extra[::2], *reversed(range(count)), *extra[1::2]]):
        try:
            together = run(take_rows(everyone, order))
        except (InvalidInput, ModelError) as error:
            if len(order) > count:
                run(neighbours)  # raises if the neighbours are at fault, not the batching
            return Verdict("coupled", f"rows that run alone fail together: {error}", row_for_row=True)
        if problem := misaligned(together, len(order)):
            return Verdict("coupled", problem)
        places = [order.index(index) for index in range(count)]
        if change := first_difference(alone, take_rows(together, places), tolerance):
            reason = f"{change} when {kind} rows ran in a batch of {len(order)} instead of alone"
            return Verdict("coupled", reason, row_for_row=True)
    if all(difference(a, np.broadcast_to(a[:1], a.shape), OTHER_BATCH) is None for a in alone.values()):
        return None
    return Verdict("independent", f"{kind} rows got the same answers alone and in batches of two sizes")


def repeats(run: Run, inputs: Tensors, first: Tensors) -> Verdict | None:
    """The verdict on a model that answers the same input differently the second time."""
    answers = [first, run(inputs)]
    if change := first_difference(first, answers[1], OTHER_BATCH):
        return Verdict("coupled", f"it is random: {change} when a row ran twice", True, row_for_row=True)
    if first_difference(first, answers[1], IDENTICAL):
        # Threads that sum in any order move an answer up and down. A clock or a counter moves it one way.
        answers += [run(inputs) for _ in range(_DRIFT_RUNS - 2)]
        for name in first:
            if _drifts([answer[name] for answer in answers]):
                return Verdict("coupled", f"its output {name!r} changes over time", True, row_for_row=True)
    return None


def _drifts(arrays: list[Array]) -> bool:
    if len({array.shape for array in arrays}) > 1:
        return True
    signs = (np.sign(np.diff(np.nan_to_num(np.stack(floats)), axis=0)) for floats in floats_of(arrays))
    return any(steps.any() and (steps == steps[0]).all() for steps in signs)

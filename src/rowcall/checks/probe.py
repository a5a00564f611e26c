"""The probe: the same rows run alone and in batches, and their answers are compared."""

import numpy as np

from rowcall.checks.closeness import IDENTICAL, OTHER_BATCH, Tolerance, first_difference, floats_of
from rowcall.checks.neighbours import Misaligned, Run, neighbour_effect, run_rows
from rowcall.errors import InvalidInput, ModelError, RowcallError
from rowcall.models.verdict import Verdict
from rowcall.tensors import Array, Tensors, join_rows, row_count, row_shapes, take_rows

SUBJECTS = 4
SHAPE_VARIES = "the shape of its outputs differs from row to row"
_DRIFT_RUNS = 8
_MOST_HOLES = 64  # columns that are tried one by one. More are tried all at once


def probe(
    run: Run, subjects: Tensors, neighbours: Tensors, *, kind: str, tolerance: Tolerance = OTHER_BATCH
) -> Verdict | None:
    """Run each subject row alone, then beside others in batches of two sizes.

    Returns None if the rows agree but all got one answer, which shows nothing. An error from a row that
    runs alone is the caller's to handle.
    """
    try:
        return _probe(run, subjects, neighbours, kind, tolerance)
    except Misaligned as problem:
        return Verdict("coupled", str(problem))


def _probe(
    run: Run, subjects: Tensors, neighbours: Tensors, kind: str, tolerance: Tolerance
) -> Verdict | None:
    count = row_count(subjects)
    singles = [run_rows(run, subjects, [index]) for index in range(count)]
    if verdict := repeats(run, take_rows(subjects, [0]), singles[0]):
        return verdict
    if len(set(map(row_shapes, singles))) > 1:
        return _coupled(SHAPE_VARIES)
    alone, everyone = join_rows(singles), join_rows([subjects, neighbours])
    extra = list(range(count, row_count(everyone)))
    # Every subject changes place and gets a neighbour on each side in one batch or the other.
    for batch in ([*range(count)], [*extra[::2], *reversed(range(count)), *extra[1::2]]):
        places = [batch.index(index) for index in range(count)]
        try:
            change = neighbour_effect(run, everyone, alone, batch, places, tolerance)
        except (InvalidInput, ModelError) as error:
            if len(batch) > count:
                run(neighbours)  # raises if the neighbours are at fault, not the batching
            # The reason is logged and shown to every caller, and the message may quote a row.
            cause = type(error.__cause__ or error).__name__
            return _coupled(f"rows that run alone fail together, with {cause}")
        if change:
            return _coupled(f"{change} when {kind} rows ran in a batch of {len(batch)} instead of alone")
    if not first_difference(alone, take_rows(alone, [0] * count), OTHER_BATCH):
        return None
    return Verdict("independent", f"{kind} rows got the same answers alone and in batches of two sizes")


def probe_missing(run: Run, rows: Tensors, missing: Tensors, tolerance: Tolerance) -> Verdict | None:
    """The verdict on a model that fills a missing value from the rows beside it.

    `missing` is a row of missing values, for the inputs that can hold one.
    """
    holes = [[(name, at)] for name, row in missing.items() for at in np.ndindex(row.shape[1:])]
    for hole in holes if len(holes) <= _MOST_HOLES else [[(name, ()) for name in missing]]:
        batch = take_rows(rows, [place % row_count(rows) for place in range(7)])
        for name, at in hole:
            batch[name][(slice(1, None, 2), *at)] = missing[name].flat[0]
        reason = f"the answer for a row that lacks {hole[0][0]!r} depends on the rows beside it"
        together = None
        try:
            together = run_rows(run, batch, [*range(7)])
            for row in (1, 3, 5):
                if neighbour_effect(run, batch, together, [row], [0], tolerance):
                    single = take_rows(batch, [row])
                    return repeats(run, single, run(single), tolerance) or _coupled(reason)
        except Misaligned:
            return _coupled(reason)
        except RowcallError:
            if together is not None:  # otherwise it only refuses such a missing value
                return _coupled(reason)
    return None


def _coupled(reason: str, *, random: bool = False) -> Verdict:
    """For a model that does give one answer for each row."""
    return Verdict("coupled", reason, random=random, row_for_row=True)


def repeats(run: Run, inputs: Tensors, first: Tensors, tolerance: Tolerance = OTHER_BATCH) -> Verdict | None:
    """The verdict on a model that answers the same input differently the second time."""
    answers = [first, run(inputs)]
    if change := first_difference(first, answers[1], tolerance):
        return _coupled(f"it is random: {change} when a row ran twice", random=True)
    if first_difference(first, answers[1], IDENTICAL):
        # Threads that sum in any order move an answer up and down. A clock or a counter moves it one way.
        answers += [run(inputs) for _ in range(_DRIFT_RUNS - 2)]
        for name in first:
            if _drifts([answer[name] for answer in answers]):
                return _coupled(f"its output {name!r} changes over time", random=True)
    return None


def _drifts(arrays: list[Array]) -> bool:
    if len({array.shape for array in arrays}) > 1:
        return True
    signs = (np.sign(np.diff(np.nan_to_num(np.stack(floats)), axis=0)) for floats in floats_of(arrays))
    return any(steps.any() and (steps == steps[0]).all() for steps in signs)

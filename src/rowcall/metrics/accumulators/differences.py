"""How far apart two models' outputs are, row by row."""

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.task.labels import NO_CLASS, Label, as_matrix
from rowcall.metrics.task.predictions import row_text
from rowcall.metrics.task.reader import CheckedBatch
from rowcall.tensors import Array, listed
from rowcall.tensors.categorical import plain
from rowcall.tensors.json_values import is_nested, split_floats


class Differences:
    """`largest` is each row's largest absolute difference, or None if there are no scores to subtract."""

    def __init__(self, a: CheckedBatch, b: CheckedBatch, tolerance: float) -> None:
        self._pairs = _paired(a, b)
        self.largest: Array | None = None
        self.close = np.ones(a.rows, bool)
        for first, second in self._pairs:
            close, largest = compare_rows(first, second, tolerance)
            self.close &= close
            self.largest = largest if self.largest is None else np.maximum(self.largest, largest)

    def describe(self, row: int) -> tuple[Label, Label]:
        """The two values that are furthest apart in a row."""
        gaps = [_gaps(first[row], second[row])[0] for first, second in self._pairs]
        pair = int(np.argmax([gap.max(initial=0) for gap in gaps]))
        column = int(gaps[pair].argmax())
        first, second = (row_text(matrix[row, column : column + 1]) for matrix in self._pairs[pair])
        return first, second


def compare_rows(first: Array, second: Array, tolerance: float) -> tuple[Array, Array]:
    """For two matrices of one shape: which rows are close, and each row's largest difference."""
    gaps, sizes = _gaps(first, second)
    close = np.asarray((gaps <= tolerance * np.maximum(sizes, 1)).all(axis=1))
    return close, gaps.max(axis=1, initial=0)


def _gaps(first: Array, second: Array) -> tuple[Array, Array]:
    """Absolute differences, infinite where text or a NaN differs, and the sizes that they are relative to."""
    if first.dtype.kind not in "biuf" or second.dtype.kind not in "biuf":
        return _object_gaps(first.astype(object), second.astype(object))
    if first.dtype.kind in "iu" and first.dtype == second.dtype:
        # Doubles cannot tell large identifiers apart, and a tolerance must not grow with them.
        gaps = np.maximum(first, second).astype(np.uint64) - np.minimum(first, second).astype(np.uint64)
        return gaps.astype(np.float64), np.zeros(())
    first, second = first.astype(np.float64), second.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(first - second)
    if np.isfinite(gaps).all():
        return gaps, np.abs(first)
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps)), np.where(
        np.isfinite(first), abs(first), 0
    )


def _object_gaps(first: Array, second: Array) -> tuple[Array, Array]:
    gaps, sizes = np.where(first == second, 0, np.inf), np.zeros(first.shape)
    for place in map(tuple, np.argwhere(gaps)) if is_nested(first) else ():
        gaps[place], sizes[place] = _json_gap(first[place], second[place])
    return gaps, sizes


def _json_gap(first: object, second: object) -> tuple[float, float]:
    """For values that differ only in their floats, the float that is furthest off for its size."""
    (outline, ours), (other, theirs) = split_floats(first), split_floats(second)
    pairs = (pair for path in ours for pair in zip(ours[path], theirs[path], strict=True))
    if outline != other or not ours:
        return np.inf, 0
    return max(((abs(a - b), abs(a)) for a, b in pairs), key=lambda gap: gap[0] / max(gap[1], 1))


def _paired(a: CheckedBatch, b: CheckedBatch) -> list[tuple[Array, Array]]:
    """The pairs of matrices to compare."""
    if a.task.classifies and b.task.classifies:
        return _paired_scores(a, b)
    if a.task.regresses and b.task.regresses:
        names = [(a.task.value_output, b.task.value_output)]
    else:
        ours, theirs = ([n for n in side.outputs if side.task.options.output in (None, n)] for side in (a, b))
        if len(ours) == len(theirs) == 1:
            names = [(ours[0], theirs[0])]
        elif set(ours) == set(theirs):
            names = [(name, name) for name in ours]
        else:
            raise InvalidInput(
                f"expected outputs of the same names, got {listed(ours)} and {listed(theirs)}; "
                "choose a pair with ",
                Option("output"),
                " and ",
                Option("output_b"),
                ", or the shared ones with ",
                Option("outputs"),
            )
    pairs = [
        (as_matrix(plain(a.outputs)[ours]), as_matrix(plain(b.outputs)[theirs])) for ours, theirs in names
    ]
    for (ours_name, theirs_name), (first, second) in zip(names, pairs, strict=True):
        if first.shape != second.shape:
            raise InvalidInput(
                f"expected rows of one size in the outputs {ours_name!r} and {theirs_name!r}, "
                f"got {first.shape[1]} and {second.shape[1]} values; see ",
                Option("task"),
                ", ",
                Option("output"),
                " and ",
                Option("output_b"),
            )
    return pairs


def _paired_scores(a: CheckedBatch, b: CheckedBatch) -> list[tuple[Array, Array]]:
    """The scores of the same classes, in whatever order each model has them."""
    ours, theirs = a.task, b.task
    if not (ours.score_output and ours.classes and theirs.score_output and theirs.classes):
        return []
    first, second = as_matrix(a.outputs[ours.score_output]), as_matrix(b.outputs[theirs.score_output])
    if ours.classes.names == theirs.classes.names and ours.width == theirs.width:
        return [(first, second)]
    # A single score is the second class's, so its column is its class's number less 1.
    our_first, their_first = int(ours.width == 1), int(theirs.width == 1)
    codes = np.array([theirs.classes.code(name) for name in ours.classes.names[our_first:]])
    shared = np.flatnonzero((codes != NO_CLASS) & (codes >= their_first))
    return [(first[:, shared], second[:, codes[shared] - their_first])] if len(shared) else []

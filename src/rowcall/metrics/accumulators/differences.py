"""How far apart two models' outputs are, row by row."""

import numpy as np

from rowcall.checks.closeness import compare, users_tolerance
from rowcall.errors import InvalidInput, Option
from rowcall.metrics.task.labels import NO_CLASS, Label, as_matrix
from rowcall.metrics.task.predictions import row_text
from rowcall.metrics.task.reader import CheckedBatch
from rowcall.tensors import Array, listed
from rowcall.tensors.categorical import plain


class Differences:
    """`largest` is each row's largest absolute difference, or None if there are no scores to subtract."""

    def __init__(self, a: CheckedBatch, b: CheckedBatch, tolerance: float) -> None:
        self._pairs = _paired(a, b)
        self._gaps = [compare(first, second, users_tolerance(tolerance)) for first, second in self._pairs]
        self.largest: Array | None = None
        self.close = np.ones(a.rows, bool)
        for gaps in self._gaps:
            self.close &= gaps.close_rows
            self.largest = gaps.largest if self.largest is None else np.maximum(self.largest, gaps.largest)

    def describe(self, row: int) -> tuple[Label, Label]:
        """The two values that are furthest apart in a row."""
        pair = int(np.argmax([gaps.sizes[row].max(initial=0) for gaps in self._gaps]))
        column = int(self._gaps[pair].sizes[row].argmax())
        first, second = (row_text(matrix[row, column : column + 1]) for matrix in self._pairs[pair])
        return first, second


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

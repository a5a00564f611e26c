"""What the paired tests need to know about two models' answers to the same rows."""

from collections import Counter
from fractions import Fraction
from typing import Any

import numpy as np

from rowcall.metrics.accumulators.groups import Rows
from rowcall.metrics.accumulators.sums import ExactSum, square_terms, sums_by_index
from rowcall.metrics.task.labels import Label
from rowcall.tensors import Array

# Each step moves the halves of every run of bits apart, until each bit has a gap beside it.
_MASKS = {width: np.uint64((2**64 - 1) // (2**width + 1)) for width in (16, 8, 4, 2, 1)}
_SIGN = np.uint64(2**63)


class Coverage:
    """Whether the rows on which the models differ are as heavy as the others.

    By chance, none of a few heavy rows may differ. The light ones would then give too little variance.
    """

    def __init__(self) -> None:
        self._sums, self._heaviest = ExactSum(4), 0.0

    def add(self, differs: Array, weights: Array | None) -> None:
        if weights is not None:
            own = np.column_stack([weights > 0, weights * weights])
            self._sums.add(np.hstack([own, own * differs[:, None]]))
            self._heaviest = max(self._heaviest, float(weights.max()))

    def merge(self, other: "Coverage") -> None:
        self._sums.merge(other._sums)
        self._heaviest = max(self._heaviest, other._heaviest)

    @property
    def factor(self) -> Fraction:
        """Scales a variance as if they had the usual weights, or at most as if 4 of the heaviest differed."""
        rows, squares, differing, their_squares = self._sums.totals()
        if not their_squares:
            return Fraction(1)
        usual = min(squares * differing / rows, their_squares + 4 * Fraction(self._heaviest) ** 2)
        return max(usual / their_squares, Fraction(1))


class Changes:
    """The sum of each row's weighted change in a measure, and that of their squares."""

    def __init__(self) -> None:
        self.rows, self.sum, self.squares, self.coverage = 0, ExactSum(), ExactSum(), Coverage()

    def add(self, changes: Array, rows: Rows, weights: Array | None) -> None:
        changes, weights = changes[rows], None if weights is None else weights[rows]
        self.coverage.add(changes != 0, weights)
        changes = changes if weights is None else (changes * weights)[weights > 0]
        self.rows += len(changes)
        self.sum.add(changes)
        self.squares.add(square_terms(changes))

    def merge(self, other: "Changes") -> None:
        self.rows += other.rows
        self.sum.merge(other.sum)
        self.squares.merge(other.squares)
        self.coverage.merge(other.coverage)


class JointConfusion:
    """The weights of the rows, and their squares, by A's label and prediction and then by B's."""

    def __init__(self) -> None:
        self.weights: Counter[tuple[Label, ...]] = Counter()
        self.squares: Counter[tuple[Label, ...]] = Counter()
        self.coverage = Coverage()

    def add(self, views: tuple[Any, Any], rows: Rows, weights: Array | None) -> None:
        (a, b), weights = views, None if weights is None else weights[rows]
        self.coverage.add(a.correct[rows] != b.correct[rows], weights)
        codes = (a.truth[rows] * len(a.names) + a.predicted[rows]) * len(b.names) + b.predicted[rows]
        _, first, cells = np.unique(codes, return_index=True, return_inverse=True)
        names = [
            [v.names[code] for code in side[rows][first]] for v in views for side in (v.truth, v.predicted)
        ]
        for counter, power in ((self.weights, 1), (self.squares, 2)):
            sums: Any = (
                np.bincount(cells).tolist()
                if weights is None
                else sums_by_index(cells, weights**power, len(first))
            )
            counter.update(dict(zip(zip(*names, strict=True), sums, strict=True)))

    def merge(self, other: "JointConfusion") -> None:
        self.weights.update(other.weights)
        self.squares.update(other.squares)
        self.coverage.merge(other.coverage)


def spread_out(keys: Array) -> Array:
    """The upper half of each key, with a gap beside each bit."""
    half = (keys.view(np.uint64) ^ _SIGN) >> 32
    for width, mask in _MASKS.items():
        half |= half << width
        half &= mask
    return half


def interleaved(a: Array, b: Array) -> Array:
    """One key from two that are `spread_out`, with their bits in turn. A `Curve` then bins both alike."""
    return np.asarray((a << 1 | b).view(np.int64))


def apart(keys: Array) -> list[Array]:
    """For each of the two models, integers in the order of its part of the interleaved keys."""
    return [keys.view(np.uint64) & (_MASKS[1] << shift) for shift in (1, 0)]

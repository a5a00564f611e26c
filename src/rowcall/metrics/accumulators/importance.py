"""Each column's mean absolute contribution."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from rowcall.metrics.accumulators.sums import ExactSum
from rowcall.tensors import Array


class Importance:
    def __init__(self, columns: Sequence[str], scale: str) -> None:
        self._columns, self.scale, self._sums = columns, scale, ExactSum(len(columns))

    def add(self, contributions: Array, weights: Array | None) -> None:
        self._sums.add(np.abs(contributions) * (1 if weights is None else weights[:, None]))

    def merge(self, other: "Importance") -> None:
        self._sums.merge(other._sums)

    def means(self, weight: int | Fraction) -> dict[str, float]:
        """By column, the largest first. `weight` is that of all the rows."""
        means = zip(self._columns, (float(total / weight) for total in self._sums.totals()), strict=True)
        return dict(sorted(means, key=lambda pair: -pair[1]))

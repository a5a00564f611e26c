"""Sums of floats with no rounding, so that the order of the terms cannot matter."""

import math
from fractions import Fraction

import numpy as np

from rowcall.tensors import Array

_LOWEST_BIT = -1074  # Every finite double is a whole multiple of 2**-1074.
_FEW_COLUMNS = 64


class ExactSum:
    """One sum for each of `width` columns."""

    def __init__(self, width: int = 1) -> None:
        self._units = [0] * width
        # Infinities and NaN add up to the same in any order, so a float can hold them.
        self._not_finite = np.zeros(width)
        # Adding has a fixed cost of many NumPy calls, so small arrays are buffered first.
        self._pending: list[Array] = []
        self._pending_size = 0

    def add(self, values: Array) -> None:
        width = len(self._units)
        if values.dtype.kind == "b" and width == 1:
            self._units[0] += int(np.count_nonzero(values)) << -_LOWEST_BIT
            return
        self._pending.append(values.reshape(-1, width).astype(np.float64))
        self._pending_size += values.size + 100
        if self._pending_size > 4000:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        rest = np.ascontiguousarray(np.concatenate(self._pending).T)
        self._pending, self._pending_size = [], 0
        # Each pass takes the leading bits of every term as integers, so few that an int64 holds their sum.
        bits = 63 - rest.shape[1].bit_length()
        with np.errstate(under="ignore", invalid="ignore"):
            while largest := float(np.abs(rest).max(initial=0)):
                if not math.isfinite(largest):
                    finite = np.isfinite(rest)
                    self._not_finite += np.where(finite, 0, rest).sum(axis=1)
                    rest = np.where(finite, rest, 0)
                    continue
                exponent = max(math.frexp(largest)[1] - bits, _LOWEST_BIT)
                unit = math.ldexp(1, exponent)
                leading = np.trunc(rest / unit)
                for column, units in enumerate(leading.astype(np.int64).sum(axis=1).tolist()):
                    self._units[column] += units << (exponent - _LOWEST_BIT)
                rest = rest - leading * unit

    def merge(self, other: "ExactSum") -> None:
        self._units = [a + b for a, b in zip(self._units, other._units, strict=True)]
        with np.errstate(invalid="ignore"):
            self._not_finite += other._not_finite
        for values in other._pending:
            self.add(values)

    def totals(self) -> list[Fraction]:
        """The sum of each column's finite terms."""
        self._flush()
        return [Fraction(units, 1 << -_LOWEST_BIT) for units in self._units]

    def mean(self, rows: int) -> float:
        """The mean of all the columns, rounded once."""
        self._flush()
        if self._not_finite.any():
            return float(sum(self._not_finite.tolist()))
        return float(sum(self.totals()) / (rows * len(self._units)))


def square_terms(values: Array) -> Array:
    """Three terms along a new axis 1 that add up to each value's square, with no rounding."""
    # Halves of 26 bits or fewer multiply exactly (Veltkamp's split).
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    low = values - high
    return np.stack([high * high, 2 * high * low, low * low], axis=1)


def for_row_work(matrix: Array) -> Array:
    """`matrix` in the memory order in which NumPy reduces its rows fastest."""
    return np.asarray(matrix, order="F" if matrix.shape[1] <= _FEW_COLUMNS else "C")


def row_sums(matrix: Array) -> Array:
    """Each row's sum, with the same bits in any batch. `sum(axis=1)` rounds by memory order."""
    sums: Array
    if matrix.shape[1] > _FEW_COLUMNS:
        sums = np.ascontiguousarray(matrix, dtype=np.float64).sum(axis=1)
    else:
        sums = np.zeros(len(matrix))
        for column in matrix.T:
            sums += column
    return sums

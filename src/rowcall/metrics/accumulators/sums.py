"""Sums of floats with no rounding, so that the order of the terms cannot matter."""

import math
from fractions import Fraction

import numpy as np

from rowcall.tensors import Array

_LOWEST_BIT = -1074  # Every finite double is a whole multiple of 2**-1074.
_FEW_COLUMNS = 64
LIMB_BITS = 30  # An int64 holds the sum of 8 billion such limbs.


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
        if values.dtype.kind == "b":
            counts = (
                values.reshape(-1, width).sum(axis=0).tolist() if width > 1 else [np.count_nonzero(values)]
            )
            self._units = [a + (int(b) << -_LOWEST_BIT) for a, b in zip(self._units, counts, strict=True)]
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
                leading, exponent, rest = _leading_bits(rest, largest, bits)
                for column, units in enumerate(leading.astype(np.int64).sum(axis=1).tolist()):
                    self._units[column] += units << (exponent - _LOWEST_BIT)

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

    def mean(self, rows: int | Fraction) -> float:
        """The mean of all the columns, rounded once."""
        self._flush()
        if self._not_finite.any():
            return float(sum(self._not_finite.tolist()))
        return float(sum(self.totals()) / (rows * len(self._units)))


def _halves(values: Array) -> tuple[Array, Array]:
    """Halves of 26 bits or fewer, which multiply exactly (Veltkamp's split)."""
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def square_terms(values: Array) -> Array:
    """Three terms along a new axis 1 that add up to each value's square, with no rounding."""
    high, low = _halves(values)
    return np.stack([high * high, 2 * high * low, low * low], axis=1)


def product_terms(first: Array, second: Array) -> Array:
    """As `square_terms`, with four terms for each product."""
    return np.stack([a * b for a in _halves(first) for b in _halves(second)], axis=1)


def top_limb(values: Array) -> int:
    """The limb that holds the highest bit of some values from 0 up. Limb 0 starts at the units."""
    return (math.frexp(float(values.max()) or math.ulp(0))[1] - 1) // LIMB_BITS


def to_limbs(values: Array, top: int, count: int) -> Array:
    """The bits of values from 0 up as `count` rows of integers, from the limb `top` down."""
    rest, limbs = np.ldexp(values, -top * LIMB_BITS), np.empty((count, len(values)), np.int64)
    for limb in limbs:
        limb[:] = rest
        rest = (rest - limb) * 2.0**LIMB_BITS
    return limbs


def from_limbs(limbs: Array) -> Array:
    """Sums of limbs as doubles, in units of the top limb."""
    return np.asarray(sum(limb * 2.0 ** (-LIMB_BITS * place) for place, limb in enumerate(limbs)))


def sums_by_index(indices: Array, values: Array, size: int) -> list[Fraction]:
    """For each index below `size`, the exact sum of its values, which are finite."""
    bits, units, rest = 53 - len(values).bit_length(), [0] * size, values
    with np.errstate(under="ignore"):
        while largest := float(np.abs(rest).max(initial=0)):
            leading, exponent, rest = _leading_bits(rest, largest, bits)
            sums = np.bincount(indices, leading, size).tolist()
            units = [a + (int(b) << (exponent - _LOWEST_BIT)) for a, b in zip(units, sums, strict=True)]
    return [Fraction(each, 1 << -_LOWEST_BIT) for each in units]


def _leading_bits(values: Array, largest: float, bits: int) -> tuple[Array, int, Array]:
    """Whole numbers of that many bits, the exponent of their unit, and what they leave of the values."""
    exponent = max(math.frexp(largest)[1] - bits, _LOWEST_BIT)
    unit = math.ldexp(1, exponent)
    leading = np.trunc(values / unit)
    return leading, exponent, values - leading * unit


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

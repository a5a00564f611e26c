"""A sample of a regressor's labels and predictions, for its plots."""

import numpy as np

from rowcall.tensors import Array

MOST_POINTS = 2_000


class Points:
    """Keeps the distinct rows whose values have the lowest hashes, so every sharding keeps the same ones."""

    def __init__(self) -> None:
        self._kept: list[Array] = []  # at most one matrix: each row's hash, then the bits of its values

    def add(self, matrix: Array, rows: Array | slice, weights: Array | None) -> None:
        matrix = matrix[rows] if weights is None else matrix[rows][weights[rows] > 0]
        bits, hashes = np.ascontiguousarray(matrix).view(np.uint64), np.zeros(len(matrix), np.uint64)
        for column in [*bits.T, 0]:  # the last round mixes the last column again
            hashes = (hashes ^ column) * np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> 32
        hashed = np.column_stack([hashes, bits])
        is_full = self._kept and len(self._kept[0]) == MOST_POINTS
        self._keep([hashed[hashes <= self._kept[0][-1, 0]] if is_full else hashed])

    def merge(self, other: "Points") -> None:
        self._keep(other._kept)

    def _keep(self, matrices: list[Array]) -> None:
        self._kept = [np.unique(np.concatenate([*self._kept, *matrices]), axis=0)[:MOST_POINTS]]

    @property
    def values(self) -> Array:
        return self._kept[0][:, 1:].view(np.float64)

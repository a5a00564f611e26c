"""ROC and precision-recall curves, from counts of rows at each score."""

import numpy as np

from rowcall.metrics.accumulators.sums import LIMB_BITS, from_limbs, to_limbs, top_limb
from rowcall.tensors import Array

_MAGNITUDE = np.int64(2**63 - 1)
_WEIGHT_LIMBS = 4  # at least 90 bits below the largest weight's first


def exact_limit(curves: int) -> int:
    """How many distinct scores each of a model's curves keeps apart."""
    return max(1_000_000 // curves, 1_000)


def score_keys(scores: Array) -> Array:
    """Integers that order and tie as the doubles do."""
    bits = np.ascontiguousarray(scores).view(np.int64)
    return _signed(bits & _MAGNITUDE, bits >> 63)


def probability_keys(probabilities: Array) -> Array:
    """As `score_keys`, but as fine near 1 as near 0, so that confident rows stay apart when binned."""
    from_half = score_keys(np.minimum(probabilities, 1 - probabilities)) - np.float64(0.5).view(np.int64)
    return _signed(from_half, -(probabilities > 0.5).astype(np.int64))


def _signed(values: Array, signs: Array) -> Array:
    """Negated where `signs` is -1, and not where it is 0. `np.where` is slow for random signs."""
    return np.asarray((values ^ signs) - signs)


class Curve:
    """Counts of negative and positive rows for each key.

    Past `limit` distinct keys, the keys lose the fewest low bits that bring them within it. That number
    only grows with more rows and is a function of the set of keys, so every sharding ends in the same bins.
    Weights are counted as integer limbs, of which the highest few are kept. That too ignores sharding.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._shift = 0
        # A run is keys in order, their counts by limb as [negatives, positives], how many bits the keys
        # lost, and the top limb.
        self._runs: list[tuple[Array, Array, int, int]] = []
        self._unsorted: list[tuple[Array, ...]] = []
        self._pending = 0
        self._squares: Curve | None = None  # the same bins, with the squares of the weights

    def add(self, keys: Array, positive: Array, weights: Array | None = None) -> None:
        if weights is not None:
            self._squares = self._squares or Curve(self._limit)
            self._squares._add(keys, positive, weights * weights)
        self._add(keys, positive, *[] if weights is None else [weights])

    def _add(self, *columns: Array) -> None:
        self._unsorted.append(columns)
        self._count_pending(len(columns[0]))

    def merge(self, other: "Curve") -> None:
        if other._squares:
            self._squares = self._squares or Curve(self._limit)
            self._squares.merge(other._squares)
        # Sharing is safe: no array is changed once it is stored.
        self._unsorted += other._unsorted
        self._runs += other._runs
        self._shift = max(self._shift, other._shift)
        self._count_pending(other._pending + sum(len(run[0]) for run in other._runs))

    def _count_pending(self, entries: int) -> None:
        # An array's own overhead counts too, or batches of one row would pile up.
        self._pending += entries + 16
        if self._pending > self._limit:
            self._compact()

    def _compact(self) -> Array:
        """Fold everything into one run, and return its counts."""
        if self._unsorted:
            keys, positive, *weights = map(np.concatenate, zip(*self._unsorted, strict=True))
            top = top_limb(weights[0]) if weights else 0
            for side, chosen in enumerate((~positive, positive)):
                if weights:
                    values, times = (
                        keys[chosen] >> self._shift,
                        to_limbs(weights[0][chosen], top, _WEIGHT_LIMBS),
                    )
                else:
                    values, times = np.unique(keys[chosen] >> self._shift, return_counts=True)
                counts = np.zeros((_WEIGHT_LIMBS if weights else 1, 2, len(values)), np.int64)
                counts[:, side] = times
                self._runs.append((values, counts, self._shift, top))
        if len(self._runs) > 1:
            keys = np.concatenate([keys >> (self._shift - shift) for keys, _, shift, _ in self._runs])
            order = np.argsort(keys, kind="stable")
            keys = keys[order]
            if np.count_nonzero(changes := (keys[1:] ^ keys[:-1]).view(np.uint64)) >= self._limit:
                # Neighbours stay apart while the highest bit in which they differ is kept.
                lost = int(np.partition(changes, -self._limit)[-self._limit]).bit_length()
                keys >>= lost
                self._shift += lost
            ends = np.flatnonzero(np.append(keys[1:] != keys[:-1], True))
            top = max(run[3] for run in self._runs)
            counts = np.concatenate([_lowered(c, top - own) for _, c, _, own in self._runs], axis=2)
            # Most keys occur once, and `np.add.reduceat` is slow over so many short stretches.
            counts = counts.take(order, axis=2).cumsum(axis=2).take(ends, axis=2)
            self._runs = [(keys[ends], np.diff(counts, prepend=0), self._shift, top)]
        self._unsorted, self._pending = [], 0
        return self._runs[0][1]

    def _steps(self) -> tuple[Array, Array, Array, Array]:
        """From the highest score down: negatives, positives, and the running totals of each."""
        counts = from_limbs(self._compact())[:, ::-1]
        negatives, positives = counts.compress(counts.any(axis=0), axis=1)
        return negatives, positives, negatives.cumsum(), positives.cumsum()

    def bins(self) -> tuple[Array, Array, Array]:
        """From the highest key down: each bin's lowest key, its rows' weights by side, and their squares."""
        counts = squares = from_limbs(self._compact())
        keys, _, shift, top = self._runs[0]
        if self._squares:
            squares = from_limbs(self._squares._compact())
            squares = np.ldexp(squares, (self._squares._runs[0][3] - 2 * top) * LIMB_BITS)
        return keys[::-1] << shift, counts[:, ::-1], squares[:, ::-1]

    def from_keys_up(self, keys: Array) -> Array:
        """The weight of the negative and of the positive rows that reach each key."""
        own, counts, _ = self.bins()
        reached = len(own) - own[::-1].searchsorted(keys >> self._shift << self._shift)
        return np.pad(counts.cumsum(axis=1), [(0, 0), (1, 0)])[:, reached]

    @property
    def has_both_sides(self) -> bool:
        return bool(self._compact().any(axis=2).any(axis=0).all())

    def roc_auc(self) -> tuple[float, float]:
        """The area, in which a tie counts half, and the most that binning can have moved it."""
        negatives, positives, false, true = self._steps()
        pairs = false[-1] * true[-1]
        area = (negatives * (true - positives / 2)).sum() / pairs
        return float(area), float((negatives * positives).sum() / 2 / pairs) if self._shift else 0.0

    def average_precision(self) -> tuple[float, float]:
        """The value, in which tied rows are taken at once, and the most that binning can have moved it."""
        negatives, positives, false, true = self._steps()

        def average(hits: Array, misses: Array) -> float:
            return float((positives * hits / np.where(hits, hits + misses, 1)).sum() / true[-1])

        value = average(true, false)
        if not self._shift:
            return value, 0.0
        least = len(self._compact()) == 1  # what one row weighs at least
        best, worst = average(true, false - negatives), average(true - positives + least, false)
        return value, max(best - value, value - worst)

    def outline(self, points: int = 400) -> tuple[Array, Array, Array]:
        """False positive rate, recall and precision at enough thresholds to draw the curves."""
        _, _, false, true = self._steps()
        fall_out, recall = false / false[-1], true / true[-1]
        reached = np.searchsorted(fall_out + recall, np.linspace(0, 2, points))
        kept = np.unique(np.concatenate([reached, np.maximum(reached - 1, 0)]))
        return fall_out[kept], recall[kept], (true / (true + false))[kept]


def _lowered(counts: Array, limbs: int) -> Array:
    """The counts under a top limb that is so much higher."""
    return np.concatenate([np.zeros_like(counts[:limbs]), counts[:-limbs]]) if limbs else counts

"""The best rows of each query, from rows that come in any order."""

from typing import NamedTuple

import numpy as np

from rowcall.errors import BadData, Option
from rowcall.metrics.accumulators.curves import score_keys
from rowcall.metrics.accumulators.sums import from_limbs, to_limbs
from rowcall.metrics.task.labels import Label, distinct, group_name
from rowcall.tensors import Array
from rowcall.text import quoted

# Grades are added as integers: one limb for the whole part, and two for the fraction.
_GRADE_LIMBS = 3
_LEAST_PENDING = 50_000


class QueryRows(NamedTuple):
    """A batch as `Queries` takes it. `keys` order the rows as their scores do."""

    queries: Array
    keys: Array
    grades: Array


class _Blocks(NamedTuple):
    """Rows of one query with one key are a block. `sums` has a row of totals for each; the first counts."""

    query: Array
    key: Array
    sums: Array

    @property
    def ahead(self) -> Array:
        """The number of its query's rows before each block."""
        before = self.sums[:, 0].cumsum() - self.sums[:, 0]
        return np.asarray(before - before[self.query.searchsorted(self.query)])


def _best(parts: list[_Blocks], k: int) -> _Blocks:
    """The blocks that reach into each query's first k places, by query and from the highest key down."""
    query, key, sums = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((-key, query))
    query, key = query[order], key[order]
    starts = np.flatnonzero(np.append(True, (query[1:] != query[:-1]) | (key[1:] != key[:-1])))
    blocks = _Blocks(query[starts], key[starts], np.add.reduceat(sums[order], starts))
    kept = blocks.ahead < k
    return _Blocks(*(column[kept] for column in blocks))


class Queries:
    """Keeps k blocks of each query by score, and k by grade. A block that falls out can never come back.

    Rows that tie are never put in an order: each value is the mean over all their orders.
    """

    def __init__(self, k: int) -> None:
        self.k = k
        self._codes: dict[Label | None, int] = {}
        # By score: rows, relevant rows and grades. By grade: rows. By weight: rows and relevant rows.
        self._parts: tuple[list[_Blocks], ...] = ([], [], [])
        self._pending = 0

    def add(self, batch: QueryRows, rows: Array | slice, weights: Array | None) -> None:
        names, indices = distinct(batch.queries[rows])
        query, grades = self._encoded(list(map(group_name, names)))[indices], batch.grades[rows]
        sums = np.column_stack([np.ones_like(query), grades > 0, to_limbs(grades, 0, _GRADE_LIMBS).T])
        weighed = np.ones(len(query)) if weights is None else weights[rows]
        blocks = (
            (batch.keys[rows], sums),
            (score_keys(grades), sums[:, :1]),
            (score_keys(weighed), sums[:, :2]),
        )
        for parts, (keys, totals) in zip(self._parts, blocks, strict=True):
            parts.append(_Blocks(query, keys, totals))
        self._count_pending(len(query))

    def merge(self, other: "Queries") -> None:
        codes = self._encoded(list(other._codes))
        for ours, theirs in zip(self._parts, other._parts, strict=True):
            ours += [blocks._replace(query=codes[blocks.query]) for blocks in theirs]
        self._count_pending(sum(len(blocks.query) for blocks in other._parts[0]))

    def __getstate__(self) -> dict[str, object]:
        self._compact()
        return vars(self)

    def _encoded(self, names: list[Label | None]) -> Array:
        return np.array([self._codes.setdefault(name, len(self._codes)) for name in names], np.int64)

    def _count_pending(self, entries: int) -> None:
        self._pending += entries + 16  # an array's own overhead
        if self._pending > max(len(self._parts[0][0].query), min(_LEAST_PENDING, 50 * len(self._codes))):
            self._compact()

    def _compact(self) -> list[_Blocks]:
        if self._pending:
            limits = self.k, self.k, np.iinfo(np.int64).max
            self._parts = tuple([_best(parts, k)] for parts, k in zip(self._parts, limits, strict=True))
            self._pending = 0
        compacted = [parts[0] for parts in self._parts]
        if len(query := compacted[2].query) > len(self._codes):
            name = self.names[query[np.argmax(query[1:] == query[:-1])]]
            problem = f": expected one weight for all the rows of a query, got several in {quoted(name)}"
            raise BadData(Option("weight"), problem)
        return compacted

    @property
    def names(self) -> list[Label | None]:
        """The queries, in the order of every array of values."""
        return list(self._codes)

    @property
    def weights(self) -> Array:
        return self._compact()[2].key.view(np.float64)

    @property
    def relevant(self) -> Array:
        """How many of each query's rows have a grade above 0."""
        return self._compact()[2].sums[:, 1]

    def recall(self) -> Array:
        blocks = self._compact()[0]
        rows, relevant = blocks.sums[:, :2].T
        found = relevant * (np.minimum(rows, self.k - blocks.ahead) / rows)
        return np.asarray(np.bincount(blocks.query, found) / np.maximum(self.relevant, 1))

    def ndcg(self) -> Array:
        ranked, ideal, _ = self._compact()
        gained = self._discounted(ranked, from_limbs(ranked.sums[:, 2:].T) / ranked.sums[:, 0])
        most = self._discounted(ideal, from_limbs(to_limbs(ideal.key.view(np.float64), 0, _GRADE_LIMBS)))
        return np.minimum(gained / np.where(most, most, 1), 1)

    def _discounted(self, blocks: _Blocks, gains: Array) -> Array:
        """Each query's DCG, from the mean gain of each block's rows."""
        ahead = blocks.ahead
        ends = np.minimum(ahead + blocks.sums[:, 0], self.k)
        running = np.append(0, np.cumsum(1 / np.log2(np.arange(ends.max()) + 2)))
        return np.bincount(blocks.query, gains * (running[ends] - running[ahead]))

    def mrr(self) -> Array:
        blocks, values = self._compact()[0], np.zeros(len(self._codes))
        hits = np.flatnonzero(blocks.sums[:, 1])
        first = hits[np.unique(blocks.query[hits], return_index=True)[1]]
        query, place, (left, relevant) = (
            blocks.query[first],
            blocks.ahead[first] + 1,
            blocks.sums[first, :2].T,
        )
        unseen = np.ones(len(query))  # the chance that no relevant row came before this place
        while len(query):
            values[query] += unseen * relevant / left / place
            state = query, place + 1, left - 1, relevant, unseen * (1 - relevant / left)
            going = (left > relevant) & (place < self.k)
            query, place, left, relevant, unseen = (column[going] for column in state)
        return values

"""The state behind the metrics: counts and exact sums, which merge in any order."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.metrics.accumulators.curves import Curve, exact_limit
from rowcall.metrics.accumulators.groups import Rows
from rowcall.metrics.accumulators.points import Points
from rowcall.metrics.accumulators.queries import Queries, QueryRows
from rowcall.metrics.accumulators.sums import ExactSum, product_terms, row_sums, sums_by_index
from rowcall.metrics.options import Metric, RowLoss
from rowcall.metrics.task.labels import Label
from rowcall.metrics.task.reader import CheckedBatch
from rowcall.tensors import Array, shape_text, take_rows
from rowcall.tensors.categorical import plain

# Stands in place of an interpretation for a user's metric, which gets the outputs unchanged.
USER_METRIC = "user"
LISTED_ROWS = 20


class TallyKey(NamedTuple):
    """Names a tally. Metrics that need the same one share it."""

    interpretation: str
    measure: str
    k: int = 0


class Weights:
    """The weights of some rows."""

    def __init__(self) -> None:
        self._sum, self._squares = ExactSum(), ExactSum()

    def add(self, weights: Array) -> None:
        self._sum.add(weights)
        self._squares.add(weights * weights)

    def merge(self, other: "Weights") -> None:
        self._sum.merge(other._sum)
        self._squares.merge(other._squares)

    @property
    def total(self) -> Fraction:
        return self._sum.totals()[0]

    @property
    def effective_rows(self) -> float:
        """Kish's effective sample size."""
        return float(self.total**2 / (self._squares.totals()[0] or 1))


class Total:
    """A measure's sum, and for its interval that of the squares of the rows' means.

    With `cancels`, the sum is subtracted from another one like it, so even a product must not be rounded.
    """

    def __init__(self, width: int, cancels: bool = False) -> None:
        self.sum, self.squares = ExactSum(width), ExactSum()
        self._cancels = cancels
        # With weights: the sums of 1, of the rows' means and of their squares, each times the squared weight.
        self._moments = ExactSum(3)

    def add(self, values: Array, rows: Rows, weights: Array | None) -> None:
        values, weights = values[rows], None if weights is None else weights[rows]
        self.sum.add(_weighted(values, weights, self._cancels))
        # The interval of a share of rows with no weights follows from the share alone.
        if self._cancels or (values.dtype.kind == "b" and (weights is None or values.ndim > 1)):
            return
        matrix = values.reshape(len(values), -1)
        means = row_sums(matrix) / matrix.shape[1]
        with np.errstate(over="ignore"):
            self.squares.add(_weighted(means**2, weights))
            if weights is not None:
                self._moments.add(_weighted(np.vander(means, 3, increasing=True), weights * weights))

    def merge(self, other: "Total") -> None:
        self.sum.merge(other.sum)
        self.squares.merge(other.squares)
        self._moments.merge(other._moments)

    def variance_of_heavy_rows(self, mean: float) -> float:
        """The variance around `mean` if each row counts by its squared weight, or 0 without weights.

        The error of a weighted mean follows this one. It is the larger where the heavy rows vary most.
        """
        squares, first, second = self._moments.totals()
        return float(second / squares) - 2 * mean * float(first / squares) + mean * mean if squares else 0.0


def _weighted(values: Array, weights: Array | None, exactly: bool = False) -> Array:
    if weights is None:
        return values
    weights = weights.reshape(-1, *[1] * (values.ndim - 1))
    # A row of no weight adds nothing, even if its loss is infinite.
    return product_terms(values, weights) if exactly else np.where(weights, values, 0) * weights


class ConfusionCounts:
    """How many rows have each (label, prediction), or what they weigh."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[Label, Label]] = Counter()
        #: The sums of the squared weights. Empty without weights.
        self.squares: Counter[tuple[Label, Label]] = Counter()

    def add(self, view: Any, rows: Rows, weights: Array | None) -> None:
        names, size = view.names, len(view.names)
        pairs = view.truth[rows] * size + view.predicted[rows]
        cells, times = np.unique(pairs, return_counts=True)
        keys = [(names[cell // size], names[cell % size]) for cell in cells.tolist()]
        if weights is None:
            self.counts.update(dict(zip(keys, times.tolist(), strict=True)))
            return
        indices = cells.searchsorted(pairs)
        for counter, power in ((self.counts, 1), (self.squares, 2)):
            sums: Any = sums_by_index(indices, weights[rows] ** power, len(cells))
            counter.update(dict(zip(keys, sums, strict=True)))

    def merge(self, other: "ConfusionCounts") -> None:
        self.counts.update(other.counts)
        self.squares.update(other.squares)


class Bins:
    """For each range of probabilities: its rows' weight, and the sums of their measures."""

    def __init__(self) -> None:
        self._sums: Any = 0

    def add(self, binned: tuple[int, Array, list[Array]], rows: Rows, weights: Array | None) -> None:
        size, bins = binned[0], binned[1][rows]
        weights = np.ones(len(bins)) if weights is None else weights[rows]
        columns = [weights, *(measure[rows] * weights for measure in binned[2])]
        self._sums = self._sums + np.array([sums_by_index(bins, c, size) for c in columns], object)

    def merge(self, other: "Bins") -> None:
        self._sums = self._sums + other._sums

    def totals(self) -> list[list[Fraction]]:
        return list(self._sums.T.tolist())


class Curves:
    """A curve for each class that is ranked against the rest."""

    def __init__(self, codes: list[int]) -> None:
        self.by_code = {code: Curve(exact_limit(len(codes))) for code in codes}

    def add(self, rankings: dict[int, tuple[Array, Array]], rows: Rows, weights: Array | None) -> None:
        weights = None if weights is None else weights[rows]
        for code, (keys, positive) in rankings.items():
            self.by_code[code].add(keys[rows], positive[rows], weights)

    def merge(self, other: "Curves") -> None:
        for code, curve in self.by_code.items():
            curve.merge(other.by_code[code])


class UserMetric:
    """A copy of a user's `Metric`."""

    def __init__(self, name: str, metric: Metric) -> None:
        self._name, self._metric = name, copy.deepcopy(metric)

    def add(self, batch: CheckedBatch, rows: Rows, weights: Array | None) -> None:
        assert batch.labels is not None
        weighed = {} if weights is None else {"weights": weights[rows]}
        with _naming_metric(self._name):
            self._metric.update(
                plain(take_rows(batch.outputs, rows)), np.asanyarray(batch.labels[rows]), **weighed
            )

    def merge(self, other: "UserMetric") -> None:
        merge: Any = self._metric.merge
        with _naming_metric(self._name):
            merged = merge(other._metric)
        # A user's merge may return a new object. Ignoring that would silently lose rows.
        if isinstance(merged, type(self._metric)) and merged is not self._metric:
            self._metric = copy.deepcopy(merged)

    def result(self) -> Any:
        with _naming_metric(self._name):
            return self._metric.result()


@contextmanager
def _naming_metric(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InvalidInput(f"the metric {name!r} raised {type(error).__name__}: {error}") from error


def feed(
    key: TallyKey, batch: CheckedBatch, own: Mapping[str, Metric | RowLoss], queries: Array | None
) -> tuple[Any, Any]:
    """A function that makes an empty tally for `key`, and what that tally takes from all of the batch."""
    if key.interpretation == USER_METRIC:
        metric = own[key.measure]
        if isinstance(metric, Metric):
            return lambda: UserMetric(key.measure, metric), batch
        assert batch.labels is not None
        with _naming_metric(key.measure):
            losses = np.asarray(metric(plain(batch.outputs), np.asanyarray(batch.labels)), np.float64)
        if losses.shape not in ((batch.rows,), (batch.rows, 1)):
            raise InvalidInput(
                f"the metric {key.measure!r}: expected one loss for each of {batch.rows} rows, "
                f"got shape {shape_text(losses.shape)}"
            )
        return lambda: Total(1), losses
    if key.measure == "queries":
        assert queries is not None
        return lambda: Queries(key.k), QueryRows(queries, *batch.ranked(key.interpretation))
    view = batch.view(key.interpretation)
    if key.measure in ("calibration", "thresholds"):
        return Bins, view.binned(key.measure)
    if key.measure == "pairs":
        return ConfusionCounts, view
    if key.measure == "curves":
        codes = batch.task.curve_codes
        return lambda: Curves(codes), {code: view.ranking(code) for code in codes}
    values = view.measure(key.measure, key.k)
    if key.measure == "points":
        return Points, values
    width = values.shape[-1] if values.ndim > 1 else 1
    return lambda: Total(width, cancels=key.measure.startswith("target")), values


class Tallies:
    """All the tallies of one set of rows."""

    def __init__(self) -> None:
        self.rows = 0
        self.weights = Weights()
        self.by_key: dict[Any, Any] = {}

    def add(
        self, feeds: Mapping[TallyKey, tuple[Any, Any]], rows: Rows, count: int, weights: Array | None
    ) -> None:
        self.rows += count
        self.weights.add(np.ones(count, bool) if weights is None else weights[rows])
        # Drop the tallies of any interpretation that has been ruled out.
        self.by_key = {key: self.by_key.get(key) or make() for key, (make, _) in feeds.items()}
        for key, (_, values) in feeds.items():
            self.by_key[key].add(values, rows, weights)

    def merge(self, other: "Tallies") -> None:
        if not self.rows:
            self.by_key = copy.deepcopy(other.by_key)
        elif other.rows:
            self.by_key = {key: tally for key, tally in self.by_key.items() if key in other.by_key}
            for key, tally in self.by_key.items():
                tally.merge(other.by_key[key])
        self.rows += other.rows
        self.weights.merge(other.weights)


class Extreme(NamedTuple):
    """A listed row: how bad it is, where it is, and the two things that differ."""

    size: float
    source: str
    row: int
    first: Label
    second: Label
    #: In a comparison: the row's label, each model's probability, and whether B "fixed" or "broke" the row.
    label: Label | None = None
    first_score: float | None = None
    second_score: float | None = None
    outcome: str | None = None


class Picture(NamedTuple):
    """A small image as a data URI."""

    uri: str


class RowValues(NamedTuple):
    """What a row holds in some columns, how many `more` it has, and its `file` if it is a whole one."""

    columns: Mapping[str, str | Picture]
    more: int = 0
    file: str | None = None
    reasons: str = ""


ValuesByNumber = Callable[[int], RowValues]


class WorstRows:
    """The rows with the largest `size` above 0. Ties go by file and row, so arrival order does not matter."""

    def __init__(self, most: int = LISTED_ROWS) -> None:
        self._most = most
        self._rows: list[Extreme] = []
        self.values: dict[Extreme, RowValues] = {}

    def add(
        self, sizes: Array, source: str, positions: Array, describe: Any, values: ValuesByNumber | None = None
    ) -> None:
        """`values` gives what the row with a number holds. It is asked only about rows that are listed."""
        floor = self._rows[-1].size if len(self._rows) == self._most else 0
        rows = np.flatnonzero((sizes >= floor) & (sizes > 0))
        rows = rows[np.lexsort((positions[rows], -sizes[rows]))[: self._most]]
        new = [Extreme(float(sizes[i]), source, int(positions[i]), *describe(i)) for i in rows]
        if new:
            self._keep(new)
        if values:
            self.values |= {row: values(row.row) for row in new if row in self._rows}

    def merge(self, other: "WorstRows") -> None:
        self.values |= other.values
        self._keep(other._rows)

    def _keep(self, rows: list[Extreme]) -> None:
        self._rows = sorted(self._rows + rows, key=lambda r: (-r.size, r.source, r.row, str(r[3:])))[
            : self._most
        ]
        self.values = {row: self.values[row] for row in self._rows if row in self.values}

    def listed(self) -> list[Extreme]:
        """A row that was fed twice, as in a balanced mix, is listed once."""
        return list(dict.fromkeys(self._rows))

"""The state behind the metrics: counts and exact sums, which merge in any order."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.metrics.accumulators.curves import Curve, exact_limit
from rowcall.metrics.accumulators.sums import ExactSum
from rowcall.metrics.options import Metric, RowLoss
from rowcall.metrics.task.labels import Label
from rowcall.metrics.task.reader import CheckedBatch
from rowcall.metrics.task.task import VALUES
from rowcall.tensors import Array, shape_text, take_rows

Rows = Array | slice
# Stands in place of an interpretation for a user's metric, which gets the outputs unchanged.
USER_METRIC = "user"
LISTED_ROWS = 20


class TallyKey(NamedTuple):
    """Names a tally. Metrics that need the same one share it."""

    interpretation: str
    measure: str
    k: int = 0


class Total:
    def __init__(self, width: int) -> None:
        self.sum = ExactSum(width)

    def add(self, values: Array, rows: Rows) -> None:
        self.sum.add(values[rows])

    def merge(self, other: "Total") -> None:
        self.sum.merge(other.sum)


class ConfusionCounts:
    """How many rows have each (label, prediction)."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[Label, Label]] = Counter()

    def add(self, view: Any, rows: Rows) -> None:
        names, size = view.names, len(view.names)
        cells, times = np.unique(view.truth[rows] * size + view.predicted[rows], return_counts=True)
        for cell, count in zip(cells.tolist(), times.tolist(), strict=True):
            self.counts[names[cell // size], names[cell % size]] += count

    def merge(self, other: "ConfusionCounts") -> None:
        self.counts.update(other.counts)


class Curves:
    """A curve for each class that is ranked against the rest."""

    def __init__(self, codes: list[int]) -> None:
        self.by_code = {code: Curve(exact_limit(len(codes))) for code in codes}

    def add(self, keys_and_truth: tuple[dict[int, Array], Array], rows: Rows) -> None:
        keys, truth = keys_and_truth[0], keys_and_truth[1][rows]
        for code, curve in self.by_code.items():
            curve.add(keys[code][rows], truth == code)

    def merge(self, other: "Curves") -> None:
        for code, curve in self.by_code.items():
            curve.merge(other.by_code[code])


class UserMetric:
    """A copy of a user's `Metric`."""

    def __init__(self, name: str, metric: Metric) -> None:
        self._name, self._metric = name, copy.deepcopy(metric)

    def add(self, batch: CheckedBatch, rows: Rows) -> None:
        assert batch.labels is not None
        with _naming_metric(self._name):
            self._metric.update(take_rows(batch.outputs, rows), batch.labels[rows])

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


def feed(key: TallyKey, batch: CheckedBatch, own: Mapping[str, Metric | RowLoss]) -> tuple[Any, Any]:
    """A function that makes an empty tally for `key`, and what that tally takes from all of the batch."""
    if key.interpretation == USER_METRIC:
        metric = own[key.measure]
        if isinstance(metric, Metric):
            return lambda: UserMetric(key.measure, metric), batch
        assert batch.labels is not None
        with _naming_metric(key.measure):
            losses = np.asarray(metric(batch.outputs, batch.labels), np.float64)
        if losses.shape not in ((batch.rows,), (batch.rows, 1)):
            raise InvalidInput(
                f"the metric {key.measure!r}: expected one loss for each of {batch.rows} rows, "
                f"got shape {shape_text(losses.shape)}"
            )
        return lambda: Total(1), losses
    view = batch.view(key.interpretation)
    if key.measure == "pairs":
        return ConfusionCounts, view
    if key.measure == "curves":
        codes = batch.task.curve_codes
        return lambda: Curves(codes), ({code: view.ranking_keys(code) for code in codes}, view.truth)
    return lambda: Total(batch.task.width if key.interpretation == VALUES else 1), view.measure(
        key.measure, key.k
    )


class Tallies:
    """All the tallies of one set of rows."""

    def __init__(self) -> None:
        self.rows = 0
        self.by_key: dict[TallyKey, Any] = {}

    def add(self, feeds: Mapping[TallyKey, tuple[Any, Any]], rows: Rows, count: int) -> None:
        self.rows += count
        # Drop the tallies of any interpretation that has been ruled out.
        self.by_key = {key: self.by_key.get(key) or make() for key, (make, _) in feeds.items()}
        for key, (_, values) in feeds.items():
            self.by_key[key].add(values, rows)

    def merge(self, other: "Tallies") -> None:
        if not self.rows:
            self.by_key = copy.deepcopy(other.by_key)
        elif other.rows:
            self.by_key = {key: tally for key, tally in self.by_key.items() if key in other.by_key}
            for key, tally in self.by_key.items():
                tally.merge(other.by_key[key])
        self.rows += other.rows


class Extreme(NamedTuple):
    """A listed row: how bad it is, where it is, and the two things that differ."""

    size: float
    source: str
    row: int
    first: Label
    second: Label


class WorstRows:
    """The rows with the largest `size` above 0. Ties go by file and row, so arrival order does not matter."""

    def __init__(self) -> None:
        self._rows: list[Extreme] = []

    def add(self, sizes: Array, source: str, positions: Array, describe: Any) -> None:
        floor = self._rows[-1].size if len(self._rows) == LISTED_ROWS else 0
        rows = np.flatnonzero((sizes >= floor) & (sizes > 0))
        rows = rows[np.lexsort((positions[rows], -sizes[rows]))[:LISTED_ROWS]]
        self._keep([Extreme(float(sizes[i]), source, int(positions[i]), *describe(i)) for i in rows])

    def merge(self, other: "WorstRows") -> None:
        self._keep(other._rows)

    def _keep(self, rows: list[Extreme]) -> None:
        ranked = sorted(
            self._rows + rows, key=lambda r: (-r.size, r.source, r.row, str(r.first), str(r.second))
        )
        self._rows = ranked[:LISTED_ROWS]

    def listed(self) -> list[Extreme]:
        """A row that was fed twice, as in a balanced mix, is listed once."""
        return list(dict.fromkeys(self._rows))

"""Metrics from the counts of classes, and from their scores."""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from rowcall.metrics.accumulators.tallies import Bins, ConfusionCounts, Curves, Total
from rowcall.metrics.formulas import influence
from rowcall.metrics.formulas.value import MetricValue, Scope
from rowcall.metrics.report.significance import area_interval, wilson_interval
from rowcall.metrics.task.labels import Label
from rowcall.metrics.task.predictions import THRESHOLDS
from rowcall.text import quoted

MOST_CLASSES_IN_A_MATRIX = 2_000
SCORES = "precision", "recall", "f1"


class ClassCounts(NamedTuple):
    """The weight of the rows that are both predicted and labelled as a class, and of each of the two."""

    hits: Any
    claimed: Any
    actual: Any

    def base(self, name: str) -> Any:
        both = Fraction(self.claimed + self.actual, 2)
        return both if name == "f1" else self.claimed if name == "precision" else self.actual

    def score(self, name: str) -> float:
        """Precision, recall or F1. As in scikit-learn, 0/0 is 0."""
        return float(Fraction(self.hits) / (self.base(name) or 1))


def class_counts(scope: Scope, tally: ConfusionCounts | Total) -> dict[Label, ClassCounts]:
    """For each class that occurs, or for each label of a multi-label task."""
    if isinstance(tally, Total):
        sums, width = tally.sum.totals(), len(scope.classes)
        return {name: ClassCounts(*sums[code::width]) for code, name in enumerate(scope.classes)}
    return _by_class(tally.counts)


def _by_class(cells: Counter[tuple[Label, Label]]) -> dict[Label, ClassCounts]:
    actual: Counter[Label] = Counter()
    claimed: Counter[Label] = Counter()
    for (label, predicted), count in cells.items():
        actual[label] += count
        claimed[predicted] += count
    return {c: ClassCounts(cells[c, c], claimed[c], actual[c]) for c in actual.keys() | claimed.keys()}


def amount(count: int | Fraction) -> int | float:
    """A number of rows, or their weight."""
    return int(count) if count.denominator == 1 else float(count)


def confusion_matrix(pairs: ConfusionCounts, classes: Sequence[Label]) -> list[list[int | float]]:
    return [[amount(pairs.counts.get((label, said), 0)) for said in classes] for label in classes]


def confusion(scope: Scope, pairs: ConfusionCounts) -> MetricValue:
    if len(scope.classes) > MOST_CLASSES_IN_A_MATRIX:
        return MetricValue(
            None, f"it takes {MOST_CLASSES_IN_A_MATRIX:,} classes at most, not {len(scope.classes):,}"
        )
    return MetricValue(confusion_matrix(pairs, scope.classes))


def retrieval(name: str, average: str | None, scope: Scope, tally: ConfusionCounts | Total) -> MetricValue:
    if average is None and scope.positive is not None and isinstance(tally, ConfusionCounts):
        return _of_positive(name, scope.positive, tally)
    counts = class_counts(scope, tally)
    whole = ClassCounts(*map(sum, zip(*counts.values(), strict=True)))
    if average == "micro":
        return MetricValue(whole.score(name))
    if average == "weighted":
        total = math.fsum(c.score(name) * c.actual for c in counts.values())
        return MetricValue(total / (whole.actual or 1))
    return MetricValue(math.fsum(c.score(name) for c in counts.values()) / len(counts))


def _of_positive(name: str, positive: Label, pairs: ConfusionCounts) -> MetricValue:
    counts, squares = (
        _by_class(cells).get(positive, ClassCounts(0, 0, 0))
        for cells in (pairs.counts, pairs.squares or pairs.counts)
    )
    if not counts.base(name):
        how = {"precision": "predicted", "recall": "labelled", "f1": "labelled or predicted"}[name]
        return MetricValue(0.0, f"it counts as 0, as no row is {how} {quoted(positive)}")
    # F1 is 2J / (1 + J), where J is the share of hits among the rows that are labelled or predicted.
    base, base_squares = (
        each.claimed + each.actual - each.hits if name == "f1" else each.base(name)
        for each in (counts, squares)
    )
    # Only the weights of the rows in the base matter: the two classes often have very different ones.
    share, squared = Fraction(counts.hits, base), base_squares or 1
    variance = (squares.hits * (1 - share) ** 2 + (base_squares - squares.hits) * share**2) / squared
    low, high = wilson_interval(float(share), float(base**2 / squared), float(variance))
    interval = (2 * low / (1 + low), 2 * high / (1 + high)) if name == "f1" else (low, high)
    return MetricValue(counts.score(name), interval=interval)


def balanced_accuracy(scope: Scope, pairs: ConfusionCounts) -> MetricValue:
    recalls = [c.score("recall") for c in class_counts(scope, pairs).values() if c.actual]
    return MetricValue(math.fsum(recalls) / len(recalls))


def mcc(scope: Scope, pairs: ConfusionCounts) -> MetricValue:
    counts, whole = class_counts(scope, pairs).values(), scope.weight
    covariance = whole * sum(c.hits for c in counts) - sum(c.claimed * c.actual for c in counts)
    if not (of_labels := whole**2 - sum(c.actual**2 for c in counts)):
        return MetricValue(None, "it needs rows of two classes, and the labels are all of one")
    if not (of_answers := whole**2 - sum(c.claimed**2 for c in counts)):
        return MetricValue(0.0, "it counts as 0, as every row is predicted alike")
    return MetricValue(math.sqrt(covariance**2 / (of_labels * of_answers)) * (-1 if covariance < 0 else 1))


def area(name: str, scope: Scope, curves: Curves) -> MetricValue:
    areas = [getattr(curve, name)() for curve in curves.by_code.values() if curve.has_both_sides]
    if not areas:
        needed = "two classes" if scope.positive is None else f"{quoted(scope.positive)} and of another class"
        return MetricValue(None, f"it needs rows of {needed}, and the labels are all on one side")
    value, bound = (math.fsum(column) / len(areas) for column in zip(*areas, strict=True))
    absent = len(curves.by_code) - len(areas)
    remarks = [f"it leaves out {absent:,} of the classes, which no label has, or all"] if absent else []
    if bound:
        remarks.append(f"its scores were too many to keep apart, so it may be off by up to {bound:.2e}")
    interval = None
    if name == "roc_auc" and len(curves.by_code) == 1:
        _, counts, squares = next(iter(curves.by_code.values())).bins()
        interval = area_interval(value, *influence.variance(counts, squares, influence.roc_auc(counts)[1]))
    return MetricValue(value, "; ".join(remarks), bound, interval)


def calibration_error(scope: Scope, bins: Bins) -> MetricValue:
    return MetricValue(float(sum(abs(hits - expected) for _, hits, expected in bins.totals()) / scope.weight))


def thresholds(scope: Scope, bins: Bins, *_: object) -> MetricValue:
    """What `threshold` would give, for each of a few. Its other tallies give the operating points."""
    totals, table = bins.totals(), []
    actual = sum(hits for _, hits in totals)
    for index, cut in enumerate(THRESHOLDS, 1):
        claimed, hits = map(sum, zip(*totals[index:], strict=True))
        table.append(threshold_row(cut, ClassCounts(hits, claimed, actual), scope.weight))
    return MetricValue(table)


def threshold_row(cut: float | None, counts: ClassCounts, weight: Fraction) -> dict[str, Any]:
    wrong = counts.claimed + counts.actual - 2 * counts.hits
    row = {"threshold": cut, "predicted": float(counts.claimed / weight)}
    return row | {name: counts.score(name) for name in SCORES} | {"accuracy": float(1 - wrong / weight)}

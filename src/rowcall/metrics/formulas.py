"""The metrics by name: the tallies that each needs, and its value from them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.accumulators.tallies import ConfusionCounts, Curves, TallyKey, Total
from rowcall.metrics.options import Metric, RowLoss
from rowcall.metrics.task.labels import Label
from rowcall.metrics.task.task import CLASSES, VALUES, Task
from rowcall.text import quoted

MOST_CLASSES_IN_A_MATRIX = 2_000
_NAMES = (
    "accuracy, topK, log_loss, precision, recall, f1 (these three also with _macro, _micro or _weighted), "
    "confusion, roc_auc, average_precision, hit_ratio@K, ndcg@K, mae, mse, rmse, r2"
)


class Scope(NamedTuple):
    """The number of rows being reported on, with the classes of the whole run."""

    rows: int
    classes: Sequence[Label]
    positive: Label | None


class MetricValue(NamedTuple):
    """A value, or None with the reason in `remark`."""

    value: Any
    remark: str = ""
    error_bound: float = 0.0


@dataclass(frozen=True)
class Formula:
    kind: str
    measures: tuple[str, ...]
    compute: Callable[..., MetricValue]
    k: int = 0

    @property
    def needs_scores(self) -> bool:
        return self.measures[0] in ("top", "gain", "loss", "curves")

    def cannot_fail(self, classes: int) -> str | None:
        """Why a metric of the top k says little about a model of so few classes."""
        if not self.k or self.k < classes:
            return None
        least = 1 / math.log2(classes + 1) if self.measures == ("gain",) else 1
        return (
            f"ranks the {classes} classes of each row, not the rows of a query. The label is always among "
            f"the first {self.k}, so no model scores below {least:.2g}"
        )

    def keys(self, task: Task, interpretation: str) -> list[TallyKey]:
        return [TallyKey(task.shared(measure, interpretation), measure, self.k) for measure in self.measures]


def _mean(scope: Scope, total: Total) -> MetricValue:
    return MetricValue(total.sum.mean(scope.rows))


def _rmse(scope: Scope, squared: Total) -> MetricValue:
    roots = [math.sqrt(total / scope.rows) for total in squared.sum.totals()]
    return MetricValue(math.fsum(roots) / len(roots))


def _r2(scope: Scope, squared: Total, target: Total, target_squared: Total) -> MetricValue:
    sums = zip(target.sum.totals(), target_squared.sum.totals(), strict=True)
    spreads = [squares - total * total / scope.rows for total, squares in sums]
    if max(spreads) <= 0:
        return MetricValue(None, "it needs labels that vary, and all are the same")
    columns = zip(squared.sum.totals(), spreads, strict=True)
    scores = [
        1 - float(error) / float(spread) if float(spread) > 0 else not error for error, spread in columns
    ]
    return MetricValue(math.fsum(scores) / len(scores))


def confusion_matrix(pairs: ConfusionCounts, classes: Sequence[Label]) -> list[list[int]]:
    return [[pairs.counts.get((label, predicted), 0) for predicted in classes] for label in classes]


def _confusion(scope: Scope, pairs: ConfusionCounts) -> MetricValue:
    if len(scope.classes) > MOST_CLASSES_IN_A_MATRIX:
        return MetricValue(
            None, f"it takes {MOST_CLASSES_IN_A_MATRIX:,} classes at most, not {len(scope.classes):,}"
        )
    return MetricValue(confusion_matrix(pairs, scope.classes))


def _retrieval(name: str, average: str | None, scope: Scope, pairs: ConfusionCounts) -> MetricValue:
    """Precision, recall or F1. As in scikit-learn, an average covers the classes that occur, and 0/0 is 0."""
    actual: Counter[Label] = Counter()
    claimed: Counter[Label] = Counter()
    for (label, predicted), count in pairs.counts.items():
        actual[label] += count
        claimed[predicted] += count

    def base(c: Label) -> Fraction:
        both = Fraction(claimed[c] + actual[c], 2)
        return both if name == "f1" else Fraction(claimed[c] if name == "precision" else actual[c])

    def score(c: Label) -> float:
        return float(pairs.counts[c, c] / (base(c) or 1))

    if average is None and scope.positive is not None:
        how = {"precision": "predicted", "recall": "labelled", "f1": "labelled or predicted"}[name]
        remark = (
            "" if base(scope.positive) else f"it counts as 0, as no row is {how} {quoted(scope.positive)}"
        )
        return MetricValue(score(scope.positive), remark)
    if average == "micro":
        return MetricValue(sum(pairs.counts[c, c] for c in actual) / scope.rows)
    if average == "weighted":
        return MetricValue(math.fsum(score(c) * count for c, count in actual.items()) / scope.rows)
    occurring = actual.keys() | claimed.keys()
    return MetricValue(math.fsum(map(score, occurring)) / len(occurring))


def _area(name: str, scope: Scope, curves: Curves) -> MetricValue:
    areas = [getattr(curve, name)() for curve in curves.by_code.values() if curve.has_both_sides]
    if not areas:
        needed = "two classes" if scope.positive is None else f"{quoted(scope.positive)} and of another class"
        return MetricValue(None, f"it needs rows of {needed}, and the labels are all on one side")
    value, bound = (math.fsum(column) / len(areas) for column in zip(*areas, strict=True))
    absent = len(curves.by_code) - len(areas)
    remarks = [f"it leaves out {absent:,} of the classes, which no label has"] if absent else []
    if bound:
        remarks.append(f"its scores were too many to keep apart, so it may be off by up to {bound:.2e}")
    return MetricValue(value, "; ".join(remarks), bound)


_FIXED = {
    "accuracy": Formula(CLASSES, ("correct",), _mean),
    "log_loss": Formula(CLASSES, ("loss",), _mean),
    "confusion": Formula(CLASSES, ("pairs",), _confusion),
    "roc_auc": Formula(CLASSES, ("curves",), partial(_area, "roc_auc")),
    "average_precision": Formula(CLASSES, ("curves",), partial(_area, "average_precision")),
    "mae": Formula(VALUES, ("error",), _mean),
    "mse": Formula(VALUES, ("squared",), _mean),
    "rmse": Formula(VALUES, ("squared",), _rmse),
    "r2": Formula(VALUES, ("squared", "target", "target_squared"), _r2),
}


def formula(name: str) -> Formula:
    if name in _FIXED:
        return _FIXED[name]
    if match := re.fullmatch(r"(precision|recall|f1)(?:_(macro|micro|weighted))?", name):
        return Formula(CLASSES, ("pairs",), partial(_retrieval, match[1], match[2]))
    if match := re.fullmatch(r"(top|hit_ratio@|ndcg@)([1-9][0-9]{0,8})", name):
        return Formula(CLASSES, ("gain" if match[1] == "ndcg@" else "top",), _mean, int(match[2]))
    raise InvalidInput(Option("metrics"), f": expected one of {_NAMES}, with K from 1 up; got {name!r}")


def by_name(metrics: Any) -> dict[str, Formula | Metric | RowLoss]:
    named: dict[str, Formula | Metric | RowLoss] = {}
    alone = isinstance(metrics, str | Metric) or callable(metrics)
    for metric in [metrics] if alone else metrics or ():
        if isinstance(metric, str):
            name, found = metric, formula(metric)
        elif isinstance(metric, type) or not (isinstance(metric, Metric) or callable(metric)):
            raise InvalidInput(
                "expected a metric's name, a function (outputs, labels) -> loss of each row, or an instance "
                f"with update, merge and result; got {metric!r}"
            )
        else:
            name = getattr(metric, "name", None) or getattr(metric, "__name__", type(metric).__name__)
        if name in named and not (isinstance(metric, str) and isinstance(named[name], Formula)):
            raise InvalidInput(f"two metrics are called {name!r}: give yours another `name` attribute")
        named[name] = found if isinstance(metric, str) else metric
    return named


def default_names(task: Task, interpretation: str) -> list[str]:
    if interpretation == VALUES:
        return ["mae", "rmse", "r2"]
    if task.multilabel:
        return ["accuracy"]
    scored = task.score_output is not None
    if task.positive is not None:
        return ["accuracy", "precision", "recall", "f1", *(["roc_auc", "log_loss"] * scored)]
    return ["accuracy", *(["top5"] * (scored and task.width > 5)), "f1_macro", *(["log_loss"] * scored)]

"""The metrics by name: the tallies that each needs, and the function that gives its value from them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.accumulators.tallies import TallyKey
from rowcall.metrics.formulas import averages, classes
from rowcall.metrics.formulas.value import MetricValue
from rowcall.metrics.options import Metric, Options, RowLoss
from rowcall.metrics.task.task import CLASSES, RANKS, VALUES, Task

QUERY_DEFAULTS = ["ndcg@10", "mrr@10", "recall@10"]


@dataclass(frozen=True)
class Formula:
    kind: str
    measures: tuple[str, ...]
    compute: Callable[..., MetricValue]
    k: int = 0

    @property
    def needs_scores(self) -> bool:
        return self.measures[0] in ("top", "gain", "loss", "curves", "brier", "calibration", "thresholds")

    def cannot_fail(self, classes: int) -> str | None:
        """Why a metric of the top k says little about a model of so few classes."""
        if not self.k or self.k < classes or self.kind == RANKS:
            return None
        least = 1 / math.log2(classes + 1) if self.measures == ("gain",) else 1
        return (
            f"ranks the {classes} classes of each row, not the rows of a query (the query option does that). "
            f"The label is always among the first {self.k}, so no model scores below {least:.2g}"
        )

    def keys(self, task: Task, interpretation: str) -> list[TallyKey]:
        return [TallyKey(task.shared(measure, interpretation), measure, self.k) for measure in self.measures]


def _retrieval(measure: str) -> dict[str, Formula]:
    return {
        name + f"_{average}" * bool(average): Formula(
            CLASSES, (measure,), partial(classes.retrieval, name, average)
        )
        for name in ("precision", "recall", "f1")
        for average in (None, "macro", "micro", "weighted")
    }


_mean_to_1 = partial(averages.mean, most=1)
_SHARED = {
    "accuracy": Formula(CLASSES, ("correct",), averages.share),
    "log_loss": Formula(CLASSES, ("loss",), averages.mean),
    "brier": Formula(CLASSES, ("brier",), averages.mean),
    "roc_auc": Formula(CLASSES, ("curves",), partial(classes.area, "roc_auc")),
    "average_precision": Formula(CLASSES, ("curves",), partial(classes.area, "average_precision")),
}
_ONE_LABEL = {
    **_SHARED,
    **_retrieval("pairs"),
    "balanced_accuracy": Formula(CLASSES, ("pairs",), classes.balanced_accuracy),
    "mcc": Formula(CLASSES, ("pairs",), classes.mcc),
    "confusion": Formula(CLASSES, ("pairs",), classes.confusion),
    "calibration_error": Formula(CLASSES, ("calibration",), classes.calibration_error),
    "thresholds": Formula(CLASSES, ("thresholds", "curves", "pairs"), classes.thresholds),
    "mae": Formula(VALUES, ("error",), averages.mean),
    "mse": Formula(VALUES, ("squared",), averages.mean),
    "rmse": Formula(VALUES, ("squared",), averages.rmse),
    "mape": Formula(VALUES, ("relative", "zero"), averages.mape),
    "r2": Formula(VALUES, ("squared", "target", "target_squared"), averages.r2),
}
_MULTILABEL = {
    **_SHARED,
    **_retrieval("indicators"),
    **{f"{name}_samples": Formula(CLASSES, (name,), _mean_to_1) for name in ("precision", "recall", "f1")},
    "hamming_loss": Formula(CLASSES, ("hamming",), _mean_to_1),
}
ONLY_MULTILABEL = _MULTILABEL.keys() - _ONE_LABEL.keys()


def formula(name: str, options: Options, option: str = "metrics") -> Formula:
    """`option` is where the name was given."""
    multilabel = options.task == "multilabel"
    if name in (known := _MULTILABEL if multilabel else _ONE_LABEL):
        return known[name]
    match = re.fullmatch(r"(top|hit_ratio@|ndcg@|mrr@|recall@)([1-9][0-9]{0,8})", name)
    if match and not multilabel:
        stem, k = match[1].rstrip("@"), int(match[2])
        if stem in ("top", "hit_ratio"):
            return Formula(CLASSES, ("top",), averages.share, k)
        if options.query is not None:
            return Formula(RANKS, ("queries",), partial(averages.over_queries, stem), k)
        if stem == "ndcg":
            return Formula(CLASSES, ("gain",), _mean_to_1, k)
        raise InvalidInput(f"{name} ranks the rows of each query: name their column with ", Option("query"))
    names = ", ".join(n for n in known if not n.endswith(("_macro", "_micro", "_weighted")))
    ranked = (
        " for several labels a row"
        if multilabel
        else ", topK, hit_ratio@K, ndcg@K, mrr@K, recall@K (K from 1 up)"
    )
    raise InvalidInput(
        Option(option),
        f": expected one of {names}{ranked}; got {name!r}. precision, recall and f1 also take _macro, _micro "
        "or _weighted",
    )


def as_list(metrics: Any) -> list[Any]:
    return [metrics] if isinstance(metrics, str | Metric) or callable(metrics) else list(metrics or ())


def name_of(metric: object) -> str:
    if isinstance(metric, str):
        return metric
    return getattr(metric, "name", None) or getattr(metric, "__name__", type(metric).__name__)


def by_name(options: Options) -> dict[str, Formula | Metric | RowLoss]:
    named: dict[str, Formula | Metric | RowLoss] = {}
    for metric in as_list(options.metrics) or QUERY_DEFAULTS * (options.query is not None):
        if isinstance(metric, type) or not (isinstance(metric, str | Metric) or callable(metric)):
            raise InvalidInput(
                "expected a metric's name, a function (outputs, labels) -> loss of each row, or an instance "
                f"with update, merge and result; got {metric!r}"
            )
        name = name_of(metric)
        if not isinstance(metric, str) and str(getattr(metric, "__module__", "")).startswith(
            "sklearn.metrics"
        ):
            raise InvalidInput(
                f"scikit-learn's {name} needs all the rows at once, and rowcall judges them in batches. Give "
                "a metric's name, such as 'f1' or 'mae', or a function (outputs, labels) -> loss of each row"
            )
        if name in named and not (isinstance(metric, str) and isinstance(named[name], Formula)):
            raise InvalidInput(f"two metrics are called {name!r}: give yours another `name` attribute")
        named[name] = formula(metric, options) if isinstance(metric, str) else metric
    return named


def default_names(task: Task, interpretation: str) -> list[str]:
    if interpretation == VALUES:
        return ["mae", "rmse", "r2"]
    if task.joins_labels:
        return ["accuracy"]
    scored = task.score_output is not None
    if task.multilabel:
        return ["accuracy", "hamming_loss", "f1_micro", "f1_macro", *(["roc_auc", "log_loss"] * scored)]
    if task.positive is not None:
        return ["accuracy", "precision", "recall", "f1", *(["roc_auc", "log_loss"] * scored)]
    return ["accuracy", *(["top5"] * (scored and task.width > 5)), "f1_macro", *(["log_loss"] * scored)]

"""CatBoost's contributions, which come from its library."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowcall.backends.boosters.booster import cause_of
from rowcall.backends.boosters.libraries import booster_of
from rowcall.backends.boosters.model import BoosterModel
from rowcall.models.registry import instance
from rowcall.optimizers.tabular.plan import Steps, columns_in
from rowcall.optimizers.tabular.signals import Unsupported, name_of, require
from rowcall.tensors import Array, Tensors

_CLASSES = "CatBoost", "CatBoostClassifier", "CatBoostRegressor", "CatBoostRanker"


def catboost_explainers(model: Any) -> list["CatBoostExplainer"]:
    """One for each CatBoost model whose mean is the raw score. Any other model has none."""
    if isinstance(model, BoosterModel):
        if model.booster.library != "catboost":
            return []
        return [CatBoostExplainer(model, model.booster, model.matrix, range(len(model.booster.features)))]
    return _explainers_in(model, model.estimator, [])


def _explainers_in(model: Any, estimator: Any, before: list[Any]) -> list["CatBoostExplainer"]:
    from rowcall.backends.sklearn.columns import steps_of  # they import scikit-learn
    from rowcall.optimizers.explain.sources import traces_of

    *steps, last = *before, *steps_of(estimator)
    if (name := name_of(last, "sklearn")) == "CalibratedClassifierCV":
        folds = [fold.estimator for fold in last.calibrated_classifiers_]
        require(
            all(np.array_equal(f.classes_, last.classes_) for f in folds), "one of its folds lacks a class"
        )
        return [each for fold in folds for each in _explainers_in(model, fold, steps)]
    if name in ("FixedThresholdClassifier", "TunedThresholdClassifierCV"):
        return _explainers_in(model, getattr(last, "estimator_", last.estimator), steps)
    if not instance("catboost", "CatBoost")(last):
        return []
    require((name := name_of(last, "catboost")) in _CLASSES, f"{name} is not converted")
    library = Steps(model.table.build, steps, model.traits.example)
    sources = [trace.source for trace in traces_of(model, library)]
    return [CatBoostExplainer(model, booster_of(last), library.transform, sources)]


class CatBoostExplainer:
    """Stands in for `PlanExplainer`. `table` makes the features, and `sources` has each one's column."""

    def __init__(
        self, model: Any, booster: Any, table: Callable[[Tensors], Any], sources: Sequence[int]
    ) -> None:
        self._booster, self._table, self._sources = booster, table, np.array(sources)
        self._width = len(columns_in(model.signature.inputs))
        try:
            self.scores = self._values(model.traits.example).shape[1]
        except Exception as error:
            raise Unsupported(f"CatBoost gives no contributions for it: {cause_of(error)}") from error
        is_log = booster.objective in ("Poisson", "Tweedie")
        self.scale = "log-odds" if booster.classes else "log of the prediction" if is_log else "prediction"

    def __call__(self, inputs: Tensors, scores: Array) -> tuple[Array, Array]:
        values, found = (
            self._values(inputs)[np.arange(len(scores)), scores],
            np.zeros((len(scores), self._width)),
        )
        np.add.at(found.T, self._sources, values[:, :-1].T)
        return values[:, -1].copy(), found

    def _values(self, inputs: Tensors) -> Array:
        """Of shape [rows, scores, features + 1], with the base value last."""
        rows = self._booster.pool(self._table(inputs))
        values = np.asarray(self._booster.native.get_feature_importance(rows, "ShapValues", thread_count=1))
        return values.reshape(len(values), -1, values.shape[-1])

"""CatBoost's contributions, which come from its library."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowcall.backends.boosters.booster import cause_of
from rowcall.backends.boosters.libraries import booster_of
from rowcall.backends.boosters.model import BoosterModel
from rowcall.errors import ModelError
from rowcall.models.registry import instance
from rowcall.optimizers.tabular.plan import Steps, columns_in
from rowcall.optimizers.tabular.signals import Unsupported, name_of, require
from rowcall.tensors import Array, Tensors

_CLASSES = "CatBoost", "CatBoostClassifier", "CatBoostRegressor", "CatBoostRanker"
_ROUNDING = 1e-6  # of a sum of contributions, as a share of their sizes
_WRONG_SUM = "the SHAP values that CatBoost gives do not add up to its score"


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
    gives_raw = name != "CatBoostRegressor"  # only a regressor's `predict` takes the exponent
    return [CatBoostExplainer(model, booster_of(last), library.transform, sources, gives_raw=gives_raw)]


class CatBoostExplainer:
    """Stands in for `PlanExplainer`. `table` makes the features, and `sources` has each one's column."""

    def __init__(
        self,
        model: Any,
        booster: Any,
        table: Callable[[Tensors], Any],
        sources: Sequence[int],
        *,
        gives_raw: bool = False,
    ) -> None:
        self._booster, self._table, self._sources = booster, table, np.array(sources)
        self._width = len(columns_in(model.signature.inputs))
        try:
            values, raw = self._values_and_scores(model.traits.example)
        except Exception as error:
            raise Unsupported(f"CatBoost gives no contributions for it: {cause_of(error)}") from error
        self.scores = raw.shape[1]
        require(values.shape[1] == self.scores, "CatBoost explains only some of its scores")
        require(_add_up(values, raw), _WRONG_SUM)
        is_log = booster.objective in ("Poisson", "Tweedie") and not gives_raw
        self.scale = "log-odds" if booster.classes else "log of the prediction" if is_log else "prediction"

    def __call__(self, inputs: Tensors, scores: Array) -> tuple[Array, Array]:
        values, raw = self._values_and_scores(inputs)
        if not _add_up(values, raw):
            raise ModelError(f"it cannot be explained exactly, since {_WRONG_SUM}")
        values, found = values[np.arange(len(scores)), scores], np.zeros((len(scores), self._width))
        np.add.at(found.T, self._sources, values[:, :-1].T)
        return values[:, -1].copy(), found

    def _values_and_scores(self, inputs: Tensors) -> tuple[Array, Array]:
        """SHAP values of shape [rows, scores, features + 1], with the base value last, and the raw scores."""
        native, rows = self._booster.native, self._booster.pool(self._table(inputs))
        values = np.asarray(native.get_feature_importance(rows, "ShapValues", thread_count=1))
        raw = np.asarray(native.predict(rows, prediction_type="RawFormulaVal", thread_count=1))
        return values.reshape(len(values), -1, values.shape[-1]), raw.reshape(len(values), -1)


def _add_up(values: Array, raw: Array) -> bool:
    """CatBoost's SHAP values are wrong for many trees that are not symmetric, and for a rescaled model."""
    return bool((np.abs(values.sum(axis=2) - raw) <= _ROUNDING * np.abs(values).sum(axis=2)).all())

"""CatBoost's contributions, which come from its library."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rowcall.backends.boosters.booster import cause_of
from rowcall.backends.boosters.libraries import booster_of
from rowcall.backends.boosters.model import BoosterModel
from rowcall.models.registry import instance
from rowcall.optimizers.tabular.plan import columns_in
from rowcall.optimizers.tabular.signals import Unsupported, name_of, require
from rowcall.tensors import Array, Tensors

_CLASSES = "CatBoost", "CatBoostClassifier", "CatBoostRegressor", "CatBoostRanker"


def catboost_explainer(model: Any) -> "CatBoostExplainer | None":
    """For a model whose last step is CatBoost."""
    if isinstance(model, BoosterModel):
        if model.booster.library != "catboost":
            return None
        return CatBoostExplainer(model, model.booster, model.matrix, range(len(model.booster.features)))
    from rowcall.backends.sklearn.columns import steps_of  # they import scikit-learn
    from rowcall.optimizers.tabular import pipelines

    if not instance("catboost", "CatBoost")(last := steps_of(model.estimator)[-1]):
        return None
    require((name := name_of(last, "catboost")) in _CLASSES, f"{name} is not converted")
    return CatBoostExplainer(model, booster_of(last), *pipelines.sources_of(model))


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

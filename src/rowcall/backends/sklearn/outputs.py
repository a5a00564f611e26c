"""An estimator's methods as named outputs, with no work done twice."""

from collections.abc import Collection
from typing import Any

import numpy as np
from sklearn.utils import get_tags

from rowcall.backends.sklearn.columns import steps_of
from rowcall.errors import ModelError
from rowcall.tensors import Array, Tensors

# A forest's `predict` is the argmax of its `predict_proba`, exactly. For these others it is the same
# class unless two come so close that rounding or a rule for ties decides.
_BY_ARGMAX = "ForestClassifier.predict"
_BY_CLEAR_ARGMAX = {
    f"{name}Classifier.predict"
    for name in ("Bagging", "GradientBoosting", "HistGradientBoosting", "KNeighbors", "MLP", "XGB", "LGBM")
}
_CLEAR = 1e-5


class EstimatorOutputs:
    """`wanted` are the outputs to compute, or None for all."""

    def __init__(self, estimator: Any, parts: list[Any]) -> None:
        self.wanted: Collection[str] | None = None
        self._single = False  # whether `predict` has been seen to give one label a row
        *self._steps, self._last = steps_of(estimator)
        last = self._last
        kind = get_tags(last).estimator_type if hasattr(last, "__sklearn_tags__") else None
        classes = getattr(last, "classes_", None) if kind != "regressor" else None
        self._classes = classes if isinstance(classes, np.ndarray) and classes.ndim == 1 else None
        if kind == "outlier_detector":
            self._classes = np.array([-1, 1])
        if hasattr(last, "predict"):
            gives_labels = classes is not None or kind not in (None, "regressor")
            self._methods = {"label" if gives_labels else "prediction": "predict"}
            # One against one, the columns of scores are pairs of classes, and would be taken for classes.
            paired = any(getattr(part, "decision_function_shape", None) == "ovo" for part in parts)
            if hasattr(last, "predict_proba"):
                self._methods["probabilities"] = "predict_proba"
            elif hasattr(last, "decision_function") and not paired:
                self._methods["scores"] = "decision_function"
        elif hasattr(last, "transform"):
            self._methods = {"features": "transform"}
        else:
            raise ModelError(f"{type(last).__name__} cannot answer new rows: it has no predict or transform")

    def classes(self, sample: Tensors) -> list[Any] | None:
        """None where a row has several labels."""
        single = self._classes is not None and "label" in sample and sample["label"].ndim == 1
        return self._classes.tolist() if single and self._classes is not None else None

    def __call__(self, table: Any) -> Tensors:
        for step in self._steps:
            table = step.transform(table)
        outputs: Tensors = {}
        for name, method in reversed(self._methods.items()):
            if self.wanted is not None and not any(wanted.startswith(name) for wanted in self.wanted):
                continue
            if name == "label" and (labels := self._labels_from(outputs.get("probabilities"))) is not None:
                result = labels
            else:
                result = getattr(self._last, method)(table)
                self._single |= name == "label" and np.ndim(result) == 1
            if isinstance(result, list) and name != "label" and result and np.ndim(result[0]) == 2:
                outputs = {f"{name}_{n}": _plain(target) for n, target in enumerate(result)} | outputs
            else:
                outputs = {name: _plain(result)} | outputs
        return outputs

    def _labels_from(self, probabilities: Array | None) -> Array | None:
        """The labels, where the probabilities leave no doubt of what `predict` would say."""
        last = self._last
        if probabilities is None or self._classes is None:
            return None
        if not type(last).__module__.startswith("sklearn."):
            # With several labels a row, or with an objective of the user's, a booster has no such rule.
            plain = self._single and probabilities.shape[1:] == self._classes.shape
            if not plain or not type(last).__module__.startswith(("xgboost.", "lightgbm.")):
                return None
        rule = type(last).predict.__qualname__
        if rule != _BY_ARGMAX:
            multilabel = getattr(getattr(last, "_label_binarizer", None), "y_type_", "").startswith("multil")
            if rule not in _BY_CLEAR_ARGMAX or multilabel or len(self._classes) < 2:
                return None
            ranked = np.sort(probabilities, axis=1) if len(self._classes) > 2 else probabilities
            if not (np.abs(ranked[:, -1] - ranked[:, -2]) > _CLEAR).all():
                return None
        return np.asarray(self._classes.take(probabilities.argmax(axis=1)))


def _plain(result: Any) -> Array:
    """A dense array of numbers, or an object array of strings."""
    array = np.array(result.toarray() if hasattr(result, "toarray") else result, order="C")
    if array.dtype.kind != "O":
        return array.astype(object) if array.dtype.kind in "UT" else array
    if set(map(type, items := array.ravel().tolist())) == {str}:
        return array
    if all(isinstance(item, str) for item in items):
        return np.array(list(map(str, items)), object).reshape(array.shape)
    if (numbers := np.array(items)).dtype.kind not in "biuf":
        raise ModelError("expected the estimator to give either numbers or strings, got a mix")
    return numbers.reshape(array.shape)

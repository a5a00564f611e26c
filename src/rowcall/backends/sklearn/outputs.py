"""An estimator's methods as named outputs, with no work done twice."""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing, get_tags

from rowcall.backends.sklearn.columns import steps_of
from rowcall.backends.sklearn.files import is_row_by_row, parts_of
from rowcall.backends.sklearn.labels import label_rule
from rowcall.errors import ModelError
from rowcall.models.registry import instance
from rowcall.tensors import Array, Tensors


class EstimatorOutputs:
    """`wanted` are the outputs to compute, or None for all."""

    def __init__(self, estimator: Any, parts: list[Any]) -> None:
        self.wanted: Collection[str] | None = None
        self._has_catboost = any(map(instance("catboost", "CatBoost"), parts))
        self.gave_column = False  # whether `predict` gives its one label a row as a column
        self._names: Array | None = None  # the classes, once `predict` has been seen to give one label a row
        *self._steps, self._last = steps_of(estimator)
        last = self._last
        kind = get_tags(last).estimator_type if hasattr(last, "__sklearn_tags__") else None
        classes = getattr(last, "classes_", None) if kind != "regressor" else None
        self._classes = classes if isinstance(classes, np.ndarray) and classes.ndim == 1 else None
        if kind == "outlier_detector":
            self._classes = np.array([-1, 1])
        self._rule = label_rule(last) if self._classes is not None and len(self._classes) > 1 else None
        # Whether the last step takes each row alone, and leaves its table as it was.
        self._is_plain = all(is_row_by_row(p) and getattr(p, "copy", 0) is not False for p in parts_of(last))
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
        if self._classes is None or "label" not in sample or sample["label"].ndim != 1:
            return None
        # An array of objects may hold NumPy's own strings, which no encoder takes.
        return [str(label) if isinstance(label, np.str_) else label for label in self._classes.tolist()]

    def __call__(self, table: Any) -> Tensors:
        for step in self._steps:
            table = step.transform(table)
        outputs: Tensors = {}
        for name, method in reversed(self._methods.items()):
            if self.wanted is not None and not any(wanted.startswith(name) for wanted in self.wanted):
                continue
            if name == "label":
                scores = outputs.get("probabilities", outputs.get("scores"))
                return {name: self._labels(table, scores), **outputs}
            may_run_again = not self._is_plain and "label" in self._methods
            result = getattr(self._last, method)(copy.deepcopy(table) if may_run_again else table)
            if isinstance(result, list) and result and np.ndim(result[0]) == 2:
                outputs = {f"{name}_{n}": _plain(target) for n, target in enumerate(result)}
            else:
                outputs = {name: _plain(result)}
        return outputs

    def _labels(self, table: Any, scores: Array | None) -> Array:
        """From the scores, in the rows where those leave no doubt of what `predict` would say."""
        if self._rule and self._names is not None and scores is not None:
            best, doubtful = self._rule.places(scores)
            labels = self._names.take(best)
            if not len(doubtful):
                return labels
            if self._is_plain and getattr(table, "format", "csr") in ("csr", "csc"):
                labels[doubtful] = _plain(self._last.predict(_safe_indexing(table, doubtful))).ravel()
                return labels
        labels = _plain(self._last.predict(table))
        if self._has_catboost and labels.shape[1:] == (1,):  # CatBoost's way, for several classes
            labels, self.gave_column = labels[:, 0], True
        if labels.ndim == 1 and self._rule:
            self._names = _plain(self._classes).astype(labels.dtype)
        return labels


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

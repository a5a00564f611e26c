"""Which classifiers' labels follow from their scores, so that one run gives both.

Each rule is read from the source of the class's `predict`. Any other class runs twice.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rowcall.backends.sklearn.columns import steps_of
from rowcall.backends.sklearn.files import is_known_code
from rowcall.tensors import Array

# By the class that defines `predict`. For these it is the argmax of `predict_proba`, ties included.
_BY_ARGMAX = {"ForestClassifier", "BaggingClassifier", "CalibratedClassifierCV", "VotingClassifier"}
# For these it is the class with the best score, unless rounding or a rule for ties decides.
_BY_DECISION = {"LinearClassifierMixin", "GradientBoostingClassifier", "HistGradientBoostingClassifier"}
_BY_BEST = _BY_DECISION | {
    *("_BaseNB", "BaseDecisionTree", "BaseLabelPropagation", "_RidgeClassifierMixin"),
    *("QuadraticDiscriminantAnalysis", "DiscriminantAnalysisPredictionMixin"),
    *(f"{name}Classifier" for name in ("AdaBoost", "KNeighbors", "MLP", "XGB", "LGBM", "CatBoost")),
}
# For these it is the sign of one score. A support vector machine's probabilities may contradict it.
_BY_SIGN = {
    *("BaseSVC", "OneClassSVM", "SGDOneClassSVM"),
    *("IsolationForest", "LocalOutlierFactor", "EllipticEnvelope"),
}
# These take both their label and their scores from the estimator in this attribute.
_FROM = {
    "StackingClassifier": "final_estimator_",
    "RFE": "estimator_",
    "SelfTrainingClassifier": "estimator_",
}
_CLEAR = 1e-5


@dataclass(frozen=True)
class LabelRule:
    margin: float = _CLEAR  # a smaller lead leaves the row in doubt
    threshold: float | None = None  # for the class in the column `positive`, if it is not the best that wins
    positive: int = 1

    def places(self, scores: Array) -> tuple[Array, Array]:
        """Each row's class as its place among the classes, and the rows for which `predict` must be asked."""
        scores = np.stack([-scores, scores], axis=1) if scores.ndim == 1 else scores
        if self.threshold is not None:
            lead = scores[:, self.positive] - self.threshold
            best = np.where(lead > 0, self.positive, 1 - self.positive)
        else:
            ranked = np.sort(scores, axis=1) if scores.shape[1] > 2 else scores
            best, lead = scores.argmax(axis=1), ranked[:, -1] - ranked[:, -2]
        return best, np.flatnonzero(~(np.abs(lead) >= self.margin))


def label_rule(estimator: Any) -> LabelRule | None:
    """For one label a row. The scores are its probabilities, or else its decision function."""
    last = steps_of(estimator)[-1]
    name, has_probabilities = _rule_name(last), hasattr(last, "predict_proba")
    if name in _FROM:
        return label_rule(getattr(last, _FROM[name]))
    if name in ("FixedThresholdClassifier", "TunedThresholdClassifierCV"):
        return _by_threshold(last, has_probabilities)
    if name == "CatBoostClassifier" and len(last.classes_) == 2:
        threshold = float(last.get_metadata().get("binclass_probability_threshold", 0.5))
        return LabelRule(threshold=threshold) if "MultiClass" not in str(last.get_all_params()) else None
    if name == "OneVsRestClassifier":  # it compares its members' decision functions, if they have them
        members = [steps_of(member)[-1] for member in last.estimators_]
        plain = all(_rule_name(m) in _BY_DECISION or not hasattr(m, "decision_function") for m in members)
        return LabelRule() if plain and all(map(_rule_name, members)) else None
    if name in _BY_ARGMAX and has_probabilities:
        return LabelRule(margin=0)
    if name in _BY_BEST or (
        name in _BY_SIGN and not has_probabilities and len(vars(last).get("classes_", ())) < 3
    ):
        return LabelRule()
    return None


def _rule_name(estimator: Any) -> str:
    """A user's subclass may change either method."""
    known = is_known_code(type(estimator)) and hasattr(type(estimator), "predict")
    return type(estimator).predict.__qualname__.partition(".")[0] if known else ""


def _by_threshold(model: Any, has_probabilities: bool) -> LabelRule | None:
    if model.response_method == "decision_function" and has_probabilities:
        return None
    if hasattr(model, "best_threshold_"):
        threshold, positive = model.best_threshold_, model._curve_scorer._get_pos_label()
    else:
        threshold, positive = model.threshold, model.pos_label
    return LabelRule(
        threshold=0.5 * has_probabilities if threshold == "auto" else threshold,
        positive=1 if positive is None else model.classes_.tolist().index(positive),
    )

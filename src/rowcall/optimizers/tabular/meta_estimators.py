"""The estimators around other estimators that are converted. Each head repeats its library's arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.base import is_classifier

from rowcall.backends.sklearn.files import is_known_code, parts_of
from rowcall.backends.sklearn.labels import label_rule
from rowcall.optimizers.tabular import links
from rowcall.optimizers.tabular.features import Source, plan_for
from rowcall.optimizers.tabular.plan import Combined, Layers, Plan, Predictor, Steps
from rowcall.optimizers.tabular.signals import Unsupported, require
from rowcall.optimizers.tabular.tracing import Trace
from rowcall.optimizers.tabular.walk import title_of
from rowcall.tensors import Array, take_rows

Read = Callable[..., Plan | Combined]  # (estimator, source, *, raw)

_MOST_PASSED = 1000  # features that a stack passes through


def _calibrated(model: Any, source: Source, raw: bool, read: Read) -> Combined:
    folds = []
    for fold in model.calibrated_classifiers_:
        own = fold.estimator.classes_.tolist()
        require(len(own) == len(fold.classes) and own == sorted(own), "one of its folds lacks a class")
        require(fold.method in _CALIBRATORS, f"its method is {fold.method}")
        part = read(fold.estimator, source, raw=hasattr(fold.estimator, "decision_function"))
        head = partial(_CALIBRATORS[fold.method], fold.calibrators, part.output == "probabilities")
        is_steep = fold.method == "isotonic"
        folds.append(Combined(title_of(model), [part], head, "probabilities", is_steep=is_steep, scale="{}"))
    return Combined(title_of(model), folds, _mean, "probabilities", scale="{}")


def _one_against_rest(
    curve: Callable[[Any, Array], Array], calibrators: Sequence[Any], _: bool, scores: Array
) -> Array:
    probabilities = np.empty((len(scores), max(2, len(calibrators))))
    for back, calibrator in enumerate(reversed(calibrators), 1):  # of two classes, only the second has one
        probabilities[:, -back] = curve(calibrator, scores[:, -back])
    if len(calibrators) == 1:
        probabilities[:, 0] = 1.0 - probabilities[:, 1]
        return probabilities
    total = probabilities.sum(axis=1, keepdims=True)
    even = np.full_like(probabilities, 1 / len(calibrators))
    return np.asarray(np.divide(probabilities, total, out=even, where=total != 0))


def _sigmoid(calibrator: Any, scores: Array) -> Array:
    return np.asarray(expit(-(calibrator.a_ * scores + calibrator.b_)))


def _isotonic(calibrator: Any, scores: Array) -> Array:
    known, values = calibrator.X_thresholds_, calibrator.y_thresholds_
    if known.dtype == np.float64:
        return np.asarray(np.interp(scores, known, values))
    values = calibrator.f_(scores.astype(known.dtype).clip(known[0], known[-1]))
    return np.asarray(values, known.dtype).clip(max=1)


def _temperature(calibrators: Sequence[Any], are_probabilities: bool, scores: Array) -> Array:
    if are_probabilities:
        scores = np.log(
            (np.hstack([1 - scores[:, 1:], scores[:, 1:]]) if scores.shape[1] == 2 else scores) + 1e-12
        )
    return links.softmax(
        calibrators[0].beta_ * (np.hstack([-scores, scores]) if scores.shape[1] == 1 else scores)
    )


def _mean(*folds: Array) -> Array:
    return np.asarray(sum(folds, np.zeros(())) / len(folds))


def _with_threshold(model: Any, source: Source, raw: bool, read: Read) -> Combined:
    part, rule = read(getattr(model, "estimator_", model.estimator), source, raw=raw), label_rule(model)
    if rule is None or rule.threshold is None:
        raise Unsupported(f"its threshold is for {model.response_method}")
    threshold = rule.positive, rule.threshold
    return Combined(title_of(model), [part], np.asarray, part.output, threshold=threshold, scale="{}")


def _voting(model: Any, source: Source, raw: bool, read: Read) -> Combined:
    parts = [read(member, source) for member in model.estimators_]
    weights, name = model._weights_not_none, title_of(model)
    if not is_classifier(model):
        return Combined(name, parts, partial(_average, weights), "prediction")
    places = np.arange(len(model.classes_))
    require(
        all(np.array_equal(m.classes_, places) for m in model.estimators_), "its members have other classes"
    )
    if model.voting == "soft":
        return Combined(name, parts, partial(_average, weights), "probabilities")
    return Combined(
        name, parts, partial(_votes, weights or [1] * len(parts), places), "scores", takes_labels=True
    )


def _average(weights: Sequence[float] | None, *parts: Array) -> Array:
    return np.asarray(np.average(np.asarray(parts), axis=0, weights=weights))


def _votes(weights: Sequence[float], places: Array, *labels: Array) -> Array:
    return np.asarray(
        sum(float(w) * (label[:, None] == places) for w, label in zip(weights, labels, strict=True))
    )


def _stacking(model: Any, source: Source, raw: bool, read: Read) -> Combined:
    require(not isinstance(getattr(model, "_label_encoder", None), list), "it has several labels for a row")
    require(not is_classifier(model) or "predict" not in model.stack_method_, "it stacks its members' labels")
    members = zip(model.estimators_, methods := [m for m in model.stack_method_ if m], strict=True)
    parts = [read(member, source, raw=method == "decision_function") for member, method in members]
    # Of two probabilities the first says nothing more.
    starts = [int(method == "predict_proba" and len(model.classes_) == 2) for method in methods]
    if model.passthrough:
        parts, starts = [*parts, _passed_through(source)], [*starts, 0]
    stacked = model.transform(source.library.transform(source.rows))
    require(stacked.dtype.kind == "f", "it stacks more than numbers")
    rows = {"X": stacked.toarray() if (is_sparse := sparse.issparse(stacked)) else stacked}
    columns = [Trace(n, False) for n in range(rows["X"].shape[1])]
    final = read(
        model.final_estimator_,
        Source(Steps(itemgetter("X"), [], take_rows(rows, [0])), columns, rows),
        raw=raw,
    )
    as_dense = not (is_sparse and any(leaf.predictor.sparse_gaps for leaf in final.leaves()))
    require(as_dense, "it passes a sparse matrix through to XGBoost")
    head = partial(_side_by_side, starts, rows["X"].dtype)
    return Combined(title_of(model), parts, head, final.output, then=final, is_steep=True)


def _passed_through(source: Source) -> Plan:
    width = source.library.transform(source.library.example).shape[1]
    require(width <= _MOST_PASSED, f"it passes more than {_MOST_PASSED:,} features through")
    predictor = Predictor(Layers([np.eye(width)], [np.zeros(width)]), width, exact_ties=True)
    return replace(plan_for(source, predictor), rows=source.rows)


def _side_by_side(starts: Sequence[int], dtype: Any, *parts: Array) -> Array:
    return np.concatenate(
        [part[:, start:] for part, start in zip(parts, starts, strict=True)], 1, dtype=dtype
    )


def _transformed_target(model: Any, source: Source, raw: bool, read: Read) -> Combined:
    transformer, part = model.transformer_, read(model.regressor_, source)
    function: Any = getattr(transformer, "inverse_func", None)
    plan = Combined(title_of(model), [part], function, "prediction", scale="transformed target")
    if isinstance(function, np.ufunc) and not transformer.inv_kw_args:
        return plan
    step = None if all(map(is_known_code, parts_of(transformer))) else title_of(transformer)
    return replace(plan, head=partial(_inverse, transformer), is_steep=True, library_step=step)


def _inverse(transformer: Any, values: Array) -> Array:
    return np.asarray(transformer.inverse_transform(values)).reshape(len(values), -1)


_CALIBRATORS: dict[str, Callable[..., Array]] = {
    "sigmoid": partial(_one_against_rest, _sigmoid),
    "isotonic": partial(_one_against_rest, _isotonic),
    "temperature": _temperature,
}
META_ESTIMATORS: dict[str, Callable[[Any, Source, bool, Read], Combined]] = {
    "CalibratedClassifierCV": _calibrated,
    **dict.fromkeys(["FixedThresholdClassifier", "TunedThresholdClassifierCV"], _with_threshold),
    **dict.fromkeys(["VotingClassifier", "VotingRegressor"], _voting),
    **dict.fromkeys(["StackingClassifier", "StackingRegressor"], _stacking),
    "TransformedTargetRegressor": _transformed_target,
}

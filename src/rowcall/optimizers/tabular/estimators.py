"""The scikit-learn predictors that are converted: an allow-list of exact classes and their parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.ensemble._iforest import _average_path_length
from sklearn.utils import get_tags

from rowcall.kernels.trees import Tree, Trees, as_if_float32, codes_in
from rowcall.optimizers.tabular import links
from rowcall.optimizers.tabular.plan import Ensemble, Layers, Link, Predictor
from rowcall.optimizers.tabular.signals import name_of, require
from rowcall.tensors import Array

_MAX_WEIGHTS = 200_000  # in a larger network the arithmetic takes the time, and that is the same
_LOG = "log of the prediction"
_TREES = [f"{kind}Tree{task}" for kind in ("Decision", "Extra") for task in ("Classifier", "Regressor")]
_ACTIVATIONS: dict[str, Link | None] = {
    "identity": None,
    "relu": links.relu,
    "tanh": np.tanh,
    "logistic": links.sigmoid,
}


def _forest(forest: Any) -> Predictor:
    members, classifies = getattr(forest, "estimators_", [forest]), is_classifier(forest)
    require(not classifies or forest.n_outputs_ == 1, "it has several labels for a row")
    trees = [_tree(tree, tree.value.reshape(tree.node_count, -1)) for tree in _fitted_trees(members)]
    return Predictor(
        _rounding(trees, forest.n_features_in_, np.zeros(trees[0].value.shape[1])),
        forest.n_features_in_,
        [partial(links.over, len(trees))],
        "probabilities" if classifies else "prediction",
        takes_missing=get_tags(members[0]).input_tags.allow_nan and members[0].monotonic_cst is None,
        exact_ties=True,
        scale="probability" if classifies else "prediction",
    )


def _gradient_boosting(model: Any) -> Predictor:
    require(model.init in (None, "zero"), "it starts from another estimator's predictions")
    width, fitted = model.n_features_in_, _fitted_trees(model.estimators_.ravel())
    base = model._raw_predict_init(np.zeros((1, width), np.float32))[0]
    trees = [
        _tree(tree, model.learning_rate * tree.value[:, 0], n % len(base)) for n, tree in enumerate(fitted)
    ]
    predictor = Predictor(_rounding(trees, width, base), width)
    if not is_classifier(model):
        return predictor
    scale = "half the log-odds" if model.loss == "exponential" else "log-odds"
    return replace(predictor, links=[model._loss.predict_proba], output="probabilities", scale=scale)


def _histogram_boosting(model: Any) -> Predictor:
    """Its own encoder of categories runs as one of the pipeline's steps."""
    require(isinstance(model.loss, str), "it has a loss of its own")
    trees = [_histogram_tree(tree, n) for iteration in model._predictors for n, tree in enumerate(iteration)]
    width = model.n_features_in_
    ensemble = Ensemble(Trees.of(trees, width), model._baseline_prediction.ravel())
    if not is_classifier(model):
        scale = _LOG if model.loss in ("poisson", "gamma") else "prediction"
        return Predictor(ensemble, width, [model._loss.link.inverse], takes_missing=True, scale=scale)
    # The order of the softmax's sum follows the array's layout.
    softmax = [np.asfortranarray, model._loss.predict_proba, np.ascontiguousarray]
    after = [links.two_classes] if len(ensemble.base) == 1 else softmax
    return Predictor(ensemble, width, after, "probabilities", takes_missing=True, scale="log-odds")


def _isolation_forest(forest: Any) -> Predictor:
    width, trees = forest.n_features_in_, []
    lengths = zip(forest._decision_path_lengths, forest._average_path_length_per_tree, strict=True)
    for fitted, own, (taken, left) in zip(
        _fitted_trees(forest.estimators_), forest.estimators_features_, lengths, strict=True
    ):
        tree = _tree(fitted, (taken + left - 1.0)[:, None])
        trees.append(
            tree if forest._max_features == width else replace(tree, feature=own[tree.feature.clip(0)])
        )
    require(usual := _average_path_length([forest._max_samples])[0], "its trees saw one row each")
    return Predictor(
        _rounding(trees, width, np.zeros(1)),
        width,
        [partial(links.over, len(trees)), partial(_isolation_score, usual, forest.offset_)],
        "scores",
        scale="mean path length",
        takes_missing=get_tags(forest).input_tags.allow_nan,
    )


def _isolation_score(usual_length: float, offset: float, lengths: Array) -> Array:
    return -(2 ** (-lengths / usual_length)) - offset


def _fitted_trees(members: Sequence[Any]) -> list[Any]:
    require(all(name_of(member, "sklearn") in _TREES for member in members), "it has trees of another class")
    return [member.tree_ for member in members]


def _rounding(trees: list[Tree], width: int, base: Array) -> Ensemble:
    """These trees round a feature to float32 before they compare it."""
    joined = Trees.of(trees, width)
    return Ensemble(replace(joined, threshold=as_if_float32(joined.threshold)), base)


def _tree(tree: Any, values: Array, target: int = 0) -> Tree:
    splits = tree.children_left, tree.children_right, tree.feature, tree.threshold, tree.missing_go_to_left
    return Tree(*splits, values, tree.weighted_n_node_samples, target)


def _histogram_tree(tree: Any, target: int) -> Tree:
    nodes, members = tree.nodes, {}
    for n in np.flatnonzero(nodes["is_categorical"] > nodes["is_leaf"]).tolist():
        members[n] = codes_in(tree.raw_left_cat_bitsets[nodes["bitset_idx"][n]])
    left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(int))
    threshold = np.fmax(
        nodes["num_threshold"], -np.inf
    )  # NaN, between two infinities, has nothing on its left
    splits = nodes["feature_idx"], threshold, nodes["missing_go_to_left"], nodes["value"][:, None]
    return Tree(left, nodes["right"].astype(int), *splits, nodes["count"], target, members)


def _linear(model: Any) -> Predictor:
    require(isinstance(model.coef_, np.ndarray), "its coefficients are sparse")
    weights = np.atleast_2d(model.coef_).T
    predictor = Predictor(Layers([weights], [model.intercept_]), len(weights))
    if not is_classifier(model):
        return predictor
    binarizer = getattr(model, "_label_binarizer", None)
    require(not getattr(binarizer, "y_type_", "").startswith("multilabel"), "it has several labels for a row")
    if not hasattr(model, "predict_proba"):
        return replace(predictor, output="scores", scale="score")
    if len(model.classes_) == 2:
        plain = getattr(model, "loss", "log_loss") == "log_loss" and _multi_class(model) != "multinomial"
        require(plain, "its probabilities are not the sigmoid of its scores")
        return replace(predictor, links=[links.two_classes], output="probabilities", scale="log-odds")
    multinomial = getattr(model, "solver", "liblinear") != "liblinear" and _multi_class(model) != "ovr"
    require(multinomial, "its probabilities are not the softmax of its scores")
    return replace(predictor, links=[links.softmax], output="probabilities", scale="log-odds")


def _generalized_linear(model: Any) -> Predictor:
    if type(model._base_loss.link).__name__ == "IdentityLink":
        return _linear(model)
    return replace(_linear(model), links=[model._base_loss.link.inverse], scale=_LOG)


def _multi_class(model: Any) -> object:
    return getattr(model, "multi_class", None)  # a parameter before scikit-learn 1.8


def _network(model: Any) -> Predictor:
    require(sum(w.size for w in model.coefs_) <= _MAX_WEIGHTS, f"it has more than {_MAX_WEIGHTS:,} weights")
    layers = Layers(model.coefs_, model.intercepts_, _ACTIVATIONS[model.activation])
    predictor = Predictor(layers, len(model.coefs_[0]))
    if not is_classifier(model):
        require(model.out_activation_ == "identity", f"its last activation is {model.out_activation_}")
        return predictor
    if model.out_activation_ == "softmax":
        return replace(predictor, links=[links.softmax], output="probabilities")
    require(model.n_outputs_ == 1 and len(model.classes_) == 2, "it does not choose one of several classes")
    return replace(predictor, links=[links.two_classes], output="probabilities")


def _both(kind: str) -> list[str]:
    return [f"{kind}Classifier", f"{kind}Regressor"]


ESTIMATORS: dict[str, Callable[[Any], Predictor]] = {
    **dict.fromkeys([*_TREES, *_both("RandomForest"), *_both("ExtraTrees")], _forest),
    **dict.fromkeys(_both("GradientBoosting"), _gradient_boosting),
    **dict.fromkeys(_both("HistGradientBoosting"), _histogram_boosting),
    **dict.fromkeys(_both("MLP"), _network),
    **dict.fromkeys(["LinearRegression", "Ridge", "RidgeCV", "Lasso", "LassoCV", "ElasticNet"], _linear),
    **dict.fromkeys(["ElasticNetCV", "LogisticRegression", "LogisticRegressionCV", *_both("SGD")], _linear),
    **dict.fromkeys(["RidgeClassifier", "LinearSVC", "LinearSVR"], _linear),
    **dict.fromkeys(["PoissonRegressor", "GammaRegressor", "TweedieRegressor"], _generalized_linear),
    "IsolationForest": _isolation_forest,
}

"""The scikit-learn predictors that are converted: an allow-list of exact classes and their parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from rowcall.optimizers.tabular import predictor as links
from rowcall.optimizers.tabular.predictor import Layers, Link, Predictor, Scorer
from rowcall.optimizers.tabular.signals import Unsupported, name_of, require
from rowcall.optimizers.tabular.trees import MAX_CELLS, Tree, TreeGraph, codes_in, constant, require_size
from rowcall.tensors import Array

_MAX_WEIGHTS = 200_000  # in a larger network the arithmetic takes the time, and that is the same
_TREES = [f"{kind}Tree{task}" for kind in ("Decision", "Extra") for task in ("Classifier", "Regressor")]
_ACTIVATIONS: dict[str, Link] = {
    "identity": links.identity,
    "relu": links.relu,
    "tanh": np.tanh,
    "logistic": links.sigmoid,
}


class _LargeForest:
    """Too large for a graph: the library's own trees, without the checks that it makes for each of them."""

    dtype: type = np.float64

    def __init__(self, trees: list[Any]) -> None:
        self._trees, self.width = trees, trees[0].n_features
        self.row_cells = self.width + trees[0].value[0].size

    def __call__(self, matrix: Array) -> Array:
        rows = np.ascontiguousarray(matrix, np.float32)
        return np.reshape(sum(tree.predict(rows) for tree in self._trees), (len(rows), -1))

    def hard_rows(self, count: int, random: np.random.Generator) -> Array:
        matrix, tree = np.zeros((count, self.width)), self._trees[0]
        for column in np.unique(tree.feature[tree.feature >= 0]):
            matrix[:, column] = random.choice(tree.threshold[tree.feature == column], count).clip(-1e30, 1e30)
        return matrix


def _forest(forest: Any) -> Predictor:
    members, classifies = getattr(forest, "estimators_", [forest]), is_classifier(forest)
    require(not classifies or forest.n_outputs_ == 1, "it has several labels for a row")
    fitted = _fitted_trees(members)
    trees = [_tree(tree, tree.value.reshape(tree.node_count, -1)) for tree in fitted]
    try:
        require(sum(tree.value.size for tree in trees) <= MAX_CELLS, "its trees hold too many values")
        raw: Scorer = TreeGraph(trees, forest.n_features_in_, rounds=True)
    except Unsupported:
        raw = _LargeForest(fitted)
    return Predictor(
        raw,
        [partial(links.over, len(trees))],
        "probabilities" if classifies else "prediction",
        takes_missing=get_tags(members[0]).input_tags.allow_nan and members[0].monotonic_cst is None,
        exact_ties=True,
    )


def _gradient_boosting(model: Any) -> Predictor:
    require(model.init in (None, "zero"), "it starts from another estimator's predictions")
    require_size(0, model.estimators_.size)
    start = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    trees = [constant(value, target) for target, value in enumerate(start)]
    for n, tree in enumerate(_fitted_trees(model.estimators_.ravel())):
        trees.append(_tree(tree, model.learning_rate * tree.value[:, 0], n % len(start)))
    graph = TreeGraph(trees, model.n_features_in_, rounds=True)
    return (
        Predictor(graph, [model._loss.predict_proba], "probabilities")
        if is_classifier(model)
        else Predictor(graph)
    )


def _histogram_boosting(model: Any) -> Predictor:
    """Its own encoder of categories runs as one of the pipeline's steps."""
    require(isinstance(model.loss, str), "it has a loss of its own")
    sizes = [len(tree.nodes) for iteration in model._predictors for tree in iteration]
    require_size(sum(sizes), len(sizes))
    trees = [constant(value, target) for target, value in enumerate(model._baseline_prediction.ravel())]
    trees += [_histogram_tree(tree, n) for iteration in model._predictors for n, tree in enumerate(iteration)]
    graph = TreeGraph(trees, model.n_features_in_)
    if is_classifier(model):  # the order of the softmax's sum follows the array's layout
        after = [np.asfortranarray, model._loss.predict_proba, np.ascontiguousarray]
        return Predictor(graph, after, "probabilities", takes_missing=True)
    return Predictor(graph, [model._loss.link.inverse], takes_missing=True)


def _fitted_trees(members: Sequence[Any]) -> list[Any]:
    require(all(name_of(member, "sklearn") in _TREES for member in members), "it has trees of another class")
    return [member.tree_ for member in members]


def _tree(tree: Any, values: Array, target: int = 0) -> Tree:
    splits = tree.children_left, tree.children_right, tree.feature, tree.threshold, tree.missing_go_to_left
    return Tree(*splits, values[:, 0] if values.shape[1] == 1 else values, target)


def _histogram_tree(tree: Any, target: int) -> Tree:
    nodes, members = tree.nodes, {}
    for n in np.flatnonzero(nodes["is_categorical"] > nodes["is_leaf"]).tolist():
        words = tree.raw_left_cat_bitsets[nodes["bitset_idx"][n]]
        members[n] = codes_in(words)
    left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(int))
    splits = nodes["feature_idx"], nodes["num_threshold"], nodes["missing_go_to_left"]
    return Tree(left, nodes["right"].astype(int), *splits, nodes["value"], target, members)


def _linear(model: Any) -> Predictor:
    require(isinstance(model.coef_, np.ndarray), "its coefficients are sparse")
    layers = Layers(
        [np.atleast_2d(model.coef_).T], [model.intercept_], links.identity, not is_classifier(model)
    )
    if not is_classifier(model):
        return Predictor(layers)
    binarizer = getattr(model, "_label_binarizer", None)
    require(not getattr(binarizer, "y_type_", "").startswith("multilabel"), "it has several labels for a row")
    if not hasattr(model, "predict_proba"):
        return Predictor(layers, output="scores")
    if len(model.classes_) == 2:
        plain = getattr(model, "loss", "log_loss") == "log_loss" and _multi_class(model) != "multinomial"
        require(plain, "its probabilities are not the sigmoid of its scores")
        return Predictor(layers, [links.sigmoid, links.both_classes], "probabilities")
    multinomial = getattr(model, "solver", "liblinear") != "liblinear" and _multi_class(model) != "ovr"
    require(multinomial, "its probabilities are not the softmax of its scores")
    return Predictor(layers, [links.softmax], "probabilities")


def _multi_class(model: Any) -> object:
    return getattr(model, "multi_class", None)  # a parameter before scikit-learn 1.8


def _network(model: Any) -> Predictor:
    require(sum(w.size for w in model.coefs_) <= _MAX_WEIGHTS, f"it has more than {_MAX_WEIGHTS:,} weights")
    layers = Layers(model.coefs_, model.intercepts_, _ACTIVATIONS[model.activation], not is_classifier(model))
    if not is_classifier(model):
        require(model.out_activation_ == "identity", f"its last activation is {model.out_activation_}")
        return Predictor(layers)
    if model.out_activation_ == "softmax":
        return Predictor(layers, [links.softmax], "probabilities")
    require(model.n_outputs_ == 1 and len(model.classes_) == 2, "it does not choose one of several classes")
    return Predictor(layers, [links.sigmoid, links.both_classes], "probabilities")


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
}

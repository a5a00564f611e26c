"""XGBoost's and LightGBM's trees, read from their own formats: an allow-list of objectives and parameters."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np

from rowcall.backends.boosters.booster import Booster
from rowcall.optimizers.tabular import predictor as links
from rowcall.optimizers.tabular.predictor import Link, Predictor
from rowcall.optimizers.tabular.signals import name_of, require
from rowcall.optimizers.tabular.trees import Tree, TreeGraph, codes_in, constant, require_size
from rowcall.tensors import Array

_WRAPPERS = {
    "xgboost": ("XGBClassifier", "XGBRegressor", "XGBRFClassifier", "XGBRFRegressor"),
    "lightgbm": ("LGBMClassifier", "LGBMRegressor"),
}
_XGBOOST: dict[str, list[Link]] = {
    **{f"reg:{loss}error": [] for loss in ("squared", "squaredlog", "pseudohuber", "absolute", "quantile")},
    **{f"rank:{measure}": [] for measure in ("ndcg", "map", "pairwise")},
    **{name: [links.exp] for name in ("count:poisson", "reg:gamma", "reg:tweedie")},
    **{name: [links.sigmoid] for name in ("binary:logistic", "reg:logistic")},
    "multi:softprob": [links.native_softmax],
    "multi:softmax": [links.softmax],
}
_LIGHTGBM: dict[str, list[Link]] = {
    **{name: [] for name in ("regression", "regression_l1", "huber", "fair", "quantile", "mape")},
    **{name: [] for name in ("lambdarank", "rank_xendcg")},
    **{name: [links.exp] for name in ("poisson", "gamma", "tweedie")},
    **{name: [links.sigmoid] for name in ("binary", "multiclassova", "cross_entropy")},
    "multiclass": [links.native_softmax],
}
_NODE_BYTES = 50  # the most that a node takes in the format of XGBoost, unless the trees are tiny
_ZERO = float(np.float32(1e-35))  # LightGBM reads any smaller value as 0


def require_plain(wrapper: Any, library: str) -> None:
    """A scikit-learn wrapper must add nothing to its booster but the names of the classes."""
    require((name := name_of(wrapper, library)) in _WRAPPERS.get(library, ()), f"{name} is not converted")
    parameters = wrapper.get_params()
    require(not callable(parameters["objective"]), "it has an objective of its own")
    require(np.isnan(parameters.get("missing", np.nan)), "it takes a number for a gap")
    require(parameters.get("device") in (None, "cpu"), "it is set to run on a GPU")
    require(not any("pred" in name and parameters[name] for name in parameters), "it has prediction settings")


def predictor_of(booster: Booster, classifies: bool) -> Predictor:
    require(booster.library in _READERS, f"{booster.title} is not converted")
    require(
        all(f.kind in ("number", "category") for f in booster.features), "it does not tell its categories"
    )
    graph, after = _READERS[booster.library](booster)
    if classifies:
        require(booster.classes, "it does not choose one of several classes")
        after = [*after, links.both_classes] if graph.scores == 1 else after
    output = "probabilities" if classifies else "prediction"
    return Predictor(graph, after, output, takes_missing=True, sparse_gaps=booster.library == "xgboost")


def _xgboost(booster: Booster) -> tuple[TreeGraph, list[Link]]:
    require(booster.objective in _XGBOOST, f"its objective is {booster.objective}")
    require(booster.objective != "multi:softmax" or booster.classes, "it predicts the number of a class")
    require_size(len(booster.data) // _NODE_BYTES, booster.native.num_boosted_rounds())  # before reading them
    kind = msgspec.json.decode(booster.native.save_config())["learner"]["gradient_booster"]["name"]
    require(kind == "gbtree", f"its booster is {kind}")
    dump = msgspec.json.decode(booster.native[: booster.iterations or 0].save_raw("json"))
    model = dump["learner"]["gradient_booster"]["model"]
    require(not any(weight != 1 for weight in model.get("weight_drop", ())), "its trees have weights")
    trees = [constant(value, target) for target, value in enumerate(_xgboost_start(booster))]
    trees += map(_xgboost_tree, model["trees"], model["tree_info"])
    return TreeGraph(trees, len(booster.features), dtype=np.float32, strict=True), _XGBOOST[booster.objective]


def _xgboost_start(booster: Booster) -> Array:
    """The scores before any tree. They are stored in the objective's terms, so empty trees are run."""
    dump = msgspec.json.decode(booster.native[:1].save_raw("json"))
    for tree in dump["learner"]["gradient_booster"]["model"]["trees"]:
        require(int(tree["tree_param"]["size_leaf_vector"]) <= 1, "its leaves hold several values")
        tree["split_conditions"] = [0.0] * len(tree["split_conditions"])
    empty = type(booster.native)({"nthread": 1}, model_file=bytearray(msgspec.json.encode(dump)))
    row = np.zeros((1, len(booster.features)))
    return np.ravel(empty.inplace_predict(row, predict_type="margin", validate_features=False))


def _xgboost_tree(tree: dict[str, Any], target: int) -> Tree:
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    values, missing_left = (
        np.array(tree["split_conditions"], np.float32),
        np.array(tree["default_left"], bool),
    )
    spans = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
    members = {n: frozenset(tree["categories"][at : at + size]) for n, at, size in spans if left[n] >= 0}
    if nodes := list(members):  # its members go right
        left[nodes], right[nodes], missing_left[nodes] = right[nodes], left[nodes], ~missing_left[nodes]
    return Tree(left, right, np.array(tree["split_indices"]), values, missing_left, values, target, members)


def _lightgbm(booster: Booster) -> tuple[TreeGraph, list[Link]]:
    text = booster.data.decode().replace("\r\n", "\n").partition("\nend of trees\n")[0]
    header, *blocks = (
        {name: value for name, _, value in (line.partition("=") for line in block.split("\n"))}
        for block in text.split("\nTree=")
    )
    known = booster.objective in _LIGHTGBM and "sqrt" not in header["objective"]
    require(known, f"its objective is {header.get('objective', 'its own')}")
    require_size(sum(2 * int(block["num_leaves"]) for block in blocks), len(blocks))
    scores = int(header["num_tree_per_iteration"])
    trees = [_lightgbm_tree(block, n % scores) for n, block in enumerate(blocks)]
    after: list[Link] = [partial(links.over, len(trees) // scores)] if "average_output" in header else []
    if (slope := re.search(r"sigmoid:(\S+)", header["objective"])) and float(slope[1]) != 1:
        after.append(partial(links.times, float(slope[1])))
    return TreeGraph(trees, len(booster.features)), after + _LIGHTGBM[booster.objective]


def _lightgbm_tree(block: dict[str, str], target: int) -> Tree:
    def read(name: str, kind: type = int) -> Array:
        return np.array(list(map(kind, block[name].split())), kind)

    require(block.get("is_linear", "0") == "0", "its leaves hold linear models")
    if len(leaves := read("leaf_value", float)) == 1:
        return constant(leaves[0], target)
    decision, threshold = read("decision_type"), read("threshold", float)
    categorical, gaps = decision & 1 == 1, decision >> 2  # gaps are: 0 not expected, 1 zeros too, 2 NaN
    require(not (gaps == 1).any(), "it takes zero for a gap")
    members = {}
    if categorical.any():
        bounds, words = read("cat_boundaries"), read("cat_threshold")
        for n in np.flatnonzero(categorical).tolist():
            members[n] = codes_in(words[bounds[int(threshold[n])] : bounds[int(threshold[n]) + 1]])
    missing_left = ~categorical & np.where(gaps == 2, decision & 2 == 2, threshold >= 0)
    beside_zero = np.where(threshold < 0, np.nextafter(-_ZERO, -1), _ZERO)
    threshold = np.where(np.abs(threshold) <= _ZERO, beside_zero, threshold)
    # Its leaves are numbered apart, from -1 down. Here they follow the splits.
    left, right = (np.where(c < 0, len(c) + ~c, c) for c in (read("left_child"), read("right_child")))
    blank = np.full(len(leaves), -1)
    splits = [
        np.concatenate([a, blank]) for a in (left, right, read("split_feature"), threshold, missing_left)
    ]
    left, right, feature, threshold, missing_left = splits
    values = np.concatenate([np.zeros(len(decision)), leaves])
    return Tree(left, right, feature, threshold, missing_left, values, target, members)


_READERS: dict[str, Callable[[Booster], tuple[TreeGraph, list[Link]]]] = {
    "xgboost": _xgboost,
    "lightgbm": _lightgbm,
}

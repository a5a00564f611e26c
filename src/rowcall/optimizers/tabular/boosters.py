"""XGBoost's and LightGBM's trees, read from their own formats: an allow-list of objectives and parameters."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rowcall.backends.boosters import ubjson
from rowcall.backends.boosters.booster import Booster
from rowcall.backends.boosters.tree_checks import lightgbm_blocks
from rowcall.kernels.trees import Tree, Trees, as_if_float32, codes_in
from rowcall.optimizers.tabular import links
from rowcall.optimizers.tabular.hard_rows import hard_inputs
from rowcall.optimizers.tabular.plan import Ensemble, Link, Plan, Predictor, Steps, columns_in
from rowcall.optimizers.tabular.signals import name_of, require
from rowcall.optimizers.tabular.tracing import Trace, features_of, with_categories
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
_SCALES: dict[Link, str] = {
    links.exp: "log of the prediction",
    **dict.fromkeys([links.sigmoid, links.softmax, links.native_softmax], "log-odds"),
}
_ZERO = float(np.float32(1e-35))  # LightGBM reads any smaller value as 0


def plan_of(model: Any) -> Plan:
    """For a `BoosterModel`."""
    specs, classifies = model.signature.inputs, any(s.name != "prediction" for s in model.signature.outputs)
    predictor = predictor_of(model.booster, classifies)
    traces = [Trace(n, spec.is_string) for n, spec in enumerate(columns_in(specs))]
    traces = with_categories(traces, model.booster.features)
    steps = Steps(model.matrix, [], model.traits.example)
    features = features_of(specs, traces, steps)
    return Plan(features, predictor, steps, hard_inputs(features, predictor, steps.example))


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
    predictor = _READERS[booster.library](booster)
    scale = next((_SCALES[link] for link in predictor.links if link in _SCALES), "prediction")
    predictor = replace(predictor, scale=scale)
    if not classifies:
        return predictor
    if booster.classes is None and booster.objective == "binary:logistic":
        return replace(predictor, output="probabilities", has_several_labels=True)
    require(booster.classes, "it does not choose one of several classes")
    after = list(predictor.links)
    if after[-1:] == [links.sigmoid] and booster.objective != "multiclassova":
        after[-1] = links.two_classes
    return replace(predictor, links=after, output="probabilities")


def for_sparse_matrix(predictor: Predictor) -> Predictor:
    """XGBoost takes the zeros that the matrix leaves out for gaps. LightGBM reads tiny values as they are."""
    if predictor.sparse_gaps:
        return replace(predictor, zero_gaps=dict.fromkeys(range(predictor.width), 0.0))
    ensemble: Any = predictor.scorer
    threshold = ensemble.trees.threshold
    threshold = np.where(threshold == np.nextafter(-_ZERO, -1), -_ZERO, threshold)
    return replace(predictor, scorer=replace(ensemble, trees=replace(ensemble.trees, threshold=threshold)))


def _xgboost(booster: Booster) -> Predictor:
    require(booster.objective in _XGBOOST, f"its objective is {booster.objective}")
    require(booster.objective != "multi:softmax" or booster.classes, "it predicts the number of a class")
    dump = ubjson.loads(bytes(booster.native.save_raw("ubj")))
    outer = dump["learner"]["gradient_booster"]
    require(outer["name"] in ("gbtree", "dart"), f"its booster is {outer['name']}")
    model, base = outer.get("gbtree", outer)["model"], _xgboost_base(booster)
    count = model["iteration_indptr"][booster.iterations or -1]
    require(count, "it has no trees")
    trees = list(map(_xgboost_tree, model["trees"][:count], model["tree_info"]))
    for tree, weight in zip(trees, outer.get("weight_drop", model.get("weight_drop", ())), strict=False):
        if "gbtree" in outer:  # up to 3.2, `dart` runs each tree as a model, and takes the base off again
            tree.value[:] = tree.value + base[tree.target] - base[tree.target]
        tree.value[:] *= np.float32(weight)
    joined = Trees.of(trees, width := len(booster.features), members_go_right=True)
    ensemble = Ensemble(replace(joined, threshold=as_if_float32(joined.threshold, strict=True)), base)
    after = _XGBOOST[booster.objective]
    if booster.objective == "reg:quantileerror" and list(dump["version"]) >= [3, 4]:
        after = [np.sort]  # it sorts a row's quantiles
    return Predictor(ensemble, width, after, takes_missing=True, sparse_gaps=True)


def _xgboost_base(booster: Booster) -> Array:
    """The scores before any tree. They are stored in the objective's terms, so empty trees are run."""
    dump = json.loads(booster.native[:1].save_raw("json"))  # it may hold NaN, which msgspec refuses
    outer = dump["learner"]["gradient_booster"]
    for tree in outer.get("gbtree", outer)["model"]["trees"]:
        for name in {"split_conditions", "leaf_weights"} & tree.keys():
            tree[name] = [0.0] * len(tree[name])
    empty = type(booster.native)(
        {"nthread": 1}, model_file=bytearray(json.dumps(dump, ensure_ascii=False).encode())
    )
    row = np.zeros((1, len(booster.features)))
    return np.array(empty.inplace_predict(row, predict_type="margin", validate_features=False)).ravel()


def _xgboost_tree(tree: dict[str, Any], target: int) -> Tree:
    left, right, feature = (
        np.array(tree[key], int) for key in ("left_children", "right_children", "split_indices")
    )
    threshold, missing_left = np.array(tree["split_conditions"], np.float32), np.array(tree["default_left"])
    spans = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
    members = {n: tree["categories"][at : at + size] for n, at, size in spans}
    values = threshold[:, None].copy()
    if (width := int(tree["tree_param"]["size_leaf_vector"])) > 1:  # a leaf's `right` numbers its values
        values = np.array(tree["leaf_weights"], np.float32).reshape(-1, width)[np.where(left < 0, right, 0)]
    cover = np.array(tree["sum_hessian"], float)
    return Tree(left, right, feature, threshold, missing_left, values, cover, int(target), members)


def _lightgbm(booster: Booster) -> Predictor:
    header, *blocks = lightgbm_blocks(booster.data.decode().replace("\r\n", "\n"))
    known = booster.objective in _LIGHTGBM and "sqrt" not in header["objective"]
    require(known, f"its objective is {header.get('objective', 'its own')}")
    require(blocks, "it has no trees")
    scores, width = int(header["num_tree_per_iteration"]), len(booster.features)
    trees, zero_is_gap = zip(
        *(_lightgbm_tree(block, n % scores) for n, block in enumerate(blocks)), strict=True
    )
    after: list[Link] = [partial(links.over, len(trees) // scores)] if "average_output" in header else []
    if (slope := re.search(r"sigmoid:(\S+)", header["objective"])) and float(slope[1]) != 1:
        after.append(partial(links.times, float(slope[1])))
    kinds = set[tuple[int, bool]]().union(*zero_is_gap)
    require(len(dict(kinds)) == len(kinds), "only some splits of a column take zero for a gap")
    return Predictor(
        Ensemble(Trees.of(trees, width), np.zeros(scores)),
        width,
        after + _LIGHTGBM[booster.objective],
        takes_missing=True,
        zero_gaps={feature: _ZERO for feature, is_gap in kinds if is_gap},
    )


def _lightgbm_tree(block: dict[str, str], target: int) -> tuple[Tree, set[tuple[int, bool]]]:
    """With the tree come its splits' features, each with whether the split takes zero for a gap."""

    def read(name: str, kind: type = int) -> Array:
        return np.array(list(map(kind, block.get(name, "").split())), kind)

    require(block.get("is_linear", "0") == "0", "its leaves hold linear models")
    leaves, feature = read("leaf_value", float), read("split_feature")
    decision, threshold = read("decision_type"), read("threshold", float)
    categorical, gaps = decision & 1 == 1, decision >> 2  # gaps are: 0 not expected, 1 zeros too, 2 NaN
    members = {}
    if categorical.any():
        bounds, words = read("cat_boundaries"), read("cat_threshold")
        for n in np.flatnonzero(categorical).tolist():
            members[n] = codes_in(words[bounds[int(threshold[n])] : bounds[int(threshold[n]) + 1]])
    missing_left = ~categorical & np.where(gaps > 0, decision & 2 == 2, threshold >= 0)
    beside_zero = np.where(threshold < 0, np.nextafter(-_ZERO, -1), _ZERO)
    threshold = np.where(np.abs(threshold) <= _ZERO, beside_zero, threshold)
    # Its leaves are numbered apart, from -1 down. Here they follow the splits.
    left, right = (np.where(c < 0, len(c) + ~c, c) for c in (read("left_child"), read("right_child")))
    blank = np.full(len(leaves), -1)
    left, right, *splits = (
        np.concatenate([a, blank]) for a in (left, right, feature, threshold, missing_left)
    )
    values = np.concatenate([np.zeros(len(decision)), leaves])[:, None]
    zero_is_gap = set(zip(feature.tolist(), ((gaps == 1) & ~categorical).tolist(), strict=True))
    cover = np.concatenate([read("internal_count"), read("leaf_count") if len(decision) else [1]])
    return Tree(left, right, splits[0], splits[1], splits[2], values, cover, target, members), zero_is_gap


_READERS: dict[str, Callable[[Booster], Predictor]] = {"xgboost": _xgboost, "lightgbm": _lightgbm}

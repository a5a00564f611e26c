"""XGBoost and LightGBM follow a file's indices unchecked, so one that is wrong would end the process.

Each check raises `ValueError` for such a file, before its library sees it.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_MOST_CATEGORIES = 2**24  # XGBoost's limit. It makes a bit for each code up to the highest


def check_xgboost(learner: Mapping[str, Any]) -> None:
    sizes, outer = learner["learner_model_param"], learner["gradient_booster"]
    width = int(sizes["num_feature"])
    scores = max(1, int(sizes["num_class"]), int(sizes.get("num_target", 1)))
    model = outer.get("gbtree", outer)["model"]
    if outer["name"] == "gblinear":
        require(len(model["weights"]) == (width + 1) * scores, "the number of its weights")
        return
    count = len(trees := model["trees"])
    require(sorted(tree["id"] for tree in trees) == list(range(count)), "the numbering of its trees")
    require(len(model["tree_info"]) == count and within(model["tree_info"], 0, scores), "a tree's output")
    require(_are_offsets(model.get("iteration_indptr", ()), count), "the list of its iterations")
    weights = outer.get("weight_drop", model.get("weight_drop", ()))
    require(len(weights) in (0, count), "the number of its trees' weights")
    if lists := model.get("cats"):
        places = lists["sorted_idx"]
        sound = _are_offsets(lists["feature_segments"], len(places)) and within(places, 0, len(places))
        sound &= all(_are_offsets(each.get("offsets", ()), len(each["values"])) for each in lists["enc"])
        require(sound, "a list of categories")
    for number, tree in enumerate(trees):
        require(_is_xgboost_tree(tree, width, scores), f"tree {number}")


def _is_xgboost_tree(tree: Mapping[str, Any], width: int, scores: int) -> bool:
    keys = "left_children", "right_children", "split_indices", "parents"
    left, right, feature, parents = arrays = [np.asarray(tree[key], np.int64) for key in keys]
    count, values = int(tree["tree_param"]["num_nodes"]), int(tree["tree_param"]["size_leaf_vector"])
    kinds = np.asarray(tree.get("split_type", np.zeros(len(left))))
    others = kinds, tree["split_conditions"], tree["default_left"]
    if not count or values not in (0, 1, scores) or any(len(array) != count for array in (*arrays, *others)):
        return False
    splits = left != -1
    if values > 1:  # XGBoost checks no array of such a tree. A leaf's `right` numbers its vector
        shortest = min(len(tree.get(key, ())) for key in ("loss_changes", "sum_hessian"))
        if shortest < count or not within(right[~splits], 0, len(tree.get("leaf_weights", ())) // values):
            return False
    nodes, starts, lengths = (
        np.asarray(tree.get(f"categories_{key}", ()), np.int64) for key in ("nodes", "segments", "sizes")
    )
    codes = tree.get("categories", ())
    return (
        _are_children(np.concatenate([left[splits], right[splits]]), 0, count)
        and within(left[splits], 0, count - 1)  # it may take the next node for the right child
        and within(feature[splits], 0, width)
        and within(parents[1:], 0, count)
        and len(nodes) == len(starts) == len(lengths)
        and np.array_equal(nodes, np.flatnonzero(kinds))
        and within(np.concatenate([starts, lengths, starts + lengths]), 0, len(codes) + 1)
        and within(codes, 0, _MOST_CATEGORIES)
    )


def lightgbm_blocks(text: str) -> list[dict[str, str]]:
    """The header's fields, and then those of each tree."""
    return [
        {name: value for name, _, value in (line.partition("=") for line in lines.split("\n"))}
        for block in text.partition("\nend of trees\n")[0].split("\nTree=")
        for lines in block.partition("\n\n")[:1]
    ]


def check_lightgbm(header: Mapping[str, str], trees: list[dict[str, str]]) -> None:
    scores = int(header["num_class"])
    require(bool(header.get("objective", "custom").strip()), "its objective")
    stated = [
        header.get("num_tree_per_iteration", scores),
        *re.findall(r"num_class:(\S*)", header.get("objective", "")),
    ]
    require(scores > 0 and set(map(int, stated)) == {scores}, "the number of its classes")
    listed = len(header["tree_sizes"].split()) if "tree_sizes" in header else len(trees)
    require(listed == len(trees) and not listed % scores, "the number of its trees")
    for number, tree in enumerate(trees):
        require(_is_lightgbm_tree(tree, int(header["max_feature_idx"]) + 1), f"tree {number}")


def _is_lightgbm_tree(tree: Mapping[str, str], width: int) -> bool:
    def read(name: str, kind: type = int) -> Any:
        return np.array(tree.get(name, "").split(), kind)

    leaves, sets = int(tree["num_leaves"]), int(tree["num_cat"])
    if leaves < 1 or len(tree["leaf_value"].split()) != leaves:
        return False
    if tree.get("is_linear", "0") != "0":
        counts, used = read("num_features"), read("leaf_features")
        sound = len(counts) == leaves and counts.sum() == len(used) == len(read("leaf_coeff", float))
        if not (sound and within(counts, 0, width + 1) and within(used, 0, width)):
            return False
    if leaves == 1:
        return True
    left, right, feature, decision = map(
        read, ("left_child", "right_child", "split_feature", "decision_type")
    )
    threshold, bounds = read("threshold", float), read("cat_boundaries")
    return (
        all(len(array) == leaves - 1 for array in (left, right, feature, decision, threshold))
        and _are_children(np.concatenate([left, right]), -leaves, leaves - 1)  # leaves count from -1 down
        and within(feature, 0, width)
        and within(threshold[decision & 1 == 1], 0, sets)
        and (not sets or (len(bounds) == sets + 1 and _are_offsets(bounds, len(read("cat_threshold")))))
    )


def _are_children(nodes: Any, low: int, high: int) -> bool:
    """If no node has two parents and the root has none, every path from the root ends."""
    return within(nodes, low, high) and bool(nodes.all()) and len(np.unique(nodes)) == len(nodes)


def _are_offsets(values: Any, most: int) -> bool:
    return within(values, 0, most + 1) and bool((np.diff(values) >= 0).all())


def within(values: Any, low: int, high: int) -> bool:
    values = np.asarray(values)
    return not values.size or bool(low <= values.min() and values.max() < high)


def require(is_sound: bool, what: str) -> None:
    if not is_sound:
        raise ValueError(f"{what} is damaged. Copy or save the file again")

"""Files of trees, and the kernels that trust what was read from them. No index may lead out of its array."""

import re
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd

from rowcall import RowcallError
from rowcall.backends.boosters.libraries import LIBRARIES
from rowcall.backends.boosters.model import BoosterModel
from rowcall.kernels.forest import Forest
from rowcall.kernels.shap import TreeShap
from rowcall.kernels.trees import BadTrees, Tree, Trees
from rowcall.optimizers.tabular.boosters import predictor_of

VALUES = np.array([0, 1, 2, 3, 40, -1, 0.5, 1e-200, 1e39, -1e308, 1e308, np.inf, -np.inf, np.nan])
NUMERALS = [b"%d" % n for n in (*range(-4, 12), 33, 255, 2**16, 2**24 - 1, 2**31 - 1, -(2**31), 2**32, 2**63)]
NUMERALS += [b"", b"0.5", b"1e39", b"NaN", b"nan", b"inf", b"0 0", b"0,0"]


@cache
def sound_files(library):
    """Each has few trees, so that most edits hit one."""
    random = np.random.default_rng(0)
    x = pd.DataFrame({"a": random.normal(size=90), "c": pd.Categorical(random.choice(list("pqrstu"), 90))})
    y = (x.a > 0) + x.c.isin(["p", "s"]).astype(int)
    if library == "xgboost":
        import xgboost

        base = {"max_depth": 2, "verbosity": 0, "nthread": 1, "objective": "multi:softprob", "num_class": 3}
        rows, numbers = xgboost.DMatrix(x, y, enable_categorical=True), xgboost.DMatrix(x[["a"]], y)
        others = {"multi_strategy": "multi_output_tree"}, {"booster": "dart"}, {"booster": "gblinear"}
        models = [xgboost.train(base, rows, 1), *(xgboost.train(base | own, numbers, 1) for own in others)]
        return [bytes(model.save_raw(form)) for model in models for form in ("json", "ubj")]
    if library == "lightgbm":
        import lightgbm

        base = {"num_leaves": 4, "min_data_in_leaf": 2, "min_data_per_group": 2, "verbose": -1, "n_jobs": 1}
        others = {}, {"objective": "multiclass", "num_class": 3}, {"linear_tree": True}
        models = [lightgbm.train(base | own, lightgbm.Dataset(x, y), 2) for own in others]
    else:
        import catboost

        base = {"iterations": 2, "depth": 2, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
        others = {}, {"one_hot_max_size": 9, "loss_function": "MultiClass"}, {"grow_policy": "Depthwise"}
        models = [catboost.CatBoost(base | own).fit(x, y, cat_features=["c"]) for own in others]
        for model in models:
            del model.get_metadata()["model_guid"], model.get_metadata()["train_finish_time"]
    return [LIBRARIES[library].bytes_of(model) for model in models]


def _edited(library, data):
    """The first byte picks a sound file, and whether each three more replace a number in it or a byte."""
    files, choice = sound_files(library), sum(data[:1])
    file = files[choice % len(files)]
    by_number = b"\0" not in file and choice < 128
    pieces = re.split(rb"(-?\d[\d.eE+-]*)", file) if by_number else bytearray(file)
    for low, high, value in zip(data[1::3], data[2::3], data[3::3], strict=False):
        if by_number:
            pieces[(low + 256 * high) % (len(pieces) // 2) * 2 + 1] = NUMERALS[value % len(NUMERALS)]
        else:
            pieces[(low + 256 * high) % len(pieces)] = value
    return b"".join(pieces) if by_number else bytes(pieces)


def _booster_file(library, data):
    """It is refused, or neither its library nor the kernels fail on it. A library fails by crashing."""
    with suppress(RowcallError), np.errstate(all="ignore"):
        model = BoosterModel(LIBRARIES[library](_edited(library, data), "file"))
        inputs = {name: array.repeat(len(VALUES), axis=0) for name, array in model.traits.example.items()}
        for spec in model.signature.inputs:
            if not spec.is_string:
                inputs[spec.name].T[:] = VALUES.clip(-99, 99)
        model.run(inputs)
        try:
            ensemble = predictor_of(model.booster, model.classes is not None).scorer
        except Exception:  # the library then runs it
            return
        with suppress(BadTrees):
            _run_kernels(ensemble.trees, ensemble.base, len(model.booster.features))


def xgboost_file(data):
    _booster_file("xgboost", data)


def lightgbm_file(data):
    _booster_file("lightgbm", data)


def catboost_file(data):
    _booster_file("catboost", data)


def edits():
    return [bytes([file]) + edit for file in (*range(8), 128) for edit in (b"", b"\x40\x00\x04")]


def _run_kernels(trees, base, width):
    """All loops agree. Returns the features, the scores, and the sums of the last score's explanations."""
    features, forest = np.random.default_rng(0).choice(VALUES, (width, 40)), Forest(trees, base)
    first, *others = (forest(features, np.zeros(40, bool), loop) for loop in forest.loops)
    assert all(np.array_equal(first, other, equal_nan=True) for other in others)
    shap, score = TreeShap(trees, forest, np.arange(width), width), int(trees.targets.max())
    many, few = (shap(features[:, :rows].copy(), np.zeros(rows, bool), score) for rows in (40, 2))
    np.testing.assert_array_equal(many[:, :2], few)
    return features, first, many.sum(axis=0) + shap.mean[score] + base[score]


def tree_arrays(data):
    """Lines are trees, with four bytes a node. What passes the checks adds up as a plain walk does."""
    trees = []
    for line in data.split(b"\n")[:9]:
        left, right, feature, rest = (
            np.frombuffer(line[: len(line) // 4 * 4], "i1").reshape(-1, 4).T.astype(int)
        )
        sets = {n: [code for code in range(6) if rest[n] >> code & 1] for n in np.flatnonzero(feature & 4)}
        arrays = left, right, feature & ~12, VALUES[rest % len(VALUES)], feature & 8, rest[:, None] * 1.0
        trees.append(Tree(*arrays, cover=rest % 5, target=len(line) % 4, members=sets))
    with suppress(BadTrees), np.errstate(all="ignore"):
        features, scores, explained = _run_kernels(Trees.of(trees, 3), np.zeros(3), 3)
        expected = np.zeros_like(scores)
        for tree in trees:
            expected[:, tree.target] += [_leaf(tree, row) for row in features.T]
        np.testing.assert_array_equal(scores, expected)
        np.testing.assert_allclose(explained, scores[:, max(tree.target for tree in trees)], atol=0.05)


def _leaf(tree, row, node=0):
    while tree.left[node] >= 0:
        value = row[tree.feature[node]]
        if node in tree.members:  # what is no code counts as missing
            is_missing, passes = not (0 <= value < 2**24 and value % 1 == 0), value in tree.members[node]
        else:
            is_missing, passes = np.isnan(value), value <= tree.threshold[node]
        node = (tree.left if (tree.missing_left[node] if is_missing else passes) else tree.right)[node]
    return tree.value[node, 0]


def tree_seeds():
    leaf = bytes([255, 255, 0, 7])
    stump, chain = bytes([1, 2, 0, 2]) + leaf + leaf[:3] + b"\x21", b""
    for depth in range(20):
        chain += bytes([4 * depth + 1, 4 * depth + 4, depth % 3 + 4 * (depth % 4), depth % 9]) + leaf * 3
    return [leaf, stump, b"\n".join([stump] * 5), chain + leaf + b"x\n" + stump]

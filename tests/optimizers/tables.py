"""Small tables and pipelines, and the kernel's own answers for them."""

import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing as pre
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import rowcall
from rowcall.optimizers.tabular import faster_model
from rowcall.optimizers.tabular.model import OptimizedModel
from rowcall.tensors import row_count, take_rows

FEW = {"n_estimators": 6, "random_state": 0}
XGB = FEW | {"max_depth": 3, "n_jobs": 1}
LGB = FEW | {"num_leaves": 6, "n_jobs": 1, "verbose": -1, "min_child_samples": 3}
HIST = {"max_iter": 6, "max_leaf_nodes": 6, "min_samples_leaf": 3}
NET = {"hidden_layer_sizes": (5, 4), "max_iter": 10, "random_state": 0}
NUMBERS, WORDS = ["a", "b", "c"], ["colour", "shop"]


def numbers(task, gaps=False, seed=0):
    """`task` is a number of classes, 1 for regression, or 0 for two targets."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(200, 4)) * [1, 1000, 0.001, 2]
    x[:, 3] = x[:, 3].round()
    y = x[:, 0] + x[:, 1] / 1000 + x[:, 2] * 500 + (x[:, 3] == 0) + random.normal(size=200) / 3
    if gaps:
        x[:, :2][random.random((200, 2)) < 0.15] = np.nan
    if task < 2:
        return x, np.exp(y / 2) if task else np.stack([y, y * y], axis=1)
    return x, y.argsort().argsort() * task // 200


def table(task, seed=0):
    x, y = numbers(task, gaps=True, seed=seed)
    random, rank = np.random.default_rng(seed), y.argsort().argsort()
    frame = pd.DataFrame(x[:, :3], columns=NUMBERS)
    frame["colour"] = np.array(["red", "green", "blue", np.nan], object)[rank // 30 % 4]
    frame["shop"] = [f"s{n}" for n in (rank // 4 * 7 + random.integers(0, 2, 200)) % 40]
    frame["floor"] = rank // 20 % 5 * 10
    return frame, y


def converted(source, whole=True, **options):
    model = faster_model(rowcall.load(source, optimize="off", **options))
    assert isinstance(model, OptimizedModel), model
    assert model.is_whole == whole
    return model


def answered(model, inputs, least=0.9):
    """The outputs of the kernel alone, which are the same from each loop, and the rows that it answered."""
    form = model.form_for(inputs)
    found, *others = [form.run(inputs, loop) for loop in form.loops]
    kept = np.flatnonzero(~found["doubtful"])
    for other in others:
        np.testing.assert_equal(take_rows(other, kept), take_rows(found, kept))
    assert len(kept) >= least * row_count(inputs)
    return model.outputs_of(take_rows(found, kept)), kept


def is_doubtful(model, inputs):
    return model.form.run(inputs)["doubtful"].tolist()


def assert_as_library(outputs, estimator, x, exact, within=1e-9):
    methods = {"probabilities": "predict_proba", "scores": "decision_function"}
    for name, got in outputs.items():
        right = getattr(estimator, methods.get(name, "predict"))(x)
        if name == "label" or exact:
            np.testing.assert_array_equal(got, right)
        else:
            np.testing.assert_allclose(got, right, rtol=within, atol=within)


def inputs_of(model, frame):
    return model.signature.check({spec.name: frame[spec.name].to_numpy() for spec in model.signature.inputs})


def cases(*rows):
    return [pytest.param(*row, id=f"{n}-{type(row[0]).__name__}") for n, row in enumerate(rows)]


def one_hot(**options):
    return pre.OneHotEncoder(**{"handle_unknown": "ignore"} | options)


def columns(for_numbers, for_words, **options):
    return make_column_transformer((for_numbers, NUMBERS), (for_words, [*WORDS, "floor"]), **options)


def imputed(*steps, **options):
    return make_pipeline(SimpleImputer(**options), *steps)


def ordinal():
    return pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2)

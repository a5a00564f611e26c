"""Tabular models take a `Categorical`, and answer as their libraries do."""

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import rowcall
from rowcall.backends.unseen import UnseenCategories
from rowcall.models.model import verdict_of
from rowcall.tensors import take_rows
from rowcall.tensors.categorical import Categorical
from tests.models.test_boosters import (
    AMOUNT,
    CAT,
    CATEGORIES,
    CODES,
    HIGH,
    LGB,
    SPECIES,
    TEXT,
    XGB,
    X,
    native,
)

TIMES = 3  # enough rows for the ways that large batches take


def categorical(values):
    """With a dictionary that repeats its values, and has one that no row has."""
    codes, distinct = pd.factorize(pd.Series(values, dtype=object), use_na_sentinel=False)
    distinct = [value if isinstance(value, str) else None for value in distinct]
    codes = codes + len(distinct) * (np.arange(len(codes)) % 2)
    return Categorical(codes.astype(np.int32), np.array([*distinct, *distinct, "unused"], object))


def forms(model, rows):
    arrays = model.signature.check(rows)
    coded = {name: categorical(a) if a.dtype.hasobject else a for name, a in arrays.items()}
    assert model.traits.takes_categorical and Categorical in map(type, coded.values())
    return arrays, coded


ENCODER = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["island", "séx", "year"]))
MODELS = {
    "xgboost": (xgboost.XGBRegressor(**XGB), native),
    "lightgbm": (lightgbm.LGBMRegressor(**LGB), native),
    "xgboost's wrapper": (xgboost.XGBRegressor(**XGB), lambda fitted: fitted),
    "one-hot": (make_pipeline(ENCODER, Ridge()), lambda fitted: fitted),
    "histograms": (HistGradientBoostingRegressor(max_iter=3), lambda fitted: fitted),
}


@pytest.mark.parametrize("name", MODELS)
def test_known_unseen_and_missing_categories(name):
    estimator, source = MODELS[name]
    model = rowcall.load(source(estimator.fit(X, AMOUNT)), optimize="off")
    rows = pd.concat([X] * TIMES, ignore_index=True).astype({"island": object, "year": float})
    rows.loc[[1, 500], "island"], rows.loc[[2, 600, 700], "year"] = "Mars", [1999, 2007.5, 3000]
    known = {n: rows[n].where(rows[n].isin(X[n])).astype(X[n].dtype) for n in ("island", "year")}
    expected = estimator.predict(rows.assign(**known))
    for inputs in forms(model, rows):
        before = model.traits.counters()["unseen_categories"]
        np.testing.assert_array_equal(model.run(inputs)["prediction"], expected)
        np.testing.assert_allclose(model.run(take_rows(inputs, slice(1, 4)))["prediction"], expected[1:4])
        assert model.traits.counters()["unseen_categories"] - before == 5 + 2


def test_huge_integers_are_told_apart_in_large_batches():
    unseen = UnseenCategories("m", {"id": [2**60]})
    unseen.count({"id": np.array([2**60] * 99 + [2**60 + 1])})
    assert unseen.counters() == {"unseen_categories": 1}


@pytest.mark.parametrize(
    ("options", "target", "threshold"),
    [
        ({}, HIGH, None),
        ({}, HIGH.map({0: "low", 1: "high"}), 0.45),
        ({"loss_function": "CrossEntropy"}, HIGH * 0.9, None),
        ({}, SPECIES, None),
        ({"loss_function": "MultiClassOneVsAll"}, CODES + 0.5, None),
        ({"class_names": ["Gentoo", "Adelie", "Chinstrap"]}, SPECIES, None),
        ({"classes_count": 5}, CODES * 2, None),
        ({"l2_leaf_reg": 1e12}, HIGH, None),  # every row is nearly a tie
    ],
)
def test_catboost_gives_its_own_labels_and_probabilities(options, target, threshold):
    rows = TEXT.assign(
        year=TEXT["year"] > 2007, island=TEXT["island"].replace({"Dream": "", "Biscoe": "é\0b"})
    )
    fitted = catboost.CatBoostClassifier(**CAT, **CATEGORIES, **options).fit(rows, target)
    if threshold:
        fitted.set_probability_threshold(threshold)
    model, rows = rowcall.load(fitted), pd.concat([rows] * TIMES, ignore_index=True)
    assert model.signature.inputs[0].column.is_category and verdict_of(model).by_construction
    for inputs in forms(model, rows.astype({"year": str})):
        for part in (slice(None), slice(5)):
            got = model.run(take_rows(inputs, part))
            assert got["label"].tolist() == fitted.predict(rows[part]).ravel().tolist()
            np.testing.assert_array_equal(got["probabilities"], fitted.predict_proba(rows[part]))


def test_catboost_predicts_once_and_rounds_numbers_as_it_would(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(500, 3))
    fitted = catboost.CatBoostClassifier(**CAT).fit(rows, rows[:, 0] > rows[:, 1])
    borders = np.array(fitted.get_borders()[0])
    near = np.concatenate([borders, borders * (1 + 2e-8), borders * (1 + 9e-8), [1e300, -np.inf, np.nan]])
    rows[: len(near), 0] = near
    model, expected, calls = rowcall.load(fitted), fitted.predict_proba(rows), []
    predict = catboost.CatBoost.predict
    monkeypatch.setattr(catboost.CatBoost, "predict", lambda *a, **k: calls.append(1) or predict(*a, **k))
    np.testing.assert_array_equal(model.run({"X": rows})["probabilities"], expected)
    assert len(calls) == 1

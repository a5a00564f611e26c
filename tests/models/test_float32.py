"""A step's arithmetic has the type that scikit-learn gives it, so values on a threshold keep their side."""

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import preprocessing
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import rowcall

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(RANDOM.integers(0, 400, (2000, 2)), columns=["a", "b"]).astype("float32")
TARGET = RANDOM.normal(size=len(ROWS))


def trained(rows, *steps):
    return make_pipeline(*steps, HistGradientBoostingRegressor(max_iter=8)).fit(rows, TARGET)


@pytest.mark.parametrize("steps", ["MinMaxScaler", "MaxAbsScaler", "RobustScaler", "imputed"])
def test_the_fitted_steps_show_the_type(steps, tmp_path):
    imputed = SimpleImputer(), preprocessing.StandardScaler()
    pipeline = trained(ROWS, *imputed if steps == "imputed" else [getattr(preprocessing, steps)()])
    ROWS.to_csv(tmp_path / "in.csv", index=False)
    model = rowcall.load(pipeline)
    assert {spec.dtype.name for spec in model.signature.inputs} == {"float32"}
    got = rowcall.predict(model, tmp_path / "in.csv")["prediction"]
    np.testing.assert_array_equal(got, pipeline.predict(ROWS))


@pytest.mark.parametrize("form", ["frame", "with small integers", "array"])
def test_rows_are_scaled_in_the_type_that_they_come_in(form, tmp_path):
    rows = {"frame": ROWS, "with small integers": ROWS.astype({"b": "int16"}), "array": ROWS.to_numpy()}[form]
    pipeline = trained(rows, preprocessing.StandardScaler())
    assert (pipeline.predict(rows) != pipeline.predict(rows.astype(float))).any()
    joblib.dump(pipeline, tmp_path / "m.joblib")
    model, kinds = rowcall.load(tmp_path / "m.joblib"), [rows, rows.astype(float), rows.astype("int16")]
    for options in ({"max_wait": 0.02}, {"cache": tmp_path / "cache"}):
        with rowcall.Engine(model, **options) as engine:
            for kind, future in [(kind, engine.submit(kind)) for kind in kinds * 2]:
                np.testing.assert_array_equal(future.result()["prediction"], pipeline.predict(kind))
    assert not model.traits.counters()
    pd.DataFrame(rows).rename(columns=str).to_parquet(tmp_path / "in.parquet")
    got = rowcall.predict(model, tmp_path / "in.parquet")["prediction"]
    np.testing.assert_array_equal(got, pipeline.predict(rows))


def test_a_gap_in_a_file_changes_the_type_of_no_other_row(tmp_path):
    rows = ROWS.astype({"b": "int16"})
    rows.loc[0, "a"] = np.nan
    pipeline, gaps = trained(rows, preprocessing.StandardScaler()), rows.astype({"b": "Int16"})
    gaps.loc[1, "b"] = pd.NA
    gaps.to_parquet(tmp_path / "in.parquet")
    expected = pipeline.predict(rows)
    expected[1:2] = pipeline.predict(gaps[1:2].astype(float))
    np.testing.assert_array_equal(rowcall.predict(pipeline, tmp_path / "in.parquet")["prediction"], expected)


def test_an_estimator_that_refuses_float32_gets_float64():
    clusters = KMeans(3, random_state=0).fit(wide := ROWS.astype(float))
    np.testing.assert_array_equal(rowcall.predict(clusters, ROWS)["label"], clusters.predict(wide))

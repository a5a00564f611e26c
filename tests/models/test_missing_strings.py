"""A missing string is None and "" is a value: in each library, in the cache, and on each protocol."""

import os

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import rowcall
from rowcall import Cache, InvalidInput, TensorSpec
from rowcall.cache.entries import keys_of
from rowcall.errors import BadData
from rowcall.server.capture.capture import Capture
from rowcall.tensors.column import Column
from tests.serving import Running, post

# Training had "" in `plan`, and not in `city`. Both had missing values.
ROWS = pd.DataFrame({"plan": ["pro", "", None, "free"] * 30, "city": ["Rome", None, "Oslo"] * 40})
TARGET = np.tile([1.0, 5, 20, 2], 30) + np.tile([0, 40, 3], 40)
RECORDS = ROWS[:12].astype(object).where(ROWS.notna(), None).to_dict("records")
BLANK_CITY = [record | {"city": record["city"] or ""} for record in RECORDS]


def encoder():
    steps = make_column_transformer((OneHotEncoder(), ["plan", "city"]))
    return make_pipeline(steps, Ridge()).fit(ROWS, TARGET)


def estimator(folder):
    joblib.dump(fitted := encoder(), folder / "m.joblib")
    return folder / "m.joblib", fitted.predict(ROWS)


def xgboost_file(folder):
    fitted = xgboost.XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1)
    fitted.fit(rows := ROWS.astype("category"), TARGET).save_model(folder / "m.ubj")
    return folder / "m.ubj", fitted.predict(rows)


def lightgbm_wrapper(folder):
    fitted = lightgbm.LGBMRegressor(n_estimators=5, min_child_samples=2, verbose=-1, n_jobs=1)
    return fitted.fit(rows := ROWS.astype("category"), TARGET), fitted.predict(rows)


def function(folder):
    fitted = encoder()
    model = rowcall.load(lambda rows: {"prediction": fitted.predict(rows)}, example=ROWS[:4])
    return model, fitted.predict(ROWS)


def mlflow_folder(folder):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import mlflow.sklearn

    fitted, options = encoder(), {"pip_requirements": [], "serialization_format": "cloudpickle"}
    signature = mlflow.models.infer_signature(ROWS, TARGET)
    mlflow.sklearn.save_model(fitted, folder / "m", signature=signature, **options)
    return folder / "m", fitted.predict(ROWS)


MODELS = [estimator, xgboost_file, lightgbm_wrapper, function]


@pytest.mark.parametrize("make", [*MODELS, pytest.param(mlflow_folder, marks=pytest.mark.slow)])
def test_a_model_that_learned_both_tells_them_apart(make, tmp_path):
    source, expected = make(tmp_path)
    assert expected[1] != expected[10]  # the same city, with "" and with no plan
    model = rowcall.load(source)
    with rowcall.Engine(model, cache=Cache()) as engine:
        for rows in (RECORDS, BLANK_CITY, ROWS[:12]):
            np.testing.assert_allclose(engine.predict(rows)["prediction"], expected[:12], rtol=1e-6)
        for place, record in enumerate(BLANK_CITY):
            np.testing.assert_allclose(engine.predict([record])["prediction"], expected[place], rtol=1e-6)
    ROWS.to_parquet(tmp_path / "in.parquet")
    rowcall.predict(model, tmp_path / "in.parquet", to=tmp_path / "out.parquet")
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "out.parquet")["prediction"], expected, rtol=1e-6)


def test_the_check_gives_none_for_every_way_to_write_it():
    spec, given = TensorSpec("a", str, (None,)), np.array(["é", "", None, np.nan, pd.NA], object)
    assert spec.with_column(Column(takes_missing=True)).check(given).tolist() == ["é", None, None, None, None]
    knows_empty = spec.with_column(Column(takes_missing=True, categories=("",)))
    assert knows_empty.check(given).tolist() == ["é", "", None, None, None]
    assert spec.check(given[:2]).tolist() == ["é", ""] and given[1] == ""
    with pytest.raises(InvalidInput, match="expected str, got the NoneType"):
        spec.check(given[:3])
    dates = TensorSpec("a", "datetime64[D]", (None,))
    optional = dates.with_column(Column(takes_missing=True, time=dates.column.time))
    for value in (np.array(["NaT"], "datetime64[D]"), [pd.NaT], [""], [None]):
        assert optional.check(value).tolist() == [None]
        with pytest.raises(InvalidInput, match=r"expected a date .* got none"):
            dates.check(value)


def test_a_cache_key_is_that_of_the_empty_string_only_where_they_mean_the_same():
    inputs = {"a": np.array([None, ""], object)}

    def keys(spec):
        return keys_of(b"m", inputs, 2, specs=[spec])

    spec, stored = TensorSpec("a", str, (None,)), b"\x93\xc4\x01m\xc4\x03\x91\x91\x01\xa0"
    assert keys(spec.with_column(Column(takes_missing=True))) == [stored, stored]
    for other in (
        spec.with_column(Column(takes_missing=True, categories=("",))),
        TensorSpec("a", "json", [None]),
    ):
        assert keys(other)[0] != keys(other)[1] == stored


def echo():
    return rowcall.load(lambda rows: rows, example=ROWS[:4])


def test_it_is_null_in_records_and_empty_where_a_protocol_has_no_null():
    server = Running(echo(), grpc=True)
    try:
        client = server.connect()
        for records in (BLANK_CITY, BLANK_CITY * 10):  # by the fast path, and not
            reply = client.ask(post(records, path="/models/m/predict"))
            assert reply.json == RECORDS * (len(records) // 12)
        sent = {"plan": ["", "pro"], "city": ["Rome", ""]}
        tensors = [{"name": n, "datatype": "BYTES", "shape": [2], "data": v} for n, v in sent.items()]
        for _ in range(2):  # the second has a template
            assert {
                t["name"]: t["data"] for t in client.ask(post({"inputs": tensors})).json["outputs"]
            } == sent
        for url in server.urls.values():
            with rowcall.Engine(url) as engine:
                got = engine.predict(sent)
            assert {name: array.astype(str).tolist() for name, array in got.items()} == sent
    finally:
        server.stop()


def test_it_is_null_in_files_and_captures(tmp_path):
    server = Running(echo(), server={"capture": Capture(tmp_path / "capture", share=1, max_bytes=1 << 20)})
    try:
        assert server.connect().ask(post(BLANK_CITY, path="/models/m/predict")).status == 200
    finally:
        server.stop()
    (file,) = (tmp_path / "capture").rglob("*.parquet")
    assert pq.read_table(file, columns=["plan", "city"]).to_pylist() == RECORDS
    # Earlier releases captured "" for a missing string.
    pd.DataFrame(BLANK_CITY).to_parquet(tmp_path / "old.parquet")
    for source in (tmp_path / "capture/m", tmp_path / "old.parquet"):
        rowcall.predict(echo(), source, to=tmp_path / "out.parquet", keep="")
        assert pq.read_table(tmp_path / "out.parquet").to_pylist() == RECORDS


def test_none_in_an_example_lets_a_function_take_it():
    with rowcall.Engine(rowcall.load(lambda name: name, example={"name": ["a", None]})) as engine:
        assert engine.predict({"name": ["", "b", None]})["output"].tolist() == [None, "b", None]


def test_an_empty_text_stays_where_the_example_has_no_gap():
    with rowcall.Engine(rowcall.load(lambda rows: rows, example=pd.DataFrame({"note": ["a"]}))) as engine:
        assert engine.predict({"note": ["", "b", None]})["note"].tolist() == ["", "b", None]


def test_a_missing_label_makes_a_bad_row():
    model = rowcall.load(lambda rows: {"label": rows["city"]}, example=ROWS[:4])
    with pytest.raises(BadData, match="row 2: output 'label': expected a class, got None"):
        rowcall.evaluate(model, ROWS.assign(truth="Rome"), label="truth")

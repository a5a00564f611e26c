"""A value that cannot be meant for its field is refused by the field's name, whichever way it comes."""

import json

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBRegressor

import rowcall
from tests.serving import post

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "island": RANDOM.choice(["Biscoe", "Dream"], 200),
        "sex": RANDOM.choice(["female", "male"], 200),
        "adult": RANDOM.random(200) < 0.5,
        "mass": RANDOM.normal(4000, 500, 200).round(),
    }
)
TARGET = TABLE["mass"] + 900 * TABLE["adult"]
GOOD = {"island": "Dream", "sex": "male", "adult": True, "mass": 1}


@pytest.fixture(scope="module")
def pipeline():
    columns = make_column_transformer((OneHotEncoder(), ["island", "sex"]), remainder=StandardScaler())
    return make_pipeline(columns, Ridge()).fit(TABLE, TARGET)


@pytest.mark.parametrize(
    "estimator",
    [
        ensemble.RandomForestRegressor(3, random_state=0),
        ensemble.HistGradientBoostingRegressor(max_iter=3),
        make_pipeline(SimpleImputer(), Ridge()),
        XGBRegressor(n_estimators=3, tree_method="exact"),
        XGBRegressor(n_estimators=3),
        LGBMRegressor(n_estimators=3, verbose=-1, n_jobs=1),
        CatBoostRegressor(3, verbose=0, allow_writing_files=False, thread_count=1),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_true_is_taken_only_where_training_may_have_had_it(estimator):
    table = TABLE[["adult", "mass"]].astype(float)
    table.loc[:30, "adult"] = np.nan  # trees put their thresholds for gaps far out
    estimator.fit(table, TARGET + 5000 * table["adult"].isna())
    with rowcall.Engine(estimator) as engine:
        answer = engine.predict([{"adult": True, "mass": 1}])["prediction"]
        assert answer == pytest.approx(estimator.predict(pd.DataFrame({"adult": [1.0], "mass": [1.0]})))
        for masses in ([True], [2.5, False], np.array([True]), pd.Series([True, None], dtype="boolean")):
            with pytest.raises(rowcall.InvalidInput, match="'mass': expected a number, got a boolean"):
                engine.predict({"adult": np.ones(len(masses)), "mass": masses})


def test_a_constant_for_gaps_does_not_make_booleans_a_quantity():
    steps = SimpleImputer(strategy="constant", fill_value=-999), StandardScaler(), Ridge()
    estimator = make_pipeline(*steps).fit(pd.DataFrame({"adult": [0, 1, np.nan]}), [0, 1, 2])
    with rowcall.Engine(estimator) as engine:
        assert engine.predict([{"adult": True}])["prediction"] == estimator.predict(
            pd.DataFrame({"adult": [1.0]})
        )


def tensors(record, mass_type):
    types = {"island": "BYTES", "sex": "BYTES", "adult": "BOOL", "mass": mass_type}
    return {"inputs": [{"name": n, "datatype": types[n], "shape": [1], "data": [record[n]]} for n in record]}


def test_every_route_names_the_field(serve, pipeline):
    client = serve(pipeline).connect()

    def replies(record):
        bodies = [("/models/m/predict", record), ("/models/m/predict", [GOOD, record])]
        bodies.append(("/v1/models/m:predict", {"instances": [record]}))
        for kind in ("FP64", "BOOL" if record["mass"] is True else "INT32"):
            bodies.append(("/v2/models/m/infer", tensors(record, kind)))
        for path, body in bodies * 2:  # the second time, it has a template
            yield client.ask(post(json.dumps(body).encode(), path=path))
        text = pd.DataFrame([record]).to_csv(index=False).encode()
        yield client.ask(post(text, "Content-Type: text/csv", path="/invocations"))

    assert {reply.status for reply in replies(GOOD)} == {200}
    for field, value, words in [
        ("mass", True, "a boolean"),
        ("sex", "x", "one of 'female', 'male', got 'x'"),
    ]:
        for reply in replies(GOOD | {field: value}):
            assert reply.status == 400
            assert all(each in str(reply.json.values()).replace("\\", "") for each in (f"'{field}'", words))


def test_a_job_names_the_row_and_the_column(pipeline, tmp_path):
    rows = pd.DataFrame([GOOD, GOOD | {"mass": " TRUE"}, GOOD | {"sex": "x"}, GOOD, GOOD])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(rowcall.InvalidInput, match="column 'mass': expected a number, got a boolean"):
        rowcall.predict(pipeline, pd.DataFrame([GOOD | {"mass": True}]))
    with pytest.raises(rowcall.InvalidInput, match="column 'mass': expected a number, got a boolean"):
        rowcall.predict(pipeline, tmp_path / "rows.csv")
    with pytest.raises(rowcall.InvalidInput, match="'sex': expected one of 'female', 'male', got 'x'"):
        rowcall.predict(pipeline, rows[2:].astype({"mass": float}))

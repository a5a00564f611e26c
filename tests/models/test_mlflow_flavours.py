"""MLflow's flavours as their libraries' own models, and /invocations beside MLflow's own scoring server."""

import os
import pickle
import socket
import sys
import threading
from contextlib import contextmanager

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import requests
import uvicorn
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import rowcall
from rowcall.models.model import call
from rowcall.optimizers.network import network_of
from rowcall.optimizers.tabular.model import OptimizedModel
from tests.models.test_sklearn_wrappers import CAT, LGB, PLAIN, SCORE, THREE, TWO, TYPED, Y, boosted
from tests.serving import Running

pytestmark = pytest.mark.slow
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

NUMBERS = PLAIN[["amount", "shop"]].assign(rate=np.float32(SCORE / 7)).rename(columns={"shop": "shop id"})


def save(flavour, model, folder, rows, output=None, params=None, **options):
    import mlflow

    signature = False if rows is None else mlflow.models.infer_signature(rows, output, params)
    if flavour == "pyfunc":
        mlflow.pyfunc.save_model(
            folder, python_model=model, signature=signature, pip_requirements=[], **options
        )
    else:
        getattr(mlflow, flavour).save_model(
            model, folder, signature=signature, pip_requirements=[], **options
        )
    return folder


def answers(model, rows):
    return call(model, model.signature.check(rows))


@contextmanager
def both_servers(folder):
    """Gives a function that posts to MLflow's server and to rowcall's."""
    from mlflow.pyfunc import load_model, scoring_server

    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        patch.setenv("_MLFLOW_IS_IN_SERVING_ENVIRONMENT", "false")  # MLflow's server sets it for good
        theirs = uvicorn.Server(uvicorn.Config(scoring_server.init(load_model(folder)), log_config=None))
        (thread := threading.Thread(target=theirs.run, args=([listener],))).start()
        ours = None
        try:
            addresses = f"127.0.0.1:{listener.getsockname()[1]}", (ours := Running(folder)).address
            yield lambda **body: [
                requests.post(f"http://{address}/invocations", timeout=30, **body).json()["predictions"]
                for address in addresses
            ]
        finally:
            theirs.should_exit = True
            thread.join()
            if ours:
                ours.stop()


def assert_same(theirs, ours):
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        theirs, ours = list(theirs.values()), list(ours.values())
    if isinstance(theirs, list):
        for pair in zip(theirs, ours, strict=True):
            assert_same(*pair)
    else:
        assert ours == (pytest.approx(theirs, rel=1e-5, abs=1e-7) if type(ours) is float else theirs)


def forest():
    columns = make_column_transformer((OneHotEncoder(), ["plan"]), remainder="passthrough")
    return make_pipeline(columns, RandomForestClassifier(3, random_state=0)).fit(PLAIN, TWO)


def xgb(target, **options):
    data = xgboost.DMatrix(NUMBERS, target)
    booster = xgboost.train({"nthread": 1, **options}, data, 4)
    booster.best_iteration = 1  # MLflow uses every tree
    return booster


def lgb(rows, target, **options):
    return lightgbm.train({"verbose": -1, "num_threads": 1, **options}, lightgbm.Dataset(rows, target), 4)


PICKLED = {"serialization_format": "cloudpickle"}
TRUSTED = {"serialization_format": "skops", "skops_trusted_types": ["sklearn.tree._tree.Tree"]}
# The flavour, the model, its rows, and how it is saved.
CLASSIFIERS = {
    "forest": lambda: ("sklearn", forest(), PLAIN, TRUSTED),
    "probabilities": lambda: ("sklearn", forest(), PLAIN, PICKLED | {"pyfunc_predict_fn": "predict_proba"}),
    "from an array": lambda: ("sklearn", LogisticRegression().fit(NUMBERS.to_numpy(), Y), NUMBERS, PICKLED),
    "xgboost wrapper": lambda: ("xgboost", boosted("xgboost", "Classifier")[0].fit(NUMBERS, Y), NUMBERS, {}),
    "xgboost logistic": lambda: ("xgboost", xgb(Y, objective="binary:logistic"), NUMBERS, {}),
    "xgboost softmax": lambda: (
        "xgboost",
        xgb(THREE - 5, objective="multi:softmax", num_class=3),
        NUMBERS,
        {},
    ),
    "lightgbm wrapper": lambda: (
        "lightgbm",
        lightgbm.LGBMClassifier(**LGB).fit(NUMBERS, TWO),
        NUMBERS,
        PICKLED,
    ),
    "lightgbm binary": lambda: ("lightgbm", lgb(NUMBERS, Y, objective="binary"), NUMBERS, {}),
    "lightgbm array": lambda: ("lightgbm", lgb(NUMBERS.to_numpy(), Y, objective="binary"), NUMBERS, {}),
    "catboost": lambda: ("catboost", boosted("catboost", "Classifier")[0].fit(PLAIN, THREE), PLAIN, {}),
}
OTHERS = {
    "two targets": lambda: ("sklearn", Ridge().fit(NUMBERS, np.c_[SCORE, Y]), NUMBERS, PICKLED),
    "catboost regressor": lambda: (
        "catboost",
        catboost.CatBoostRegressor(**CAT).fit(NUMBERS, SCORE),
        NUMBERS,
        {},
    ),
    "catboost raw": lambda: (
        "catboost",
        catboost.CatBoost(CAT | {"objective": "Logloss"}).fit(NUMBERS, Y),
        NUMBERS,
        {},
    ),
    "logarithms": lambda: (
        *("sklearn", LogisticRegression().fit(NUMBERS, Y), NUMBERS),
        PICKLED | {"pyfunc_predict_fn": "predict_log_proba"},
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CLASSIFIERS | OTHERS)
def test_a_flavour_is_its_librarys_model_and_answers_as_mlflows_server(case, tmp_path):
    flavour, fitted, rows, options = (CLASSIFIERS | OTHERS)[case]()
    folder, some = save(flavour, fitted, tmp_path / "m", rows, **options), rows[:20][rows.columns[::-1]]
    with both_servers(folder) as ask:
        assert_same(*ask(json={"dataframe_split": some.to_dict("split"), "params": {"undeclared": 1}}))
        assert_same(*ask(json={"dataframe_records": some[:1].assign(id="c7").to_dict("records")}))
        assert_same(*ask(data=some.to_csv(index=False), headers={"Content-Type": "text/csv"}))
    if case in CLASSIFIERS:
        model = rowcall.load(folder)
        assert model.fingerprint and isinstance(network_of(model), OptimizedModel) == (flavour != "catboost")
        assert list(got := answers(model, rows)) == ["prediction", "label", "probabilities"]
        assert got["label"].tolist() == np.take(model.classes, got["probabilities"].argmax(axis=1)).tolist()
        if hasattr(fitted, "predict_proba"):
            assert got["probabilities"] == pytest.approx(fitted.predict_proba(rows), abs=1e-6)


def test_a_python_models_results_and_parameters_are_those_of_mlflows_server(tmp_path):
    import mlflow.pyfunc

    forms = {
        "array": lambda a: a.to_numpy(),
        "series": lambda a: a.rename(None),
        "frame": lambda a: pd.DataFrame({"half": a / 2, "name": "x"}),
        "dict": lambda a: {"half": a.to_numpy() / 2},
        "matrix": lambda a: np.c_[a, a * 2],
    }

    class Own(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return forms[params["form"]](model_input["amount"] * params["factor"])

    rows = {"dataframe_records": (some := PLAIN[["amount"]][:3]).to_dict("records")}
    for name, form in forms.items():
        declared = (
            forms["frame"](some["amount"]).assign(name=1.0) if name == "matrix" else form(some["amount"])
        )
        folder = save(
            "pyfunc",
            Own(),
            tmp_path / name / "m",
            some,
            declared,
            {"form": name, "factor": 2.0},
            input_example=some,
        )
        with both_servers(folder) as ask:
            other = {} if name == "dict" else {"form": "frame"}
            for params in ({"factor": 9} | other, None, {"factor": 3.5}):
                assert_same(*ask(json=rows | {"params": params}))


@pytest.mark.parametrize("has_signature", [False, True])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_boosters_category_columns_take_plain_values(library, has_signature, tmp_path):
    wrapper = boosted(library, "Regressor")[0].fit(TYPED, SCORE)
    booster = wrapper.get_booster() if library == "xgboost" else wrapper.booster_
    for name, fitted in {"wrapper": wrapper, "booster": booster}.items():
        options = {"input_example": PLAIN[:3]} | (PICKLED if library == "lightgbm" else {})
        folder = save(library, fitted, tmp_path / name, PLAIN if has_signature else None, **options)
        got = answers(model := rowcall.load(folder), PLAIN[["shop", "plan", "amount"]])
        assert got["prediction"] == pytest.approx(wrapper.predict(TYPED))
        with rowcall.Engine(model, cache=rowcall.Cache()) as engine:
            for _ in range(2):
                engine.predict([{"amount": 1.0, "plan": "pro", "shop": 99}])
            assert model.traits.counters()["unseen_categories"] == 2


def test_categories_that_xgboost_has_lost_are_never_taken_for_codes(tmp_path):
    rows = TYPED[["amount", "shop"]]
    codes = rows.assign(shop=rows["shop"].cat.codes)
    fitted = boosted("xgboost", "Regressor")[0].set_params(feature_types=["q", "c"]).fit(codes, SCORE)
    for name, model in {"wrapper": fitted, "booster": fitted.get_booster()}.items():
        folder = save("xgboost", model, tmp_path / name, PLAIN[rows.columns])
        with pytest.raises(rowcall.InvalidInput, match=r"categories of 'shop'.*example="):
            rowcall.load(folder)
        got = answers(rowcall.load(folder, example=rows[:2]), PLAIN)
        assert got["prediction"] == pytest.approx(fitted.predict(codes))


def test_jobs_a_link_and_a_loaded_model(tmp_path):
    import mlflow.pyfunc

    folder = save("sklearn", fitted := forest(), tmp_path / "m", PLAIN, TWO, **PICKLED)
    (link := tmp_path / "link").symlink_to(folder)
    assert rowcall.load(link).fingerprint == rowcall.load(folder).fingerprint
    assert rowcall.evaluate(link, PLAIN.assign(y=TWO), label="y")["accuracy"] == fitted.score(PLAIN, TWO)
    got = rowcall.predict(mlflow.pyfunc.load_model(folder), PLAIN, threshold=0.1)
    expected = np.where(fitted.predict_proba(PLAIN)[:, 1] >= 0.1, "yes", "no").tolist()
    assert got["prediction"].tolist() == got["label"].tolist() == expected
    explained, direct = (rowcall.predict(each, PLAIN, explain=True) for each in (folder, fitted))
    assert explained["contribution_plan"].tolist() == direct["contribution_plan"].tolist()
    assert "top_class" in rowcall.predict(folder, PLAIN, top_k=1)


def test_a_declared_column_that_the_pipeline_drops_does_not_cost_the_kernel(tmp_path):
    rows = PLAIN.assign(when=pd.Timestamp("2024-05-31"), id="c7")
    fitted = make_pipeline(make_column_transformer((OneHotEncoder(), ["plan"])), Ridge()).fit(rows, SCORE)
    model = rowcall.load(save("sklearn", fitted, tmp_path / "m", rows, **PICKLED))
    assert network_of(model).is_whole
    assert answers(model, rows)["prediction"] == pytest.approx(fitted.predict(rows))


def test_a_pipeline_runs_its_own_code_in_any_process(tmp_path, monkeypatch):
    loaded = []
    for factor in (2, 3):
        (source := tmp_path / str(factor)).mkdir()
        (source / "shop_factor.py").write_text(f"FACTOR = {factor}")
        (source / "shop_steps.py").write_text(
            "def scale(rows):\n    import shop_factor\n    return rows * shop_factor.FACTOR"
        )
        with monkeypatch.context() as patch:
            patch.syspath_prepend(source)
            step = FunctionTransformer(__import__("shop_steps").scale)
            fitted = make_pipeline(step, RandomForestClassifier(10, random_state=0)).fit(NUMBERS, Y)
            code = [str(path) for path in source.glob("*.py")]
            folder = save("sklearn", fitted, source / "m", NUMBERS, code_paths=code, **PICKLED)
            expected = fitted.predict_proba(NUMBERS)
        del sys.modules["shop_steps"], sys.modules["shop_factor"]
        model = rowcall.load(folder)
        loaded += [(model, expected), (pickle.loads(pickle.dumps(model)), expected)]
    for model, expected in loaded:
        assert isinstance(network_of(model), OptimizedModel), model.traits.form
        assert answers(model, NUMBERS)["probabilities"] == pytest.approx(expected)

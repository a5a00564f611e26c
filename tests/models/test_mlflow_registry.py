"""MLflow's URIs, against a real store in a folder."""

import gc
import os
import tempfile

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import rowcall
from rowcall.backends.builtin import runs_code

pytestmark = pytest.mark.slow
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

ROWS = pd.DataFrame({"a": np.arange(8.0)})


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Version N of "shop fraud" multiplies by N. Gives the client, and what was logged as version 2."""
    import mlflow.sklearn

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        patch.setenv("MLFLOW_TRACKING_URI", tmp_path_factory.mktemp("store").as_uri())
        experiment = mlflow.create_experiment("shop")
        for factor in (1, 2):
            with mlflow.start_run(experiment_id=experiment):
                logged = mlflow.sklearn.log_model(
                    LinearRegression().fit(ROWS, ROWS["a"] * factor),
                    name="model",
                    signature=mlflow.models.infer_signature(ROWS, np.ones(1)),
                    registered_model_name="shop fraud",
                    pip_requirements=[],
                    serialization_format="cloudpickle",
                )
        (client := mlflow.MlflowClient()).set_registered_model_alias("shop fraud", "champion", "2")
        yield client, logged


def test_every_form_of_uri(store, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    factors = {
        "models:/shop fraud/1": 1,
        "models:/shop fraud@champion": 2,
        "models:/shop fraud/latest": 2,
        f"models:/{store[1].model_id}": 2,
        f"runs:/{store[1].run_id}/model": 2,
    }
    for uri, factor in factors.items():
        assert runs_code(uri) and repr(rowcall.load(uri)) == f"<MLflow model {uri}>"
        assert rowcall.predict(uri, ROWS)["prediction"].tolist() == pytest.approx(ROWS["a"] * factor)
    gc.collect()
    assert not list(tmp_path.glob("rowcall-*"))


def test_a_worker_process_keeps_the_version_though_the_alias_moves(store):
    store[0].set_registered_model_alias("shop fraud", "next", "1")
    model = rowcall.load("models:/shop fraud@next")
    store[0].set_registered_model_alias("shop fraud", "next", "2")
    assert rowcall.predict(model, ROWS, processes=True)["prediction"].tolist() == pytest.approx(ROWS["a"])


def test_what_is_not_there_is_named(store, tmp_path, monkeypatch):
    for uri, cause in {
        "models:/shop fraud@absent": "alias absent not found",
        "models:/shop fraud": "as in models:/shop fraud/1",
        f"runs:/{store[1].run_id}/absent": "absent",
    }.items():
        with pytest.raises(rowcall.ModelError, match=f"^cannot read {uri}: .*{cause}"):
            rowcall.load(uri)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rowcall.ModelError, match="set MLFLOW_TRACKING_URI"):
        rowcall.load("models:/shop fraud/1")
    assert not list(tmp_path.iterdir())

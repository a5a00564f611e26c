"""`threshold`, `keep` and NaN scores: the server answers as `predict` does, on either path."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pyarrow.parquet as pq
import pytest
import skops.io
from sklearn.linear_model import LogisticRegression

import rowcall
from rowcall import InvalidInput
from rowcall.server.capture.capture import Capture
from rowcall.wire.oip.grpc_codec import encode_request
from tests.doubles import Scaler, rows
from tests.http2 import INFER
from tests.server.repositories import with_catalog
from tests.serving import get, post, row

PREDICT, TF, MLFLOW = "/models/m/predict", "/v1/models/m:predict", "/invocations"
ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits.onnx"
X = np.linspace(-3, 3, 40)[:, None]
FITTED = LogisticRegression().fit(X, np.where(np.sin(5 * X[:, 0]) + X[:, 0] > 0, "fraud", "fine"))


class Classifier(rowcall.Model):
    """Its input is its scores."""

    independence, fingerprint = "independent", "classifier"
    traits = rowcall.Traits(predictable_time=True)
    signature = rowcall.Signature(
        [rowcall.TensorSpec("x", "float32", (None, 2))],
        [rowcall.TensorSpec("label", "int64", (None,)), rowcall.TensorSpec("scores", "float32", (None, 2))],
    )

    def run(self, inputs):
        return {"label": inputs["x"].argmax(1), "scores": inputs["x"]}


def labels_from(url):
    with rowcall.Engine(url) as engine:
        return engine.predict(X)["label"].tolist()


def test_a_threshold_picks_the_class_over_every_protocol(serve, tmp_path):
    expected = np.where(FITTED.predict_proba(X)[:, 1] >= 0.2, "fraud", "fine").tolist()
    assert expected != FITTED.predict(X).tolist()
    plain = serve(FITTED, cache=tmp_path, cache_namespace="fitted")
    assert labels_from(plain.urls["http"]) == FITTED.predict(X).tolist()
    pins = {plain.connect().ask(get("/v2/models/m")).json["rowcall"]["fingerprint"]}
    plain.stop()
    server = serve(FITTED, threshold=0.2, grpc=True, cache=tmp_path, cache_namespace="fitted")
    client = server.connect()
    assert [client.ask(post({"X": x}, path=PREDICT)).json["label"] for x in X.tolist()] == expected
    assert client.ask(post([], path=PREDICT)).json == []
    for url in server.urls.values():
        assert labels_from(url) == expected
    assert client.ask(get("/v2/models/m")).json["rowcall"]["fingerprint"] not in pins


def test_a_threshold_adds_a_label_to_bare_scores(serve):
    options = {"threshold": 0.9, "scores": "logits", "classes": ["no", "yes"], "positive": "no"}
    client = serve(rowcall.load(lambda x: {"logits": x}, example=np.ones((2, 2), "f")), **options).connect()
    assert [each["name"] for each in client.ask(get("/v2/models/m")).json["outputs"]] == ["logits", "label"]
    for logits, label in [([2.2, 0], "no"), ([2.19, 0], "yes")]:  # log(9) is 2.197
        request = row(0, outputs=[{"name": "label"}])
        request["inputs"][0]["data"] = logits
        assert [each["data"] for each in client.ask(post(request)).json["outputs"]] == [[label]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("threshold = 2", "from 0 to 1"),
        ("threshold = 0.5", "two classes"),
        ("positive = 1", "go with"),
        ('keep = "output_label"', "an output named 'output_label'"),
    ],
)
def test_keys_that_do_not_suit_the_model_stop_the_start(serve, tmp_path, keys, message):
    (config := tmp_path / "rowcall.toml").write_text(f'[models.m]\nsource = "{DIGITS}"\n{keys}')
    with pytest.raises(InvalidInput, match=message):
        with_catalog(serve, [], config)


def test_no_label_is_given_beside_nan_scores(serve):
    client = serve(Classifier()).connect()
    for _ in range(5):  # the first requests take the main path
        assert client.ask(post(row(0.5))).status == 200
        for outputs in ([], [{"name": "label"}]):
            assert "got NaN" in client.ask(post(row(np.nan, outputs=outputs))).json["error"]
        records = [{"x": [0, 1]}, {"x": [0, np.nan]}]
        assert client.ask(post(records, path=PREDICT)).json["error"].startswith("record 1: ")
        assert client.ask(post(records[1], path=PREDICT)).status == 400


def test_kept_fields_come_back_in_every_form_of_records(serve):
    client = serve(Scaler(outputs="y"), keep=["id", "x"]).connect()
    records = [{"id": 2**70, "x": [1, 2]}, {"x": [3, 4]}]
    expected = [{"id": 2**70, "x": [1, 2], "y": [2, 4]}, {"id": None, "x": [3, 4], "y": [6, 8]}]
    assert client.ask(post(records, path=PREDICT)).json == expected
    assert client.ask(post({"instances": records}, path=TF)).json == {"predictions": expected}
    client = serve(Scaler(outputs="y"), keep="id").connect()
    columns = {"inputs": {"id": ["007"], "x": [[1, 2]]}}
    assert client.ask(post(columns, path=TF)).json == {"outputs": {"id": ["007"], "y": [[2, 4]]}}
    for body, *headers in [
        (columns,),
        ({"dataframe_records": [{"a": 1, "id": "007", "b": 2}]},),
        ({"dataframe_split": {"columns": ["id", "a", "b"], "data": [["007", 1, 2]]}},),
        (b"a,b,id\n1,2,007", "Content-Type: text/csv"),
    ]:
        reply = client.ask(post(body, *headers, path=MLFLOW))
        assert reply.json == {"predictions": [{"id": "007", "y": [2, 4]}]}
    assert client.ask(post({"instances": [[1, 2]]}, path=TF)).json == {"predictions": [[2, 4]]}
    short = {"dataframe_records": [{"user_id": 7, "a": 1}]}
    assert "'user_id' looks like an identifier" in client.ask(post(short, path=MLFLOW)).json["message"]
    assert "unknown" in client.ask(post({"x": [1, 2], "di": 1}, path=PREDICT)).json["error"]


def test_kept_fields_stay_with_their_rows_in_joined_requests_and_the_capture(serve, churn, tmp_path):
    capture = Capture(tmp_path, share=0.9, max_bytes=1 << 30)
    server = serve(churn.model, keep="id", server={"capture": capture})

    def call(start):
        client, numbers = server.connect(), range(start, start + 40)
        sent = [
            {"tenure": n, "plan": "pro"} | ({"id": n if n % 2 else str(n)} if n % 5 else {}) for n in numbers
        ]
        client.send(b"".join(post(record, path=PREDICT) for record in sent))
        assert [client.read().json.get("id", "none") for _ in sent] == [r.get("id", "none") for r in sent]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(0, 400, 40)))
    frame = {"dataframe_records": [{"tenure": 401, "plan": "pro", "id": 401, "ignored": 1}]}
    assert server.connect().ask(post(frame, path=MLFLOW)).json["predictions"][0]["id"] == 401
    assert server.dispatcher.stats().batches < 400
    server.stop()
    stored = pq.read_table(tmp_path / "m/1").to_pylist()
    assert len(stored) > 300
    assert all(each["id"] == (f"{each['tenure']:.0f}" if each["tenure"] % 5 else None) for each in stored)
    assert rowcall.predict(churn.model, tmp_path / "m")["id"].null_count == sum(
        not each["id"] for each in stored
    )


def test_the_guide_joins_late_labels_and_evaluates_by_version(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth, accuracy = (X[:, 0] > 1).astype(int), {}
    for version, cut in [(1, 0), (2, 0.9)]:
        (folder := Path(f"models/fraud/{version}")).mkdir(parents=True)
        skops.io.dump(
            model := LogisticRegression().fit(X, (X[:, 0] > cut).astype(int)), folder / "model.skops"
        )
        accuracy[str(version)] = ((model.predict_proba(X)[:, 1] >= 0.2) == truth)[:30].mean()
    toml, code = re.findall(r"```(?:toml|py)\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    Path("rowcall.toml").write_text(toml)
    capture = Capture(Path("traffic"), share=1, max_bytes=1 << 30)
    server = with_catalog(serve, [], Path("rowcall.toml"), server={"capture": capture})
    records = [{"transaction_id": n, "X": x} for n, x in enumerate(X.tolist())]
    for version in (1, 2, 2):
        server.connect().ask(post(records, path=f"/models/fraud/versions/{version}/predict"))
    server.stop()
    Path("labels.csv").write_text(
        "transaction_id,is_fraud\n" + "".join(f"{n},{truth[n]}\n" for n in range(30))
    )
    exec(code, names := {})
    assert {name: group["accuracy"] for name, group in names["report"].groups.items()} == pytest.approx(
        accuracy
    )


@pytest.mark.parametrize("parameters", [{"threshold": "0.2"}, {"content_type": "base64"}])
def test_a_parameter_that_would_be_ignored_is_refused(serve, parameters):
    server = serve(Scaler(), grpc=True)
    client, message = server.connect(), encode_request("m", "", {"x": rows(1)}, [])
    with grpc.insecure_channel(server.grpc_address) as channel:
        for _ in range(3):  # so that the fast path knows the rest of the request
            assert client.ask(post(row(1, parameters={"priority": 1, "content_type": "np"}))).status == 200
            channel.unary_unary(INFER)(message.SerializeToString())
        ((name, value),), bodies = parameters.items(), [row(1, parameters=parameters)]
        (message.inputs[0] if name == "content_type" else message).parameters[name].string_param = value
        with pytest.raises(grpc.RpcError, match=name):
            channel.unary_unary(INFER)(message.SerializeToString())
    bodies += [{"inputs": [row(1)["inputs"][0] | {"parameters": parameters}]}] * (name == "content_type")
    assert all(name in client.ask(post(body)).json["error"] for body in bodies)

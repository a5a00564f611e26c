"""Rows as plain JSON, in rowcall's form, TensorFlow Serving's and MLflow's."""

import gzip
import json
import re
import subprocess
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests

import rowcall
from rowcall.models.description import describe
from rowcall.server.access import Access
from rowcall.server.ui.sample_request import curl_line
from rowcall.wire.records import codec
from tests.doubles import WAIT, Scaler
from tests.graphs import save
from tests.serving import get, post, row, until

PREDICT, TF, MLFLOW = "/models/m/predict", "/v1/models/m:predict", "/invocations"
CSV, PARQUET = "Content-Type: text/csv", "Content-Type: application/vnd.apache.parquet"
GOOD = {"tenure": 3, "plan": "pro"}


def ask(server, path, body, *headers):
    return server.connect().ask(post(body, *headers, path=path))


def assert_answers(records, churn):
    assert [record["label"] for record in records] == churn.labels
    np.testing.assert_allclose([record["probabilities"] for record in records], churn.scores)


def echo(example):
    return rowcall.load(lambda x: x, example=example)


def test_a_record_and_a_list_get_the_librarys_answers(serve, churn):
    server = serve(churn.model)
    assert_answers([ask(server, PREDICT, record).json for record in churn.records], churn)
    assert_answers(ask(server, "/models/m/versions/1/predict", churn.records).json, churn)
    many = gzip.compress(json.dumps(churn.records * 5000).encode())
    answers = ask(server, PREDICT, many, "Content-Encoding: gzip").json
    assert len(answers) == 20_000
    assert_answers(answers[-4:], churn)
    assert_answers(ask(server, PREDICT, json.dumps(churn.records).encode("utf-8-sig")).json, churn)
    assert ask(server, PREDICT, []).json == ask(server, f"{PREDICT}?top_k=1", []).json == []


def test_top_k(serve, churn):
    answers = ask(serve(churn.model), f"{PREDICT}?top_k=2", churn.records).json
    best = np.argsort(-churn.scores)[:, :2]
    assert [list(answer) for answer in answers] == [["label", "top_class", "top_score"]] * 4
    assert [answer["top_class"] for answer in answers] == churn.model.classes_[best].tolist()
    np.testing.assert_allclose([a["top_score"] for a in answers], np.take_along_axis(churn.scores, best, 1))
    unnamed = serve(Scaler(outputs="y"))
    assert ask(unnamed, f"{PREDICT}?top_k=9", {"x": [1, 3]}).json == {
        "top_class": [1, 0],
        "top_score": [6, 2],
    }
    assert "record 1" in ask(unnamed, f"{PREDICT}?top_k=1", [{"x": [1]}, {"x": [np.nan]}]).json["error"]
    assert "one output" in ask(serve(Scaler()), f"{PREDICT}?top_k=1", {"x": [1]}).json["error"]


def test_errors_name_the_record_and_the_field(serve, churn):
    server = serve(churn.model)
    for path, body, message, *headers in [
        (PREDICT, [GOOD, GOOD | {"tenure": "3"}], "record 1, field 'tenure'"),
        (
            PREDICT,
            [GOOD] * 99 + [GOOD | {"tenure": ["a" * 999, ""]}],
            "record 99, field 'tenure'.* the str value",
        ),
        (PREDICT, [GOOD, GOOD | {"Plan": "pro"}], "record 1, field 'Plan': unknown"),
        (PREDICT, {"tenure": 3}, "record 0, field 'plan'"),
        (PREDICT, [GOOD, 7], "record 1: expected fields"),
        (PREDICT, b"tenure=3", "expected UTF-8 JSON"),
        (PREDICT, b'{"plan": NaN, "tenure": 1e999}', "out of range"),
        (PREDICT, b"[" * 9999, "64 deep"),
        (f"{PREDICT}?topk=1", GOOD, "unknown parameter 'topk'"),
        (f"{PREDICT}?top_k=1&top_k=2", GOOD, "twice"),
        *((f"{PREDICT}?top_k={k}", GOOD, "from 1 up") for k in ("0", "", "-1", "%C2%B2")),
        (f"{TF}?a", {"instances": [GOOD]}, "unknown parameter"),
        (TF, {"instances": [GOOD], "parameters": {}}, "got 'instances', 'parameters'"),
        (TF, {"instances": [GOOD], "signature_name": "other"}, "signature_name"),
        (TF, {"instances": [[3]]}, "record 0: expected one value for each of 'tenure', 'plan'"),
        (TF, {"inputs": {"tenure": [1, 2], "plan": ["pro"]}}, "field 'plan': expected a list of 2"),
        (MLFLOW, [GOOD], "one of 'dataframe_split'"),
        (MLFLOW, {"inputs": [GOOD], "params": {"a": 1}}, "params"),
        (MLFLOW, {"dataframe_split": {"columns": ["plan", "plan"], "data": []}}, "each column once"),
        (MLFLOW, b"tenure,plan\n1,pro\nx,pro\n", "record 1, field 'tenure'", CSV),
    ]:
        response = ask(server, path, body, *headers)
        assert response.status == 400, message
        assert re.search(message, response.json["message" if path == MLFLOW else "error"])
    assert ask(server, MLFLOW, b"", "Content-Type: text/csv; charset=latin-1").status == 415
    assert ask(server, MLFLOW, churn.frame.to_parquet(), PARQUET).status == 415


def test_small_bodies_do_not_expand_to_many_values(serve, monkeypatch):
    server = serve(echo(["a"]))
    bomb = gzip.compress(json.dumps([{}] * 300_000).encode())
    assert "262,144 values" in ask(server, PREDICT, bomb, "Content-Encoding: gzip").json["error"]
    monkeypatch.setattr(codec, "MAX_VALUES", 1000)
    assert "send fewer records" in ask(server, PREDICT, [{"x": "a"}] * 501).json["error"]


def test_records_share_batches_and_the_cache_with_tensors(serve):
    server = serve(model := Scaler(held=True), workers=1, cache=rowcall.Cache())
    client = server.connect()
    client.send(post(row(1)))
    model.wait_until_entered()
    client.send(post([{"x": [1, 1]}, {"x": [2, 2]}], path=PREDICT) + post(row(3)))
    server.accepted(3)
    model.gate.set()
    assert [client.read() for _ in range(3)][1].json == [
        {"y": [2, 2], "z": [2, 2]},
        {"y": [4, 4], "z": [3, 3]},
    ]
    assert model.batches[:2] == [[1], [2, 3]]


def test_numbers_that_json_lacks(serve):
    server, values = serve(echo(np.ones((1, 3)))), [np.nan, np.inf, -np.inf]
    assert ask(server, PREDICT, {"x": values}).body == b'{"output":[null,1e999,-1e999]}'
    for path in (TF, MLFLOW):
        assert (
            ask(server, path, {"instances": [values]}).body == b'{"predictions":[[NaN,Infinity,-Infinity]]}'
        )


def test_bytes(serve):
    server = serve(echo(np.array([b"a"], object)))
    assert ask(server, PREDICT, {"x": "é"}).json == {"output": "é"}
    assert ask(server, TF, {"instances": [{"b64": "/w=="}]}).json == {"predictions": [{"b64": "/w=="}]}
    assert ask(server, MLFLOW, {"inputs": ["/w==\n"]}).json == {"predictions": ["/w=="]}
    assert "record 0, field 'x'" in ask(server, MLFLOW, {"inputs": ["?"]}).json["message"]


@pytest.mark.parametrize(
    ("graph", "value", "answer"),
    [
        ("(float[2] x) => (float[2] y) { y = Softmax(x) }", [1, 1], [0.5, 0.5]),
        ("(float x) => (float y) { y = Neg(x) }", 1, -1),
        ("(float[N,2] x) => (int64[2,M] y) { y = NonZero(x) }", [0, 1], [[0], [1]]),
    ],
)
def test_a_model_that_is_not_row_for_row_takes_one_record(serve, tmp_path, graph, value, answer):
    server = serve(save(tmp_path, f"g {graph}"))
    assert ask(server, PREDICT, {"x": value}).json == {"y": answer}
    assert ask(server, PREDICT, [{"x": value}] * 2).status == 400


def test_tensorflow_servings_forms(serve, churn):
    server = serve(churn.model)
    for instances in (churn.records, [list(record.values()) for record in churn.records]):
        body = {"signature_name": "serving_default", "instances": instances}
        assert_answers(ask(server, TF, body).json["predictions"], churn)
    assert ask(server, TF, {"inputs": churn.frame.to_dict("list")}).json["outputs"]["label"] == churn.labels
    server = serve(Scaler(outputs="y"))
    assert ask(server, "/v1/models/m/versions/1:predict", {"instances": [[1, 2]]}).json == {
        "predictions": [[2, 4]]
    }
    assert ask(server, TF, {"inputs": [[1, 2]]}).json == {"outputs": [[2, 4]]}


def test_mlflows_forms(serve, churn):
    server, frame = serve(churn.model), churn.frame[["plan", "tenure"]].set_axis([7, 5, 9, 1])
    for body, *headers in [
        ({"dataframe_split": frame.to_dict("split")},),
        ({"dataframe_records": frame.to_dict("records"), "params": {}}, "Content-Type: application/json"),
        ({"instances": churn.records},),
        ({"inputs": churn.records},),
        ({"inputs": frame.to_dict("list")},),
        (frame.to_csv(index=False).encode("utf-8-sig"), f"{CSV}; charset=UTF-8"),
    ]:
        assert_answers(ask(server, MLFLOW, body, *headers).json["predictions"], churn)
    assert (
        ask(server, MLFLOW, {"inputs": churn.records[0]}).json["predictions"][0]["label"] == churn.labels[0]
    )
    matrix = serve(Scaler(outputs="y"))
    for body, *headers in [
        ({"dataframe_records": [{"a": 1, "b": 2}, {"b": 4, "a": 3}]},),
        ({"dataframe_split": {"data": [[1, 2], [3, 4]]}},),
        ({"inputs": [[1, 2], [3, 4]]},),
        (b"a,b\r\n1,2\r\n3,4", CSV),
    ]:
        assert ask(matrix, MLFLOW, body, *headers).json == {"predictions": [[2, 4], [6, 8]]}


@pytest.mark.slow
def test_mlflows_own_client(serve, churn, digits, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow.pyfunc.scoring_server.client import ScoringServerClient

    client = ScoringServerClient("127.0.0.1", serve(churn.model).port)
    client.ping()
    assert_answers(client.invoke(churn.frame).get_predictions().to_dict("records"), churn)
    answers = (
        ScoringServerClient("127.0.0.1", serve(digits.path).port).invoke(digits.rows[:9]).get_predictions()
    )
    assert answers["output_label"].tolist() == digits.predicted[:9].tolist()


def test_invocations_needs_one_model_and_health_needs_no_key(serve, digits):
    server = serve([f"a={digits.path}", f"b={digits.path}"], access={"api_key": "k"})
    assert [server.connect().ask(get(path)).status for path in ("/ping", "/health", "/openapi.json")] == [
        200,
        200,
        401,
    ]
    response = ask(server, MLFLOW, {"inputs": []}, "Authorization: Bearer k")
    assert response.status == 404 and "/models/NAME/predict" in response.json["message"]


def test_the_curl_line_of_a_table_is_a_record_that_works(serve, churn):
    server = serve(churn.model)
    line = curl_line(
        f"http://{server.address}/v2/models/m/infer", describe(rowcall.load(churn.model)), with_key=False
    )
    assert PREDICT in line and re.search('"plan": "(free|pro)"', line)
    answer = json.loads(subprocess.run(line, shell=True, capture_output=True, timeout=WAIT).stdout)
    assert answer["label"] in churn.model.classes_


def test_a_models_own_counters_are_metrics(serve, churn):
    server = serve(churn.model)
    assert ask(server, PREDICT, GOOD | {"plan": "trial"}).status == 200
    metrics = server.connect().ask(get("/metrics")).body.decode()
    assert "# TYPE rowcall_unseen_categories_total counter" in metrics
    assert re.search(r'\nrowcall_unseen_categories_total{model="m",version="1"} [1-9]', metrics)


def test_cors(serve):
    server = serve(Scaler(), access={"api_key": "k", "cors_origins": ("HTTPS://App.example:443/",)})
    origin, allow = "Origin: https://app.example", "Access-Control-Allow-Origin"
    asks = "Access-Control-Request-Method: POST", "Access-Control-Request-Headers: authorization,content-type"
    preflight = server.connect().ask(get(PREDICT, origin, *asks, method="OPTIONS"))
    assert (preflight.status, preflight.getheader("Access-Control-Allow-Headers")) == (
        200,
        asks[1].split()[1],
    )
    replies = [preflight, ask(server, PREDICT, {"x": [1]}, origin, "Authorization: Bearer k")]
    replies += [ask(server, PREDICT, body, origin) for body in (b"", bytes(20_000))]
    assert [(r.status, r.getheader(allow), r.getheader("Vary")) for r in replies] == [
        (status, "https://app.example", "Origin") for status in (200, 200, 401, 401)
    ]
    for access, status, allowed in [
        ({"cors_origins": ("https://app.example",)}, 403, None),
        ({}, 403, None),
        ({"cors_origins": ("*",)}, 200, "https://app.example.org"),
    ]:
        other = (
            serve(Scaler(), access=access)
            .connect()
            .ask(get(PREDICT, f"{origin}.org", *asks, method="OPTIONS"))
        )
        assert (other.status, other.getheader(allow)) == (status, allowed)
    for wrong in ("localhost:3000", "https://app.example/page", "https://*.example"):
        with pytest.raises(rowcall.InvalidInput, match="an origin such as"):
            Access(cors_origins=(wrong,))


def test_the_manuals_fastapi_app(digits, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.chdir(Path(__file__).parents[2])
    import uvicorn

    (code,) = [
        c
        for c in re.findall(r"```python\n(.*?)```", Path("docs/serving.md").read_text(), re.S)
        if "FastAPI" in c
    ]
    exec(code, names := {})
    server = uvicorn.Server(uvicorn.Config(names["app"], "127.0.0.1", 0, loop="asyncio", log_config=None))
    (thread := threading.Thread(target=server.run)).start()
    try:
        until(lambda: server.started)
        url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}/digits"
        rows = digits.rows[:5]
        expected = rowcall.load("examples/digits.onnx").run({"X": rows})["output_label"].tolist()
        assert requests.post(url, json=[{"X": each} for each in rows.tolist()]).json() == {"digits": expected}
        refused = requests.post(url, json=[{"X": [1]}])
        assert refused.status_code == 400 and "record 0, field 'X'" in refused.json()["detail"]
    finally:
        server.should_exit = True
        thread.join()


def test_the_curl_line_of_a_pipeline_has_values_like_those_of_training():
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rows = pd.DataFrame({"depth": [15.0, 17, 19.5], "mass": [3000, None, 5000], "other": [4, 5, 6]})
    steps = (StandardScaler(), ["depth"]), (SimpleImputer(), ["mass"])
    pipeline = make_pipeline(make_column_transformer(*steps, remainder="passthrough"), Ridge())
    line = curl_line(
        "/v2/models/m/infer", describe(rowcall.load(pipeline.fit(rows, [1, 2, 3]))), with_key=False
    )
    assert '{"depth": 17.17, "mass": 4000, "other": 1}' in line

"""The table of routes: each schema is true, and each API's codec writes its own errors."""

import json
import re

import msgspec
import numpy as np
import pytest

import rowcall
from rowcall.server import app
from rowcall.server.apis import ROUTES
from rowcall.server.http.reader import RequestReader
from rowcall.server.http.routes import Route
from rowcall.server.repository.source import Source
from rowcall.server.router import Router
from rowcall.wire.codec import JsonCodec
from rowcall.wire.graphpipe.codec import METADATA_REQUEST, decode_response
from rowcall.wire.oip import http_codec
from rowcall.wire.oip.http_codec import OipCodec
from rowcall.wire.template import RequestTemplate
from tests.doubles import Scaler
from tests.graphs import save, times
from tests.serving import first_value, get, post, row, until

BODIES = {
    "infer": {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": ["a"]}]},
    "embeddings": {"input": "a"},
    "m": METADATA_REQUEST,
    "predict": {"text": "a"},
    **{end: {"instances": ["a"]} for end in ("m:predict", "invocations")},
}


class Embedder(rowcall.Model):
    independence = "independent"
    classes = ("a", "b")
    signature = rowcall.Signature(
        [rowcall.TensorSpec("text", str, (None,))], [rowcall.TensorSpec("embedding", "float32", (None, 2))]
    )

    def run(self, inputs):
        return {"embedding": np.ones((len(inputs["text"]), 2), np.float32)}


def test_every_reply_fits_its_routes_schema(serve):
    client = serve(Embedder(), access={"allow_load": True}).connect()
    for route in sorted(ROUTES, key=lambda route: route.path.endswith("unload")):
        path = re.sub(r"\[/versions/{version}\]|[][]", "", route.path).format(name="m", version=1)
        if path.endswith(("/rerank", ":explain")):  # these need another kind of model
            continue
        body = BODIES.get(path.rpartition("/")[2], b"")
        response = client.ask(get(path) if route.method == "GET" else post(body, path=path))
        if (route.method, path) == ("POST", "/models/m/rollout"):
            continue  # it needs a rowcall.toml, and replies as GET does
        assert response.status == 200, path
        if route.of_model:
            assert b"[1.0,1.0]" in response.body
        elif route.gives is None:
            assert response.body == b""
        elif isinstance(route.gives, str):
            assert response.getheader("Content-Type").startswith(route.gives)
        else:  # decoding drops any field that the type does not declare
            typed = msgspec.json.decode(response.body, type=route.gives)
            assert json.loads(msgspec.json.encode(typed)) == response.json, path


def test_the_schemas_can_be_written_as_json_schema():
    kinds = [kind for route in ROUTES for kind in (route.takes, route.gives)]
    _, components = msgspec.json.schema_components([k for k in kinds if not isinstance(k, str | None)])
    assert components["InferRequest"]["required"] == ["inputs"]
    assert components["EmbeddingsRequest"]["required"] == ["input"]


def test_a_new_route_is_one_row(serve, monkeypatch):
    class Greeting(msgspec.Struct):
        word: str

    class PlainErrors(JsonCodec):
        def encode_error(self, status, message):
            return status, (msgspec.json.encode({"detail": message}), ())

    def greet(server, exchange, greeting, name):
        return f"{greeting.word} {server.router.find(name).name}"

    route = Route("POST", "/models/{name}:greet", greet, "Greet", takes=Greeting, codec=PlainErrors())
    monkeypatch.setattr(app, "ROUTES", [*ROUTES, route])
    client = serve(Scaler()).connect()
    assert client.ask(post({"word": "hi"}, path="/models/m:greet")).json == "hi m"
    for request, status, message in [
        (post({}, path="/models/m:greet"), 400, "`word`"),
        (post({"word": "hi"}, path="/models/n:greet"), 404, "unknown model 'n'"),
        (get("/models/m:greet"), 405, "expected POST"),
    ]:
        response = client.ask(request)
        assert response.status == status and message in response.json["detail"]


@pytest.mark.parametrize("path", ["/v2/models/n/infer", "/v1/embeddings", "/graphpipe/n", "/nowhere"])
def test_a_missing_key_is_a_401_that_names_no_model(serve, path):
    client = serve(Scaler(), access={"api_key": "k"}).connect()
    for request in (post(b"", path=path), post(b"", path=path), get(path)):
        response = client.ask(request)
        error = response.json["error"]
        assert (response.status, response.getheader("WWW-Authenticate")) == (401, 'Basic realm="rowcall"')
        assert (error["message"] if "embeddings" in path else error).startswith("expected the API key")


def test_graphpipe_errors_are_flatbuffers_except_for_metadata(serve):
    client = serve(Scaler()).connect()
    response = client.ask(post(bytes(200), path="/graphpipe/n"))
    assert (response.status, decode_response(response.body)[1][0][0]) == (200, 404)
    response = client.ask(post(METADATA_REQUEST, path="/graphpipe/n"))
    assert response.status == 404 and "unknown model" in response.json["error"]


@pytest.mark.parametrize("body", [b'{"inputs": "hello"}', b" [1]", b"a=1", b"", b"{}"])
def test_text_posted_to_graphpipes_route_is_an_http_error(serve, body):
    response = serve(Scaler()).connect().ask(post(body, path="/"))
    assert response.status == 400 and "/v2/models/m/infer" in response.json["error"]


@pytest.mark.parametrize(
    ("owner", "step", "status"),
    [
        (Router, "route", 500),
        (OipCodec, "match", 200),
        (RequestTemplate, "join", 200),
        (http_codec._Template, "replies", 200),
        (OipCodec, "decode", 500),
        (OipCodec, "encode", 500),
        (RequestReader, "on_body", 500),
    ],
)
def test_an_unexpected_error_never_drops_the_connection(serve, monkeypatch, tmp_path, owner, step, status):
    """The fast path's failures start over on the main path."""
    server = serve(save(tmp_path, times(2)))
    until(lambda: server.connect().ask(post(row(1))) and server.dispatcher.pool.version.cheap_rows)
    monkeypatch.setattr(owner, step, lambda *_: {}["oops"])
    more = {"parameters": {"priority": 0}} if step.endswith("code") else {}
    version = 2 if owner is Router else 1  # a version that is served is found without the router
    response = server.connect().ask(post(row(1, **more), path=f"/v2/models/m/versions/{version}/infer"))
    assert response.status == status
    assert response.json["error"] == "KeyError: 'oops'" if status == 500 else first_value(response) == 2


def test_odd_names_break_no_route(serve):
    model, text, embedding = Embedder(), np.str_("text"), np.str_("embedding")
    model.classes = np.array(["a", "\udce8"])
    specs = rowcall.TensorSpec(text, str, (None,)), rowcall.TensorSpec(embedding, "float32", (None, 2))
    model.signature = rowcall.Signature(specs[:1], specs[1:])
    server = serve(model)
    server.repository._reload(("\udce8", "1"), Source("\udce8", "m"))
    for name in ("m", "%E8"):
        for route in ROUTES:
            path = re.sub(r"\[/versions/{version}\]|[][]", "", route.path).replace("{name}", name)
            body = BODIES.get(path.rpartition("/")[2].replace("%E8", "m"), b"")
            response = server.connect().ask(get(path) if route.method == "GET" else post(body, path=path))
            assert response.status < 500, path
    best = BODIES["infer"] | {"outputs": [{"name": "embedding", "parameters": {"classification": 2}}]}
    (output,) = server.connect().ask(post(best, path="/v2/models/%E8/infer")).json["outputs"]
    assert output["data"] == ["1.000000:0:a", "1.000000:1:?"]


@pytest.mark.parametrize(
    ("graph", "shape", "ranked", "places"),
    [
        ("(float[3] x) => (float[3] y) { y = Softmax(x) }", [3], [2], "12"),
        ("(float[N] x) => (float[N] y) { y = Softmax(x) }", [3], [2], "12"),
        ("(float[3,1] x) => (float[3,1] y) { y = Softmax<axis=0>(x) }", [3, 1], [2], "12"),
        ("(float[N,3] x) => (float[N,3] y) { y = Softmax(x) }", [1, 3], [1, 2], "12"),
        ("(float[N] x) => (float[N] y) { y = Neg(x) }", [3], [3, 1], "000"),
    ],
)
def test_classification_ranks_rows_only_along_a_batch_axis(serve, tmp_path, graph, shape, ranked, places):
    body = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": [1, 3, 2]}],
        "outputs": [{"name": "y", "parameters": {"classification": 2}}],
    }
    (output,) = serve(save(tmp_path, f"g {graph}")).connect().ask(post(body)).json["outputs"]
    assert (output["shape"], "".join(each.split(":")[1] for each in output["data"])) == (ranked, places)


def test_each_phase_of_the_statistics_counts_every_request(serve):
    client = serve(Scaler()).connect()
    assert [client.ask(post(row(1))).status for _ in range(3)] == [200] * 3
    stats = client.ask(get("/v2/models/m/stats")).json["model_stats"][0]["inference_stats"]
    assert {stats[name]["count"] for name in stats if name == "queue" or "compute" in name} == {3}
    assert b'rowcall_verdicts_revoked_total{model="m",version="1"} 0' in client.ask(get("/metrics")).body


def test_the_metadata_shows_the_verdict_of_a_model_that_cannot_store_it(serve):
    class ReadOnly(rowcall.Model):
        signature = rowcall.Signature(*([rowcall.TensorSpec(name, "float64", (None,))] for name in "xy"))
        independence = property(lambda self: "auto")

        def run(self, inputs):
            return {"y": inputs["x"] - inputs["x"].mean()}

    client = serve(ReadOnly()).connect()
    client.ask(post({"inputs": [{"name": "x", "datatype": "FP64", "shape": [2], "data": [1, 5]}]}))
    assert client.ask(get("/v2/models/m")).json["rowcall"]["independence"] == "coupled"

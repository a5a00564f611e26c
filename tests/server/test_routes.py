"""The table of routes: each schema is true, and each API's codec writes its own errors."""

import json
import re

import msgspec
import numpy as np
import pytest

import rowcall
from rowcall.server import app
from rowcall.server.apis import ROUTES
from rowcall.server.http.routes import Route, Schema
from rowcall.wire.codec import JsonCodec
from rowcall.wire.graphpipe.codec import METADATA_REQUEST, decode_response
from tests.doubles import Scaler
from tests.serving import get, post

BODIES = {
    "infer": {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": ["a"]}]},
    "embeddings": {"input": "a"},
    "m": METADATA_REQUEST,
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
        path = re.sub(r"\[/versions/{version}\]|[][]", "", route.path).replace("{name}", "m")
        body = BODIES.get(path.rpartition("/")[2], b"")
        response = client.ask(get(path) if route.method == "GET" else post(body, path=path))
        assert response.status == 200, path
        if route.schema.gives is None:
            assert response.body == b""
        elif isinstance(route.schema.gives, str):
            assert response.getheader("Content-Type").startswith(route.schema.gives)
        else:  # decoding drops any field that the type does not declare
            typed = msgspec.json.decode(response.body, type=route.schema.gives)
            assert json.loads(msgspec.json.encode(typed)) == response.json, path


def test_the_schemas_can_be_written_as_json_schema():
    kinds = [kind for route in ROUTES for kind in (route.schema.takes, route.schema.gives)]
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

    route = Route("POST", "/models/{name}:greet", PlainErrors(), Schema("Greet", Greeting), greet)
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

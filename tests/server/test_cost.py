"""What a request costs follows its size, and falls on its own model."""

import gzip
import json
import socket
import struct
import threading
import tracemalloc

import numpy as np
import pytest
import tritonclient.grpc as triton

import rowcall
from rowcall.server.limits import Limits
from rowcall.wire.graphpipe import codec as graphpipe
from rowcall.wire.oip import classification, json_tensors
from rowcall.wire.oip.http_codec import OipCodec
from rowcall.wire.openai import EmbeddingsCodec
from tests.doubles import WAIT, Scaler
from tests.graphs import save, times
from tests.server.test_routes import Embedder
from tests.serving import first_value, get, post, row, until

GZIP = "Content-Encoding: gzip"
LARGE = post(row(1, 100_000))


def tensor(name, datatype, shape, data):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": data}]}


def gzipped(document):
    return post(gzip.compress(json.dumps(document, separators=(",", ":")).encode(), 1), GZIP)


@pytest.fixture
def peak():
    """The most memory that Python and NumPy took during a call, in MiB, and the call's result."""

    def measure(call):
        tracemalloc.start()
        try:
            result = call()
            return tracemalloc.get_traced_memory()[1] >> 20, result
        finally:
            tracemalloc.stop()

    return measure


@pytest.fixture
def held_decoding(monkeypatch):
    """Large bodies wait in `decode` until the gate opens. Each is recorded."""
    gate, entered, decode = threading.Event(), [], OipCodec.decode

    def held(self, body, *more):
        if len(body) > 100_000 and more[1].name != "b":
            entered.append(threading.current_thread())
            assert gate.wait(WAIT)
        return decode(self, body, *more)

    monkeypatch.setattr(OipCodec, "decode", held)
    yield gate, entered
    gate.set()


@pytest.mark.parametrize("path", ["/v2/models/m/infer", "/v1/embeddings", "/", "/v2/health/live", "/nowhere"])
@pytest.mark.parametrize(
    "headers",
    [
        ["Content-Length: 10000"],
        ["Transfer-Encoding: chunked"],
        ["Content-Length: 9", "Expect: 100-continue"],
    ],
)
def test_the_key_is_checked_before_a_body_is_sent(serve, path, headers):
    client = serve(Scaler(), access={"api_key": "k"}).connect()
    client.send(get(path, *headers, method="POST"))
    assert client.file.peek(12).startswith(b"HTTP/1.1 401")
    error = client.read().json["error"]
    assert "API key" in (error["message"] if "embeddings" in path else error)


def test_a_large_body_with_the_key_is_read(serve):
    client = serve(Scaler(), access={"api_key": "k"}).connect()
    assert first_value(client.ask(post(row(1, 50_000), "Authorization: Bearer k"))) == 2


@pytest.mark.parametrize("protocol", ["json", "graphpipe", "grpc"])
def test_strings_for_a_numeric_model_are_refused_in_little_memory(serve, peak, protocol):
    server, texts = serve(Scaler(), grpc=True), np.array([["a" * 4000] + [""] * 3999], object)

    def ask():
        if protocol == "json":
            return server.connect().ask(post(tensor("x", "BYTES", [1, 4000], texts.tolist()))).json["error"]
        if protocol == "graphpipe":
            reply = server.connect().ask(post(graphpipe.encode_request({"x": texts}, []), path="/"))
            return graphpipe.decode_response(reply.body)[1][0][1]
        (x := triton.InferInput("x", [1, 4000], "BYTES")).set_data_from_numpy(texts)
        with triton.InferenceServerClient(server.grpc_address) as client, pytest.raises(Exception) as error:
            client.infer("m", [x])
        return error.value.message()

    used, message = peak(ask)
    assert message == "input 'x': expected float32, got strings"
    assert used < 8  # as fixed-width text they would take 64 MiB


@pytest.mark.parametrize(
    ("name", "datatype", "shape", "value", "message"),
    [
        ("text", "BYTES", [500_000], "", "at most 262,144 strings"),
        ("text", "BYTES", [1], "", "expected 1 values"),
        ("text", "BYTES", [0], [], "nested like its shape"),
        ("text", "BYTES", [1, 500_000], [""], "expected shape [?]"),
        ("text", "FP32", [500_000], 0, "expected str, got float32"),
        ("other", "BYTES", [500_000], "", "expected the inputs 'text'"),
    ],
)
def test_a_small_body_cannot_expand_to_many_objects(serve, peak, name, datatype, shape, value, message):
    values = [value] * 500_000 + [[""]] * (shape == [0])
    client, request = serve(Embedder()).connect(), gzipped(tensor(name, datatype, shape, values))
    used, response = peak(lambda: client.ask(request))
    assert (response.status, message in response.json["error"]) == (400, True)
    assert used < 20


def test_compression_within_and_beyond_its_limit(serve):
    client = serve(Scaler()).connect()
    assert [first_value(client.ask(gzipped(row(3, width)))) for width in (2, 100_000)] == [6, 6]
    response = client.ask(post(gzip.compress(bytes(17 << 20)), GZIP))
    assert (response.status, "16,777,216 bytes" in response.json["error"]) == (413, True)


def test_replies_are_bounded(serve, monkeypatch):
    monkeypatch.setattr(classification, "MAX_RANKED", 10)
    monkeypatch.setattr(json_tensors, "MAX_REPLY_VALUES", 40_000)
    client = serve(Scaler()).connect()
    for count, status in [(10, 200), (11, 400)]:
        outputs = [{"name": "y", "parameters": {"classification": count}}]
        assert client.ask(post(row(1, 50, outputs=outputs))).status == status
    assert "at most 40,000 values" in client.ask(post(row(1, 40_001))).json["error"]
    assert client.ask(post(row(1, 40_001, parameters={"binary_data_output": True}))).status == 200


@pytest.mark.slow
def test_a_client_that_does_not_read_is_dropped_when_replies_pile_up(serve, monkeypatch):
    monkeypatch.setattr(Limits, "max_unread", 1 << 20)
    wide = rowcall.load(
        lambda x: np.repeat(x, 1 << 20, 1), example=np.ones((1, 2), "f4"), independence="coupled"
    )
    server = serve(wide, limits={"timeout": 0.4 * WAIT})
    deaf, request = server.connect(), post(row(1, parameters={"binary_data_output": True}))
    assert server.connect().ask(request).body.endswith(np.ones(2 << 20, "f4").tobytes())
    deaf.send(request * 4)

    def is_reset():
        try:
            deaf.send(b"\r\n")
        except ConnectionError:
            return True

    until(is_reset)


def test_one_models_decoding_does_not_wait_for_anothers(serve, held_decoding, tmp_path):
    path = save(tmp_path, times(2).replace(",2]", ",M]"))
    server = serve([f"m={path}", f"b={path}"])
    (busy := server.connect()).send(LARGE * 12)
    until(lambda: held_decoding[1])
    assert first_value(server.connect().ask(LARGE.replace(b"/m/", b"/b/"))) == 2
    held_decoding[0].set()
    assert [busy.read().status for _ in range(12)] == [200] * 12


def test_the_bodies_of_a_client_that_left_are_not_decoded(serve, held_decoding):
    server, (gate, entered) = serve(model := Scaler()), held_decoding
    endpoint = server.repository.defaults["m"].endpoint
    (client := server.connect()).send(LARGE * 6)
    until(lambda: len(entered) == 2 and endpoint._undecoded_bytes > 5 * len(LARGE))
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()
    for _ in range(2):  # by the second answer, the event loop has seen the reset
        server.connect().ask(get("/v2"))
    gate.set()
    until(lambda: endpoint.stats.errors["cancelled"] == 6)
    assert (len(entered), model.batches) == (2, [])


def test_large_embeddings_requests_stay_off_the_event_loop(serve, monkeypatch):
    threads = []
    for step in ("parse", "decode"):

        def recorded(*arguments, original=getattr(EmbeddingsCodec, step)):  # noqa: B008
            threads.append(threading.current_thread())
            return original(*arguments)

        monkeypatch.setattr(EmbeddingsCodec, step, recorded)
    server = serve(Embedder())
    response = server.connect().ask(post({"input": ["a" * 1000] * 300}, path="/v1/embeddings"))
    assert [each["embedding"] for each in response.json["data"]] == [[1, 1]] * 300
    assert len(threads) == 2 and server._thread not in threads

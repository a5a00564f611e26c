"""X-Request-Id and the access log, over every protocol."""

import json
import os
import re
import socket
import struct
import subprocess
from types import SimpleNamespace

import grpc
import pytest

from rowcall.server import access_log
from rowcall.server.access_log import AccessLog, LogWriter
from rowcall.wire.graphpipe import codec as graphpipe
from rowcall.wire.oip.grpc_codec import encode_request
from tests.doubles import Scaler, rows
from tests.http2 import INFER, STREAM
from tests.serving import Client, command, get, post, row, until

ID, KEY = "X-Request-Id: abc-1", "Authorization: Bearer k"


def message(model="m", id=""):
    request = encode_request(model, "", {"x": rows(31337)}, [])
    request.id = id
    return request.SerializeToString()


@pytest.fixture
def logged(serve):
    lines = []
    log = AccessLog(SimpleNamespace(write=lambda line: lines.append(json.loads(line))), as_json=True)
    server = serve(Scaler(), grpc=True, access={"api_key": "k"}, server={"access_log": log})
    server.lines = lines
    server.fields = lambda *names: [tuple(line[name] for name in names) for line in lines]
    return server


def test_http_echoes_and_logs_answers_and_errors(logged):
    bad_shape = graphpipe.encode_request({"other": rows(1)}, [])
    cases = [
        (post(row(31337), ID, KEY), 200, "1"),
        (post({"x": [31337, 1]}, ID, KEY, path="/models/m/predict"), 200, "1"),
        (post({"x": [1, 1]}, ID, KEY, path="/models/m/predict?secret=31337"), 400, ""),
        (post(bad_shape, ID, KEY, path="/"), 400, "1"),  # GraphPipe sends its errors with a 200
        (post(row(1), ID), 401, ""),
        (get("/nowhere", ID, KEY), 404, ""),
        (get("/v2", ID, KEY, f"Content-Length: {1 << 40}", method="POST"), 413, ""),
    ]
    for request, _, _ in cases:
        assert logged.connect().ask(request).headers.get_all("X-Request-Id") == ["abc-1"]
    assert logged.connect().ask(b"not HTTP\r\n\r\n").status == 400
    expected = [("abc-1", status, version) for _, status, version in cases] + [("", 400, "")]
    assert logged.fields("id", "status", "version") == expected
    assert logged.fields("client", "method", "path")[2] == ("127.0.0.1", "POST", "/models/m/predict")
    assert "31337" not in json.dumps(logged.lines)


@pytest.mark.parametrize(
    ("sent", "echoed"),
    [(b"a" * 5000, "a" * 200), ('é\t"<b>" '.encode(), '%C3%A9%09"<b>"'), (b"%d %b", "%d %b"), (b"", None)],
)
def test_an_id_is_short_text(serve, sent, echoed):
    client = serve(Scaler(), access={"cors_origins": ["*"]}).connect()
    request = post(row(1, 5000), "X-Request-Id: ID", "Origin: http://localhost").replace(b"ID", sent)
    response = client.ask(request)
    assert (response.status, response.getheader("X-Request-Id")) == (200, echoed)
    assert response.headers.get_all("Access-Control-Allow-Origin") == ["http://localhost"]
    assert "X-Request-Id" in response.getheader("Access-Control-Expose-Headers")


def test_grpc_echoes_and_logs_answers_and_errors(logged):
    metadata = [("x-request-id", "abc-1"), ("authorization", "Bearer k")]
    with grpc.insecure_channel(logged.grpc_address) as channel:
        infer = channel.unary_unary(INFER)
        assert metadata[0] in infer.with_call(message(), metadata=metadata)[1].initial_metadata()
        for request, sent in [(message("other"), metadata), (message(), metadata[:1])]:
            assert metadata[0] in infer.future(request, metadata=sent).exception().trailing_metadata()
        stream = channel.stream_stream(STREAM)(iter([message(), message("other")]), metadata=metadata)
        assert len(list(stream)) == 2 and metadata[0] in stream.initial_metadata()
        list(channel.stream_stream(STREAM)(iter([message(id="own")]), metadata=metadata[1:]))
    assert logged.fields("path", "status", "model", "id") == [
        (INFER, 200, "m", "abc-1"),
        (INFER, 404, "", "abc-1"),
        (INFER, 401, "", "abc-1"),
        (STREAM, 200, "m", "abc-1"),
        (STREAM, 404, "", "abc-1"),
        (STREAM, 200, "m", "own"),
    ]


def test_a_request_that_its_client_gave_up_is_logged_once(logged):
    logged.model.gate.clear()
    (client := logged.connect()).send(post(row(1), KEY))
    with grpc.insecure_channel(logged.grpc_address) as channel:
        call = channel.unary_unary(INFER).future(message(), metadata=[("authorization", "Bearer k")])
        logged.accepted(2)
        call.cancel()
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()
    until(lambda: len(logged.lines) == 2)
    logged.stop()
    assert sorted(logged.fields("method", "status")) == [("POST", 499), ("gRPC", 499)]


def test_a_log_that_nobody_reads_costs_lines_and_no_answer(serve, monkeypatch, caplog):
    monkeypatch.setattr(access_log, "MAX_WAITING", 1000)
    source, sink = os.pipe()
    writer = LogWriter(sink)
    writer.write("x" * (2 << 20))  # more than a pipe holds
    client = serve(Scaler(), server={"access_log": AccessLog(writer)}).connect()
    assert [client.ask(post(row(1))).status for _ in range(20)] == [200] * 20
    with open(source, "rb") as pipe:
        pipe.read(2 << 20)
        writer.close()
    os.close(sink)
    assert "20 lines of the log were dropped" in caplog.text


def test_the_command_writes_every_line_before_it_ends(digits):
    with command(f"m={digits.path}", "--access-log", stderr=subprocess.PIPE) as server:
        Client(server.port).ask(post({"X": [0] * 64}, ID, path="/models/m/predict"))
        server.terminate()
        line = r'\S+ 127.0.0.1 POST /models/m/predict 200 [\d.]+ms model="m" version="1" id="abc-1"'
        assert re.fullmatch(line, server.stderr.read().splitlines()[-1])

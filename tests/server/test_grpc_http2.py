"""What the gRPC port does with a client that writes its own frames."""

import asyncio
import gzip
import socket
from contextlib import suppress

import numpy as np
import pytest

from rowcall.server.grpc import inference
from rowcall.server.grpc.http2 import MAX_STREAMS, RESETS, WINDOW, Http2Connection
from rowcall.server.limits import MAX_PIPELINED, Limits
from rowcall.wire.oip.grpc_codec import decode_response, encode_request
from rowcall.wire.oip.grpc_messages import parse
from tests import http2
from tests.doubles import Scaler, rows
from tests.http2 import GOAWAY, INFER, RESET, STREAM, call, data, frame, framed, headers, reset
from tests.serving import post, row, until

OK, INVALID, DEADLINE, EXHAUSTED, UNIMPLEMENTED, UNAVAILABLE, UNAUTHENTICATED = 0, 3, 4, 8, 12, 14, 16
GZIP = {"grpc-encoding": "gzip"}


def request(value, width=2):
    return encode_request("m", "", {"x": rows(value, width=width)}, ["y"]).SerializeToString()


def answer(client, stream):
    assert client.status(stream) == OK
    (message,) = client.messages(stream)
    return decode_response(parse("ModelInferResponse", message))["y"][0, 0]


@pytest.fixture
def connect():
    clients = []

    def start(server, **options):
        clients.append(http2.Client(server.grpc_port, **options))
        return clients[-1]

    yield start
    for client in clients:
        client.close()


GOOD = request(1)
BAD_CALLS = {
    "no message": (headers(1, flags=5), INVALID, "whole message"),
    "half a message": (headers(1) + data(1, framed(GOOD)[:-1]), INVALID, "whole message"),
    "half of a stream's": (headers(1, STREAM) + data(1, framed(GOOD)[:-1]), INVALID, "whole message"),
    "two messages": (headers(1) + data(1, framed(GOOD) * 2), INVALID, "one message"),
    "too long": (headers(1) + data(1, b"\0\x7f\0\0\0", last=False), EXHAUSTED, "--max-body"),
    "too long for its method": (call(1, bytes(2000), "/grpc.health.v1.Health/Check"), EXHAUSTED, "1,024"),
    "no encoding": (headers(1) + data(1, framed(gzip.compress(GOOD), True)), INVALID, "grpc-encoding"),
    "not gzip": (headers(1, INFER, GZIP) + data(1, framed(GOOD, True)), INVALID, "gzip"),
    "another encoding": (call(1, GOOD, INFER, {"grpc-encoding": "snappy"}), UNIMPLEMENTED, "snappy"),
    "no such method": (call(1, GOOD, "/a/b"), UNIMPLEMENTED, "/a/b"),
    "no unit": (call(1, GOOD, INFER, {"grpc-timeout": "5"}), INVALID, "grpc-timeout"),
    "no time": (call(1, GOOD, INFER, {"grpc-timeout": "0n"}), DEADLINE, "deadline"),
}


@pytest.mark.parametrize(("frames", "status", "text"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_fails_alone(serve, connect, frames, status, text):
    client = connect(serve(Scaler(), grpc=True))
    client.send(frames + call(3, request(4)))
    assert (client.status(1), answer(client, 3)) == (status, 8)
    assert text in client.streams[1].fields["grpc-message"]


def test_a_request_that_is_not_grpc_gets_no_200(serve, connect):
    client = connect(serve(Scaler(), grpc=True))
    client.send(call(1, GOOD, INFER, {"content-type": "application/json"}))
    client.read_until(lambda: client.streams[1].ended)
    assert client.streams[1].fields == {":status": "415"}


def test_a_message_may_come_in_any_pieces(serve, connect):
    client = connect(serve(Scaler(), grpc=True))
    pieces = [data(1, bytes([byte]), last=False) for byte in framed(request(3))]
    client.send(headers(1) + b"".join(pieces) + data(1, b""))
    assert answer(client, 1) == 6


def test_the_key_is_checked_at_the_headers(serve, connect):
    client = connect(serve(Scaler(), grpc=True, access={"api_key": "k"}))
    paths = [INFER, STREAM, "/a/b", "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"]
    for stream, path in zip(range(1, 9, 2), paths, strict=True):
        client.send(headers(stream, path))
        assert client.status(stream) == UNAUTHENTICATED
    client.read_until(lambda: RESET in client.streams[7].frames)  # so that it sends no message
    client.send(
        call(9, b"", "/grpc.health.v1.Health/Check") + call(11, GOOD, INFER, {"authorization": "Bearer k"})
    )
    assert (client.status(9), answer(client, 11)) == (OK, 2)


def test_small_calls_with_deadlines_share_a_batch_and_a_write(serve, connect, digits, monkeypatch):
    server = serve(digits.path, grpc=True)
    messages = [encode_request("m", "", {"X": x[None]}, []).SerializeToString() for x in digits.rows[:50]]
    client, endpoint, streams = (
        connect(server),
        server.repository.defaults["m"].endpoint,
        iter(range(1, 10**6, 2)),
    )

    def burst():
        sent = dict(zip(streams, messages, strict=False))
        client.send(b"".join(call(n, m, INFER, {"grpc-timeout": "60S"}) for n, m in sent.items()))
        assert {client.status(n) for n in sent} == {OK}
        return [decode_response(parse("ModelInferResponse", client.messages(n)[0])) for n in sent]

    until(lambda: burst() and endpoint.engine.current().cheap_rows)
    alone, flushes, flush = [], [], Http2Connection._flush
    monkeypatch.setattr(endpoint, "_infer", lambda *arguments: alone.append(arguments))
    monkeypatch.setattr(
        Http2Connection, "_flush", lambda self: (flushes.append(asyncio.all_tasks()), flush(self))
    )
    assert [each["output_label"].item() for each in burst()] == digits.predicted[:50].tolist()
    assert not alone
    assert len(flushes) < 10
    assert max(map(len, flushes)) < 5  # the server's own tasks, and none for a call


def test_a_deadline_holds_while_the_model_runs(serve, connect):
    client = connect(serve(Scaler(held=True), grpc=True, limits={"timeout": 0.4}))
    client.send(call(1, GOOD, INFER, {"grpc-timeout": "50m"}) + call(3, GOOD) + call(5, GOOD, STREAM))
    assert [client.status(stream) for stream in (1, 3, 5)] == [DEADLINE, DEADLINE, OK]
    assert parse("ModelStreamInferResponse", client.messages(5)[0]).error_message


def test_a_stream_that_is_ahead_of_the_model_gets_no_more_window(serve, connect):
    server = serve(model := Scaler(held=True), grpc=True)
    client, messages = connect(server), [framed(request(n, width=1000)) for n in range(600)]
    body, sent = b"".join(messages), 0

    def fill_the_window():
        nonlocal sent
        while piece := body[sent : min(sent + (1 << 16), WINDOW + client.streams[1].window)]:
            client.send(data(1, piece, last=False))
            sent += len(piece)
            client.ping()

    client.send(headers(1, STREAM))
    fill_the_window()
    assert (sent, server.dispatcher.counters.snapshot().requests) == (WINDOW, MAX_PIPELINED)
    model.gate.set()
    while sent < len(body):
        client.read_until(lambda: WINDOW + client.streams[1].window > sent)
        fill_the_window()
    client.send(data(1, b""))
    assert client.status(1) == OK
    replies = [parse("ModelStreamInferResponse", each).infer_response for each in client.messages(1)]
    assert [decode_response(reply)["y"][0, 0] for reply in replies] == list(range(0, 1200, 2))


def test_a_stream_whose_replies_are_not_read_takes_no_more_requests(serve, connect):
    server = serve(Scaler(), grpc=True)
    client = connect(server, window=0)
    client.send(headers(1, STREAM) + data(1, framed(request(1, width=1000)) * 200))
    client.ping()
    answered, counters = server.repository.defaults["m"].stats.latencies, server.dispatcher.counters
    until(lambda: client.ping() or 16 < sum(answered) == counters.snapshot().requests)
    assert 16 < sum(answered) <= 17 + MAX_PIPELINED  # 17 replies are over 64 KiB
    client.send(frame(http2.WINDOW_UPDATE, 0, 1, (1 << 30).to_bytes(4)))
    assert (client.status(1), len(client.messages(1))) == (OK, 200)


@pytest.mark.parametrize("limit", ["max_unread", "idle_timeout"])
def test_a_client_that_does_not_read_is_dropped(serve, connect, monkeypatch, limit):
    if limit == "max_unread":
        monkeypatch.setattr(Limits, limit, 1000)
    server = serve(Scaler(), grpc=True, limits={"timeout": 1.6} if limit == "max_unread" else {limit: 1})
    client = connect(server, window=10)
    client.send(call(1, request(1, width=1000)))

    def is_dropped():  # although it goes on talking
        with suppress(AssertionError, OSError):
            return client.ping()
        return True

    until(is_dropped)
    assert len(client.streams[1].body) == 10


def test_unfinished_messages_share_the_budget_with_http(serve, connect, monkeypatch):
    monkeypatch.setattr(Limits, "max_uploading", 300_000)
    server = serve(Scaler(), grpc=True)
    client, large = connect(server), framed(request(2, width=50_000))
    for stream in (1, 3):
        client.send(headers(stream) + data(stream, large[:-1], last=False))
    assert client.status(3) == UNAVAILABLE
    assert server.connect().ask(post(bytes(250_000))).status == 503
    client.send(reset(1) + headers(5) + data(5, large))
    assert answer(client, 5) == 4


def test_rapid_resets_end_the_connection_and_leave_no_work(serve, connect):
    server = serve(Scaler(held=True), grpc=True)
    client, opening = connect(server), headers(1)
    client.send(call(1, GOOD) + call(3, GOOD) + call(5, GOOD))
    server.accepted(3)
    client.send(reset(1) + reset(3) + reset(5))
    until(lambda: not server.dispatcher.pool.waiting_rows)
    with suppress(ConnectionError):
        streams = range(7, 20 * RESETS[0], 2)
        client.send(b"".join(opening[:5] + n.to_bytes(4) + opening[9:] + reset(n) for n in streams))
    client.read_to_the_end()
    assert server.connect().ask(post(row(1), path="/v2/models/other/infer")).status == 404


def test_streams_beyond_the_limit_end_the_connection(serve, connect):
    client, opening = connect(serve(Scaler(), grpc=True)), headers(1)
    client.send(b"".join(opening[:5] + n.to_bytes(4) + opening[9:] for n in range(1, 2 * MAX_STREAMS + 3, 2)))
    client.read_to_the_end()
    assert GOAWAY in client.streams[0].frames


FLOODS = {
    "empty continuations": headers(1, flags=0) + frame(http2.CONTINUATION, 0, 1) * 20,
    "headers that expand": frame(
        http2.HEADERS, 4, 1, headers(1)[9:] + b"\x40\1a\x64" + b"b" * 100 + b"\xbe" * 200
    ),
    "settings": frame(http2.SETTINGS, 0, 0, b"\0\4\0\0\0\0" * 100),
    "pings": frame(http2.PING, 0, 0, bytes(8)) * 3000,
}


@pytest.mark.parametrize("frames", FLOODS.values(), ids=FLOODS)
def test_a_flood_ends_its_connection_alone(serve, connect, frames):
    server = serve(Scaler(), grpc=True)
    flooding, other = connect(server), connect(server)
    flooding.send(frames)
    flooding.read_to_the_end()
    other.send(call(1, GOOD))
    assert answer(other, 1) == 2


def test_silent_clients_are_sent_away(serve, connect):
    server = serve(Scaler(), grpc=True, limits={"idle_timeout": 1})
    stalled = connect(server)
    stalled.send(headers(1) + data(1, framed(GOOD)[:9], last=False))
    idle = connect(server)
    with socket.create_connection(("127.0.0.1", server.grpc_port), 20) as mute:
        while mute.recv(100):
            pass
    assert stalled.status(1) == DEADLINE
    idle.read_to_the_end()
    assert GOAWAY in idle.streams[0].frames


def test_stopping_sends_goaway_and_answers_the_calls_that_have_begun(serve, connect):
    server = serve(model := Scaler(held=True), grpc=True)
    client, second = connect(server), framed(request(2, width=100_000))
    client.send(call(1, GOOD) + headers(3) + data(3, second[:9], last=False))
    client.ping()
    server._loop.call_soon_threadsafe(server._stop.set)
    client.read_until(lambda: GOAWAY in client.streams[0].frames)
    client.send(data(3, second[9:]) + call(5, GOOD))
    model.gate.set()
    client.read_to_the_end()
    client.close()
    assert (answer(client, 1), answer(client, 3), client.streams[5].fields) == (2, 4, {})


def test_only_small_messages_are_parsed_on_the_event_loop(serve, connect, monkeypatch):
    client, sizes = connect(serve(Scaler(), grpc=True)), []
    read = inference._SMALL_REQUESTS.read
    monkeypatch.setattr(inference._SMALL_REQUESTS, "read", lambda data: sizes.append(len(data)) or read(data))
    for stream, width in ((1, 2), (3, 10_000)):
        client.send(
            headers(stream, INFER, GZIP) + data(stream, framed(gzip.compress(request(1, width)), True))
        )
    client.send(call(5, request(1, 20_000)))
    assert ([answer(client, stream) for stream in (1, 3, 5)], sizes) == ([2] * 3, [len(GOOD)])


def test_a_message_that_expands_a_thousand_times_is_refused(serve, connect):
    client = connect(serve(Scaler(), grpc=True))
    zeros = encode_request("m", "", {"x": np.zeros((1, 5 << 20), "f4")}, []).SerializeToString()
    client.send(headers(1, INFER, GZIP) + data(1, framed(gzip.compress(zeros), True)))
    assert client.status(1) == EXHAUSTED
    assert "send it uncompressed" in client.streams[1].fields["grpc-message"]

"""HTTP itself, over real sockets."""

import json
import socket
import struct
import time

import numpy as np
import pytest

from tests.doubles import Scaler
from tests.graphs import save, times
from tests.serving import first_value, get, post, row, until

LIVE = get("/v2/health/live")


def test_pipelined_replies_keep_their_order(serve):
    server = serve(model := Scaler(held=True), workers=2)
    client = server.connect()
    client.send(post(row(1)) + LIVE + post(b"{") + b"".join(post(row(n, 1 + n % 3)) for n in range(300)))
    model.wait_until_entered()
    model.gate.set()
    assert [first_value(client.read()), client.read().json, client.read().status] == [2, {"live": True}, 400]
    assert [first_value(client.read()) for _ in range(300)] == list(range(0, 600, 2))


def test_a_request_may_come_a_byte_at_a_time(serve):
    client = serve(Scaler()).connect()
    for byte in post(row(1)) + post(row(2)):
        client.send(bytes([byte]))
    assert [first_value(client.read()) for _ in range(2)] == [2, 4]


def test_a_head_that_came_before_means_the_same_however_the_rest_arrives(serve):
    client = serve(Scaler()).connect()
    assert [first_value(client.ask(post(row(n)))) for n in (1, 2, 3)] == [2, 4, 6]
    assert client.ask(LIVE).status == 200
    for first, rest in ((post(row(4))[:-1], b"}" + post(row(5))), (post(row(4)) + b"PO", post(row(5))[2:])):
        client.send(first)
        time.sleep(0.02)
        client.send(rest)
        assert [first_value(client.read()) for _ in range(2)] == [8, 10]
    client.send(LIVE[:-4])  # all of a known head, which then goes on
    time.sleep(0.02)
    assert client.ask(b"\r\nOrigin: http://elsewhere\r\n\r\n").status == 403


def test_a_request_right_behind_a_large_one(serve):
    client = serve(Scaler()).connect()
    client.send(post(row(1, 50_000)) + post(row(2)) + post(row(3, 30_000)) + LIVE)
    assert [first_value(client.read()) for _ in range(3)] == [2, 4, 6]
    assert client.read().status == 200


@pytest.mark.parametrize("width", [2, 100_000])
def test_chunked_bodies_with_trailers(serve, width):
    client, body = serve(Scaler()).connect(), json.dumps(row(3, width)).encode()
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:]))
    head = get("/v2/models/m/infer", "Transfer-Encoding: chunked", method="POST")
    client.send(head + chunks + b"0\r\nContent-Encoding: br\r\n\r\n" + post(row(1)))
    assert [first_value(client.read()) for _ in range(2)] == [6, 2]


def test_expect_continue(serve):
    server = serve(Scaler(), limits={"max_body": 1000})
    client = server.connect()
    head, blank, body = post(row(1), "Expect: 100-continue").partition(b"\r\n\r\n")
    client.send(head + blank)
    assert client.file.read(25) == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert first_value(client.ask(body)) == 2
    client.send(get("/v2/models/m/infer", "Expect: 100-continue", "Content-Length: 1001", method="POST"))
    assert client.file.readline().startswith(b"HTTP/1.1 413")


def test_an_offer_of_http2_is_declined_and_the_body_is_read(serve):
    client = serve(Scaler()).connect()
    offer = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"]
    client.send(post(row(1), *offer) + post(row(2, 40_000), *offer))
    assert [first_value(client.read()) for _ in range(2)] == [2, 4]


def test_closing_and_keeping_alive(serve):
    server = serve(Scaler())
    for request in (post(row(1), "Connection: close"), post(row(1)).replace(b"1.1", b"1.0", 1)):
        client = server.connect()
        assert (first_value(client.ask(request)), client.is_closed()) == (2, True)
    client, old = server.connect(), post(row(1), "Connection: keep-alive").replace(b"1.1", b"1.0", 1)
    assert [client.ask(old).getheader("Connection") for _ in range(2)] == ["keep-alive"] * 2


def test_routes(serve):
    client = serve(Scaler()).connect()
    for request, status in [
        (get("/v2/"), 200),
        (get("/v2/models/%6d/versions/1/ready?x=1"), 200),
        (post(row(1), path="/v2/models/m/versions/1/infer?x=1"), 200),
        (get("/nowhere"), 404),
        (get("/v2/models/m/infer"), 405),
        (post(b"", path="/v2"), 405),
        (post(row(1), "Content-Encoding: br"), 415),
    ]:
        assert client.ask(request).status == status, request
    client.send(get("/v2/health/ready", method="HEAD") + LIVE)
    assert (client.read("HEAD").status, client.read().json) == (200, {"live": True})


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"\x16\x03\x01 not HTTP", 400),
        (post(b"x", "Content-Length: 2"), 400),
        (post(b"x", "Inference-Header-Content-Length: -1"), 400),
        (get("/v2", "Big: " + "x" * 70_000), 431),
        (b"GET /" + b"x" * 200_000, 431),
        (get("/v2", "Content-Length: 999999999999", method="POST"), 413),
        (get("/v2", "Transfer-Encoding: chunked", method="POST") + b"fffff\r\n" + bytes(200_000), 413),
    ],
    ids=range(7),
)
def test_a_broken_or_oversized_request_is_refused_after_those_before_it(serve, request_, status):
    client = serve(Scaler(), limits={"max_body": 100_000}).connect()
    client.send(post(row(1)) + request_)
    assert (first_value(client.read()), client.read().status, client.is_closed()) == (2, status, True)


def test_large_headers_within_the_limit_are_fine(serve):
    client = serve(Scaler()).connect()
    client.send(post(row(1), "Cookie: " + "x" * 60_000) * 3)
    assert [first_value(client.read()) for _ in range(3)] == [2, 2, 2]


def test_a_slow_model_stalls_no_health_check_and_overload_is_503(serve):
    server = serve(model := Scaler(held=True), workers=1, max_queue=1)
    running, waiting, other = (server.connect() for _ in range(3))
    running.send(post(row(1)))
    model.wait_until_entered()
    waiting.send(post(row(2)))
    server.accepted(2)
    assert (other.ask(post(row(3))).status, other.ask(LIVE).status) == (503, 200)
    model.gate.set()
    assert [first_value(client.read()) for client in (running, waiting)] == [2, 4]


@pytest.mark.parametrize("reset", [True, False])
def test_the_work_of_a_client_that_vanished_is_dropped(serve, reset):
    server = serve(model := Scaler(held=True), workers=1)
    running, vanishing, cut_short = (server.connect() for _ in range(3))
    running.send(post(row(1)))
    model.wait_until_entered()
    vanishing.send(post(row(2)))
    cut_short.send(post(row(3))[:-5])
    server.accepted(2)
    for client in (vanishing, cut_short):
        client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        client.close()
    until(lambda: len(server.dispatcher.pool.unfinished()) == 1)
    model.gate.set()
    assert [first_value(running.read()), first_value(running.ask(post(row(4))))] == [2, 8]
    assert model.batches == [[1], [4]]


def test_a_client_that_only_stopped_sending_is_answered(serve):
    client = serve(model := Scaler(held=True)).connect()
    client.send(post(row(1)) + post(row(2)))
    client.socket.shutdown(socket.SHUT_WR)
    assert client.file.peek(1) == b"H"
    model.gate.set()
    assert (first_value(client.read()), first_value(client.read()), client.is_closed()) == (2, 4, True)


def test_a_slow_reader_holds_up_only_itself(serve):
    server = serve(Scaler())
    slow, request = server.connect(), post(row(1, 20_000, parameters={"binary_data_output": True}))
    slow.socket.settimeout(0.5)
    sent = 0
    with pytest.raises(TimeoutError):  # the server stops reading instead of piling up replies
        while sent < 5000:
            slow.send(request)
            sent += 1
    assert first_value(server.connect().ask(post(row(2)))) == 4
    slow.socket.settimeout(20)
    assert all(slow.read().body.endswith(np.float32(2).tobytes()) for _ in range(sent))


def test_idle_stalled_and_hung_requests_end(serve):
    server = serve(Scaler(held=True), limits={"idle_timeout": 0.5, "timeout": 1})
    idle, stalled, hung = (server.connect() for _ in range(3))
    stalled.send(post(row(1))[:-5])
    hung.send(post(row(1)))
    assert (idle.is_closed(), stalled.read().status, hung.read().status) == (True, 408, 503)


def test_connections_are_limited(serve):
    server = serve(Scaler(), limits={"max_connections": 1})
    first = server.connect()
    assert first.ask(LIVE).status == 200
    assert "--max-connections" in server.connect().ask(LIVE).json["error"]
    assert first.ask(LIVE).status == 200


def test_one_bad_row_among_joined_requests_fails_alone(serve, tmp_path):
    graph = "g (int64[N] i) => (float[N] y) <float[3] t = {10, 11, 12}> { y = Gather(t, i) }"
    server = serve(save(tmp_path, graph))
    client = server.connect()
    ask = [
        post({"inputs": [{"name": "i", "datatype": "INT64", "shape": [1], "data": [i]}]}) for i in range(4)
    ]
    until(lambda: client.ask(ask[0]) and server.dispatcher.pool.version.cheap_rows)
    client.send(ask[0] + ask[3] + ask[2])
    assert (first_value(client.read()), client.read().status, first_value(client.read())) == (10, 400, 12)


def test_requests_are_never_joined_for_a_coupled_successor(serve, tmp_path):
    server = serve(save(tmp_path, times(2)))
    client = server.connect()
    client.ask(post(row(1)))
    client.send(post(row(1)) + post(row(float("inf"))) + post(row(3e38)))
    assert [first_value(client.read()) for _ in range(3)] == [2, float("inf"), float("inf")]
    server.dispatcher.swap(save(tmp_path, "g (float[N,2] x) => (float[N,2] y) { y = Softmax<axis=0>(x) }"))
    for _ in range(2):
        client.send(post(row(1)) + post(row(5)))
        assert [first_value(client.read()) for _ in range(2)] == [1, 1]


UPGRADE = ("Connection: Upgrade", "Upgrade: h2c")


@pytest.mark.parametrize(
    ("request_", "status", "message"),
    [
        (get("/v2", *UPGRADE, f"Content-Length: {1 << 40}"), 413, "--max-body"),
        (get("/v2", "Transfer-Encoding: gzip, chunked") + b"0\r\n\r\n", 400, "got gzip, chunked"),
        (get("/v2", "Transfer-Encoding: gzip", "Transfer-Encoding: chunked"), 400, "got gzip, chunked"),
        (post(b"{}", *(f"Inference-Header-Content-Length: {n}" for n in (0, 2))), 400, "0, 2"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400, "--grpc-port"),
    ],
    ids=["after an offer", "two codings", "two headers", "two lengths", "HTTP/2"],
)
def test_what_llhttp_leaves_to_its_caller_is_refused_with_the_cause(serve, request_, status, message):
    response = serve(Scaler()).connect().ask(request_)
    assert response.status == status
    assert message in response.json["error"]


def test_a_client_that_reads_to_the_end_gets_one_reply_and_a_close(serve):
    server = serve(Scaler())
    for request in (
        post(row(1), "Connection: close", *UPGRADE),
        post(row(1), "Connection: close", "Content-Encoding:"),
        post(row(1), *UPGRADE).replace(b"HTTP/1.1", b"HTTP/1.0"),
        post(row(1), "Expect: 100-continue").replace(b"HTTP/1.1", b"HTTP/1.0"),
    ):
        (client := server.connect()).send(request)
        assert client.file.read().startswith(b"HTTP/1.1 200")

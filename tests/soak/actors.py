"""What is done to a server. Each actor acts once, and raises if the server misbehaves."""

import os
import select
import signal
import socket
import struct
import time
from contextlib import closing, suppress

import grpc
import numpy as np

from rowcall.wire.oip.grpc_codec import encode_request
from tests import http2
from tests.serving import get, post
from tests.soak.protocols import FORMS, OVER_HTTP, PATIENCE, Refused, client_for, connect
from tests.soak.server import MAX_BODY, MAX_QUEUE
from tests.soak.versions import COUNT, KINDS, broken_models, some_rows

KILLED = b"died of signal 9"  # the only valid reason for a good model to fail to load


def ask(server, random, form="binary", rows=1):
    with client_for(server, form) as client:
        sent, inputs = server.now(), some_rows(random, rows)
        client.send(inputs)
        return server.judge(sent, inputs, client)


def good(server, random, _):
    """Runs of requests that are under way together, on a connection of each kind."""
    for form in random.permutation(FORMS):
        with client_for(server, form) as client:
            for _ in range(4):
                run = [
                    some_rows(random, rows)
                    for rows in random.choice([1, 1, 1, 2, 7, 40], random.integers(1, 9))
                ]
                sent = server.now()
                for inputs in run:
                    client.send(inputs)
                for inputs in run:
                    server.judge(sent, inputs, client)
        server.count(f"connections by {form}")


def large(server, random, _):
    ask(server, random, random.choice(FORMS), random.integers(500, 2500))
    server.count("large requests")


def bad_input(server, random, _):
    """It fails alone, between two good requests, also where only the model can tell that it is bad."""
    for form in FORMS:
        before, bad, after = (some_rows(random, 2) for _ in range(3))
        flaws = [{"kind": np.array([1, KINDS])}, {"x": bad["x"][:, 1:]}, {"kind": np.array([0.5, 1])}]
        with client_for(server, form) as client:
            sent = server.now()
            for inputs in (before, bad | flaws[random.integers(len(flaws))], after):
                client.send(inputs)
            server.judge(sent, before, client)
            try:
                raise AssertionError(f"bad input was answered with {client.receive()}")
            except Refused as refusal:
                assert refusal.status == 400 or server.excuses(sent, refusal), refusal
            server.judge(sent, after, client)
        server.count("bad inputs")


def malformed(server, random, _):
    noise = b"\xff" + random.bytes(random.integers(200))
    for request, status in [
        (noise, 400),
        (post(noise), 400),
        (post(b'{"inputs": [' + b"[" * 1000), 400),
        (post(noise, "Content-Encoding: gzip"), 400),
        (post(b"{}", "Inference-Header-Content-Length: 99"), 400),
        (post(b"{}", path="/v2/models/nobody/infer"), 404),
        (get("/v2/models/m/infer", f"Content-Length: {MAX_BODY + 1}", method="POST"), 413),
        (get("/v2", "A: " + "a" * 70_000), 431),
    ]:
        with connect(server) as client:
            assert (got := client.ask(request).status) == status, f"{got} for {request[:80]}"
    with client_for(server, "graphpipe") as client, suppress(Refused):
        client.client.send(post(noise, path="/graphpipe/m"))
        raise AssertionError(f"noise was answered with {client.receive()}")
    with grpc.insecure_channel(server.grpc_address) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer").future(
            b"\x07" + noise, PATIENCE
        )
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT, call.code()
    server.count("malformed requests", 10)


def vanish(server, random, _):
    """In the middle of a request or right after it, with a close or with a reset."""
    for form in FORMS:
        with client_for(server, form) as client:
            inputs = some_rows(random, random.choice([1, 1, 20, 600]))
            if form in OVER_HTTP:
                request = client.encode(inputs)
                client.client.send(request[: random.choice([len(request), random.integers(len(request))])])
                linger = struct.pack("ii", random.integers(2), 0)
                client.client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            else:
                client.send(inputs)
                time.sleep(random.random() / 200)
        server.count("clients that vanished")
        time.sleep(0.02)  # their abandoned requests must not fill the queue


def trickle(server, random, _):
    with client_for(server, random.choice(list(OVER_HTTP))) as client:
        sent, inputs = server.now(), some_rows(random, 1)
        request, step = client.encode(inputs), random.integers(1, 12)
        for start in range(0, len(request), step):
            client.client.send(request[start : start + step])
            time.sleep(0.001)
        server.judge(sent, inputs, client)
    server.count("clients that trickled")


def stall(server, random, over):
    """Half a request, for as long as the round lasts or the server lets it."""
    with connect(server) as client:
        client.send(post(bytes(100_000))[: random.choice([20, 80_000])])
        while not over.wait(0.2):
            if select.select([client.socket], [], [], 0)[0]:
                assert client.read().status == 408
                server.count("stalled clients sent away")
                return


def rough_http2(server, random, _):
    """Calls that are reset, cut short or never read, and then noise or a disconnection."""
    port = int(server.grpc_address.rpartition(":")[2])
    with closing(http2.Client(port, window=int(random.choice([0, 10, 1 << 20])))) as client:
        client.socket.settimeout(PATIENCE)
        for stream in range(1, 13, 2):
            inputs = some_rows(random, random.choice([1, 1, 20, 100]))
            body = http2.framed(encode_request("m", "", inputs, []).SerializeToString())
            whole, path = random.random() < 0.6, [http2.INFER, http2.STREAM][random.integers(2)]
            body = body if whole else body[: random.integers(len(body))]
            client.send(http2.headers(stream, path) + http2.data(stream, body, last=whole))
            if random.random() < 0.5:
                client.send(http2.reset(stream))
        client.send(http2.call(13, b"", "/no/method"))
        assert client.status(13) == grpc.StatusCode.UNIMPLEMENTED.value[0]
        client.send(random.bytes(random.choice([0, 200])))
    server.count("rough HTTP/2 clients")


def swap(server, random, over):
    """To a broken model and then to a good one, by a load call or by the watcher."""
    versions, deadline = server.versions, time.monotonic() + PATIENCE

    def call(route):
        with connect(server) as client:
            return client.ask(post(b"", path=f"/v2/repository/{route}"))

    versions.write(broken_models()[random.integers(len(broken_models()))])
    assert call("models/m/load").status == 500
    ask(server, random)
    server.count("swaps to a broken model")
    versions.begin_swap(number := int(versions.history[-1] + random.integers(1, COUNT)) % COUNT)
    watching = random.random() < 0.3
    while watching and ask(server, random) != number:
        assert time.monotonic() < deadline, "the watcher did not swap"
        watching = KILLED not in call("index").body
        time.sleep(0.05)
    while not watching and (response := call("models/m/load")).status != 200:
        assert KILLED in response.body, response.body
    versions.end_swap()
    server.count("swaps to a good model")
    over.wait(15 if random.random() < 0.05 else random.random())  # a leak within one version needs time


def flood(server, random, over):
    """More rows at once than the queue holds. Until they are all answered, anyone may get a 503."""
    run = [some_rows(random, MAX_QUEUE // 8) for _ in range(40)]
    with client_for(server, "grpc") as client:
        server.floods += 1
        sent = server.now()
        for inputs in run:
            client.send(inputs)
        for inputs in run:
            server.judge(sent, inputs, client)
        server.floods += 1
    server.count("floods")
    over.wait(10)


def kill_worker(server, random, over):
    """The oldest, because the engine blames a batch whose worker dies twice."""
    if workers := server.children():
        with suppress(ProcessLookupError):  # a swap has just retired it
            os.kill(min(workers), signal.SIGKILL)
            server.count("workers killed")
    over.wait(3)

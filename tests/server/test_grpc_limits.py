"""The limits, as grpcio's client meets them."""

import asyncio
import queue
import select
import socket
import threading
from collections import Counter
from contextlib import ExitStack

import grpc
import pytest

from rowcall import RowcallError
from rowcall.server import app
from rowcall.wire.oip.grpc_codec import encode_request
from rowcall.wire.oip.grpc_messages import SERVICE
from tests.doubles import WAIT, Scaler, rows
from tests.serving import until

GOOD = encode_request("m", "", {"x": rows(1)}, []).SerializeToString()


def channel_to(address):
    return grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])  # a connection of its own


def infer(channel, request=GOOD):
    return channel.unary_unary(f"/{SERVICE}/ModelInfer").future(request, 120)


def test_a_burst_waits_for_a_busy_event_loop(serve):
    server, busy = serve(Scaler(), grpc=True), threading.Event()
    with channel_to(server.grpc_address) as channel:
        infer(channel).result()
        server._loop.call_soon_threadsafe(busy.wait, 120)
        calls = [infer(channel) for _ in range(1300)]
        busy.set()
        assert Counter(call.code() for call in calls) == {grpc.StatusCode.OK: 1300}


def test_calls_and_connections_beyond_the_limit_are_unavailable(serve):
    server = serve(Scaler(held=True), grpc=True, limits={"max_connections": 2})
    with ExitStack() as stack:
        channels = [stack.enter_context(channel_to(server.grpc_address)) for _ in range(3)]
        calls = [infer(channel) for channel in channels[:2]]
        server.accepted(2)
        assert infer(channels[0]).code() == grpc.StatusCode.UNAVAILABLE
        server.model.gate.set()
        assert [call.code() for call in calls] == [grpc.StatusCode.OK] * 2
        assert infer(channels[2]).code() == grpc.StatusCode.UNAVAILABLE
        assert infer(channels[0]).code() == grpc.StatusCode.OK


def test_a_long_message_of_wide_characters_keeps_its_status(serve):
    request = encode_request("\N{PENGUIN}" * 2000, "", {}, []).SerializeToString()
    with channel_to(serve(Scaler(), grpc=True).grpc_address) as channel:
        assert {infer(channel, request).code() for _ in range(50)} == {grpc.StatusCode.NOT_FOUND}


@pytest.mark.slow
def test_the_call_of_a_host_that_went_silent_is_dropped(serve):
    server, sockets = serve(Scaler(held=True), grpc=True, limits={"idle_timeout": 1.5}), queue.Queue()

    def relay(listener):
        """Until the server has the request. The sockets then stay open, and nothing is passed on."""
        near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", server.grpc_port))
        while not server.model.batches:
            for ready in select.select([near, far], [], [], 0.01)[0]:
                (far if ready is near else near).sendall(ready.recv(1 << 16))
        sockets.put((near, far))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        with channel_to(f"127.0.0.1:{listener.getsockname()[1]}") as channel:
            call, (near, far) = infer(channel), sockets.get(timeout=WAIT)
            with near, far:
                until(lambda: server.repository.defaults["m"].stats.errors["cancelled"])
            assert call.code() == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("option", ["port", "grpc_port"])
def test_a_port_that_is_taken_is_named(serve, option):
    server = serve(Scaler())
    config = app.ServerConfig(**{"port": 0, "grpc_port": 0, option: server.port})
    with pytest.raises(RowcallError, match=f"cannot listen .* and {option}"):
        asyncio.run(app.serve(server.repository, config, print, asyncio.Event()))

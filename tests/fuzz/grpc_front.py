"""The gRPC port from the socket to the codec. In place of an engine, the inputs come back as the outputs."""

import asyncio
import gzip
from contextlib import suppress
from types import SimpleNamespace

from rowcall import InvalidInput, RowcallError
from rowcall.server.access import Access
from rowcall.server.grpc.service import Service
from rowcall.server.http.connection import Connections
from rowcall.server.limits import Limits
from rowcall.wire.oip.grpc_messages import parse, serialize
from rowcall.wire.oip.grpc_request import LargeRequest
from tests import http2
from tests.fuzz.messages import GRPC, MODEL, contents, grpc_requests
from tests.http2 import INFER, STREAM, call, data, frame, framed, headers

LIMITS = Limits(max_body=1 << 17, idle_timeout=8, timeout=16)
INTERNAL = "13"


class Echo:
    """It holds every other request until the next read, as a queue would."""

    def __init__(self):
        self.held = []

    def infer(self, call, body):
        self.held.append((call, body))
        if len(self.held) > 1:
            self.answer()

    def answer(self):
        while self.held:
            call, body = self.held.pop()
            try:
                request = call.codec.decode(body, None, MODEL)
                call.reply(*call.codec.encode(MODEL, request, request.inputs))
            except RowcallError as error:
                call.fail(error)


class Transport(http2.Replies):
    closed = False

    def write(self, data):
        assert not self.closed
        self.add(data)

    def abort(self):
        self.closed = True

    def is_closing(self):
        return self.closed

    def get_write_buffer_size(self):
        return 0

    def can_write_eof(self):
        return False

    close = abort


async def _talk(stream, step):
    faults, echo, transport = [], Echo(), Transport()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
    router, repository = SimpleNamespace(route=lambda *_: echo), SimpleNamespace(any_ready=True)
    shared = Connections(None, LIMITS)
    service = Service(
        SimpleNamespace(access=Access(), limits=LIMITS, router=router, repository=repository), shared
    )
    service._methods = {path: m for path, m in service._methods.items() if m.public or not m.name}
    connection = service.connection()
    connection.connection_made(transport)
    for start in range(0, len(stream), step):
        if transport.closed:
            break
        connection.data_received(stream[start : start + step])
        await asyncio.sleep(0)
        echo.answer()
    if step % 2:
        connection.stop()
    while not transport.closed:  # the client is now silent, so the server must end the connection
        assert shared.now <= 4 * LIMITS.idle_timeout
        await asyncio.sleep(0)
        connection.check_timeouts()
        shared.now += 2
    connection.connection_lost(None)
    assert not faults
    assert shared.upload_budget == LIMITS.max_uploading
    assert not any(method.calls for method in service._methods.values())
    assert not [s.fields for s in transport.streams.values() if s.fields.get("grpc-status") == INTERNAL]
    return transport


def grpc_connection(data):
    """Whatever follows the greeting, nothing raises and nothing stays held. Each ~~ stands for a long run."""
    if not data:
        return None
    stream = http2.greeting(window=1 << data[0] % 31) + data[1:].replace(b"~~", bytes(1 << 14), 5)
    return asyncio.run(_talk(stream, min(1 << 16, (1 + data[0]) * (1 + len(stream) // 256))))


def grpc_connections():
    good, *_, typed = grpc_requests()
    zipped, reflect = {"grpc-encoding": "gzip"}, "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
    asks = [
        {"list_services": ""},
        {"file_containing_symbol": "inference.DataType"},
        {"file_by_filename": "a"},
    ]
    tensor = {"name": "x", "datatype": "INT8", "shape": [1, 5 << 14]}
    large = serialize("ModelInferRequest", {"inputs": [tensor], "raw_input_contents": [bytes(5 << 14)]})
    long_frame = frame(http2.DATA, 0, 1, bytes(1 << 14))[:9] + b"~~"
    talks = [
        call(1, good, INFER, {"grpc-timeout": "1S"}) + call(3, typed) + http2.reset(3),
        headers(1, INFER, zipped) + data(1, framed(gzip.compress(good), True)),
        headers(1, STREAM, zipped) + data(1, framed(gzip.compress(large), True) + framed(good), last=False),
        headers(1) + data(1, framed(large)[: -5 << 14], last=False) + long_frame * 5 + data(1, b""),
        headers(1, STREAM) + data(1, framed(good) + framed(b"") * 70) + frame(http2.PING, 0, 0, bytes(8)),
        headers(1, STREAM, {"triton_grpc_error": "true"}) + data(1, framed(good) + framed(b"\7"), last=False),
        call(1, b"", "/grpc.health.v1.Health/Watch") + call(3, b"", "/grpc.health.v1.Health/Check"),
        headers(1, reflect)
        + data(1, b"".join(framed(serialize("ServerReflectionRequest", a)) for a in asks)),
        call(1, good) + frame(http2.WINDOW_UPDATE, 0, 1, b"\0\0\1\0") + frame(http2.GOAWAY, 0, 0, bytes(8)),
    ]
    return [first + talk for talk in talks for first in (b"\3", b"\xf7")]


def large_grpc_request(data):
    """What is taken apart by hand is what protobuf's parser gives."""
    with suppress(InvalidInput):
        by_hand = GRPC.decode(LargeRequest(data), None, MODEL)
        try:
            parsed = GRPC.decode(parse("ModelInferRequest", data), None, MODEL)
        except InvalidInput as error:
            assert "protobuf" in str(error), error  # only a tag or a length may be spelled too generously
            return
        assert contents(by_hand.inputs) == contents(parsed.inputs)
        assert (by_hand.id, by_hand.outputs, by_hand.timeout) == (parsed.id, parsed.outputs, parsed.timeout)

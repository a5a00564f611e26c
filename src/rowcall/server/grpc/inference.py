"""The gRPC methods that run a model: ModelInfer and ModelStreamInfer."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import msgspec

from rowcall.errors import DeadlineExceeded, RowcallError
from rowcall.server.access_log import Entry, safe_text
from rowcall.server.errors import Cancelled, logged_status, message_of
from rowcall.server.grpc.rpc import GrpcCall, Rpc, StreamingRpc
from rowcall.server.limits import MAX_PIPELINED
from rowcall.wire import compression
from rowcall.wire.codec import Body
from rowcall.wire.oip.grpc_codec import encode_stream_error, encode_stream_reply
from rowcall.wire.oip.grpc_request import SMALL_MESSAGE, LargeRequest, SmallRequests

_SMALL_REQUESTS = SmallRequests()
_QUICK_EXPANSION = 16  # so that one read of many compressed calls is not seconds of the event loop's time


class Infer(Rpc):
    def on_message(self, message: Body, compressed: bool) -> None:
        _start(self, self, _request(self, message, compressed), self.seconds)

    def reply(self, text: bytes, blobs: Sequence[bytes]) -> None:
        self.data, self.request = b"", None
        self.send(blobs, True)

    def fail(self, error: BaseException) -> None:
        self.request = None
        self.end(error)

    def on_lost(self) -> None:
        super().on_lost()
        self.withdraw(Cancelled())

    def on_tick(self) -> None:
        limits, age = self.method.server.limits, self.connection.shared.now - self.began
        if age >= limits.timeout:
            self.withdraw(error := limits.no_answer())
            self.end(error)
        super().on_tick()


class _StreamedInference(GrpcCall):
    _stream: "StreamInfer"
    began: float
    id: str = ""
    outcome: Sequence[bytes] | BaseException = ()

    def log(self, error: BaseException | None) -> None:
        if self.entry:
            self.entry.id = self.request_id or safe_text(self.id.encode())
            self.entry.end(logged_status(error))

    def reply(self, text: bytes, blobs: Sequence[bytes]) -> None:
        self._end(blobs)

    def fail(self, error: BaseException) -> None:
        self._end(error)

    def _end(self, outcome: Sequence[bytes] | BaseException) -> None:
        if self.data is None:
            self.data, self.request, self.outcome = b"", None, outcome
            self._stream.send_answers()


class StreamInfer(StreamingRpc):
    """Requests run together and are answered in order. One that fails does not end the stream."""

    _waiting: deque[_StreamedInference] = msgspec.field(default_factory=deque)
    _line: Entry | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._line, self.entry = self.entry, None  # each request is logged, in place of the stream

    def unanswered(self) -> int:
        return len(self._waiting)

    def has_room(self) -> bool:
        return len(self._waiting) < MAX_PIPELINED and super().has_room()

    def on_message(self, message: Body, compressed: bool) -> None:
        call = _StreamedInference(self, self.connection.shared.now, request_id=self.request_id)
        if self._line:
            call.entry = replace(self._line, began=monotonic())
        self._waiting.append(call)
        try:
            request = _request(self, message, compressed)
            call.id = request.id
            # The clock is coarse, so it never shows a deadline as passed: the next tick does that.
            _start(self, call, request, max(self.seconds - (call.began - self.began), self.seconds / 100))
        except RowcallError as error:
            call.fail(error)

    def send_answers(self) -> None:
        while self._waiting and self._waiting[0].data is not None:
            call = self._waiting.popleft()
            outcome, call.outcome = call.outcome, ()
            if call.entry:
                call.log(outcome if isinstance(outcome, BaseException) else None)
            if not isinstance(outcome, BaseException):
                self.send(encode_stream_reply(outcome))
            elif self.headers.get(b"triton_grpc_error") == b"true":  # then a failure does end the stream
                self.end(outcome)
            else:
                self.send(encode_stream_error(call.id, message_of(outcome)))
        if not self._paused:  # otherwise its next requests start after the write, not within a delivery
            self.on_writable()

    def on_lost(self) -> None:
        super().on_lost()
        while self._waiting:
            (call := self._waiting.pop()).withdraw(error := Cancelled())
            call.log(error)

    def on_tick(self) -> None:
        limits, now = self.method.server.limits, self.connection.shared.now
        for call in list(self._waiting):
            if call.data is None and now - call.began >= limits.timeout:
                call.withdraw(error := limits.no_answer())
                call.outcome = error
        self.send_answers()
        super().on_tick()


def _request(rpc: Rpc, message: Body, compressed: bool) -> Any:
    """Only a small message is expanded and parsed here. A large one is left to its model's threads."""
    if compressed:
        limits, size = rpc.method.server.limits, len(message)
        limit = min(SMALL_MESSAGE, limits.max_body, _QUICK_EXPANSION * size)
        if size > limit or (data := compression.decompress(message, rpc.coding, limit)) is None:
            return LargeRequest(
                message, partial(limits.expanded, message, rpc.coding), limits.max_strings(size)
            )
        message = data
    return LargeRequest(message) if len(message) > SMALL_MESSAGE else _SMALL_REQUESTS.read(bytes(message))


def _start(rpc: Rpc, call: GrpcCall, request: Any, seconds: float) -> None:
    server = rpc.method.server
    slot = server.router.route(request.model_name, request.model_version, call, rpc.headers)
    if call.entry:
        call.entry.model, call.entry.version = slot.name, slot.version
    if not seconds:
        raise DeadlineExceeded("the deadline had passed when the request came")
    call.timeout = seconds if seconds < server.limits.timeout else server.limits.timeout
    if b"rowcall-fingerprint" in rpc.headers:
        call.fingerprint = rpc.headers[b"rowcall-fingerprint"].decode("latin-1")
    slot.infer(call, request)

"""One gRPC call on an HTTP/2 stream: its messages in and out within the limits, and its status."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from rowcall.errors import DeadlineExceeded, InvalidInput, Option, RowcallError
from rowcall.server.access_log import safe_text
from rowcall.server.call import Call, InferenceCodec
from rowcall.server.context import ServerContext
from rowcall.server.errors import (
    Cancelled,
    HttpError,
    TooLarge,
    logged_status,
    message_of,
    origin_of,
    status_of,
)
from rowcall.server.grpc.http2 import Headers, Http2Connection
from rowcall.wire import compression
from rowcall.wire.codec import Body
from rowcall.wire.oip.grpc_codec import GrpcCodec
from rowcall.wire.oip.grpc_messages import parse
from rowcall.wire.oip.grpc_request import SMALL_MESSAGE

log = logging.getLogger("rowcall")

_HEADERS = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_ENCODINGS = (b"grpc-accept-encoding", b"identity,deflate,gzip")
_OK = ((b"grpc-status", b"0"),)
_DEADLINE_EXCEEDED, _INTERNAL = 4, 13
_CODES = {  # for each HTTP status
    400: 3,  # INVALID_ARGUMENT
    401: 16,  # UNAUTHENTICATED
    403: 7,  # PERMISSION_DENIED
    404: 5,  # NOT_FOUND
    412: 9,  # FAILED_PRECONDITION
    413: 8,  # RESOURCE_EXHAUSTED
    501: 12,  # UNIMPLEMENTED
    503: 14,  # UNAVAILABLE
}
_UNITS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_PREFIX = 5  # bytes before a message: whether it is compressed, and its length
_MAX_UNSENT = 1 << 16  # bytes of a stream's replies, after which its next requests wait


@dataclass(slots=True)
class Method:
    """One server's entry for a method."""

    server: ServerContext
    rpc: type["Rpc"]
    name: str = ""
    max_message: int = SMALL_MESSAGE
    public: bool = False  # it needs no API key
    calls: int = 0  # in progress


class GrpcCall(Call, kw_only=True):
    codec: InferenceCodec = GrpcCodec()

    def withdraw(self, error: BaseException) -> None:
        """Take the request out of the engine's queue."""
        request, self.request, self.data = self.request, None, b""
        if request is not None:
            request.fail(error)


class Rpc(GrpcCall):
    """A call whose client sends one message. A subclass takes that in `on_message`, and ends the call."""

    connection: Http2Connection
    _id: int
    method: Method
    headers: dict[bytes, bytes]
    began: float = 0.0
    coding: bytes = b"identity"
    seconds: float = math.inf  # until its deadline
    reply_headers: Headers = _HEADERS
    _buffer: bytearray = bytearray()  # bytes of unfinished messages
    _progress_at: float = 0.0
    _client_done: bool = False
    _replying: bool = False
    _ended: bool = False

    def __post_init__(self) -> None:
        headers, shared = self.headers, self.connection.shared
        self.began = self._progress_at = shared.now
        if b"grpc-encoding" in headers:
            self.coding = coding = headers[b"grpc-encoding"]
            if coding != b"identity" and coding not in compression.ENCODINGS:
                raise HttpError(501, f"grpc-encoding: expected gzip, deflate or identity, got {coding!r}")
        if b"grpc-timeout" in headers:
            self.seconds = _seconds(headers[b"grpc-timeout"])
        if b"x-request-id" in headers:
            self.request_id, self.reply_headers = id_and_headers(headers)
        if shared.access_log:
            self.entry = self.connection.log_entry(headers, self.request_id)

    def on_message(self, message: Body, compressed: bool) -> None:
        raise NotImplementedError

    def on_data(self, data: bytes, last: bool) -> None:
        self._client_done = last
        try:
            size = len(data) - _PREFIX
            if (
                last
                and not self._buffer
                and int.from_bytes(data[:_PREFIX]) == size <= self.method.max_message
            ):
                self.on_message(data[_PREFIX:], False)  # the usual call: one frame, not compressed
            else:
                self._store(data)
                self._read()
        except Exception as error:
            self.end(logged(error))

    def _store(self, data: bytes) -> None:
        shared = self.connection.shared
        self._buffer += data
        self._progress_at = shared.now
        shared.upload_budget -= len(data)
        if shared.upload_budget < 0:
            raise HttpError(503, "the server is receiving too many large requests at once")

    def _read(self) -> None:
        size = self._next_size()
        if len(self._buffer) > size:
            raise InvalidInput("expected one message, got more")
        if self._client_done:
            if len(self._buffer) < size:
                raise InvalidInput(f"expected one whole message, got {len(self._buffer):,} bytes")
            self._take(size)

    def _next_size(self) -> int:
        """The bytes that the buffer needs for its first message."""
        if len(self._buffer) < _PREFIX:
            return _PREFIX
        size, limit = int.from_bytes(self._buffer[1:_PREFIX]), self.method.max_message
        if size > limit:
            hint = (" (", Option("max_body"), ")") * (limit == self.method.server.limits.max_body)
            raise TooLarge(f"expected a message of at most {limit:,} bytes", *hint, f", got {size:,}")
        if self._buffer[0] > (self.coding != b"identity"):
            raise InvalidInput("expected a grpc-encoding and a flag of 1 for a compressed message")
        return _PREFIX + size

    def _take(self, size: int) -> None:
        buffer, compressed = self._buffer, self._buffer[0] == 1
        message: Body
        self.connection.shared.upload_budget += size
        if size > SMALL_MESSAGE:
            message, self._buffer = memoryview(buffer)[_PREFIX:size], buffer[size:]
        else:
            message = bytes(buffer[_PREFIX:size])
            del buffer[:size]
        self.on_message(message, compressed)

    def parse(self, kind: str, message: Body, compressed: bool) -> Any:
        """For a method whose messages are small."""
        limit = self.method.max_message
        data = compression.decompress(message, self.coding, limit) if compressed else message
        if data is None:
            raise TooLarge(f"expected a message that expands to at most {limit:,} bytes, got more")
        return parse(kind, data)

    def send(self, parts: Sequence[bytes], last: bool = False) -> None:
        """Send one message. The last one ends a call whose client has finished."""
        if self._ended:
            return
        size = len(parts[0]) if len(parts) == 1 else sum(map(len, parts))
        if size <= SMALL_MESSAGE:
            parts = (size.to_bytes(_PREFIX) + b"".join(parts),)
        elif size < 1 << 32:
            parts = size.to_bytes(_PREFIX), *parts
        else:
            self.end(TooLarge(f"expected a reply of under 4 GiB, got {size:,} bytes"))
            return
        headers = None if self._replying else self.reply_headers
        self.connection.send(self._id, headers, parts, _OK if last else None)
        self._replying = True
        if last:
            self._ended = True
            self.method.calls -= 1
            if self.entry:
                self.entry.end(200)

    def end(self, error: BaseException | None = None) -> None:
        if self._ended:
            return
        if self._replying:
            self.connection.send(self._id, None, (), _status(error))
            self.connection.stop_reading(self._id)
        else:
            self.connection.refuse(self._id, refusal(error, self.reply_headers))
        self._log(error)
        self.on_lost()

    def on_lost(self) -> None:
        if not self._ended:
            self._ended = True
            self.method.calls -= 1
            self.connection.shared.upload_budget += len(self._buffer)
            self._buffer = bytearray()
            self._log(Cancelled())

    def _log(self, error: BaseException | None) -> None:
        entry, self.entry = self.entry, None
        if entry:
            entry.end(logged_status(error))

    def on_tick(self) -> None:
        now, limits = self.connection.shared.now, self.method.server.limits
        if now - self.began >= self.seconds:
            self.end(DeadlineExceeded("the call's deadline has passed"))
        elif self._awaits_bytes() and now - self._progress_at >= limits.idle_timeout:
            self.end(limits.stalled())

    def _awaits_bytes(self) -> bool:
        return not self._client_done

    def on_writable(self) -> None:
        pass

    def on_stop(self) -> None:
        pass


class StreamingRpc(Rpc):
    """A call whose client sends any number of messages. Each is taken when there is room for its answer."""

    _paused: bool = False
    _stopping: bool = False
    _reading: bool = False

    def unanswered(self) -> int:
        return 0

    def has_room(self) -> bool:
        return self.connection.unsent(self._id) < _MAX_UNSENT

    def on_data(self, data: bytes, last: bool) -> None:
        self._client_done = last
        try:
            if not self._stopping:
                self._store(data)
        except HttpError as error:
            self.end(error)
        self.on_writable()

    def on_writable(self) -> None:
        if self._reading or self._ended:  # a message may be answered while it is being taken
            return
        self._reading = True
        try:
            self._read()
        except Exception as error:
            self.end(logged(error))
        self._reading = False

    def _read(self) -> None:
        while (room := self.has_room()) and not self._stopping:
            if len(self._buffer) < (size := self._next_size()):
                break
            self._take(size)
        if self._ended:
            return
        if self._paused == room:
            self._paused, self._progress_at = not room, self.connection.shared.now
            self.connection.pause(self._id, self._paused)
        if self.unanswered():
            return
        if self._client_done and not self._buffer:
            self.end()
        elif self._stopping:
            raise HttpError(503, "the server is stopping")
        elif self._client_done and room:
            raise InvalidInput(f"expected a whole message, got {len(self._buffer):,} bytes")

    def _awaits_bytes(self) -> bool:
        return bool(self._buffer) and not (self._paused or self._client_done)

    def on_stop(self) -> None:
        """It answers the requests that it has taken, and ends. An open stream would delay the shutdown."""
        self._stopping = True
        self.on_writable()


@lru_cache(maxsize=256)  # clients round their deadlines, so the same texts come again
def _seconds(text: bytes) -> float:
    if len(text) > 20 or not text[:-1].isdigit() or text[-1:] not in _UNITS:
        raise InvalidInput(f"grpc-timeout: expected a number and a unit, got {text[:40]!r}")
    return int(text[:-1]) * _UNITS[text[-1:]]


def logged(error: BaseException) -> BaseException:
    if not isinstance(error, RowcallError):
        log.error("a gRPC call failed with %s", origin_of(error))
    return error


def id_and_headers(headers: dict[bytes, bytes]) -> tuple[str, Headers]:
    """A call's X-Request-Id, and the headers of a reply that echoes it."""
    text = safe_text(headers.get(b"x-request-id", b""))
    return text, (*_HEADERS, (b"x-request-id", text.encode())) if text else _HEADERS


def refusal(error: BaseException | None, headers: Headers) -> Headers:
    """The whole reply of a call that sends no message."""
    return (*headers, _ENCODINGS, *_status(error))


def _status(error: BaseException | None) -> Headers:
    if error is None:
        return _OK
    code = (
        _DEADLINE_EXCEEDED if isinstance(error, DeadlineExceeded) else _CODES.get(status_of(error), _INTERNAL)
    )
    # The message travels as metadata, which clients cap at 8 KiB after escaping. It may not end in a space.
    text = message_of(error).encode()[:2000].decode(errors="ignore").strip()
    return (b"grpc-status", b"%d" % code), (b"grpc-message", quote(text, " '\"()[]{},:;=/").encode())

"""One HTTP request and its reply."""

import asyncio
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Any

import msgspec

from rowcall.server.call import Call
from rowcall.server.errors import HttpError, logged_status, message_of, status_of
from rowcall.wire.codec import SLOW_COPY, JsonCodec

CLOSE = b"Connection: close\r\n"

_NO_ROUTE_YET = JsonCodec()
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_JSON = b"application/json"  # with a charset, KServe's client hides error messages
# Formatting is slow, so the usual heads have as few fields to fill as they can. Any other is made from one.
_OK = _STATUS_LINES[200]
_JSON_HEAD = _OK + b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
_BINARY_HEAD = _JSON_HEAD.replace(_JSON, b"application/octet-stream")
_MIXED_HEAD = _BINARY_HEAD[:-2] + b"Inference-Header-Content-Length: %d\r\n\r\n"


class Exchange(Call, kw_only=True):
    """Only the event loop's thread uses it. Its `data` is the reply, once there is one."""

    on_reply: Callable[[], None]
    began: float
    method: bytes = b""
    target: bytes = b""
    #: Never changed, since requests with the same head share it.
    headers: dict[bytes, bytes] = msgspec.field(default_factory=dict)
    connection_header: bytes = b""
    reply_headers: bytes = b""  # whole lines, for an answer or an error
    failure: int = 0  # the status of its error, which GraphPipe's reply does not show
    codec: Any = _NO_ROUTE_YET  # the route's
    rest: Sequence[bytes] = ()  # the body of a reply that is too large to copy; `data` is then its head

    def reply(
        self,
        text: bytes,
        blobs: Sequence[bytes] = (),
        status: int = 200,
        headers: bytes = b"",
        content_type: bytes = _JSON,
    ) -> None:
        """Only the first reply is sent. A timeout may have replied before the model's answer came."""
        if self.data is not None:
            return
        size = len(text)
        if blobs:
            size += len(blobs[0]) if len(blobs) == 1 else sum(map(len, blobs))
            head = _MIXED_HEAD % (size, len(text)) if text else _BINARY_HEAD % size
        else:
            head = _JSON_HEAD % size
        if (
            status != 200
            or headers
            or self.connection_header
            or self.reply_headers
            or content_type is not _JSON
        ):
            start = _STATUS_LINES[status] + headers + self.connection_header + self.reply_headers
            head = start + head.removeprefix(_OK).replace(_JSON, content_type)
        if self.method == b"HEAD":
            self.data = head
        elif size > SLOW_COPY:
            self.data, self.rest = head, (text, *blobs)
        elif blobs:
            self.data = head + text + (blobs[0] if len(blobs) == 1 else b"".join(blobs))
        else:
            self.data = head + text
        self.request = None
        self.on_reply()

    def reply_after(self, change: "asyncio.Future[None]", text: Callable[[], bytes] = bytes) -> None:
        """Reply once work on another thread is done, or fail with its error."""
        change.add_done_callback(lambda _: self.fail(e) if (e := change.exception()) else self.reply(text()))

    def fail(self, error: BaseException) -> None:
        self.failure = logged_status(error)
        status, (text, blobs) = self.codec.encode_error(status_of(error), message_of(error))
        headers = error.headers if isinstance(error, HttpError) else b""
        self.reply(text, blobs, status, headers + (b"Retry-After: 1\r\n" if status == 503 else b""))

    def cancel(self, error: BaseException) -> None:
        """Reply with the error, and withdraw the request from the engine."""
        request = self.request
        self.fail(error)
        if request is not None:
            request.fail(error)

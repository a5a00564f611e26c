"""One HTTP request and its reply."""

from collections.abc import Callable, Sequence
from http import HTTPStatus

import msgspec

from rowcall.engine.request import Request
from rowcall.errors import DeadlineExceeded, EngineClosed, InvalidInput, Overloaded

_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_STATUSES = {InvalidInput: 400, Overloaded: 503, EngineClosed: 503, DeadlineExceeded: 503}
_JSON = b"Content-Type: application/json\r\n"  # with a charset, KServe's client hides the error text
_JOINED_UP_TO = 1 << 16

CLOSE = b"Connection: close\r\n"


class Refusal(Exception):
    """A request that HTTP itself turns away."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: BaseException) -> int:
    if isinstance(error, Refusal):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


class Exchange:
    """Only the event loop's thread touches it."""

    __slots__ = ("began", "connection_header", "headers", "method", "on_reply", "pieces", "request", "target")

    def __init__(
        self,
        method: bytes,
        target: bytes,
        headers: dict[bytes, bytes],
        began: float,
        on_reply: Callable[[], None],
    ) -> None:
        self.method, self.target, self.headers, self.began = method, target, headers, began
        self.on_reply = on_reply
        self.connection_header = b""
        self.request: Request | None = None  # what the engine is doing for it
        self.pieces: Sequence[bytes] | None = None  # the reply, once there is one

    def json_size(self) -> int | None:
        """The length of the JSON that binary tensors follow."""
        text = self.headers.get(b"inference-header-content-length")
        if text is None:
            return None
        if len(text) > 20 or not text.strip().isdigit():
            raise Refusal(400, f"Inference-Header-Content-Length: expected a byte count, got {text[:40]!r}")
        return int(text)

    def reply(self, status: int, text: bytes, blobs: Sequence[bytes] = (), headers: bytes = b"") -> None:
        """The first reply counts: a timeout may have got in before the answer."""
        if self.pieces is not None:
            return
        size = len(text)
        if blobs:
            headers = (
                b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n" % size
            )
            size += sum(map(len, blobs))
        else:
            headers += _JSON
        head = b"%b%b%bContent-Length: %d\r\n\r\n" % (
            _STATUS_LINES[status],
            headers,
            self.connection_header,
            size,
        )
        if self.method == b"HEAD":
            self.pieces = (head,)
        elif size <= _JOINED_UP_TO:
            self.pieces = (b"".join((head, text, *blobs)),)
        else:
            self.pieces = (head, text, *blobs)
        self.request = None
        self.on_reply()

    def refuse(self, error: BaseException, headers: bytes = b"") -> None:
        status = status_of(error)
        message = str(error).encode(errors="replace")[:4096].decode(errors="ignore")
        headers += b"Retry-After: 1\r\n" if status == 503 else b""
        self.reply(status, msgspec.json.encode({"error": message}), headers=headers)

    def give_up(self, error: BaseException) -> None:
        """Stop the work for it, and say why if anyone still listens."""
        request = self.request
        self.refuse(error)
        if request is not None:
            request.fail(error)

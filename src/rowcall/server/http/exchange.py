"""One HTTP request and its reply."""

from collections.abc import Callable, Sequence
from http import HTTPStatus

import msgspec

from rowcall.engine.request import Request
from rowcall.errors import DeadlineExceeded, EngineClosed, InvalidInput, ModelChanged, Overloaded, Unavailable
from rowcall.wire.graphpipe import codec as graphpipe
from rowcall.wire.oip.http_codec import HttpCodec
from rowcall.wire.query import Codec

CLOSE = b"Connection: close\r\n"
GRAPHPIPE: Codec = graphpipe.GraphPipeCodec()
_OPEN_INFERENCE: Codec = HttpCodec()

_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_HEAD = b"%b%bContent-Type: %b\r\nContent-Length: %d\r\n\r\n%b"
_MIXED_HEAD = (
    b"%b%bContent-Type: application/octet-stream\r\nContent-Length: %d\r\n"
    b"Inference-Header-Content-Length: %d\r\n\r\n%b"
)


class TooLarge(InvalidInput):
    pass


_STATUSES: dict[type[BaseException], int] = {TooLarge: 413, InvalidInput: 400, ModelChanged: 412}
_STATUSES |= dict.fromkeys((Overloaded, EngineClosed, DeadlineExceeded, Unavailable), 503)


class Refusal(Exception):
    """A request that is turned away before any model sees it, with HTTP's status for the cause."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: BaseException) -> int:
    if isinstance(error, Refusal):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def message_of(error: BaseException) -> str:
    return str(error).encode(errors="replace")[:4096].decode(errors="ignore")


class Exchange(msgspec.Struct, eq=False):
    """Only the event loop's thread touches it."""

    on_reply: Callable[[], None]
    began: float
    method: bytes = b""
    target: bytes = b""
    headers: dict[bytes, bytes] = {}
    json_size: int | None = None  # the length of the JSON that binary tensors follow
    connection_header: bytes = b""
    codec: Codec = _OPEN_INFERENCE
    timeout: float | None = None
    pin: str | None = None
    request: Request | None = None  # what the engine is doing for it alone
    data: bytes | None = None  # the reply, once there is one

    def reply(
        self,
        text: bytes,
        blobs: Sequence[bytes] = (),
        status: int = 200,
        headers: bytes = b"",
        kind: bytes = b"application/json",  # with a charset, KServe's client hides the text of an error
    ) -> None:
        """The first reply counts: a timeout may have got in before the answer."""
        if self.data is not None:
            return
        line, headers = _STATUS_LINES[status], headers + self.connection_header
        if not blobs:
            self.data = _HEAD % (line, headers, kind, len(text), b"" if self.method == b"HEAD" else text)
        elif text:
            binary = b"".join(blobs)
            self.data = _MIXED_HEAD % (line, headers, len(text) + len(binary), len(text), text) + binary
        else:
            binary = b"".join(blobs)
            self.data = _HEAD % (line, headers, b"application/octet-stream", len(binary), binary)
        self.request = None
        self.on_reply()

    def refuse(self, error: BaseException, headers: bytes = b"") -> None:
        status = status_of(error)
        if self.codec is GRAPHPIPE:  # its client reads the message only from a 200
            self.reply(b"", [graphpipe.encode_error(status, message_of(error))])
        else:
            headers += b"Retry-After: 1\r\n" if status == 503 else b""
            shown: object = message_of(error)
            if self.target.startswith(b"/v1/embeddings"):  # OpenAI's client reads the message only there
                shown = {
                    "message": shown,
                    "type": "invalid_request_error" if status < 500 else "server_error",
                }
            self.reply(msgspec.json.encode({"error": shown}), (), status, headers)

    def give_up(self, error: BaseException) -> None:
        """Stop the work for it, and say why if anyone still listens."""
        request = self.request
        self.refuse(error)
        if request is not None:
            request.fail(error)

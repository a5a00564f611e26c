"""One HTTP request and its reply."""

from collections.abc import Callable, Sequence
from http import HTTPStatus

import msgspec

from rowcall.engine.request import Request
from rowcall.errors import DeadlineExceeded, EngineClosed, InvalidInput, Overloaded

_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_STATUSES = {InvalidInput: 400, Overloaded: 503, EngineClosed: 503, DeadlineExceeded: 503}
# With a charset after the type, KServe's client hides the text of an error.
_JSON_HEAD = b"%b%bContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
_BINARY_HEAD = (
    b"%b%bContent-Type: application/octet-stream\r\nContent-Length: %d\r\n"
    b"Inference-Header-Content-Length: %d\r\n\r\n%b"
)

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


class Exchange(msgspec.Struct, eq=False):
    """Only the event loop's thread touches it."""

    on_reply: Callable[[], None]
    began: float
    method: bytes = b""
    target: bytes = b""
    headers: dict[bytes, bytes] = {}
    json_size: int | None = None  # the length of the JSON that binary tensors follow
    connection_header: bytes = b""
    request: Request | None = None  # what the engine is doing for it alone
    data: bytes | None = None  # the reply, once there is one

    def reply(
        self, text: bytes, blobs: Sequence[bytes] = (), status: int = 200, headers: bytes = b""
    ) -> None:
        """The first reply counts: a timeout may have got in before the answer."""
        if self.data is not None:
            return
        line, headers = _STATUS_LINES[status], headers + self.connection_header
        if blobs:
            binary = b"".join(blobs)
            self.data = _BINARY_HEAD % (line, headers, len(text) + len(binary), len(text), text) + binary
        else:
            self.data = _JSON_HEAD % (line, headers, len(text), b"" if self.method == b"HEAD" else text)
        self.request = None
        self.on_reply()

    def refuse(self, error: BaseException, headers: bytes = b"") -> None:
        status = status_of(error)
        message = str(error).encode(errors="replace")[:4096].decode(errors="ignore")
        headers += b"Retry-After: 1\r\n" if status == 503 else b""
        self.reply(msgspec.json.encode({"error": message}), (), status, headers)

    def give_up(self, error: BaseException) -> None:
        """Stop the work for it, and say why if anyone still listens."""
        request = self.request
        self.refuse(error)
        if request is not None:
            request.fail(error)

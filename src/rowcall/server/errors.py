"""The status and the message that a client gets for each error. gRPC derives its codes from the statuses."""

from rowcall.errors import (
    DeadlineExceeded,
    EngineClosed,
    InvalidInput,
    ModelChanged,
    Overloaded,
    RowcallError,
    Unavailable,
    with_flags,
)


class HttpError(RowcallError):
    """A request is refused before any model sees it. `headers` are lines to add to an HTTP reply."""

    def __init__(self, status: int, *parts: object, headers: bytes = b"") -> None:
        super().__init__(*parts)
        self.status, self.headers = status, headers


class TooLarge(InvalidInput):
    """A compressed body expands beyond the limit."""


class Cancelled(Exception):
    """The client has left, or has withdrawn the request."""


_STATUSES: dict[type[BaseException], int] = {TooLarge: 413, InvalidInput: 400, ModelChanged: 412}
_STATUSES |= dict.fromkeys((Overloaded, EngineClosed, DeadlineExceeded, Unavailable), 503)


def status_of(error: BaseException) -> int:
    if isinstance(error, HttpError):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def message_of(error: BaseException) -> str:
    """Options are spelled as flags, because the server was started from a shell."""
    return with_flags(error).encode(errors="replace")[:4096].decode(errors="ignore")

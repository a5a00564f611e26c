"""The status and the message that a client gets for each error. gRPC derives its codes from the statuses."""

import traceback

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


def logged_status(error: BaseException | None) -> int:
    """For the access log, over any protocol. As in nginx, 499 is a request that its client gave up."""
    return 200 if error is None else 499 if isinstance(error, Cancelled) else status_of(error)


def message_of(error: BaseException) -> str:
    """Options are spelled as flags, because the server was started from a shell."""
    text = with_flags(error) if isinstance(error, RowcallError) else f"{type(error).__name__}: {error}"
    return text[:4096].encode(errors="replace")[:4096].decode(errors="ignore")


def origin_of(error: BaseException) -> str:
    """For the log: the error's type and where it was raised. Its message may quote a caller's data."""
    cause = error.__cause__ or error
    places = [f"{f.filename}:{f.lineno} in {f.name}" for f in traceback.extract_tb(cause.__traceback__)]
    return f"{type(cause).__name__} at {', from '.join(reversed(places[-3:])) or 'its outputs'}"

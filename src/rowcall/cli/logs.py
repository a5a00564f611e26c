"""Notices on standard error."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import Any

from rowcall.errors import Option, RowcallError, with_flags

log = logging.getLogger("rowcall")


def _spell_flags(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(with_flags(a) if isinstance(a, Option | RowcallError) else a for a in record.args)
    return True


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps({"time": time, "level": record.levelname.lower(), "message": record.getMessage()})


def log_as_text() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("rowcall: %(message)s"))
    handler.addFilter(_spell_flags)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def log_through(stream: Any) -> Iterator[None]:
    """Write the notices to another stream for a while."""
    with ExitStack() as undo:
        for handler in log.handlers:
            if isinstance(handler, logging.StreamHandler):
                undo.callback(handler.setStream, handler.stream)
                handler.setStream(stream)
        yield


def log_as_json() -> None:
    for handler in log.handlers:
        handler.setFormatter(_JsonLines())


def log_warnings_once(*, messages: bool) -> None:
    """Each kind and place of a library's warnings. Their `messages` may quote the values of rows."""
    seen: set[tuple[type, str, int]] = set()

    def show(message: object, category: type, filename: str, lineno: int, *_: object, **__: object) -> None:
        if (category, filename, lineno) not in seen:
            seen.add((category, filename, lineno))
            log.warning("%s at %s:%d%s", category.__name__, filename, lineno, f": {message}" * messages)

    warnings.showwarning = show

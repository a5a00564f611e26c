"""Standard output, which may be full, closed, or unable to encode a name."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rowcall.errors import RowcallError


class _CheckedOutput:
    """A text stream whose failures are told apart from those of any other file."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream = stream
        self.failure: RowcallError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._naming_errors():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._naming_errors():
            self._stream.flush()

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes once more as it exits, and would report the same failure in its own way.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            self.failure = RowcallError(f"cannot write to standard output: {error.strerror}")
            raise self.failure from None


@contextmanager
def checked_stdout() -> Iterator[None]:
    """Around a command. A write that fails raises `RowcallError`, even if the writer ignored that."""
    if not isinstance(sys.stdout, io.TextIOWrapper):
        yield
        return
    sys.stdout.reconfigure(errors="backslashreplace")
    with redirect_stdout(_CheckedOutput(sys.stdout)) as output:
        try:
            yield
        finally:
            output.flush()
            if output.failure:
                raise output.failure


def require_stdout() -> None:
    """For a command whose result is what it prints: without a standard output, `print` does nothing."""
    if sys.stdout is None:
        raise RowcallError("cannot write to standard output: it is closed")

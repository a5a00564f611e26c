"""An error on its way out of a worker. The exception itself may not pickle, and its traceback never does."""

import sys
import traceback
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from rowcall import errors
from rowcall.errors import BadCategory, ModelError, RowcallError


class WorkerDied(ModelError):
    """The process ended before it answered."""


@dataclass(frozen=True)
class WorkerError:
    kind: type[RowcallError]
    parts: tuple[object, ...]  # of its message
    cause: tuple[str, str]  # its type's name and its message
    places: list[tuple[str, int, str]]  # where the cause was raised: file, line and function
    column: str | None  # of a `BadCategory`

    @classmethod
    def of(cls, error: BaseException, doing: str) -> Self:
        """`doing` starts the message of an error that is not one of rowcall's."""
        kind = next((base for base in type(error).__mro__ if base.__module__ == errors.__name__), None)
        cause = (kind and error.__cause__) or error
        places = [
            (f.f_code.co_filename, n, f.f_code.co_name) for f, n in traceback.walk_tb(cause.__traceback__)
        ]
        parts = RowcallError(error).parts if kind else (f"{doing} {type(error).__name__}: {error}",)
        column = error.column if isinstance(error, BadCategory) else None
        return cls(kind or ModelError, parts, (type(cause).__name__, str(cause)), places, column)

    def error(self) -> RowcallError:
        """Its `__cause__` is a stand-in with the same name and traceback, for logs and for people."""
        trace = None
        for file, line, function in reversed(self.places):
            code = compile("frame()", file, "eval").replace(co_name=function)
            trace = TracebackType(trace, eval(code, {"frame": sys._getframe}), -1, line or 0)
        name, text = self.cause
        error = BadCategory(*self.parts, column=self.column) if self.column else self.kind(*self.parts)
        error.__cause__ = type(name, (Exception,), {"__module__": "builtins"})(text).with_traceback(trace)
        return error

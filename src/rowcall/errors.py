"""The errors, sorted by whose fault they are."""

from collections.abc import Iterator
from contextlib import contextmanager


class RowcallError(Exception):
    """The base of every error that rowcall raises on purpose."""


class InvalidInput(RowcallError, ValueError):
    """The caller's fault: the same call will fail again."""


class BadData(InvalidInput):
    """The data's fault: the call was right, but a row is bad or a file cannot be read."""


class ModelError(RowcallError):
    """The model's fault: it did not load, raised, or broke its own signature."""


class OutOfMemory(ModelError):
    """The batch's fault: fewer rows may fit the device."""


class MissingExtra(RowcallError, ImportError):
    """The installation's fault: a feature's optional packages are not there."""


class Unavailable(RowcallError):
    """A remote model's fault, and no row's: it cannot be reached."""


class ModelChanged(Unavailable):
    """The model at an address is no longer the one that was asked for."""


class Overloaded(RowcallError):
    """The queue is full. The request was not accepted and may be sent again."""


class DeadlineExceeded(RowcallError, TimeoutError):
    """The request's timeout passed before its answer was ready."""


class EngineClosed(RowcallError):
    """The engine was closed before the request was answered."""


@contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Around the imports of an extra's packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = f"in rowcall's clone, run pip install '.[{extra}]'"
        raise MissingExtra(f"{what} needs {error.name}, from the {extra} extra: {command}") from None

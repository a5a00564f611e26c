"""The errors, sorted by whose fault they are."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

# The options whose flag is not their Python name with dashes.
_FLAGS = {
    "inputs": "--input",
    "metrics": "--metric",
    "max_bytes": "--cache-size",
    "namespace": "--cache-namespace",
    "to": "-o",
}
# A password may hold "/" or "@". The first choice keeps a host and its port, before a path that may hold "@".
_PASSWORD = re.compile(
    r"((?:hdfs|viewfs|http|grpc|graphpipe)s?://(?:\[[0-9a-f:]{2,45}\]|[^/:\s]{1,256}+)(?::\d{1,5})?[/?])"
    r"|(?<=://)[^/:\s]{0,256}+:[^@\s]{0,2048}+@(?:[^/@\s]{0,256}+@)*+",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Option:
    """An option that a message names, with the value that it suggests, if any.

    It is a part of an error, or an argument of a log message. Python callers read it as a keyword, and the
    command line spells it as a flag.
    """

    name: str
    value: object = None

    def __str__(self) -> str:
        return f"{self.name}=" if self.value is None else f"{self.name}={self.value!r}"

    @property
    def flag(self) -> str:
        flag = _FLAGS.get(self.name, "--" + self.name.replace("_", "-"))
        if isinstance(self.value, bool):
            return flag if self.value else flag.replace("--", "--no-")
        return flag if self.value is None else f"{flag} {shlex.quote(str(self.value))}"


class RowcallError(Exception):
    """The base of every error that rowcall raises on purpose.

    Its message is its `parts`, joined: text, options, and other errors. To add context, pass the error as a
    part, as in `BadData(f"{file}: ", error)`, which keeps its options.
    """

    def __init__(self, *parts: object) -> None:
        self.parts = tuple(piece for part in parts for piece in _pieces(part))
        super().__init__("".join(map(str, self.parts)))

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuilt, (type(self), self.args), vars(self)  # a subclass may take other arguments


def _rebuilt(kind: type[RowcallError], arguments: tuple[object, ...]) -> RowcallError:
    error = kind.__new__(kind)
    error.args = arguments
    return error


def _pieces(part: object) -> tuple[str | Option, ...]:
    if isinstance(part, RowcallError):
        return getattr(part, "parts", (str(part),))  # a user's subclass may not call `__init__`
    return (part if isinstance(part, Option) else without_passwords(str(part)),)


def without_passwords(text: str) -> str:
    """A URI may hold a name and a password, or a bucket's keys, and a library's error may quote it whole."""
    return _PASSWORD.sub(r"\1", text)


def with_flags(message: object) -> str:
    """An error or an option as the command line spells it. Anything else is only turned into text."""
    return "".join(piece.flag if isinstance(piece, Option) else piece for piece in _pieces(message))


class InvalidInput(RowcallError, ValueError):
    """The caller's fault: the same call will fail again."""


class WrongInputs(InvalidInput):
    """A request is not meant for this signature: it names other inputs."""


class UnsuitedOption(InvalidInput):
    """The option named `option` is valid, but not for this model."""

    def __init__(self, *parts: object, option: str | None = None) -> None:
        super().__init__(*parts)
        self.option = option


class BadCategory(InvalidInput):
    """The model refuses a value of the input named `column`, in any row that holds it."""

    def __init__(self, *parts: object, column: str | None = None) -> None:
        super().__init__(*parts)
        self.column = column


class BadData(InvalidInput):
    """The data's fault: the call was right, but a row is bad or a file cannot be read."""


class RequirementNotMet(RowcallError):
    """The job ran, and its result fails what `require` asks. `report` is that result."""

    report: Any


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
        raise missing_extra(extra, what, error.name) from None


def missing_extra(extra: str, what: str, package: str | None) -> MissingExtra:
    command = f"in rowcall's clone, run pip install '.[{extra}]'"
    return MissingExtra(f"{what} needs {package}, from the {extra} extra: {command}")

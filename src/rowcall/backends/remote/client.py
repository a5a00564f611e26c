"""What a remote model needs from a protocol's client."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rowcall.errors import InvalidInput, ModelChanged, ModelError, RowcallError, Unavailable
from rowcall.tensors import Signature, Tensors, TensorSpec
from rowcall.wire.oip.datatypes import dtype_named

PIN = "rowcall-fingerprint"  # the header in which a request names the only model that may answer it


class Busy(Exception):
    """A failure that is worth a retry."""


@dataclass(frozen=True)
class Metadata:
    signature: Signature | None  # some servers declare none
    facts: Mapping[str, Any] = field(default_factory=dict)  # what only a rowcall server reports


@dataclass(frozen=True)
class Settings:
    """What Triton's configuration of a model adds to its metadata."""

    most_rows: int = 0  # the largest batch that the server takes, if it names one
    optional: Sequence[str] = ()  # inputs


class Link(Protocol):
    """Safe for any number of threads. Its methods raise `Busy` or one of rowcall's errors."""

    def describe(self) -> Metadata: ...

    def settings(self) -> Settings: ...

    def infer(self, inputs: Tensors, outputs: Sequence[str], pin: str | None) -> Tensors: ...

    def close(self) -> None: ...


def failure(status: int, message: str) -> Exception:
    """The error for an HTTP status."""
    if status in (429, 502, 503, 504):
        return Busy(message)
    kinds: dict[int, type[RowcallError]] = {400: InvalidInput, 413: InvalidInput, 422: InvalidInput}
    kinds |= {412: ModelChanged, 500: ModelError}
    hint = " (give api_key=, or set ROWCALL_REMOTE_API_KEY)" * (status == 401)
    return kinds.get(status, Unavailable)(message + hint)


def signature_of(sides: Iterable[Iterable[tuple[str, str, Sequence[int]]]]) -> Signature | None:
    """From the protocol's names, datatypes and shapes, of the inputs and of the outputs."""
    inputs, outputs = (
        [TensorSpec(n, bytes if kind == "BYTES" else dtype_named(kind), shape) for n, kind, shape in side]
        for side in sides
    )
    return Signature(inputs, outputs) if outputs else None

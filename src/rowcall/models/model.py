"""What every model is, and how to call one without trusting it."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from rowcall.errors import InvalidInput, ModelError, RowcallError
from rowcall.tensors import Signature, Tensors, cast, listed, shape_text

# A request's config text travels as one more input, a copy for each row. So it is split, probed and keyed
# with the rows, and only grouping has to know of it.
CONFIG = "\0config"

GPU_CALLS = 2  # in flight on one GPU: while it computes a batch, the next is joined and copied


def row_kind(inputs: Tensors) -> tuple[object, ...]:
    """Rows of one kind can be in one batch."""
    kind: list[object] = [array.shape[1:] for array in inputs.values()]
    return (*kind, inputs[CONFIG][0]) if CONFIG in inputs else tuple(kind)


class Verdict(str):
    """One of "independent", "coupled" and "auto" (not known yet), with the grounds for it.

    It is a string so that a model which wraps another can pass `independence` on, grounds and all.
    """

    reason: str
    random: bool  # the same input may get another answer
    row_for_row: bool  # every tensor has a row axis, and each input row has one output row
    declared = False  # the user said so

    def __new__(cls, word: str, reason: str = "", random: bool = False, row_for_row: bool = False) -> Self:
        verdict = super().__new__(cls, word)
        verdict.reason, verdict.random = reason, random
        verdict.row_for_row = row_for_row or word != "coupled"
        return verdict


class Model(ABC):
    """Named arrays in, named arrays out, rows along axis 0. Set `signature` and write `run`."""

    signature: Signature
    fingerprint: str | None = None
    """A digest of all that decides its answers, or None where that cannot be known."""
    independence: str = "auto"
    """Either "independent", "coupled", or "auto" to have it probed on the first real rows."""
    classes: Sequence[Any] | None = None
    """The label of each column of its scores."""
    concurrency: int = 1
    """Calls worth having in flight. More than one says that `run` is thread-safe."""
    thread_safe: bool = False
    """Whether several threads may be in `run` at once."""
    takes_config: bool = False
    """Whether `run` has a keyword `config`, for the text that a GraphPipe request may carry."""

    # Facts that only rowcall's own backends can vouch for.
    _pure: bool = False  # no side effects, leaves its inputs alone, returns new arrays of the right types
    _steady: bool = False  # computes on this machine's CPU, in a time that the input's shape decides
    _on_gpu: bool = False
    _untried: bool = False  # pure, but it ran none of the rows that were made up for it
    _example: Tensors | None = None  # one row that it runs
    _guessed: bool = False  # its outputs' shapes were learned from an example, and are no promise
    _moves: bool = False  # it is on another host, where it may be replaced, and its fingerprint will tell
    _untouched: bool = False  # a command loaded it by name, so loading it again gives the same
    _platform: str = "python"
    _size: int | None = None  # bytes on disk
    _join: Callable[[Sequence[Tensors]], Tensors] | None = None  # where `join_rows` would cost it a copy
    _count_tokens: Callable[[list[str]], int] | None = None  # for a text model

    @abstractmethod
    def run(self, inputs: Tensors) -> Tensors:
        """Every output of the signature, for a batch of checked inputs."""

    def replicate(self) -> "Model":
        """A copy for another worker. Write it to run a model that is not thread-safe in parallel."""
        return self

    def _take_facts(self, model: "Model") -> None:
        """For a model that wraps another: say of itself all that the other does."""
        for name in Model.__annotations__:
            setattr(self, name, getattr(model, name))

    def _confirm(self) -> None:  # noqa: B027
        """For a model that `_moves`: raise `ModelChanged` if it has."""

    def _reopened(self) -> "Model":
        """For a model that `_moves`: the one that is in its place now."""
        return self

    def _users_object(self) -> object:
        """What the user gave, under rowcall's wrappers."""
        return self

    def _files(self) -> list[Path]:
        """The files that it was read from."""
        return []

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def close(self) -> None:  # noqa: B027
        """Free what the model holds."""


def fingerprint_of(digests: bytes, *facts: object) -> str:
    """Cache folders are keyed by these, so what a backend passes must never change for the same model."""
    return hashlib.sha256(digests + json.dumps(facts).encode()).hexdigest()


def title_of(model: Model) -> str:
    return repr(model).strip("<>")


def call(model: Model, inputs: Tensors) -> Tensors:
    """Run the model. The inputs stay as they were, the outputs are the caller's, and errors are ours."""
    try:
        if model._pure:
            return model.run(inputs)
        own = {name: array.copy() for name, array in inputs.items()}
        extra = {"config": own.pop(CONFIG)[0]} if CONFIG in own else {}
        outputs = model.run(own, **extra)
    except RowcallError:
        raise
    except Exception as error:
        raise ModelError(f"the model raised {type(error).__name__}: {error}") from error
    specs = model.signature.outputs
    if not isinstance(outputs, Mapping) or any(spec.name not in outputs for spec in specs):
        came = listed(outputs) if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
        raise ModelError(f"expected the model to return {listed(s.name for s in specs)} by name, got {came}")
    try:
        arrays = {s.name: cast(outputs[s.name], s.dtype, f"output {s.name!r}").copy() for s in specs}
    except InvalidInput as error:
        raise ModelError(str(error)) from None
    for spec in () if model._guessed else specs:
        if not spec.fits(shape := arrays[spec.name].shape):
            raise ModelError(
                f"output {spec.name!r}: expected shape {shape_text(spec.shape)}, got {shape_text(shape)}"
            )
    return arrays


def misaligned(outputs: Tensors, rows: int) -> str | None:
    """What shows that the outputs do not hold one row for each of `rows` input rows, if anything does."""
    for name, array in outputs.items():
        if not array.ndim or len(array) != rows:
            return f"output {name!r} has shape {shape_text(array.shape)} for {rows} input rows"
    return None

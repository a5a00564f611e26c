"""The options for judging a model, and the protocol of a user's own metric."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

from numpy.typing import ArrayLike

from rowcall.errors import InvalidInput, Option
from rowcall.tensors import Array, Tensors, listed


@runtime_checkable
class Metric(Protocol):
    """A metric of your own, reported under its `name` attribute or else its class's name.

    Pass an instance that has seen no rows. It is never changed: each part of a job works on a deep copy.
    In a job with weights, `update` also gets the keyword `weights`.
    """

    def update(self, outputs: Tensors, labels: Array) -> None:
        """Take in one or more rows: the model's outputs by name, and the labels as the data holds them."""

    def merge(self, other: Self) -> None:
        """Take in the rows that another copy has seen, and leave that copy as it is."""

    def result(self) -> Any:
        """The value for all the rows: a number, or lists and dicts of numbers."""


RowLoss = Callable[[Tensors, Array], ArrayLike]


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to judge a model. Each field is the keyword of `rowcall.evaluate` of the same name."""

    metrics: Sequence[str | Metric | RowLoss] | None = None
    output: str | None = None
    task: str = "auto"
    classes: Sequence[object] | str | None = None
    scores: str = "auto"
    positive: object = None
    threshold: float | None = None
    weight: str | None = None
    query: str | None = None
    require: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, allowed in (
            ("task", ("auto", "classification", "multilabel", "regression")),
            ("scores", ("auto", "probabilities", "logits")),
        ):
            if getattr(self, name) not in allowed:
                raise InvalidInput(
                    Option(name), f": expected one of {listed(allowed)}, got {getattr(self, name)!r}"
                )
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise InvalidInput(
                Option("threshold"), f": expected a probability from 0 to 1, got {self.threshold}"
            )

    @property
    def class_names(self) -> list[object] | None:
        if not isinstance(self.classes, str):
            return None if self.classes is None else list(self.classes)
        if span := re.fullmatch(r"(-?\d{1,7})\.\.(-?\d{1,7})", self.classes.strip()):
            return list(range(int(span[1]), int(span[2]) + 1))
        return [name.strip() for name in self.classes.split(",")]

    @property
    def imply_classes(self) -> bool:
        given = any(option is not None for option in (self.classes, self.positive, self.threshold))
        return given or self.scores != "auto" or self.task in ("classification", "multilabel")

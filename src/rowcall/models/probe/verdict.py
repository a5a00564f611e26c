"""Whether a model's rows are independent, and what its signature or its user says about that."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rowcall.errors import InvalidInput, Option
from rowcall.models.config import INDEPENDENCE
from rowcall.tensors import Signature, TensorSpec, listed

if TYPE_CHECKING:
    from rowcall.models.model import Model


@dataclass(frozen=True, eq=False)
class Verdict:
    """`word` is "independent", "coupled" or "auto" (not known yet). A verdict compares equal to its word."""

    word: str
    reason: str = ""
    random: bool = False  # the same input may get another answer
    row_for_row: bool = False  # every tensor has a row axis, and each input row has one output row
    declared: bool = False  # the user said so
    by_construction: bool = False  # the code that runs it takes each row alone, so nothing is checked

    def __post_init__(self) -> None:
        object.__setattr__(self, "row_for_row", self.row_for_row or self.word != "coupled")

    def __eq__(self, other: object) -> bool:
        return self.word == (other.word if isinstance(other, Verdict) else other)

    def __hash__(self) -> int:
        return hash(self.word)

    def __str__(self) -> str:
        return self.word

    def __format__(self, form: str) -> str:
        return format(self.word, form)


UNDECIDED = Verdict("auto", "it will be probed on the first real rows")


def without_rows(specs: Iterable[TensorSpec], side: str) -> Verdict | None:
    """A tensor that has no row axis belongs to the whole request, so the model is coupled."""
    for spec in specs:
        if not spec.has_rows:
            return Verdict("coupled", f"the {side} {spec} has no row axis")
    return None


def from_inputs(signature: Signature) -> Verdict | None:
    if not signature.inputs:
        return Verdict("coupled", "it has no inputs")
    return without_rows(signature.inputs, "input")


def _without_rows(signature: Signature) -> Verdict | None:
    return from_inputs(signature) or without_rows(signature.outputs, "output")


def verdict_of(model: "Model") -> Verdict:
    """The model's `independence` with its grounds, also where a user set it to a plain word."""
    word = model.independence
    if not isinstance(word, Verdict):
        return declared(word, model.signature)
    # A wrapper may have copied the verdict, and added a tensor that has no row axis.
    return word if word == "coupled" else _without_rows(model.signature) or word


def declared(word: str, signature: Signature, *, random: bool = False) -> Verdict:
    """What the user said, checked against the signature."""
    if word not in INDEPENDENCE:
        raise InvalidInput(Option("independence"), f": expected one of {listed(INDEPENDENCE)}, got {word!r}")
    rowless = _without_rows(signature)
    if word == "auto":
        return rowless or UNDECIDED
    if word == "independent" and rowless:
        raise InvalidInput(f"the model cannot be independent: {rowless.reason}")
    return Verdict(word, "it was declared so", random=random, declared=True)

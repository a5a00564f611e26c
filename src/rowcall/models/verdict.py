"""Whether a model's rows are independent, and what its signature or its user says about that."""

from collections.abc import Iterable
from dataclasses import dataclass

from rowcall.errors import InvalidInput, Option, UnsuitedOption
from rowcall.models.config import INDEPENDENCE
from rowcall.tensors import Signature, TensorSpec, listed


@dataclass(frozen=True)
class Verdict:
    """`word` is "independent", "coupled" or "auto" (not known yet)."""

    word: str
    reason: str = ""
    random: bool = False  # the same input may get another answer
    row_for_row: bool = False  # every tensor has a row axis, and each input row has one output row
    declared: bool = False  # the user said so
    by_construction: bool = False  # the code that runs it takes each row alone, so nothing is checked

    def __post_init__(self) -> None:
        object.__setattr__(self, "row_for_row", self.row_for_row or not self.coupled)

    @property
    def independent(self) -> bool:
        return self.word == "independent"

    @property
    def coupled(self) -> bool:
        return self.word == "coupled"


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


def from_signature(signature: Signature) -> Verdict | None:
    return from_inputs(signature) or without_rows(signature.outputs, "output")


def declared(word: str, signature: Signature, *, random: bool = False) -> Verdict:
    """What the user said, checked against the signature."""
    if word not in INDEPENDENCE:
        raise InvalidInput(Option("independence"), f": expected one of {listed(INDEPENDENCE)}, got {word!r}")
    rowless = from_signature(signature)
    if word == "auto":
        return rowless or UNDECIDED
    if word == "independent" and rowless:
        raise UnsuitedOption(f"the model cannot be independent: {rowless.reason}", option="independence")
    return Verdict(word, "it was declared so", random=random, declared=True)

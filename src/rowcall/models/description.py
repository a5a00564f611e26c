"""What is known of a model, as plain values. It can be pickled, and outlives the loaded model."""

from dataclasses import dataclass, replace
from typing import Any

from rowcall.models.model import Model, verdict_of
from rowcall.models.row_axis import RowAxis
from rowcall.models.traits import Traits
from rowcall.models.verdict import Verdict
from rowcall.tensors import Signature
from rowcall.tensors.methods import DEFAULT, choices_among


@dataclass(frozen=True)
class Method:
    name: str
    signature: Signature
    fingerprint: str | None
    classes: tuple[Any, ...] | None
    verdict: Verdict
    traits: Traits
    """Without the functions, which would keep the model in memory."""

    @property
    def row_axis(self) -> RowAxis:
        return RowAxis(self.signature, self.verdict)


@dataclass(frozen=True)
class Description:
    methods: tuple[Method, ...]
    """The natural one first."""

    @property
    def natural(self) -> Method:
        return self.methods[0]

    @property
    def default(self) -> Method:
        """The method of `model.signature`. Its fingerprint and its traits stand for the whole model."""
        return next(method for method in self.methods if method.name == DEFAULT)

    @property
    def choices(self) -> list[Method]:
        """The methods that a request can pick by its inputs."""
        names = choices_among({method.name: method.signature for method in self.methods})
        return [method for method in self.methods if method.name in names]


def describe(model: Model) -> Description:
    """With the verdicts as they are now."""
    return Description(tuple(_method(name, method) for name, method in model.methods.items()))


def _method(name: str, model: Model) -> Method:
    classes = None if model.classes is None else tuple(model.classes)
    functions: dict[str, Any] = {
        trait: None for trait, value in vars(model.traits).items() if callable(value)
    }
    traits = replace(model.traits, **functions)
    return Method(name, model.signature, model.fingerprint, classes, verdict_of(model), traits)

"""Models that stand for another object, and how to find what lies under them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from rowcall.models.model import Model
from rowcall.tensors import Tensors
from rowcall.tensors.methods import DEFAULT


class Adapter(Model):
    """A model that runs another object: a function, a module or a model."""

    wrapped: object


class Composite(Model):
    """A model around a network, which the optimizers make again around a faster one."""

    @property
    @abstractmethod
    def parts(self) -> Sequence[Model]:
        """Its network, or a copy of it for each device."""

    @abstractmethod
    def with_parts(self, parts: Sequence[Model]) -> Model: ...


class Wrapper(Adapter):
    """It is the model that it wraps, in all that a subclass does not change.

    `recipe` holds the subclass's other arguments, with which it is made again around another model.
    """

    wrapped: Model

    def __init__(self, wrapped: Model, *recipe: Any) -> None:
        self.wrapped, self._recipe = wrapped, recipe
        for name in Model.__annotations__:
            setattr(self, name, getattr(wrapped, name))

    @property
    def methods(self) -> Mapping[str, Model]:
        return {**self.wrapped.methods, DEFAULT: self}

    @property
    def parts(self) -> Sequence[Model]:
        return [self.wrapped]

    def with_parts(self, parts: Sequence[Model]) -> Model:
        return type(self)(parts[0], *self._recipe)

    def run(self, inputs: Tensors, **config: str) -> Tensors:
        return self.wrapped.run(inputs, **config)

    def replicate(self) -> Model:
        copies = [part.replicate() for part in self.parts]
        return self if copies[0] is self.wrapped else self.with_parts(copies)

    def close(self) -> None:
        for part in self.parts:
            part.close()

    def __repr__(self) -> str:
        return repr(self.wrapped)


def users_object(model: object) -> object:
    """What the user gave, under rowcall's adapters."""
    return users_object(model.wrapped) if isinstance(model, Adapter) else model


def layers_of(model: Model) -> list[Model]:
    """The model, and each that lies under it in a `Wrapper`."""
    return [model, *(layers_of(model.wrapped) if isinstance(model, Wrapper) else [])]

"""The kinds of model that have faster forms. Asking for a model's kind imports no library."""

from collections.abc import Callable, Sequence
from typing import Any

from rowcall.backends.unseen import UnseenCategories
from rowcall.models.model import Model
from rowcall.models.wrapper import Composite, Wrapper
from rowcall.tensors import Tensors


class TabularModel(Model):
    """A scikit-learn estimator or a booster."""

    unseen: UnseenCategories

    def count_unseen(self, inputs: Tensors) -> None:
        """`run` does this itself. It is for rows that another form of the model has answered."""
        self.unseen.count(inputs)


class TabularWrapper(Wrapper, Composite):
    """What a backend puts around a tabular model. The faster form is made inside it."""

    def around(self, make: Callable[[Model], Model]) -> Model:
        return self.with_parts([make(self.wrapped)])


class AroundNetwork(Composite):
    """A text or image model. `recipe` holds the arguments that make it, of which the network is the last."""

    def __init__(self, *recipe: Any) -> None:
        self._recipe = recipe

    @property
    def parts(self) -> Sequence[Model]:
        return self._recipe[-1:]

    def with_parts(self, parts: Sequence[Model]) -> Model:
        return type(self)(*self._recipe[:-1], parts[0])

    def close(self) -> None:
        self.parts[0].close()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._recipe


class TorchNetwork(Model):
    """A PyTorch module or an exported program."""


class OnnxNetwork(Model):
    """An ONNX graph."""

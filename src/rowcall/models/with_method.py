"""A network of tensors with a more natural method in front of it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from rowcall.models.model import Model, verdict_state
from rowcall.models.wrapper import Composite, Wrapper


class WithMethod(Wrapper, Composite):
    """`make(network)` answers the method, with the same weights.

    `make` is pickled, and is called again around each copy or faster form of the network.
    """

    def __init__(self, network: Model, name: str, make: Callable[[Model], Model]) -> None:
        super().__init__(network, name, make)
        self._name, self._method = name, make(network)
        files = dict.fromkeys((*self.traits.files, *self._method.traits.files))
        self.traits = replace(self.traits, files=tuple(files))

    @property
    def methods(self) -> Mapping[str, Model]:
        return {self._name: self._method, **super().methods}

    def close(self) -> None:
        self._method.close()
        super().close()

    def __reduce__(self) -> tuple[object, ...]:
        return WithMethod, (self.wrapped, *self._recipe), verdict_state(self)

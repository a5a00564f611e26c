"""A model that may be replaced while it is in use."""

from abc import abstractmethod

from rowcall.models.model import Model
from rowcall.models.wrapper import Wrapper, users_object


class Replaceable(Model):
    """A model on another host, where it may be replaced at any time."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise `ModelChanged` if it has been replaced."""

    @abstractmethod
    def reload(self) -> Model:
        """The model that is in its place now."""


def upstream_of(model: Model) -> Replaceable | None:
    """The remote model under the adapters, if its fingerprint shows when it is replaced."""
    inner = users_object(model)
    return inner if isinstance(inner, Replaceable) and inner.fingerprint else None


def reloaded(model: Model) -> Model:
    """For a model that has an upstream: its replacement, in the same wrappers."""
    if isinstance(model, Wrapper):
        return model.with_parts([reloaded(model.wrapped)])
    assert isinstance(model, Replaceable)
    return model.reload()

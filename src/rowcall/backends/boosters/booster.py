"""What a booster declares about itself, in the same terms for every library."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from rowcall.errors import ModelError, RowcallError, needs_extra
from rowcall.tensors import Array, Tensors

Categories = Mapping[str, Sequence[Any]]  # by column, in the order of training
BOOLEANS = {"False": "0", "false": "0", "FALSE": "0", "True": "1", "true": "1", "TRUE": "1"}


@dataclass(frozen=True)
class Feature:
    """A column of training.

    The trees see a "category" as its place in `categories`. "text" is any string, which the library hashes.
    "unknown" may be a category, but the model does not say of what.
    """

    name: str
    kind: Literal["number", "category", "text", "unknown"] = "number"
    categories: tuple[Any, ...] = ()
    dtype: str | None = None  # that of the categories, where the library insists on it
    booleans: bool = False  # text that was 0 and 1 in training, or false and true, which hash the same


class Booster(ABC):
    """It is always read from the library's own format, so it shares nothing with the user's object."""

    library: ClassVar[str]  # the module, and the extra
    title: ClassVar[str]
    underscores: ClassVar[bool] = False  # the library turns spaces in column names into underscores

    native: Any
    """The library's object."""
    features: list[Feature]
    named: bool
    """Whether it was trained on columns with names."""
    objective: str
    iterations: int | None = None
    """How many iterations to use, if `native` holds more: those up to the best."""
    classes: list[Any] | None = None
    thread_safe = True
    unknown_because = ""
    """Why some features are "unknown"."""

    def __init__(self, data: bytes, name: str, categories: Categories | None = None) -> None:
        """`categories` are those of the user's example, for a model that does not tell its own."""
        self.data, self.name, self._given = data, name, categories or {}
        with needs_extra(self.library, f"This {self.title} model"):
            module = importlib.import_module(self.library)
        self.version = module.__version__
        try:
            self._read(module, self._given)
        except RowcallError:
            raise
        except Exception as error:
            raise ModelError(f"{self.title} cannot load {name}: {cause_of(error)}") from error

    @staticmethod
    @abstractmethod
    def bytes_of(model: Any) -> bytes:
        """One of the library's fitted objects, in its own format."""

    @abstractmethod
    def _read(self, module: Any, given: Categories) -> None:
        """Set `native`, and what it declares."""

    @abstractmethod
    def predict(self, matrix: Array, wanted: Collection[str] | None) -> Tensors:
        """At least the `wanted` outputs, on one thread. The matrix has a column for each feature."""

    def __reduce__(self) -> tuple[object, ...]:
        return _read_again, (type(self), self.data, self.name, self._given, self.version)


def booleans_as_digits(texts: Array) -> Array:
    return np.array([BOOLEANS.get(text, text) for text in texts.tolist()], object)


def cause_of(error: Exception) -> str:
    """Native stack traces follow the first line."""
    return str(error).strip().partition("\n")[0][:300]


def _read_again(kind: type[Booster], data: bytes, name: str, given: Categories, version: str) -> Booster:
    if (booster := kind(data, name, given)).version != version:
        raise ModelError(
            f"{name} was loaded with {kind.title} {version}, and this process has {booster.version}: "
            "install the same version"
        )
    return booster

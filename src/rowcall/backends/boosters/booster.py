"""What a booster declares about itself, in the same terms for every library."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

from rowcall.backends.unseen import Speller
from rowcall.errors import ModelError, RowcallError, needs_extra
from rowcall.models.registry import instance
from rowcall.tensors import Array, Tensors
from rowcall.tensors.column import Column
from rowcall.tensors.signature import column_names

Categories = Mapping[str, Sequence[Any]]  # by column, in the order of training. Other columns have none
#: Gets a column's name and an example's categories for it, and raises if they do not fit.
CategoryCheck = Callable[[str, Sequence[Any]], None]


class Booster(ABC):
    """It is always read from the library's own format, so it shares nothing with the user's object."""

    library: ClassVar[str]  # the module, and the extra
    title: ClassVar[str]
    underscores: ClassVar[bool] = False  # the library turns spaces in column names into underscores

    native: Any
    """The library's object."""
    features: list[Column]
    """The trees see a "category" as its place in `categories`, and a "text" as its hash. An "unknown" may
    be a category, but the model does not say of what."""
    named: bool
    """Whether it was trained on columns with names."""
    objective: str
    iterations: int | None = None
    """How many iterations to use, if `native` holds more: those up to the best."""
    classes: list[Any] | None = None
    thread_safe = True
    unknown_because = ""
    """Why some features are "unknown"."""
    maybe_codes: Sequence[str] = ()
    """Features that are read as plain numbers, but may be the codes of categories that the file lost."""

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

    def speller(self, place: int) -> Speller | None:
        """For a feature whose categories it cannot list."""
        return None

    def category_check(self, name: str) -> CategoryCheck | None:
        """For an "unknown" feature, if it can tell that some categories are not its own."""
        return None

    def own_table(self, inputs: Tensors) -> Any:
        """The inputs in a form that the library takes faster than a matrix, if there is one."""
        return None

    @abstractmethod
    def predict(self, matrix: Array, wanted: Collection[str] | None) -> Tensors:
        """At least the `wanted` outputs, on one thread. It takes a matrix of the features, or `own_table`."""

    def __reduce__(self) -> tuple[object, ...]:
        return _read_again, (type(self), self.data, self.name, self._given, self.version)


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


def categories_of(example: Any) -> Categories:
    """Those of each column, if it is a pandas series of categories."""
    names = example if isinstance(example, Mapping) else column_names(example) or ()
    kinds: Any = {str(name): getattr(example[name], "dtype", None) for name in names}
    is_category = instance("pandas", "CategoricalDtype")
    return {name: kind.categories.tolist() if is_category(kind) else [] for name, kind in kinds.items()}

"""A column of strings as codes and a dictionary, so that Python touches each distinct string once."""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: True inside `Model.run` if its caller takes a `Categorical` as an output. `models.model.call` sets it.
caller_takes_categorical = ContextVar("caller_takes_categorical", default=False)


class Categorical:
    """It stands in for the object array `dictionary[codes]`, of shape [rows] or [rows, 1].

    Every code is a valid index. A missing value is a None in the dictionary. The dictionary may repeat a
    value, and may hold values that no row has. Neither array is ever changed.
    """

    __slots__ = ("codes", "dictionary")
    dtype = np.dtype(object)

    def __init__(self, codes: NDArray[np.integer[Any]], dictionary: NDArray[Any]) -> None:
        self.codes, self.dictionary = codes, dictionary

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def size(self) -> int:
        return self.codes.size

    @property
    def nbytes(self) -> int:
        """As for the array that it stands in for, so that a limit in bytes holds once it is decoded."""
        return len(self.codes) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> Any:
        codes = self.codes[rows]
        return Categorical(codes, self.dictionary) if codes.ndim == 1 else self.dictionary[codes]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.dictionary.take(self.codes), dtype)

    def tolist(self) -> list[Any]:
        items: list[Any] = np.asarray(self).tolist()
        return items

    def reshape(self, *shape: int) -> "Categorical":
        return Categorical(self.codes.reshape(*shape), self.dictionary)

    def ravel(self) -> "Categorical":
        return self.reshape(-1)

    def copy(self) -> "Categorical":
        return Categorical(self.codes.copy(), self.dictionary.copy())

    def compacted(self) -> "Categorical":
        """The same rows, with only their own values in the dictionary."""
        used = np.bincount(self.codes, minlength=len(self.dictionary)) > 0
        if used.all():
            return self
        return Categorical((used.cumsum(dtype=np.int32) - 1).take(self.codes), self.dictionary[used])

    @staticmethod
    def joined(parts: Sequence["Categorical"]) -> "Categorical":
        """The rows of all the parts. Parts with the same values share one dictionary."""
        first = parts[0].dictionary
        if all(part.dictionary is first for part in parts):
            return Categorical(np.concatenate([part.codes for part in parts]), first)
        places: dict[Any, int] = {}
        codes = []
        for part in (part.compacted() if len(part) < len(part.dictionary) else part for part in parts):
            own = [places.setdefault(value, len(places)) for value in part.dictionary.tolist()]
            codes.append(np.array(own, np.int32).take(part.codes))
        return Categorical(np.concatenate(codes), np.fromiter(places, object, len(places)))


def plain(tensors: dict[str, Any]) -> dict[str, NDArray[Any]]:
    """The tensors, with each `Categorical` as an array of Python strings."""
    for array in tensors.values():
        if type(array) is Categorical:
            return {name: np.asarray(each) for name, each in tensors.items()}
    return tensors


def labels_of(codes: NDArray[np.integer[Any]], classes: NDArray[Any]) -> Any:
    """`classes[codes]`, as an output of `Model.run`. Strings stay a `Categorical` if the caller takes one.

    Only a job does, and only from a model that has `takes_categorical` and `trusted_io`, and whose verdict
    is `by_construction`. Every other caller gets a plain array.
    """
    if classes.dtype.hasobject and codes.ndim == 1 and caller_takes_categorical.get():
        return Categorical(codes, classes)
    return classes.take(codes)

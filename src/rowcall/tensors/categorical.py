"""A column of strings as codes and a dictionary, so that Python touches each distinct string once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Categorical:
    """It stands in for the object array `dictionary[codes]`, of shape [rows].

    Every code is a valid index. A missing value is a None in the dictionary. The dictionary may repeat a
    value, and may hold values that no row has. Neither array is ever changed.
    """

    __slots__ = ("codes", "dictionary")
    dtype, ndim = np.dtype(object), 1

    def __init__(self, codes: NDArray[np.integer[Any]], dictionary: NDArray[Any]) -> None:
        self.codes, self.dictionary = codes, dictionary

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def size(self) -> int:
        return len(self.codes)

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
        return list(np.asarray(self))

    def compacted(self) -> "Categorical":
        """The same rows, with only their own values in the dictionary."""
        used = np.bincount(self.codes, minlength=len(self.dictionary)) > 0
        if used.all():
            return self
        return Categorical((used.cumsum(dtype=np.int32) - 1).take(self.codes), self.dictionary[used])

"""What a share of all rows would hide: a rare class, and an output whose values are all small."""

from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np

from rowcall.server.rollout.policy import ClassCount
from rowcall.tensors import Array

_MAX_CLASSES = 10_000


class ClassTally:
    """How often each version gives each class of one output."""

    def __init__(self) -> None:
        self._default, self._shadow, self._both = (Counter[Hashable]() for _ in range(3))

    def add(self, pairs: Iterable[tuple[Hashable, Hashable]]) -> None:
        """Each pair is the default's class and the shadow's. None is no class."""
        for a, b in pairs:
            for counter, name in ((self._default, a), (self._shadow, b), (self._both, a if a == b else None)):
                if name is not None and (name in counter or len(counter) < _MAX_CLASSES):
                    counter[name] += 1

    def add_values(self, a: Array, b: Array, close: Array) -> None:
        """A text or a whole number that is a row's only value may be a class that no model lists."""
        if a.size == len(a):
            sides = (map(_as_class, side.ravel().tolist()) for side in (a, b))
            self.add((x, x if same else y) for x, y, same in zip(*sides, close, strict=True))

    def counts(self) -> list[ClassCount]:
        names = self._default.keys() | self._shadow.keys()
        return [ClassCount(self._default[name], self._shadow[name], self._both[name]) for name in names]


class Scale:
    """The usual size of each column of one output: a geometric mean, which a few huge values hardly move."""

    def __init__(self) -> None:
        self._logs, self._counts = np.zeros(0), np.zeros(0)

    def sizes(self, values: Array) -> Array:
        """Counts the rows. Returns each value's size, or its column's usual size (up to 1) if larger."""
        sizes = np.abs(values.reshape(len(values), -1), dtype=np.float64)
        known = np.isfinite(sizes) & (sizes > 0)
        if len(self._logs) != sizes.shape[1]:
            self._logs, self._counts = np.zeros((2, sizes.shape[1]))
        self._logs += np.log(np.where(known, sizes, 1)).sum(axis=0)
        self._counts += known.sum(axis=0)
        # A column that has held only zeros takes the size of the whole output.
        whole = self._logs.sum() / self._counts.sum() if self._counts.any() else -np.inf
        logs = np.where(self._counts > 0, self._logs / np.maximum(self._counts, 1), whole)
        return np.asarray(np.maximum(np.where(known, sizes, 0), np.exp(np.minimum(logs, 0))))


def _as_class(value: object) -> Hashable:
    if isinstance(value, str | bytes):
        return hash(value)  # a text may be long, and a caller's
    return value if isinstance(value, int) or (isinstance(value, float) and value.is_integer()) else None

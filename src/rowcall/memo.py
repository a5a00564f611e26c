"""What is remembered about callers' requests, in bounded memory."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Memo(dict[K, V]):
    """It forgets everything when it is full, so a hit needs no bookkeeping and costs what a dict's does."""

    def __init__(self, most: int) -> None:
        self._most = most

    def add(self, key: K, value: V) -> V:
        if len(self) >= self._most:
            self.clear()
        self[key] = value
        return value

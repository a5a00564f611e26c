"""What is remembered about callers' requests, in bounded memory."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Memo(dict[K, V]):
    """It forgets everything when it is full, so a hit needs no bookkeeping and costs what a dict's does."""

    def __init__(self, most: int) -> None:
        self._most = most

    def add(self, key: K, value: V) -> V:
        self._make_room()
        self[key] = value
        return value

    def first(self, key: K, value: V) -> V:
        """The value that came first for the key, also if two threads bring one at once."""
        if key not in self:
            self._make_room()
        return self.setdefault(key, value)

    def _make_room(self) -> None:
        if len(self) >= self._most:
            self.clear()

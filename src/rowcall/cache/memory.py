"""The entries that were used last, in two dicts."""

import threading
from itertools import islice

from rowcall.cache.entries import Entry

_OVERHEAD = 256  # bytes of Python objects around an entry, its key and its slot
_FIELD_OVERHEAD = 64  # and around each output and each string in it


def weight(entries: dict[bytes, Entry], payload: int) -> int:
    """Roughly the memory that entries take, given the size of their values."""
    outputs = next(iter(entries.values()), ())[1:]
    objects = sum(1 + (len(output) if isinstance(output, tuple | list) else 0) for output in outputs)
    return payload + len(entries) * (_OVERHEAD + _FIELD_OVERHEAD * objects)


class Memory:
    """When `young` fills it becomes `old`, and what was old goes. A hit costs no bookkeeping.

    Reading either dict needs no lock.
    """

    def __init__(self, max_bytes: int) -> None:
        self.young: dict[bytes, Entry] = {}
        self.old: dict[bytes, Entry] = {}
        self._half = max_bytes // 2
        self._size = 0
        self._lock = threading.Lock()

    def add(self, entries: dict[bytes, Entry], size: int) -> None:
        if size > self._half:
            count = len(entries) * self._half // size
            entries, size = dict(islice(entries.items(), count)), size * count // len(entries)
        with self._lock:
            if self._size + size > self._half:
                self._turn()
            self.young.update(entries)
            self._size += size

    def age(self) -> None:
        with self._lock:
            self._turn()

    def clear(self) -> None:
        self.young, self.old = {}, {}

    def _turn(self) -> None:
        self.old = self.young
        self.young, self._size = {}, 0

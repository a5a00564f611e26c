"""LMDB trusts its inner pages, so garbage there can kill a process. It then leaves a mark for the next one.

A mark is a generation's token and a time. It stands in the folder's lock file while a thread is in LMDB.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

GUARD = "rowcall-cache.lock"
_SLOTS, _SIZE = 256, 16  # threads that share a slot only hide each other's marks
_BRIEF = 0.25  # seconds. A mark that a living thread keeps for longer costs a needless check


def _token(name: str) -> bytes:
    return name.removesuffix(".mdb")[-8:].encode()


def _write(guard: BinaryIO | None, mark: bytes, place: int) -> None:
    if guard:
        with suppress(OSError):
            os.pwrite(guard.fileno(), mark, place)


@contextmanager
def marked(guard: BinaryIO | None, name: str) -> Iterator[None]:
    place = threading.get_native_id() % _SLOTS * _SIZE
    _write(guard, _token(name) + time.time_ns().to_bytes(8), place)
    try:
        yield
    finally:
        _write(guard, bytes(_SIZE), place)


@contextmanager
def died_in(folder: Path, names: list[str]) -> Iterator[list[str]]:
    """Those of these generations in which a process died or hangs. Their marks are wiped afterwards."""
    tokens = {_token(name): name for name in names}
    with open(folder / GUARD, "r+b", buffering=0) as guard:

        def read() -> set[tuple[int, bytes]]:
            data = os.pread(guard.fileno(), _SLOTS * _SIZE, 0)
            return {(n, data[n : n + _SIZE]) for n in range(0, len(data), _SIZE) if data[n : n + 8] in tokens}

        if marks := read():
            time.sleep(_BRIEF)
            marks &= read()
        yield sorted({tokens[mark[:8]] for _, mark in marks})
        for place, _ in marks:
            _write(guard, bytes(_SIZE), place)

"""One LMDB file of the cache. It only grows, and is evicted whole: nothing fragments, so nothing slows."""

import fcntl
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from zlib import crc32

import lmdb.verify

from rowcall.cache import environment
from rowcall.cache.crash_marks import marked
from rowcall.cache.entries import Entry, pack, unpack

FORMAT = 1
NAME = re.compile(rf"rowcall-v{FORMAT}-\d{{10}}-\d+-[0-9a-f]{{8}}\.mdb")

_RESIDUE = 0x2144DF1C  # the CRC-32 of any message that ends in its own CRC-32


def new_name(number: int, capacity: int) -> str:
    """No name is ever used twice, so a process cannot mistake a new file for one that it has open."""
    return f"rowcall-v{FORMAT}-{number:010}-{capacity}-{secrets.token_hex(4)}.mdb"


def parse_name(name: str) -> tuple[int, int]:
    """A generation's number and capacity."""
    number, capacity = name.split("-")[2:4]
    return int(number), int(capacity)


def seal(key: bytes, entry: Entry) -> bytes:
    """The entry, then a checksum over it and its key that is itself a MessagePack value."""
    record = pack(entry) + b"\xce"
    return record + crc32(record, crc32(key)).to_bytes(4, "little")


def is_intact(key: bytes, record: bytes) -> bool:
    return crc32(record, crc32(key)) == _RESIDUE


class Generation:
    def __init__(self, path: Path, *, writable: bool, new: bool = False) -> None:
        """`path` is resolved. Raises `Damaged`; `OSError` and `lmdb.Error` are not the file's fault."""
        self.path, self.capacity, self._writable = path, parse_name(path.name)[1], writable
        self._shared = environment.acquire(self, path, self.capacity, writable=writable, new=new)
        self._env = self._shared.handle

    @property
    def count(self) -> int:
        self._shared.check_sizes()
        return int(self._env.stat()["entries"])

    def get(self, keys: Sequence[bytes]) -> tuple[dict[bytes, Entry], int, int]:
        """The intact entries among `keys`, their size, and the number of damaged ones."""
        try:
            pairs = self._look_up(keys, fcntl.LOCK_NB, values=True)
        except BlockingIOError:  # a lookup never waits for a writer
            pairs = []
        if not pairs:
            return {}, 0, 0
        found, records = zip(*pairs, strict=True)
        damaged = len(found) - list(map(crc32, records, map(crc32, found))).count(_RESIDUE)
        if damaged == len(found):
            return {}, 0, damaged
        if damaged:
            found, records = zip(*(pair for pair in pairs if is_intact(*pair)), strict=True)
        # As one array of entries and checksums, they decode in one call.
        data = b"".join((b"\xdd", (2 * len(records)).to_bytes(4, "big"), *records))
        return dict(zip(found, map(tuple, unpack(data)[::2]), strict=True)), len(data), damaged

    def holds(self, keys: Sequence[bytes]) -> list[bytes]:
        return list(self._look_up(keys, 0, values=False))

    def put(self, records: Iterable[tuple[bytes, bytes]]) -> None:
        """All of them or none. Raises `lmdb.MapFullError` at its capacity."""
        with self._shared.writing, environment.flocked(self._shared.file, fcntl.LOCK_EX):
            self._shared.check_sizes()
            self._env.reader_check()  # a killed reader would keep old pages from being used again
            with marked(self._shared.guard, self.path.name), self._env.begin(write=True) as transaction:
                transaction.cursor().putmulti(records)
            self._shared.check_sizes()  # which notes how far it has grown

    def records(self) -> Iterator[tuple[bytes, bytes]]:
        with self._env.begin() as transaction:
            yield from transaction.cursor()

    def flaws(self) -> list[str]:
        """What LMDB's own verifier finds in the pages, the list of free ones included. Writers wait."""
        with self._env.begin(write=self._writable) as transaction:
            try:
                return list(lmdb.verify.verify(str(self.path), subdir=False))  # type: ignore[no-untyped-call]
            except lmdb.verify.VerifyError as error:
                return [str(error)]
            finally:
                transaction.abort()

    def _look_up(self, keys: Sequence[bytes], flags: int, *, values: bool) -> Any:
        shared = self._shared
        apart = nullcontext() if shared.writable else environment.flocked(shared.file, fcntl.LOCK_SH | flags)
        with shared.reading, apart:
            shared.check_sizes()
            with marked(shared.guard, self.path.name), self._env.begin() as transaction:
                return transaction.cursor().getmulti(keys, values=values)  # type: ignore[call-overload]

"""One LMDB file of the cache. It only grows, and is evicted whole: nothing fragments, so nothing slows."""

import os
import re
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from weakref import WeakValueDictionary
from zlib import crc32

import lmdb

from rowcall.cache.entries import Entry, pack, unpack

FORMAT = 1
NAME = re.compile(rf"rowcall-v{FORMAT}-\d{{10}}-\d+-[0-9a-f]{{8}}\.mdb")
LOCK_SIZE = 16_384  # LMDB's table of readers: 254 at once

_RESIDUE = 0x2144DF1C  # the CRC-32 of any message that ends in its own CRC-32
_DAMAGE = (lmdb.InvalidError, lmdb.CorruptedError, lmdb.VersionMismatchError, lmdb.PageNotFoundError)

# LMDB allows a process one environment for a file. It closes with its last user.
_open: "WeakValueDictionary[Path, Generation]" = WeakValueDictionary()
_opening = threading.Lock()


class Damaged(Exception):
    pass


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
    @classmethod
    def open(cls, path: Path, *, writable: bool, new: bool = False) -> "Generation":
        """`path` is resolved. Raises `Damaged`; `OSError` and `lmdb.Error` are not the file's fault."""
        with _opening:
            return _open.get(path) or _open.setdefault(path, cls(path, writable, new))

    def __init__(self, path: Path, writable: bool, new: bool) -> None:
        self.path, self.capacity = path, parse_name(path.name)[1]
        if not new and not path.stat().st_size:
            raise Damaged("it is empty")  # LMDB would take it for a new file
        if writable:
            _reserve(Path(f"{path}-lock"))
        try:
            self._env = lmdb.open(
                str(path),
                map_size=self.capacity,
                subdir=False,
                readonly=not writable,
                lock=writable,
                metasync=False,  # a power cut may lose the last commit, but leaves the file whole
                readahead=False,
                mode=0o666,
                lib_version=0,
            )
        except _DAMAGE as error:
            raise Damaged(f"its header is bad or cut short ({str(error).rpartition(': ')[2]})") from None
        # Reading a mapped page beyond the end of the file would kill the process.
        needed = (self._env.info()["last_pgno"] + 1) * self._env.stat()["psize"]
        if (size := path.stat().st_size) < needed:
            self._env.close()
            raise Damaged(f"it is truncated to {size:,} of {needed:,} bytes")

    @property
    def count(self) -> int:
        return int(self._env.stat()["entries"])

    def get(self, keys: Sequence[bytes]) -> tuple[dict[bytes, Entry], int, int]:
        """The intact entries among `keys`, their size, and the number of damaged ones."""
        with self._env.begin() as transaction:
            pairs = transaction.cursor().getmulti(keys)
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
        with self._env.begin() as transaction:
            return list(transaction.cursor().getmulti(keys, values=False))

    def put(self, records: Iterable[tuple[bytes, bytes]]) -> None:
        """All of them or none. Raises `lmdb.MapFullError` at its capacity."""
        self._env.reader_check()  # a killed reader would keep old pages from being used again
        with self._env.begin(write=True) as transaction:
            transaction.cursor().putmulti(records)

    def records(self) -> Iterator[tuple[bytes, bytes]]:
        with self._env.begin() as transaction:
            yield from transaction.cursor()


def _reserve(lock: Path) -> None:
    """LMDB maps its lock file. Were it sparse, the first touch on a full disk would kill the process."""
    if not lock.exists() or lock.stat().st_size < LOCK_SIZE:
        with lock.open("ab") as file:
            file.write(bytes(LOCK_SIZE - file.tell()))


def _after_fork() -> None:
    """An environment must not be used in a child, and the binding will not open its file a second time."""
    global _opening
    _opening = threading.Lock()
    for generation in list(_open.values()):
        generation._env.close()
    _open.clear()


os.register_at_fork(after_in_child=_after_fork)

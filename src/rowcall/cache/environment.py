"""Opening an LMDB file without being killed by it: once in a process, header checked, and safe to fork."""

import fcntl
import os
import struct
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import lmdb

from rowcall.cache.crash_marks import GUARD
from rowcall.file_modes import mode_for_rows

LOCK_SIZE = 16_384  # LMDB's table of readers: 254 at once
DAMAGE = (
    lmdb.InvalidError,
    lmdb.CorruptedError,
    lmdb.VersionMismatchError,
    lmdb.PageNotFoundError,
    lmdb.CursorFullError,
)

# From each of the two header pages: the magic number and the page size; the flags and the root of the tree
# of free pages, then of the main tree; and the last page in use.
_HEADER = struct.Struct("=16xI20xIH34xq4xH34xqQ")
_MAGIC, _FREE_FLAGS = 0xBEEFC0DE, 0x4008  # integer keys, in a file that is not in a folder of its own


class Damaged(Exception):
    pass


class Truncated(lmdb.CorruptedError):
    """A file was cut short while it was open."""


@dataclass(eq=False)
class Environment:
    """A transaction is made under `reading` or `writing`, so that a fork can wait for it to end.

    A `flock` of `file` keeps writers apart from processes that may only read. Those cannot enter LMDB's table
    of readers, so a writer would reuse the pages under them.
    """

    handle: lmdb.Environment
    file: BinaryIO
    lock_file: BinaryIO | None  # held to the end, since closing any descriptor drops LMDB's locks on it
    guard: BinaryIO | None  # for the marks that a crash leaves
    size: int = 0  # the largest that the file was seen to have
    lost_lock: bool = False
    users: int = 0
    reading: threading.Lock = field(default_factory=threading.Lock)
    writing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def writable(self) -> bool:
        return self.lock_file is not None

    def check_sizes(self) -> None:
        """Before each use. Both files are mapped, and touching a page past their ends kills the process."""
        known = self.size  # read first, since another thread may see the file grow meanwhile
        if (size := os.fstat(self.file.fileno()).st_size) < known:
            raise Truncated(f"it is truncated to {size:,} of {known:,} bytes")
        self.size = size
        if self._restore_lock_file():
            raise Truncated("its lock file is truncated")

    def _restore_lock_file(self) -> bool:
        """Whether it was ever cut short. LMDB touches it even to close, so it gets its length back."""
        if self.lock_file and os.fstat(self.lock_file.fileno()).st_size < LOCK_SIZE:
            self.lost_lock = True
            with suppress(OSError):
                self.lock_file.truncate(LOCK_SIZE)
        return self.lost_lock

    def close(self) -> None:
        self._restore_lock_file()
        self.handle.close()
        self.file.close()
        for file in filter(None, (self.lock_file, self.guard)):
            file.close()


@contextmanager
def flocked(file: BinaryIO, how: int) -> Iterator[None]:
    fcntl.flock(file, how)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do: a child forked meanwhile holds it too


_open: dict[Path, Environment] = {}
_opening = threading.RLock()  # reentrant, since the collector may release an environment while it is held
_held_for_fork: list[threading.Lock] = []
_left_by_fork: list[Environment] = []


def acquire(user: object, path: Path, capacity: int, *, writable: bool, new: bool) -> Environment:
    """The file's one environment in this process, open for as long as some `user` lives."""
    with _opening:
        if (environment := _open.get(path)) is None:
            environment = Environment(
                _opened(path, capacity, writable, new),
                path.open("rb", buffering=0),
                Path(f"{path}-lock").open("r+b", buffering=0) if writable else None,  # noqa: SIM115
                _guard_of(path.parent) if writable else None,
            )
            environment.check_sizes()
        environment.users += 1
        _open[path] = environment
    weakref.finalize(user, _release, path, environment).atexit = False
    return environment


def _guard_of(folder: Path) -> BinaryIO:
    return open(os.open(folder / GUARD, os.O_WRONLY | os.O_CREAT, 0o666), "wb", buffering=0)


def _release(path: Path, environment: Environment) -> None:
    with _opening:
        environment.users -= 1
        if not environment.users and _open.get(path) is environment:
            del _open[path]
            environment.close()


def _opened(path: Path, capacity: int, writable: bool, new: bool) -> lmdb.Environment:
    if not new:
        _check_header(path)
    lock, mode = Path(f"{path}-lock"), mode_for_rows(path.parent)
    if writable and not new:
        with suppress(OSError):  # earlier releases let everyone read it
            if (before := path.stat().st_mode & 0o777) & ~mode:
                path.chmod(before & mode)
    if writable and (not lock.exists() or lock.stat().st_size < LOCK_SIZE):
        # LMDB maps this file. Were it sparse, the first touch on a full disk would kill the process.
        with lock.open("ab") as file:
            file.write(bytes(LOCK_SIZE - file.tell()))
    try:
        return lmdb.open(
            str(path),
            map_size=capacity,
            subdir=False,
            readonly=not writable,
            lock=writable,
            metasync=False,  # a power cut may lose the last commit, but leaves the file whole
            # Reading ahead saves most page faults while the cache fits in memory, and wastes it otherwise.
            readahead=8 * capacity < os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
            mode=mode,
            lib_version=0,
        )
    except lmdb.LockError:  # LMDB tells processes apart by their ids
        raise lmdb.LockError("a process with the same id has it open, perhaps in another container") from None
    except DAMAGE as error:
        raise Damaged(f"its header is bad ({str(error).rpartition(': ')[2]})") from None


def _check_header(path: Path) -> None:
    """LMDB trusts these fields, and reading a mapped page beyond the file's end kills the process."""
    with path.open("rb", buffering=0) as file:
        page_size = 0
        for _ in range(2):
            data = os.pread(file.fileno(), _HEADER.size, page_size)
            if len(data) < _HEADER.size:
                raise Damaged("its header is cut short" if data or page_size else "it is empty")
            magic, its_size, free_flags, free_root, flags, root, last = _HEADER.unpack(data)
            if (
                (magic, free_flags, flags, its_size.bit_count()) != (_MAGIC, _FREE_FLAGS, 0, 1)
                or page_size not in (0, its_size)
                or not all(page == -1 or 2 <= page <= last for page in (free_root, root))
            ):
                raise Damaged("its header is bad")
            page_size = its_size
            # The size is read last, because a writer extends the file before it updates the header.
            if (size := os.fstat(file.fileno()).st_size) < (last + 1) * page_size:
                raise Damaged(f"it is truncated to {size:,} of {(last + 1) * page_size:,} bytes")


def _before_fork() -> None:
    _opening.acquire()
    locks = [lock for each in list(_open.values()) for lock in (each.writing, each.reading)]
    _held_for_fork.extend(lock for lock in locks if lock.acquire(timeout=2))


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()
    _opening.release()


def _in_child() -> None:
    """A child must not use its parent's environments, and can open their files only once they are closed."""
    _after_fork()
    while _open:
        environment = _open.popitem()[1]
        if environment.reading.locked() or environment.writing.locked():
            _left_by_fork.append(environment)  # closing would wait for a thread that is not here
        else:
            environment.close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)

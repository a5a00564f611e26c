"""A cache folder: up to four generations, shared by any number of processes."""

import fcntl
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import lmdb

from rowcall.cache.crash_marks import GUARD
from rowcall.cache.entries import Entry
from rowcall.cache.environment import DAMAGE, LOCK_SIZE, Damaged, Truncated, flocked
from rowcall.cache.generation import NAME, Generation, new_name, parse_name
from rowcall.errors import Option
from rowcall.file_modes import PRIVATE_FOLDER

log = logging.getLogger("rowcall")

DEFAULT_SIZE = 4 << 30
GENERATIONS = 4
FRESH = 2  # a row that is used while in an older generation than these is written again
_PAGE = 4096

Record = tuple[bytes, bytes]


def generation_names(folder: Path) -> list[str]:
    """The newest first."""
    return sorted(filter(NAME.fullmatch, os.listdir(folder)), reverse=True)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    Path(f"{path}-lock").unlink(missing_ok=True)


def _size_of(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size + LOCK_SIZE
    return 0


@contextmanager
def guarded(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Held while files are made, opened or removed: LMDB would make anew a file that had just gone."""
    with open(folder / GUARD, "ab") as guard, flocked(guard, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)):
        yield


class Folder:
    """A fault here costs rows, never an answer: nothing is raised, and each kind of fault is told once."""

    def __init__(self, path: Path, max_bytes: int | None, on_turn: Callable[[], None]) -> None:
        self.path = path.expanduser().resolve()
        self.writable = True
        self._max_bytes = max_bytes  # if None, the folder's own size once that is known
        self._on_turn = on_turn  # called when a generation has begun
        self._generations: list[Generation] = []  # the newest first; replaced, never changed
        self._listed: list[str] = []
        self._refreshing = threading.Lock()
        self._warned: set[str] = set()
        try:
            self.path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            with guarded(self.path):
                self._refresh()
        except OSError as error:
            self.writable = False
            self.warn("write", f"cannot be written ({error.strerror}): new rows are kept only in memory")
            with suppress(OSError):
                self._refresh()

    def warn(self, kind: str, *problem: object) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("the cache in %s " + "%s" * len(problem), self.path, *problem)

    def get(self, keys: list[bytes]) -> Iterator[tuple[dict[bytes, Entry], int, bool]]:
        """From each generation that has some of the keys: the entries, their size, and if it is fresh."""
        for age, generation in enumerate(self._current()):
            try:
                found, size, damaged = generation.get(keys)
            except DAMAGE as error:
                self._discard(generation.path.name, error)
                continue
            except (OSError, MemoryError, OverflowError, lmdb.Error) as error:  # garbage may pass for a size
                self.warn("read", f"cannot read {generation.path.name} ({error}): try `rowcall cache check`")
                continue
            if damaged:
                self.warn("checksum", "holds a damaged value (wrong checksum): such rows are computed again")
            if found:
                yield found, size, age < FRESH
                if len(found) == len(keys):
                    return
                keys = [key for key in keys if key not in found]

    def fresh(self, keys: list[bytes]) -> set[bytes]:
        with suppress(OSError, lmdb.Error):
            return {key for generation in self._current()[:FRESH] for key in generation.holds(keys)}
        return set()

    def put(self, records: Sequence[Record], labels: Sequence[Record]) -> int:
        """Write records that are sorted by key, with the labels in each file. Returns how many were lost."""
        done = too_large = 0
        try:
            while done < len(records):
                generation = self._newest()
                # A commit copies every page that it touches. Short runs of sorted keys touch few.
                room, stop = min(generation.capacity // 8, 32 << 20), done
                while stop < len(records) and room > 0:
                    room -= len(records[stop][1]) + _PAGE
                    stop += 1
                run = [record for record in records[done:stop] if len(record[1]) < generation.capacity // 4]
                try:
                    generation.put([*labels, *run])
                except lmdb.MapFullError:
                    if not generation.count:
                        raise
                    self._turn(generation)
                    continue
                except DAMAGE as error:
                    if not isinstance(error, Truncated) and not generation.count:
                        raise
                    self._discard(generation.path.name, error)
                    self._turn(generation)
                    continue
                too_large += stop - done - len(run)
                done = stop
        except (OSError, lmdb.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else str(error).rpartition(": ")[2]
            self.warn(
                "write", f"cannot be written ({cause}{self._if_full()}): new rows are kept only in memory"
            )
        if too_large:
            self.warn("large", "is too small for results of this size: raise ", Option("max_bytes"))
        return too_large + len(records) - done

    def close(self) -> None:
        self._generations = []
        self._on_turn = lambda: None

    def _discard(self, name: str, cause: object) -> None:
        self.warn("damage", f"has a damaged file, whose rows are computed again: {name}: {cause}")
        if self.writable:
            with suppress(OSError):
                remove(self.path / name)

    def _if_full(self) -> str:
        """LMDB reports a write that the disk cut short as an input/output error."""
        with suppress(OSError):
            if not os.statvfs(self.path).f_bavail:
                return "; the disk is full"
        return ""

    def _current(self) -> list[Generation]:
        """The generations, with what other processes did to them. A lookup never waits for one."""
        with suppress(OSError):
            if generation_names(self.path) != self._listed:
                with guarded(self.path, wait=False) if self.writable else nullcontext():
                    self._refresh()
        return self._generations

    def _refresh(self) -> None:
        with self._refreshing:
            known = {generation.path.name: generation for generation in self._generations}
            generations, names = [], generation_names(self.path)
            for name in names:
                try:
                    generations.append(
                        known.get(name) or Generation(self.path / name, writable=self.writable)
                    )
                except Damaged as damage:
                    self._discard(name, damage)
                except (OSError, lmdb.Error) as error:
                    self.warn("write", f"cannot open {name} ({error}): its rows are computed again")
            turned = bool(self._generations) and generations[:1] != self._generations[:1]
            self._generations, self._listed = generations, names
            if generations and self._max_bytes is None:
                self._max_bytes = GENERATIONS * (generations[0].capacity + LOCK_SIZE)
        if turned:
            self._on_turn()

    @property
    def size(self) -> int:
        return self._max_bytes or DEFAULT_SIZE

    def _most_size(self, generations: list[Generation]) -> int:
        """Only the newest still grows."""
        return generations[0].capacity + LOCK_SIZE + sum(_size_of(older.path) for older in generations[1:])

    def _newest(self) -> Generation:
        generations = self._current()
        if not generations or self._most_size(generations) > self.size:
            self._turn(next(iter(generations), None))
            generations = self._generations
        if not generations:
            raise lmdb.Error("no file could be made")
        return generations[0]

    def _turn(self, full: Generation | None) -> None:
        """Begin a generation after `full`, unless another writer has, and evict the oldest to make room."""
        self.path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        with guarded(self.path):
            self._refresh()
            if self._generations and self._generations[0] is not full:
                return
            share = self.size // GENERATIONS
            room, number = self.size - share, 0
            for age, name in enumerate(generation_names(self.path)):
                number, room = max(number, parse_name(name)[0]), room - _size_of(self.path / name)
                if room < 0 or age >= GENERATIONS - 1:
                    remove(self.path / name)
            path = self.path / new_name(number + 1, (share - LOCK_SIZE) // _PAGE * _PAGE)
            try:
                Generation(path, writable=True, new=True)
            except (OSError, lmdb.Error):
                remove(path)
                raise
            self._refresh()

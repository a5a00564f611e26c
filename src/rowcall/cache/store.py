"""One engine's cache: memory in front of a folder."""

from pathlib import Path

from rowcall.cache.entries import Entry, pack
from rowcall.cache.memory import Memory, weight
from rowcall.cache.settings import Cache
from rowcall.errors import InvalidInput, Option

_MEMORY = 256 << 20


class Store:
    """Safe for any number of threads."""

    def __init__(self, settings: Cache, *, waits_for_disk: bool) -> None:
        self.settings = settings
        max_bytes = None if settings.max_bytes is None else int(settings.max_bytes)
        self._folder = self._writer = None
        if settings.folder is None:
            self._memory = Memory(max_bytes or _MEMORY)
            return
        from rowcall.cache.folder import Folder
        from rowcall.cache.upkeep import recover
        from rowcall.cache.writer import Writer

        path = Path(settings.folder).expanduser()
        if path.is_file():
            raise InvalidInput(Option("cache"), f": expected a folder, got the file {path}")
        recover(path)
        self._memory = Memory(min(max_bytes or _MEMORY, _MEMORY))
        # Hits in memory never reach the disk. So memory ages with the folder, and a row that is in use is
        # written again once in each generation.
        self._folder = Folder(path, max_bytes, self._memory.age)
        if self._folder.writable:
            self._writer = Writer(self._folder, waits_for_disk=waits_for_disk)

    @property
    def dropped(self) -> int:
        return self._writer.dropped if self._writer else 0

    def label(self, model: bytes, text: str) -> None:
        if self._writer:
            self._writer.label(model, text)

    def get(self, keys: list[bytes], *, on_disk: bool) -> list[Entry | None]:
        memory = self._memory
        entries = list(map(memory.young.get, keys))
        if all(entries):
            return entries
        missing = [key for key, entry in zip(keys, entries, strict=True) if entry is None]
        found = self.recent(missing)
        if found:
            self._revive(found, weight(found, len(pack(list(found.values())))), keep=on_disk)
            missing = [key for key in missing if key not in found]
        if missing and on_disk and self._folder:
            for stored, size, fresh in self._folder.get(missing):
                self._revive(stored, weight(stored, size), keep=not fresh)
                found |= stored
        return list(map(found.get, keys, entries))

    def recent(self, keys: list[bytes]) -> dict[bytes, Entry]:
        """The entries that can be had without the disk."""
        found: dict[bytes, Entry] = {}
        # Each pair in the order in which entries move, so that a moving entry is not missed.
        places = [self._memory.young, self._memory.old]
        if self._writer:
            places += [self._writer.queued, self._writer.writing]
        for place in filter(None, places):
            found |= {key: place[key] for key in filter(place.__contains__, keys)}
        return found

    def put(self, entries: dict[bytes, Entry], payload: int, *, on_disk: bool) -> None:
        """They are visible to `get` when this returns."""
        size = weight(entries, payload)
        self._memory.add(entries, size)
        if on_disk and self._writer:
            self._writer.add(entries, size)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self, timeout: float | None) -> None:
        """Write what is queued."""
        if self._writer:
            self._writer.close(timeout)
        elif self._folder:
            self._folder.close()
        self._memory.clear()

    def _revive(self, entries: dict[bytes, Entry], size: int, *, keep: bool) -> None:
        self._memory.add(entries, size)
        if keep and self._writer:
            self._writer.keep(entries, size)

"""The bounded queue of writes, and the thread that empties it into the folder."""

import threading

from rowcall.cache.entries import Entry, pack
from rowcall.cache.folder import Folder
from rowcall.cache.generation import seal

_MAX_QUEUED = 64 << 20
_LINGER = 0.1  # seconds: every commit waits for the disk, so a trickle of rows is gathered first


class Writer:
    """`queued` and then `writing` hold every entry on its way. Reading them needs no lock."""

    def __init__(self, folder: Folder, *, waits_for_disk: bool) -> None:
        self.queued: dict[bytes, Entry] = {}
        self.writing: dict[bytes, Entry] = {}
        self.dropped = 0
        self._folder = folder
        self._waits_for_disk = waits_for_disk  # a full queue then blocks the caller, and drops no rows
        self._used: dict[bytes, Entry] = {}  # written only if they would otherwise be evicted soon
        self._labels: dict[bytes, bytes] = {}
        self._size = self._flushers = 0
        self._closed = False
        self._changed = threading.Condition(threading.Lock())
        self._thread: threading.Thread | None = None  # only while there is something to write

    def label(self, model: bytes, text: str) -> None:
        """What `rowcall cache stats` calls the model."""
        key = pack([model])
        with self._changed:
            self._labels.pop(key, None)
            self._labels[key] = seal(key, (text[:200].encode(errors="replace").decode(),))
            if len(self._labels) > 4:  # older models have finished writing
                del self._labels[next(iter(self._labels))]

    def add(self, entries: dict[bytes, Entry], size: int) -> None:
        with self._changed:
            while self._waits_for_disk and not self._has_room(size) and not self._closed:
                self._changed.wait()
            if self._has_room(size):
                self._enqueue(self.queued, entries, size)
                return
            self.dropped += len(entries)
        self._folder.warn("slow", "is written more slowly than rows come: some are kept only in memory")

    def keep(self, entries: dict[bytes, Entry], size: int) -> None:
        """Save entries that are in use from eviction, if there is room to."""
        with self._changed:
            if self._size + size <= self._limit // 2:
                self._enqueue(self._used, entries, size)

    def flush(self) -> None:
        with self._changed:
            self._flushers += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: not (self.queued or self.writing))
            self._flushers -= 1

    def close(self, timeout: float | None) -> None:
        with self._changed:
            was_closed, self._closed, thread = self._closed, True, self._thread
            self._changed.notify_all()
        if thread:
            thread.join(timeout)
        elif not was_closed:
            self._folder.close()

    @property
    def _limit(self) -> int:
        """Rows weigh up to four times as much here as on disk. More would only evict those before them."""
        return min(_MAX_QUEUED, 4 * self._folder.size)

    def _has_room(self, size: int) -> bool:
        return not self._size or self._size + size <= self._limit

    def _enqueue(self, queue: dict[bytes, Entry], entries: dict[bytes, Entry], size: int) -> None:
        if not self._size or self._size + size > self._limit // 4:
            self._changed.notify_all()
        queue.update(entries)
        self._size += size
        if self._thread is None and not self._closed:
            self._thread = threading.Thread(target=self._run, name="rowcall-cache", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while self._write_once():
            pass
        if self._thread is threading.current_thread():  # it is closed, and not merely idle
            self._folder.close()

    def _write_once(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._size > self._limit // 4 or self._closed or self._flushers, _LINGER
            )
            if not self._size:
                self._thread = self._thread if self._closed else None
                return False
            self.writing = self.queued
            self.queued, self._size = {}, 0
            used, self._used = self._used, {}
            labels = list(self._labels.items())
            self._changed.notify_all()
        lost = self._put(self.writing, labels)
        # Rows in use are written after the new ones, which may have started a new generation.
        for key in self._folder.fresh(list(used)):
            del used[key]
        self._put(used, labels)
        with self._changed:
            self.writing = {}
            self.dropped += lost
            self._changed.notify_all()
        return True

    def _put(self, entries: dict[bytes, Entry], labels: list[tuple[bytes, bytes]]) -> int:
        """Returns how many were lost."""
        try:
            return self._folder.put([(key, seal(key, entries[key])) for key in sorted(entries)], labels)
        except Exception as error:  # if this thread ended, a job would wait for it for ever
            self._folder.warn("store", f"cannot store some rows ({type(error).__name__}: {error})")
            return len(entries)

"""Iterables read ahead by background threads, in bounded memory and in order."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")

# A source that is stuck inside one item cannot be interrupted. Its thread is abandoned after this long.
_JOIN_TIMEOUT = 1.0


@dataclass(frozen=True)
class End:
    """Marks the end of a source, with the exception that it raised, if any."""

    error: BaseException | None = None


class ReadAhead(Generic[T]):
    """One pass over `source` on a thread of its own, at most `depth` items ahead of one consumer."""

    def __init__(self, source: Iterable[T], depth: int) -> None:
        self._items: deque[T] = deque()
        self._end: End | None = None
        self._stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._read, args=(source, depth), name="rowcall-read", daemon=True
        )
        self._thread.start()

    def take(self) -> T | End:
        """The next item. Once the source has ended, its `End`, every time."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._end)
            if self._end and not self._items:
                return self._end
            self._changed.notify()
            return self._items.popleft()

    def _read(self, source: Iterable[T], depth: int) -> None:
        end = End()
        try:
            for item in source:
                with self._changed:
                    self._items.append(item)
                    self._changed.notify()
                    self._changed.wait_for(lambda: len(self._items) < depth or self._stopped)
                    if self._stopped:
                        break
        except BaseException as error:
            end = End(error)
        with self._changed:
            self._end = end
            self._changed.notify()

    @staticmethod
    def stop(readers: Iterable["ReadAhead[T]"]) -> None:
        """End the readers' threads, telling all of them before waiting for any."""
        readers = list(readers)
        for reader in readers:
            with reader._changed:
                reader._stopped = True
                reader._changed.notify()
        for reader in readers:
            # The garbage collector may close an abandoned consumer on any thread, a reader's included.
            if reader._thread is not threading.current_thread():
                reader._thread.join(_JOIN_TIMEOUT)


def read_in_order(sources: Iterable[Iterable[T]], *, threads: int, depth: int) -> Generator[T, None, None]:
    """The items of one source after another, with `threads` of the sources being read at a time."""
    waiting = iter(sources)
    window: deque[ReadAhead[T]] = deque()
    try:
        while True:
            window.extend(ReadAhead(source, depth) for source in islice(waiting, threads - len(window)))
            if not window:
                return
            while not isinstance(item := window[0].take(), End):
                yield item
            if item.error:
                raise item.error
            ReadAhead.stop([window.popleft()])
    finally:
        ReadAhead.stop(window)

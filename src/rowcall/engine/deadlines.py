"""Fails requests whose time is up, also when every worker hangs."""

import heapq
import itertools
import threading
from collections.abc import Callable
from time import monotonic

from rowcall.engine.request import Request
from rowcall.errors import DeadlineExceeded


def timed_out(timeout: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"no answer within the timeout of {timeout:g} s")


class Deadlines:
    """One thread, which lives only while some request has a deadline."""

    _LINGER = 1.0  # seconds: steady traffic keeps one thread instead of starting one a request

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._changed = threading.Condition(threading.Lock())
        self._heap: list[tuple[float, int]] = []
        self._watched: dict[int, tuple[Request, float]] = {}
        self._numbers = itertools.count()
        self._watching = self._closed = False

    def watch(self, request: Request, timeout: float) -> Callable[[], bool]:
        """Call this before the request is queued. The result stops the watch, and says if it was in time."""
        number, done = next(self._numbers), request.done

        def forget() -> bool:
            with self._changed:
                return self._watched.pop(number, None) is not None

        def ended(request: Request) -> None:
            forget()
            done(request)

        request.done = ended
        with self._changed:
            if len(self._heap) > 2 * len(self._watched) + 1024:
                self._heap = sorted(entry for entry in self._heap if entry[1] in self._watched)
            self._watched[number] = request, timeout
            heapq.heappush(self._heap, (self._clock() + timeout, number))
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="rowcall-deadlines", daemon=True).start()
            elif self._heap[0][1] == number:
                self._changed.notify()
        return forget

    def expire(self) -> None:
        expired = []
        with self._changed:
            while self._heap and self._heap[0][0] <= self._clock():
                if entry := self._watched.pop(heapq.heappop(self._heap)[1], None):
                    expired.append(entry)
        for request, timeout in expired:
            request.fail(timed_out(timeout))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _watch(self) -> None:
        while True:
            with self._changed:
                if not self._closed or self._watched:
                    due = self._heap[0][0] - self._clock() if self._heap else self._LINGER
                    self._changed.wait(min(due, self._LINGER))
                if not self._watched:
                    self._heap.clear()
                    self._watching = False
                    return
            self.expire()

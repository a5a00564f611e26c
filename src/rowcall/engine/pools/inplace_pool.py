"""Replicas lent to the callers' own threads: the `inplace` mode."""

import threading
from collections import deque
from time import monotonic

from rowcall.engine.batching.backlog import Capacity
from rowcall.engine.pools.pool import Pool
from rowcall.engine.request import Request
from rowcall.engine.version import Version
from rowcall.errors import DeadlineExceeded, ModelError
from rowcall.models.config import ModelConfig


class InplacePool(Pool):
    """Callers are served in the order they came. `offer` returns when the request has ended."""

    def __init__(self, version: Version, config: ModelConfig) -> None:
        super().__init__(version)
        self._capacity = Capacity(config.max_queue)
        self._changed = threading.Condition(self._lock)
        self._in_turn = config.balance == "round_robin"
        self._turn = 0
        self._idle = deque(range(len(version.replicas)))  # the longest-free first
        self._waiting: deque[Request] = deque()
        self._holders: set[Request] = set()  # waiting or running

    def offer(self, request: Request, timeout: float | None, *, accepted: bool = False) -> bool:
        request.withdraw = self._withdraw
        with self._lock:
            if self._retired:
                return False
            self._capacity.reserve(request, accepted)
            self._waiting.append(request)
            self._holders.add(request)
        # What `done` does may need a replica, so it waits until this one is back.
        index, done, request.done = None, request.done, lambda _: None
        try:
            started = monotonic()
            index = self._borrow(request, timeout)
            left = None if timeout is None else timeout - (monotonic() - started)
            if index is None or not self.version.replicas[index].wait_until_free(left):
                request.fail(DeadlineExceeded(f"no replica came free within {timeout} s"))
            elif self.version.prepare(request, self.version.replicas[index]):
                self.version.run([request], self.version.replicas[index])
        finally:
            self._leave(request, index)
            if request.open:
                request.fail(ModelError("the caller's thread was interrupted"))
            done(request)
        return True

    def retire(self) -> None:
        with self._lock:
            last = not self._retired and not self._holders
            self._retired = True
        if last:
            self._free()

    def unfinished(self) -> list[Request]:
        with self._lock:
            return list(self._holders)

    def _borrow(self, request: Request, timeout: float | None) -> int | None:
        def served() -> bool:
            available = self._turn in self._idle if self._in_turn else bool(self._idle)
            return not request.open or (available and self._waiting[0] is request)

        with self._lock:
            try:
                if not self._changed.wait_for(served, timeout) or not request.open:
                    return None
                index = self._turn if self._in_turn else self._idle[0]
                if not self._in_turn and not self.version.replicas[index].up:  # its process is being replaced
                    index = next((other for other in self._idle if self.version.replicas[other].up), index)
                self._idle.remove(index)
                self._turn = (index + 1) % len(self.version.replicas)
                return index
            finally:
                self._waiting.remove(request)
                self._capacity.release(request.rows, request.size)
                self._changed.notify_all()

    def _leave(self, request: Request, index: int | None) -> None:
        with self._lock:
            if index is not None:
                self._idle.append(index)
            self._holders.remove(request)
            self._changed.notify_all()
            last = self._retired and not self._holders
        if last:
            self._free()

    def _withdraw(self, request: Request) -> None:
        with self._lock:
            self._changed.notify_all()

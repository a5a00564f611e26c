"""One caller's rows on their way through the engine."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from rowcall.errors import ModelError
from rowcall.tensors import Rows, Tensors, join_rows, take_rows

Done = Callable[["Request"], None]

_OVERHEAD_BYTES = 1024  # its Python objects, so that a queue of empty requests is bounded too


class Request:
    """Ends exactly once, from any thread: `done` is called with `result` or `error` set.

    Requests with one `group` have rows of one shape. None marks a request that must run alone and whole.
    """

    __slots__ = (
        *("_open", "_parts", "cached", "check_only", "checked", "config", "cost", "done", "error", "group"),
        *("inputs", "needs_probe", "open", "outputs", "queued", "queued_at", "regrouped", "result", "rows"),
        *("batch", "size", "start", "waiting", "whole", "withdraw"),
    )
    result: Tensors
    queued_at: float
    waiting: int  # rows that no worker has taken yet

    def __init__(
        self,
        checked: Rows,
        group: Hashable | None,
        outputs: tuple[str, ...],
        done: Done,
        config: str = "",
    ) -> None:
        self.checked = checked
        self.inputs, self.rows, self.cost = checked.tensors, checked.count, checked.cost
        self.group = group
        self.outputs = outputs
        self.done = done
        self.config = config  # the text that a GraphPipe request may carry for the model
        self.size = checked.size + len(config) + _OVERHEAD_BYTES
        self.error: BaseException | None = None
        self.batch: tuple[int, float] | None = None  # the rows of a batch that it ran in, and when that began
        self.needs_probe = False  # the verdict does not cover its rows yet
        self.check_only = False  # it ends after the checks that come before a run, with no outputs
        self.cached: Tensors | None = None  # for an audit: the answer that the cache has for it
        self.regrouped = False  # rowcall put these rows together, so they are not one caller's whole request
        self.queued = False  # the queue's lock guards this, `queued_at` and `waiting`
        self.withdraw: Callable[[Request], Any] | None = None  # takes it out of its queue
        self.open = self._open = True
        self._parts: _Parts | None = None
        self.whole: Request | None = None  # the request that it is a part of
        self.start = 0  # its first row there, in the order of `part`

    @property
    def wanted(self) -> bool:
        """Whether anyone still waits for its answer."""
        return self.open and (self.whole is None or self.whole.open)

    def finish(self, result: Tensors) -> None:
        try:
            del self._open  # atomic, and raises for all but the first
        except AttributeError:
            return
        self.open = False
        self.result = result
        self.done(self)

    def fail(self, error: BaseException) -> None:
        try:
            del self._open
        except AttributeError:
            return
        self.open = False
        self.error = error
        if self.withdraw is not None:
            self.withdraw(self)
        self.done(self)

    def claim(self) -> bool:
        """For a request in parts: True for the one thread that is to run it again, whole."""
        return self._parts is not None and self._parts.claim.acquire(blocking=False)

    def part(self, start: int, stop: int) -> "Request":
        """Some of its rows as a request of their own. It ends when its last part does, or one fails.

        Texts are counted from the shortest up, so that those of one part need little padding.
        """
        if self._parts is None:
            self._parts = _Parts(self.rows)
        parts, order = self._parts, self.checked.order

        def gather(part: Request) -> None:
            self.batch = self.batch or part.batch
            if part.error is not None:
                self.fail(part.error)
            elif results := parts.add(start, part):
                try:
                    joined = join_rows(results)
                    self.finish(joined if order is None else take_rows(joined, order.argsort()))
                except (ValueError, MemoryError) as error:
                    self.fail(
                        ModelError(f"the answers to the parts of one request cannot be joined: {error}")
                    )

        part = Request(self.checked.part(start, stop), self.group, self.outputs, gather, self.config)
        part.whole, part.start, part.regrouped = self, start, True
        return part


class _Parts:
    def __init__(self, rows: int) -> None:
        self._lock, self.claim = threading.Lock(), threading.Lock()
        self._missing = rows
        self._results: dict[int, Tensors] = {}

    def add(self, start: int, part: Request) -> list[Tensors]:
        """Every part's result in order, once this is the last."""
        with self._lock:
            self._results[start] = part.result
            self._missing -= part.rows
            return [] if self._missing else [self._results.pop(key) for key in sorted(self._results)]

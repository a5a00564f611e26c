"""The model objects that do the work, and who may be inside one."""

import logging
import math
import threading
from collections.abc import Sequence
from weakref import WeakValueDictionary

from rowcall.engine.request import Request
from rowcall.models import Model, call
from rowcall.tensors import Tensors

log = logging.getLogger("rowcall")

# Keyed by the user's own object, which a replica keeps alive: two engines, or the two sides of a swap,
# may hold the same one.
_turns: "WeakValueDictionary[int, threading.Lock]" = WeakValueDictionary()
_turns_lock = threading.Lock()


class Replica:
    """One in this process. It cannot be lost or stopped, so it has no use for much of what it is told."""

    up = True  # whether it could start a run now

    def __init__(self, model: Model) -> None:
        self.model = model
        self._turn = None
        if not _is_thread_safe(model):
            own = model._users_object()  # a method's state is its object's
            with _turns_lock:
                self._turn = _turns.setdefault(id(getattr(own, "__self__", own)), threading.Lock())

    @property
    def ready(self) -> bool:
        """Whether it is up, and shows no sign of hanging."""
        return True

    def comes_free(self, timeout: float | None) -> bool:
        """Whether another pool's caller, if there is one inside, leaves in time."""
        if self._turn is not None and timeout is not None:
            if not self._turn.acquire(timeout=max(0.0, timeout)):
                return False
            self._turn.release()
        return True

    def run(self, inputs: Tensors, callers: Sequence[Request] = (), stretch: float = math.inf) -> Tensors:
        """The run may be stopped when it is overdue and a caller has left, or `stretch` times overdue."""
        if self._turn is None:
            return call(self.model, inputs)
        with self._turn:
            return call(self.model, inputs)

    def dismiss(self) -> None:
        """Begin to end what runs outside this process."""

    def close(self) -> None:
        """Wait for that to end."""

    def abandon(self) -> None:
        """End it now, whatever it is doing."""


def replicate(model: Model, workers: int | None) -> list[Replica]:
    """One replica a worker: the model itself if threads may share it, and its copies otherwise."""
    count = workers or max(1, model.concurrency)
    if _is_thread_safe(model):
        return [Replica(model)] * count
    copies = [model, *(copy for _ in range(count - 1) if (copy := model.replicate()) is not model)]
    if len(copies) < count:
        log.warning(
            "%r runs on one worker, not %d: it is not known to be thread-safe. Set `thread_safe = True` on "
            "it, or give it a `replicate` method.",
            *(model, count),
        )
    return [Replica(copy) for copy in copies]


def _is_thread_safe(model: Model) -> bool:
    return model.thread_safe or model.concurrency > 1

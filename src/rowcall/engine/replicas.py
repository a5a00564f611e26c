"""The model objects that do the work, and who may be inside one."""

import logging
import threading
from weakref import WeakValueDictionary

from rowcall.models import Model, call
from rowcall.models.function import FunctionModel
from rowcall.models.view import View
from rowcall.tensors import Tensors

log = logging.getLogger("rowcall")

# Keyed by the user's own object, which a replica keeps alive: two engines, or the two sides of a swap,
# may hold the same one.
_turns: "WeakValueDictionary[int, threading.Lock]" = WeakValueDictionary()
_turns_lock = threading.Lock()


class Replica:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._turn = None
        if not _is_thread_safe(model):
            own = users_object(model)  # a method's state is its object's
            with _turns_lock:
                self._turn = _turns.setdefault(id(getattr(own, "__self__", own)), threading.Lock())

    def comes_free(self, timeout: float | None) -> bool:
        """Whether another pool's caller, if there is one inside, leaves in time."""
        if self._turn is not None and timeout is not None:
            if not self._turn.acquire(timeout=max(0.0, timeout)):
                return False
            self._turn.release()
        return True

    def run(self, inputs: Tensors) -> Tensors:
        if self._turn is None:
            return call(self.model, inputs)
        with self._turn:
            return call(self.model, inputs)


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


def users_object(model: Model) -> object:
    """What the user gave, under rowcall's wrappers."""
    if isinstance(model, View):
        return users_object(model.inner)
    if isinstance(model, FunctionModel):
        return model.function
    return model

"""A model object that does the work, with a lock if it is not thread-safe."""

import logging
import math
import os
import threading
from collections.abc import Sequence
from weakref import WeakValueDictionary

from rowcall.engine.request import Request
from rowcall.models.model import Model, call, call_for_job
from rowcall.models.wrapper import users_object
from rowcall.tensors import Tensors
from rowcall.tensors.methods import DEFAULT

log = logging.getLogger("rowcall")

# Keyed by the user's own object, which a replica keeps alive: two engines, or the two sides of a swap,
# may hold the same one.
_locks: "WeakValueDictionary[int, threading.RLock]" = WeakValueDictionary()
_locks_lock = threading.Lock()


class Replica:
    """A replica in this process. It cannot die or be stopped, so several methods do nothing here."""

    up = True  # whether it could start a run now

    def __init__(self, model: Model, *, for_job: bool = False) -> None:
        self.model = model
        self._call = call_for_job if for_job else call
        #: Held during a run. A thread may take it earlier, to be sure that its run will not wait.
        self.lock = None
        if not _is_thread_safe(model):
            own = users_object(model)  # a method's state is its object's
            with _locks_lock:
                self.lock = _locks.setdefault(id(getattr(own, "__self__", own)), threading.RLock())

    @property
    def ready(self) -> bool:
        """Whether it is up, and shows no sign of hanging."""
        return True

    def wait_until_free(self, timeout: float | None) -> bool:
        """Returns False if another engine's thread is still in the model after `timeout` seconds."""
        if self.lock is not None and timeout is not None:
            if not self.lock.acquire(timeout=max(0.0, timeout)):
                return False
            self.lock.release()
        return True

    def run(
        self,
        inputs: Tensors,
        config: str = "",
        callers: Sequence[Request] = (),
        hang_factor: float = math.inf,
        method: str = DEFAULT,
    ) -> Tensors:
        """The last three are for a worker process, which answers all of a model's methods.

        It is stopped when the run is overdue and a caller has left, or is `hang_factor` times overdue.
        """
        if self.lock is None:
            return self._call(self.model, inputs, config)
        with self.lock:
            return self._call(self.model, inputs, config)

    def for_method(self, method: str) -> "Replica":
        """The same weights behind another of the model's methods. Only this replica is closed."""
        replica = Replica(self.model.methods[method])
        replica.lock = self.lock or replica.lock
        return replica

    def begin_close(self) -> None:
        """Begin to end what runs outside this process."""

    def close(self) -> None:
        """Wait for that to end."""

    def abandon(self) -> None:
        """End it now, whatever it is doing."""


def replicate(model: Model, workers: int | None, *, for_job: bool) -> list[Replica]:
    """One replica a worker: the model itself if threads may share it, and its copies otherwise."""
    count = workers or max(1, model.concurrency)
    if _is_thread_safe(model):
        return [Replica(model, for_job=for_job)] * count
    copies = [model, *(copy for _ in range(count - 1) if (copy := model.replicate()) is not model)]
    if len(copies) < count:
        log.warning(
            "%r runs on one worker, not %d: it is not known to be thread-safe. Set `thread_safe = True` on "
            "it, or give it a `replicate` method.",
            *(model, count),
        )
    return [Replica(copy, for_job=for_job) for copy in copies]


def _is_thread_safe(model: Model) -> bool:
    return model.thread_safe or model.concurrency > 1


def _forget_locks() -> None:
    """A thread that held one is not in the forked child, and would never release it."""
    global _locks_lock
    _locks.clear()
    _locks_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)

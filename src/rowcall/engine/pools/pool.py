"""What all the ways of running a version share: its lifetime."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future

from rowcall.engine.request import Request
from rowcall.engine.version import Version
from rowcall.errors import EngineClosed
from rowcall.tensors import Tensors


class Pool(ABC):
    """Owns a version: lends its replicas, drains its requests, and frees it when the last has ended.

    `_lock` guards all state. No request is ended, and no model is called, while it is held.
    """

    others: Mapping[str, "Pool"] = {}
    """Those of the model's other methods. The dispatcher starts and retires them together with this one."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self.drained: Future[None] = Future()
        self._lock = threading.Lock()
        self._retired = False

    @abstractmethod
    def offer(self, request: Request, timeout: float | None, *, accepted: bool = False) -> bool:
        """Take the request, or return False once retired. Raises `Overloaded`.

        Work that was `accepted` earlier is taken even if the queue is full.
        """

    def with_others(self) -> list["Pool"]:
        return [self, *self.others.values()]

    @property
    def waiting_rows(self) -> int:
        return 0

    def run_inline(self, request: Request, budget: float) -> bool:
        """Answer on this thread, if nothing waits, the model is free, and `budget` seconds are enough."""
        return False

    def run_row(self, inputs: object, counted: bool = True) -> Tensors | None:
        """`run_inline` for one row whose caller waits, with no `Request`. None if it must be offered."""
        return None

    def dispatch(self) -> None:  # noqa: B027
        """Wake the workers for what was offered."""

    def stop_waiting(self) -> None:  # noqa: B027
        """Do not wait for fuller batches, since no new request is coming."""

    def is_worker_thread(self) -> bool:
        """Whether the calling thread is one that the pool needs in order to drain."""
        return False

    @abstractmethod
    def retire(self) -> None:
        """Take no more, and finish what was taken."""

    @abstractmethod
    def unfinished(self) -> list[Request]: ...

    def abandon(self) -> None:
        for request in self.unfinished():
            request.fail(EngineClosed("the engine was closed before this request was answered"))
        for replica in self.version.replicas:
            replica.abandon()

    def _free(self) -> None:
        try:
            self.version.free()
        finally:
            self.drained.set_result(None)

"""A pool whose requests outlive the replacement of a remote model, which is a swap that nobody announced."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from time import sleep

from rowcall.engine.pools.pool import Front, Pool
from rowcall.engine.request import Request
from rowcall.errors import ModelChanged, RowcallError
from rowcall.tensors import Tensors

_SUCCESSORS = 2  # that one request may go on to

# Returns the pool that takes requests now, having swapped the model's successor in if that was the one given.
Renew = Callable[[Pool], Pool]


class Following(Front):
    """The caller's request stays here, and ends as the last of its attempts does."""

    def __init__(self, inner: Pool, renew: Renew) -> None:
        super().__init__(inner)
        self._renew = renew
        self._asking = threading.Lock()

    def offer(self, request: Request, timeout: float | None, *, accepted: bool = False) -> bool:
        return self._attempt(self, request, request.inputs, request.outputs, timeout, accepted, _SUCCESSORS)

    def refused(self) -> None:
        """Its caller may know of the model's new signature. The next request then meets it."""
        if self._asking.acquire(blocking=False):
            threading.Thread(target=self._ask, daemon=True).start()

    def retire(self) -> None:
        self._inner.retire()

    def unfinished(self) -> list[Request]:
        return self._inner.unfinished()

    def _attempt(
        self,
        pool: Pool,
        request: Request,
        inputs: Tensors,
        outputs: tuple[str, ...],
        timeout: float | None,
        accepted: bool,
        successors: int,
    ) -> bool:
        def relay(attempt: Request) -> None:
            if attempt.error is None:
                request.finish(attempt.result)
            elif isinstance(attempt.error, ModelChanged) and successors:
                # This thread is a worker of the old pool.
                again = pool, request, timeout, successors - 1
                threading.Thread(target=self._retry, args=again, daemon=True).start()
            else:
                request.fail(attempt.error)

        attempt = pool.version.request(inputs, outputs, relay)
        request.withdraw = lambda _: attempt.fail(CancelledError())
        inner = pool._inner if isinstance(pool, Following) else pool
        return inner.offer(attempt, timeout, accepted=accepted)

    def _retry(self, pool: Pool, request: Request, timeout: float | None, successors: int) -> None:
        everything = request.outputs is self.version.all_outputs  # none was named, so all of the successor's
        try:
            while request.open:
                pool = self._renew(pool)
                signature = pool.version.signature
                inputs = signature.check(request.inputs)
                outputs = signature.select(None if everything else request.outputs)
                if self._attempt(pool, request, inputs, outputs, timeout, True, successors):
                    pool.dispatch()
                    return
        except Exception as error:
            request.fail(error)

    def _ask(self) -> None:
        with suppress(RowcallError):
            try:
                self.version.model._confirm()
            except ModelChanged:
                self._renew(self)
        sleep(1)  # bad requests must not turn into as many calls
        self._asking.release()

"""A pool for a remote model. When that is replaced, the engine swaps and requests go on to the new one."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from time import sleep

from rowcall.engine.pools.pool import Pool, PoolWrapper
from rowcall.engine.request import Request
from rowcall.errors import ModelChanged, RowcallError
from rowcall.tensors import Rows

MAX_SUCCESSORS = 2  # the replacements that one request may go on to

# Swaps in the replacement of the given pool's model, unless that is done. Returns the current pool.
Renew = Callable[[Pool], Pool]


class RemoteSwapPool(PoolWrapper):
    """Each try is a request of its own. The caller's request ends with the last try's result.

    A caller that must know which version answered offers to `this_version_only`, and calls `renew` itself.
    """

    def __init__(self, inner: Pool, renew: Renew) -> None:
        super().__init__(inner)
        self.this_version_only = inner
        self._renew = renew
        self._asking = threading.Lock()

    def offer(self, request: Request, timeout: float | None, *, accepted: bool = False) -> bool:
        return self._attempt(
            self, request, request.checked, request.outputs, timeout, accepted, MAX_SUCCESSORS
        )

    def on_invalid_input(self) -> None:
        """The caller may be using a new signature, so ask in the background whether the model has changed."""
        if self._asking.acquire(blocking=False):
            threading.Thread(target=self._ask, daemon=True).start()

    def renew(self) -> None:
        self._renew(self)

    def retire(self) -> None:
        self._inner.retire()

    def unfinished(self) -> list[Request]:
        return self._inner.unfinished()

    def _attempt(
        self,
        pool: Pool,
        request: Request,
        inputs: Rows,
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
        inner = pool._inner if isinstance(pool, RemoteSwapPool) else pool
        return inner.offer(attempt, timeout, accepted=accepted)

    def _retry(self, pool: Pool, request: Request, timeout: float | None, successors: int) -> None:
        everything = request.outputs is self.version.all_outputs  # none was named, so all of the successor's
        try:
            while request.open:
                pool = self._renew(pool)
                signature = pool.version.signature
                inputs = pool.version.measure(signature.check(request.inputs))
                outputs = signature.select(None if everything else request.outputs)
                if self._attempt(pool, request, inputs, outputs, timeout, True, successors):
                    pool.dispatch()
                    return
        except Exception as error:
            request.fail(error)

    def _ask(self) -> None:
        with suppress(RowcallError):
            try:
                self.version.upstream.check_unchanged()  # type: ignore[union-attr]
            except ModelChanged:
                self.renew()
        sleep(1)  # bad requests must not turn into as many calls
        self._asking.release()

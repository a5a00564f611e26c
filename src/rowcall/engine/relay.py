"""Starts a Python caller's request over when its remote model has been replaced."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError

from rowcall.engine.pools.pool import Pool
from rowcall.engine.request import Request
from rowcall.errors import ModelChanged
from rowcall.models.model import Model
from rowcall.tensors import Rows

MAX_SUCCESSORS = 2  # the replacements that one request may go on to


class Relay:
    """Each attempt is a request of its own, bound to one version. The caller's ends with the last one.

    The server needs no relay: it must decode the body again, so its endpoint starts over itself.
    """

    def __init__(self, request: Request, timeout: float | None, follow: Callable[[Model], Pool]) -> None:
        self._request, self._timeout, self._follow = request, timeout, follow
        self._successors = 0

    def offer(self, pool: Pool) -> bool:
        """As `Pool.offer`."""
        self._wants_all = self._request.outputs is pool.version.all_outputs
        return self._attempt(pool, self._request.checked, self._request.outputs)

    def _attempt(self, pool: Pool, inputs: Rows, outputs: tuple[str, ...]) -> bool:
        self._model, attempt = pool.version.model, pool.version.request(inputs, outputs, self._on_done)
        self._request.withdraw = lambda _: attempt.fail(CancelledError())
        return pool.offer(attempt, self._timeout, accepted=self._successors > 0)

    def _on_done(self, attempt: Request) -> None:
        if attempt.error is None:
            self._request.finish(attempt.result)
        elif isinstance(attempt.error, ModelChanged) and self._successors < MAX_SUCCESSORS:
            self._successors += 1
            threading.Thread(target=self._start_over, daemon=True).start()  # this one is the old pool's
        else:
            self._request.fail(attempt.error)

    def _start_over(self) -> None:
        request = self._request
        try:
            while request.open:
                pool = self._follow(self._model)
                signature = pool.version.signature
                inputs = pool.version.measure(signature.check(request.inputs))
                if self._attempt(
                    pool, inputs, signature.select(None if self._wants_all else request.outputs)
                ):
                    pool.dispatch()
                    return
        except Exception as error:
            request.fail(error)

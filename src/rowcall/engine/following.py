"""A request that outlives the replacement of a remote model, which is a swap that nobody announced."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError

from rowcall.engine.request import Done, Request
from rowcall.errors import ModelChanged

Offer = Callable[[Done], Request]


def follow(
    request: Request, first: Offer, second: Offer, renew: Callable[[], None], dispatch: Callable[[], None]
) -> Request:
    """`request` ends as the `first` attempt does. If that finds the model replaced, as the `second` does."""

    def attempt(offer: Offer, done: Done) -> None:
        inner = offer(done)
        if inner.open:
            request.withdraw = lambda _: inner.fail(CancelledError())

    def relay(inner: Request) -> None:
        if inner.error is None:
            request.finish(inner.result)
        else:
            request.fail(inner.error)

    def relay_or_retry(inner: Request) -> None:
        if isinstance(inner.error, ModelChanged):
            threading.Thread(target=retry, daemon=True).start()  # this one is a worker of the old pool
        else:
            relay(inner)

    def retry() -> None:
        try:
            renew()
            attempt(second, relay)
            dispatch()
        except Exception as error:
            request.fail(error)

    attempt(first, relay_or_retry)
    return request

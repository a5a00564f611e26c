"""One served model: decode, hand to the engine, encode."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from rowcall.engine.dispatcher import Dispatcher
from rowcall.engine.request import Request
from rowcall.server.exchange import Exchange, status_of
from rowcall.wire.inference import Query, decode_request, encode_response

log = logging.getLogger("rowcall")

VERSION = "1"

# Work that converts values one by one leaves the event loop from this size up, a few milliseconds' worth.
_LARGE_JSON = 1 << 18
_MANY_VALUES = 1 << 15


class Served:
    """Everything runs on the event loop's thread but `_ended`, which the engine calls from any."""

    def __init__(self, name: str, dispatcher: Dispatcher) -> None:
        self.name, self.dispatcher = name, dispatcher
        self._loop = asyncio.get_running_loop()
        self._answered: deque[tuple[Exchange, Query, Request]] = deque()
        self._will_dispatch = self._will_deliver = False
        self._failure = ""

    def infer(self, exchange: Exchange, body: bytes | memoryview) -> None:
        try:
            json_size = exchange.json_size()
            signature = self.dispatcher.pool.version.signature
            if len(body) > _LARGE_JSON and _is_slow_to_decode(body, json_size):
                work = partial(decode_request, body, json_size, signature)
                self._aside(exchange, work, partial(self._offer, exchange))
            else:
                self._offer(exchange, decode_request(body, json_size, signature))
        except Exception as error:
            self._refuse(exchange, error)

    def _offer(self, exchange: Exchange, query: Query) -> None:
        done = partial(self._ended, exchange, query)
        exchange.request = self.dispatcher.offer(query.inputs, query.outputs, done, query.timeout)
        if not self._will_dispatch:
            # After every socket that is ready has been read, so that their requests form one batch.
            self._will_dispatch = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._will_dispatch = False
        self._will_deliver = True
        try:
            self.dispatcher.dispatch(help_out=True)
        finally:
            self._deliver()

    def _ended(self, exchange: Exchange, query: Query, request: Request) -> None:
        self._answered.append((exchange, query, request))
        if not self._will_deliver and not self._loop.is_closed():  # one wake-up serves a whole batch
            self._will_deliver = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._will_deliver = False
        answered = self._answered
        while answered:
            exchange, query, request = answered.popleft()
            if request.error is not None:
                self._refuse(exchange, request.error)
                continue
            try:
                if _is_slow_to_encode(query, request):
                    work = partial(encode_response, self.name, VERSION, query, request.result)
                    self._aside(exchange, work, partial(_reply, exchange))
                else:
                    exchange.reply(200, *encode_response(self.name, VERSION, query, request.result))
            except Exception as error:
                self._refuse(exchange, error)

    def _aside(self, exchange: Exchange, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        def resume(future: asyncio.Future[Any]) -> None:
            try:
                result = future.result()
                if exchange.pieces is None:
                    then(result)
            except Exception as error:
                self._refuse(exchange, error)

        self._loop.run_in_executor(None, work).add_done_callback(resume)

    def _refuse(self, exchange: Exchange, error: BaseException) -> None:
        if status_of(error) == 500 and str(error) != self._failure:  # a repeated failure is logged once
            self._failure = str(error)
            log.error("%s: %s", self.name, error, exc_info=error.__cause__ or error)
        exchange.refuse(error)


def _reply(exchange: Exchange, encoded: tuple[bytes, list[bytes]]) -> None:
    exchange.reply(200, *encoded)


def _is_slow_to_decode(body: bytes | memoryview, json_size: int | None) -> bool:
    return json_size is None or json_size > _LARGE_JSON or b"BYTES" in bytes(body[:json_size])


def _is_slow_to_encode(query: Query, request: Request) -> bool:
    for name, array in request.result.items():
        if array.size > _MANY_VALUES:
            binary = query.binary if query.outputs is None else query.outputs[name]
            if not binary or array.dtype.hasobject:
                return True
    return False

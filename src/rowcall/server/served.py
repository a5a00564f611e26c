"""One served model: decode, hand to the engine, encode."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from rowcall.engine.dispatcher import Dispatcher
from rowcall.engine.options import MAX_QUEUED_BYTES
from rowcall.engine.request import Done, Request
from rowcall.errors import Overloaded
from rowcall.server.exchange import Exchange, status_of
from rowcall.tensors import Signature, Tensors, take_rows
from rowcall.wire.inference import Query, decode_request, encode_response
from rowcall.wire.plain import Layout, Layouts

log = logging.getLogger("rowcall")

VERSION = "1"

# Work that converts values one by one leaves the event loop from this size up, a few milliseconds' worth.
_LARGE_JSON = 1 << 18
_MANY_VALUES = 1 << 15

# Seconds. A request this short is run as it comes: merging it would save less than it costs.
_ALONE = 0.0001

Caller = tuple[Exchange, bytes, str | None]  # with the bytes of its values, and its id


class Served:
    """Everything runs on the event loop's thread but `_ended`, which the engine calls from any.

    Requests are dispatched after every ready socket has been read, so that they form one batch. Those with
    plain, cheap rows are joined before the engine sees them; if anything then fails, each goes again alone.
    """

    def __init__(self, name: str, dispatcher: Dispatcher) -> None:
        self.name, self.dispatcher = name, dispatcher
        self._loop = asyncio.get_running_loop()
        self._layouts = Layouts()
        self._arrived: dict[Layout, list[Caller]] = {}
        self._ready: deque[tuple[Done, Request]] = deque()
        self._will_dispatch = self._will_deliver = False
        self._undecoded = 0  # bytes of bodies that wait for another thread
        self._failure = ""

    def infer(self, exchange: Exchange, body: bytes | memoryview) -> None:
        version, json_size = self.dispatcher.pool.version, exchange.json_size
        if version.cheap_rows and type(body) is bytes and (plain := self._layouts.decode(body, json_size)):
            layout, values, own_id = plain
            if (callers := self._arrived.get(layout)) is None:
                callers = self._arrived[layout] = []
                self._dispatch_soon()
            callers.append((exchange, values, own_id))
        elif not _is_slow_to_decode(body, json_size):
            decode = partial(decode_request, body, json_size, version.signature)
            self._then(exchange, decode, partial(self._offer, exchange))
        elif self._undecoded and self._undecoded + len(body) > MAX_QUEUED_BYTES:
            exchange.refuse(Overloaded("too many large requests wait to be decoded"))
        else:
            self._undecoded += len(body)
            future = self._loop.run_in_executor(None, _decode_and_check, body, json_size, version.signature)
            future.add_done_callback(partial(self._decoded, exchange, len(body)))

    def _decoded(self, exchange: Exchange, size: int, future: asyncio.Future[Query]) -> None:
        self._undecoded -= size
        self._then(exchange, future.result, partial(self._offer, exchange))

    def _offer(self, exchange: Exchange, query: Query) -> None:
        done = partial(self._ended, partial(self._answer, exchange, query))
        self._will_deliver = True  # the dispatch that follows does
        self._dispatch_soon()
        exchange.request = self.dispatcher.offer(
            query.inputs, query.outputs, done, query.timeout, spare=_ALONE
        )

    def _offer_each(self, layout: Layout, callers: list[Caller]) -> None:
        for exchange, values, own_id in callers:
            query = partial(
                Query, layout.tensors([values]), layout.query.outputs, layout.query.binary, own_id
            )
            self._then(exchange, query, partial(self._offer, exchange))

    def _dispatch_soon(self) -> None:
        if not self._will_dispatch:
            self._will_dispatch = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        arrived, self._arrived = self._arrived, {}
        self._will_deliver = True
        try:
            for layout, callers in arrived.items():
                inputs = layout.tensors([caller[1] for caller in callers])
                done = partial(self._ended, partial(self._answer_all, layout, callers))
                if not self.dispatcher.offer_joined(inputs, layout.query.outputs, done):
                    self._offer_each(layout, callers)
            self.dispatcher.dispatch()
        finally:
            self._will_dispatch = False
            self._deliver()

    def _ended(self, answer: Done, request: Request) -> None:
        self._ready.append((answer, request))
        if not self._will_deliver and not self._loop.is_closed():  # one wake-up serves a whole batch
            self._will_deliver = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._will_deliver = False
        while self._ready:
            answer, request = self._ready.popleft()
            answer(request)

    def _answer(self, exchange: Exchange, query: Query, request: Request) -> None:
        if request.error is None:
            self._reply(exchange, query, request.result)
        else:
            self._refuse(exchange, request.error)

    def _answer_all(self, layout: Layout, callers: list[Caller], request: Request) -> None:
        if request.error is not None:
            self._offer_each(layout, callers)
            return
        self.dispatcher.counters.accepted(request.rows, len(callers))
        outputs, rows = request.result, layout.rows
        if not _is_slow_to_encode(layout.query, outputs) and (
            responses := layout.responses(self.name, VERSION, [caller[2] for caller in callers], outputs)
        ):
            for caller, (text, blobs) in zip(callers, responses, strict=True):
                caller[0].reply(text, blobs)
            return
        for index, (exchange, _, own_id) in enumerate(callers):
            query = Query({}, layout.query.outputs, layout.query.binary, own_id)
            self._reply(exchange, query, take_rows(outputs, slice(index * rows, (index + 1) * rows)))

    def _reply(self, exchange: Exchange, query: Query, outputs: Tensors) -> None:
        encode = partial(encode_response, self.name, VERSION, query, outputs)
        self._then(exchange, encode, lambda parts: exchange.reply(*parts), _is_slow_to_encode(query, outputs))

    def _then(
        self, exchange: Exchange, work: Callable[[], Any], use: Callable[[Any], None], slow: bool = False
    ) -> None:
        """Do some work for an exchange, on another thread if it is slow. An error becomes the reply."""
        if slow:
            future = self._loop.run_in_executor(None, work)
            future.add_done_callback(lambda _: self._then(exchange, future.result, use))
            return
        try:
            result = work()
            if exchange.data is None:
                use(result)
        except Exception as error:
            self._refuse(exchange, error)

    def _refuse(self, exchange: Exchange, error: BaseException) -> None:
        if status_of(error) == 500 and str(error) != self._failure:  # a repeated failure is logged once
            self._failure = str(error)
            log.error("%s: %s", self.name, error, exc_info=error.__cause__ or error)
        exchange.refuse(error)


def _decode_and_check(body: bytes | memoryview, json_size: int | None, signature: Signature) -> Query:
    """The engine checks again, but finds nothing left to convert."""
    query = decode_request(body, json_size, signature)
    query.inputs = signature.check(query.inputs)
    return query


def _is_slow_to_decode(body: bytes | memoryview, json_size: int | None) -> bool:
    if len(body) <= _LARGE_JSON:
        return False
    return json_size is None or json_size > _LARGE_JSON or b"BYTES" in bytes(body[:json_size])


def _is_slow_to_encode(query: Query, outputs: Tensors) -> bool:
    for name, array in outputs.items():
        if array.size > _MANY_VALUES and (array.dtype.hasobject or not query.wants_binary(name)):
            return True
    return False

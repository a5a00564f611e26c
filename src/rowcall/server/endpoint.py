"""One served model: decode, hand to the engine, encode. Every transport comes through here."""

import asyncio
import logging
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, Protocol

from rowcall.engine.dispatcher import Dispatcher
from rowcall.engine.options import MAX_QUEUED_BYTES
from rowcall.engine.request import Done, Request
from rowcall.errors import Overloaded
from rowcall.server.request_stats import Traffic
from rowcall.tensors import Signature, Tensors, take_rows
from rowcall.wire.oip.classification import classified
from rowcall.wire.query import Codec, Layout, Query, Reply

log = logging.getLogger("rowcall")

_MANY_VALUES = 1 << 15  # encoding more, one by one, leaves the event loop
_ALONE = 0.0001  # seconds: a request this short is run as it comes, since merging would save less


class Call(Protocol):
    """A transport's side of one request. The first reply or refusal counts, and sets `data`."""

    codec: Codec
    json_size: int | None
    timeout: float | None
    pin: str | None  # the fingerprint of the only model that may answer
    request: Request | None  # what the engine is doing for it alone
    data: bytes | None

    def reply(self, text: bytes, blobs: Sequence[bytes]) -> None: ...

    def refuse(self, error: BaseException) -> None: ...


Caller = tuple[Call, bytes, str | None]  # with the bytes of its values, and its id


class Served:
    """Everything runs on the event loop's thread but `_ended`, which the engine calls from any.

    Requests are dispatched after every ready socket has been read, so that they form one batch. Those with
    plain, cheap rows are joined before the engine sees them; if anything then fails, each goes again alone.
    """

    def __init__(self, name: str, version: str, dispatcher: Dispatcher) -> None:
        self.name, self.version, self.dispatcher = name, version, dispatcher
        self.traffic = Traffic()
        self._loop: asyncio.AbstractEventLoop
        self._arrived: dict[Layout, tuple[float, list[Caller]]] = {}
        self._ready: deque[tuple[Done, Request]] = deque()
        self._will_dispatch = self._will_deliver = False
        self._undecoded = 0  # bytes of bodies that wait for another thread
        self._failure = ""

    def infer(self, call: Call, body: Any, linger: float = 0.0) -> None:
        """Cheap rows wait `linger` seconds for company, if the transport knows that it is on its way."""
        version, codec, json_size = self.dispatcher.pool.version, call.codec, call.json_size
        if version.cheap_rows and not call.pin and (plain := codec.plain(body, json_size, version.signature)):
            layout, values, own_id = plain
            if (arrived := self._arrived.get(layout)) is None:
                arrived = self._arrived[layout] = monotonic(), []
                self._dispatch_soon(linger)
            arrived[1].append((call, values, own_id))
            return
        offer = partial(self._offer, call, monotonic())
        if size := codec.slow_size(body, json_size):
            self.aside(call, size, partial(_decode_and_check, call, body, version.signature), offer)
        else:
            self._then(call, partial(codec.decode, body, json_size, version.signature), offer)

    def aside(self, call: Call, size: int, work: Callable[[], Any], use: Callable[[Any], None]) -> None:
        """`use(work())`, with the work on another thread. `size` is the bytes that it holds meanwhile."""

        def resume(future: asyncio.Future[Any]) -> None:
            self._undecoded -= size
            self._then(call, future.result, use)

        if size and self._undecoded and self._undecoded + size > MAX_QUEUED_BYTES:
            self.refuse(call, Overloaded("too many large requests wait to be decoded"))
        else:
            self._undecoded += size
            asyncio.get_running_loop().run_in_executor(None, work).add_done_callback(resume)

    def refuse(self, call: Call, error: BaseException) -> None:
        if self.traffic.failed(error) == "model":
            # Only where it was raised: the message of a model's error may quote a tensor.
            cause = error.__cause__ or error
            places = [
                f"{f.filename}:{f.lineno} in {f.name}" for f in traceback.extract_tb(cause.__traceback__)
            ]
            failure = f"{type(cause).__name__} at {', from '.join(reversed(places[-3:])) or 'its outputs'}"
            if failure != self._failure:  # a repeated failure is logged once
                self._failure = failure
                log.error("%s failed with %s", self.name, failure)
        call.refuse(error)

    def _offer(self, call: Call, began: float, query: Query) -> None:
        done = partial(self._ended, partial(self._answer, call, began, query))
        timeout = min(filter(None, (query.timeout, call.timeout)), default=None)
        self._will_deliver = True  # the dispatch that follows does
        self._dispatch_soon()
        call.request = self.dispatcher.offer(
            query.inputs,
            query.outputs,
            done,
            timeout,
            inline_budget=_ALONE,
            config=query.config,
            fingerprint=call.pin,
        )

    def _offer_each(self, layout: Layout, began: float, callers: list[Caller]) -> None:
        for call, values, own_id in callers:
            query = partial(
                Query, layout.tensors([values]), layout.query.outputs, layout.query.binary, own_id
            )
            self._then(call, query, partial(self._offer, call, began))

    def _dispatch_soon(self, linger: float = 0.0) -> None:
        if not self._will_dispatch:
            self._will_dispatch, self._loop = True, asyncio.get_running_loop()
            if linger:
                self._loop.call_later(linger, self._dispatch)
            else:
                self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        arrived, self._arrived = self._arrived, {}
        self._will_deliver = True
        try:
            for layout, (began, callers) in arrived.items():
                inputs = layout.tensors([caller[1] for caller in callers])
                done = partial(self._ended, partial(self._answer_all, layout, began, callers))
                if not self.dispatcher.offer_joined(self.dispatcher.pool, inputs, layout.query.outputs, done):
                    self._offer_each(layout, began, callers)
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

    def _answer(self, call: Call, began: float, query: Query, request: Request) -> None:
        if request.error is None:
            self._reply(call, began, query, request.result)
        else:
            self.refuse(call, request.error)

    def _answer_all(self, layout: Layout, began: float, callers: list[Caller], request: Request) -> None:
        if request.error is not None:
            self._offer_each(layout, began, callers)
            return
        outputs, rows, ids = request.result, layout.rows, [caller[2] for caller in callers]
        slow = _is_slow_to_encode(layout.query, outputs)
        if not slow and (replies := layout.replies(self.name, self.version, ids, outputs)):
            for caller, (text, blobs) in zip(callers, replies, strict=True):
                caller[0].reply(text, blobs)
            self.traffic.answered(len(callers), monotonic() - began)
        else:
            for index, (call, _, own_id) in enumerate(callers):
                query = Query({}, layout.query.outputs, layout.query.binary, own_id)
                self._reply(call, began, query, take_rows(outputs, slice(index * rows, (index + 1) * rows)))
        self.dispatcher.counters.accepted(request.rows, len(callers))

    def _reply(self, call: Call, began: float, query: Query, outputs: Tensors) -> None:
        def encode() -> Reply:
            classes = self.dispatcher.pool.version.model.classes
            shown = classified(outputs, query.top, classes) if query.top else outputs
            return call.codec.encode(self.name, self.version, query, shown)

        def send(reply: Reply) -> None:
            call.reply(*reply)
            self.traffic.answered(1, monotonic() - began)

        if _is_slow_to_encode(query, outputs):
            self.aside(call, 0, encode, send)
        else:
            self._then(call, encode, send)

    def _then(self, call: Call, work: Callable[[], Any], use: Callable[[Any], None]) -> None:
        """`use(work())`, unless the call has ended. An error becomes its reply."""
        try:
            result = work()
            if call.data is None:
                use(result)
        except Exception as error:
            self.refuse(call, error)


def _decode_and_check(call: Call, body: Any, signature: Signature) -> Query:
    """The engine checks again, but finds nothing left to convert."""
    query = call.codec.decode(body, call.json_size, signature)
    query.inputs = signature.check(query.inputs)
    return query


def _is_slow_to_encode(query: Query, outputs: Tensors) -> bool:
    for name, array in outputs.items():
        if array.size > _MANY_VALUES and (array.dtype.hasobject or query.top or not query.wants_binary(name)):
            return True
    return False

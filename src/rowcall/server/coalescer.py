"""Does work once for all the requests that arrive together. This is the server's fast path."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import msgspec

from rowcall.engine.serving_engine import INLINE_BUDGET, Request, ServingEngine, VersionHandle
from rowcall.server.call import Call
from rowcall.server.observers import Answered, Observer, notify
from rowcall.server.request_stats import RequestStats
from rowcall.tensors import Tensors, take_rows
from rowcall.wire.codec import DecodedRequest
from rowcall.wire.template import RequestTemplate, TemplateCache

T = TypeVar("T")

_MOST_BUDGET = 0.004  # seconds for which one dispatch may hold up the event loop
_BUDGET_DECAY = 0.99


class _Waiting(msgspec.Struct):
    """A joined request in the engine. It is withdrawn when the last of its callers has left."""

    request: Request
    callers: int
    stats: RequestStats

    def fail(self, error: BaseException) -> None:
        self.stats.failed(error)
        self.callers -= 1
        if not self.callers:
            self.request.fail(error)


class _Group(msgspec.Struct):
    """Requests with the same template, which go to the engine as one."""

    handle: VersionHandle
    template: RequestTemplate
    began: float
    calls: list[Call]
    bodies: list[Any]  # kept in case the requests must start over
    values: list[Any]
    ids: list[str | None]
    waiting: _Waiting | None = None
    submitted: float = 0.0
    kept: Tensors | None = None


class Coalescer(ABC):
    """The base of `Endpoint`. It runs on the event loop's thread, except for `_deliver_soon`.

    The engine is started only after every ready socket has been read, so those requests form one batch.
    Small requests to a cheap model are also joined before the engine sees them, and their replies
    are encoded together. If a joined request fails for any reason, each of its requests starts over on the
    endpoint's main path, which reports errors.

    The two paths call each other. As two objects they would form a cycle, which would keep an unloaded model
    in memory: the collector never looks at what was there when the server started.
    """

    def __init__(self, engine: ServingEngine) -> None:
        self.engine, self.stats = engine, RequestStats()
        #: Each is told of every answered request.
        self.observers: list[Observer] = []
        self._templates = TemplateCache()
        self._groups: dict[RequestTemplate, _Group] = {}  # those that wait for the next dispatch
        self._handle: VersionHandle | None = None  # the version that they were matched for
        self._finished: deque[tuple[Callable[[Any, Request], None], Any, Request]] = deque()
        self._will_dispatch = self._will_deliver = False
        # A batch runs on the event loop if that is quicker than workers have lately been. Waking a thread
        # takes microseconds on one machine and a millisecond on another, so it is measured.
        self._budget = INLINE_BUDGET
        self._loop: asyncio.AbstractEventLoop  # set before anything is submitted

    def infer(self, call: Call, body: Any) -> None:
        """Answer the call, now or later: on the fast path, or else on the main path."""
        handle, match = self._handle or self.engine.current(), None
        if handle.cheap_rows and not call.fingerprint:
            try:
                match = call.codec.match(body, call.json_size, handle, self._templates)
            except Exception:
                match = None
        if match is None:
            self._infer_alone(call, body, monotonic(), False)
            return
        template, values, request_id = match
        if template in self._groups:
            group = self._groups[template]
            group.calls.append(call)
            group.bodies.append(body)
            group.values.append(values)
            group.ids.append(request_id)
        else:
            self._groups[template] = _Group(
                handle, template, monotonic(), [call], [body], [values], [request_id]
            )
            self._handle = handle
            self._dispatch_soon()

    @abstractmethod
    def _infer_alone(self, call: Call, body: Any, began: float, is_retry: bool) -> None:
        """The main path."""

    @abstractmethod
    def _reply_alone(
        self, call: Call, handle: VersionHandle, decoded: DecodedRequest, outputs: Tensors, began: float
    ) -> None:
        """The main path's last step."""

    def _dispatch_soon(self) -> None:
        """Start the engine when every ready socket has been read."""
        if not self._will_dispatch:
            self._will_dispatch, self._loop = True, asyncio.get_running_loop()
            self._will_deliver = True  # the dispatch ends with a delivery, so no wake-up is needed
            self._loop.call_soon(self._dispatch)

    def _deliver_soon(self, callback: Callable[[T, Request], None], waiter: T, request: Any) -> None:
        """From any thread, have the event loop call `callback`. One wake-up serves a whole batch."""
        self._finished.append((callback, waiter, request))
        if not self._will_deliver and not self._loop.is_closed():
            self._will_deliver = True
            self._loop.call_soon_threadsafe(self._deliver)

    def _dispatch(self) -> None:
        groups, self._groups, self._handle = self._groups, {}, None
        self._will_deliver, until = True, monotonic() + max(self._budget, INLINE_BUDGET)
        try:
            for group in groups.values():
                try:
                    submitted = self._submit(group, until)
                except Exception:
                    submitted = False
                if not submitted:
                    self._start_over(group)
            self.engine.dispatch()
        finally:
            self._will_dispatch = self._will_deliver = False
            if self._finished:
                self._deliver()

    def _submit(self, group: _Group, until: float) -> bool:
        """The group may run here if it would end by `until`. Its deadline is its calls' earliest."""
        template, calls = group.template, group.calls
        if group.handle.keep:
            group.kept = template.take_kept(group.values, group.handle)
        inputs, names = template.join(group.values, group.handle.signature), template.request.outputs
        if len(calls) == template.rows == 1 and not names and (outputs := group.handle.run_row(inputs)):
            self._send(group, inputs, outputs, (1, group.began))
            return True
        timeout = template.request.timeout
        if calls[0].timeout:  # the transport has deadlines of its own
            timeout = min([call.timeout or math.inf for call in calls] + [timeout or math.inf])
        done, group.submitted = partial(self._deliver_soon, self._reply, group), monotonic()
        request = group.handle.submit_joined(inputs, names, done, timeout, until - group.submitted)
        if request is not None and request.open:
            waiting = _Waiting(request, len(calls), self.stats)
            for call in calls:
                call.request = waiting
            group.waiting = waiting
        return request is not None

    def _deliver(self) -> None:
        self._will_deliver = False
        while self._finished:
            callback, waiter, request = self._finished.popleft()
            callback(waiter, request)

    def _reply(self, group: _Group, request: Request) -> None:
        if group.waiting:
            self._budget = (self._budget + min(monotonic() - group.submitted, _MOST_BUDGET)) / 2
        else:
            self._budget *= _BUDGET_DECAY  # so that the workers are timed again now and then
        if request.error is None:
            self._send(group, request.inputs, request.result, request.batch)
        else:
            self._start_over(group)

    def _send(
        self, group: _Group, inputs: Tensors, outputs: Tensors, batch: tuple[int, float] | None
    ) -> None:
        template, calls, kept = group.template, group.calls, group.kept
        if calls[0].entry:
            for entry in filter(None, [call.entry for call in calls]):
                entry.ran(batch, max(group.began, entry.began))
        try:
            slow = template.request.is_slow_to_encode(columns := kept | outputs if kept else outputs)
            replies = None if slow else template.replies(group.handle, group.ids, columns)
        except Exception:  # each request is then encoded alone, which reports the error
            replies = None
        if replies:
            for index, (text, blobs) in enumerate(replies):
                calls[index].reply(text, blobs)
            self.stats.answered(
                group.waiting.callers if group.waiting else len(calls), monotonic() - group.began
            )
        else:
            for index, call in enumerate(calls):
                rows = slice(index * template.rows, (index + 1) * template.rows)
                own = kept and take_rows(kept, rows)
                decoded = msgspec.structs.replace(template.request, id=group.ids[index], kept=own)
                self._reply_alone(call, group.handle, decoded, take_rows(outputs, rows), group.began)
        self.engine.count_joined(template.rows * len(calls), len(calls))
        if self.observers:
            counts, seconds = [template.rows] * len(calls), monotonic() - group.began
            notify(
                self.observers,
                Answered(group.handle, inputs, outputs, calls, counts, seconds, "", group.ids, kept),
            )

    def _start_over(self, group: _Group) -> None:
        for call, body in zip(group.calls, group.bodies, strict=True):
            call.request = None
            if call.data is not None and call.on_failure:  # it timed out, or its client left
                call.on_failure(call, None)
            self._infer_alone(call, body, group.began, True)

"""One served model, and the path of a request through it. Every transport and API comes through here."""

import asyncio
import logging
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from threading import get_ident
from time import monotonic
from typing import Any, TypeVar, cast

from rowcall.engine.serving_engine import (
    MAX_QUEUED_BYTES,
    MAX_SUCCESSORS,
    Counters,
    Request,
    ServingEngine,
    VersionHandle,
    timed_out,
)
from rowcall.errors import InvalidInput, ModelChanged, Overloaded
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.server.call import Call, Steps
from rowcall.server.coalescer import Coalescer
from rowcall.server.errors import Cancelled
from rowcall.server.observers import Answered, notify
from rowcall.tensors import Tensors
from rowcall.wire.codec import DecodedRequest, Reply
from rowcall.wire.oip.classification import top_classes
from rowcall.wire.reply_size import check_declared_size

log = logging.getLogger("rowcall")

T = TypeVar("T")

_FEW_EXPLAINED = 16  # records, whose explanations the event loop encodes itself
_PATIENCE = 60.0  # seconds for a request that no caller waits for


class Endpoint(Coalescer):
    """Everything here runs on the event loop's thread.

    A request's steps are a generator, which yields when it has to wait and is continued by `_resume`. That
    reads like a coroutine, but needs no task and no future, which would cost more than a small request does.
    """

    def __init__(
        self, name: str, version: str, model: Model, config: ModelConfig, counters: Counters
    ) -> None:
        super().__init__(ServingEngine(name, version, model, config, counters))
        self.name, self.version, self.config = name, version, config
        # Each model has its own threads for large bodies and replies, so that none waits behind another's.
        self._threads: dict[bool, ThreadPoolExecutor] = {}  # by whether they explain
        self._thread_jobs = 0
        self._undecoded_bytes = 0  # of the bodies that wait for another thread
        self._last_failure = ""

    @property
    def is_busy(self) -> bool:
        """Whether it has a request that may still need the engine."""
        return self.engine.is_busy or bool(self._finished or self._groups or self._thread_jobs)

    def infer_after_wait(self, call: Call, body: Any, began: float) -> None:
        self._infer_alone(call, body, began, True)

    def _infer(self, call: Call, body: Any, began: float, is_retry: bool) -> Steps:
        """The main path: decode, check, submit, encode. After a swap it starts over, with the new version."""
        self._loop = asyncio.get_running_loop()
        done, successors = partial(self._on_done, call, get_ident()), 0
        while call.data is None:  # otherwise it timed out, or the client left
            handle = self.engine.current()
            if call.fingerprint is not None and call.fingerprint != handle.fingerprint:
                raise ModelChanged("the model has been replaced since its metadata was read")

            if size := call.codec.slow_size(body, call.json_size):
                decoded = yield from self._run_in_thread(call, size, _decode_and_check, call, body, handle)
            else:
                decoded = call.codec.decode(body, call.json_size, handle)
            if call.codec.explains and handle.explanations is None:
                yield from self._run_in_thread(call, len(body), self.engine.add_explain)
                continue
            handle = handle.method(decoded.method)
            check_declared_size(decoded, handle)

            # `submit` checks the inputs against the signature, and queues them.
            timeout = decoded.timeout or call.timeout
            if timeout is not None:
                timeout = min(timeout, call.timeout or timeout)
                if is_retry or successors:
                    timeout = _time_left(timeout, began)
            submitted = monotonic() if call.entry else began
            request = handle.submit(
                decoded.inputs, decoded.outputs, done, timeout, decoded.config, call.codec.explains
            )
            if request is None:  # a swap has retired the version
                continue
            is_proxy = handle.fingerprint is None
            if call.request is not request:  # otherwise it was short, and has run already
                call.request, body = request, body if is_proxy else None  # the body may be large
                self._dispatch_soon()
                yield  # until the engine calls `done`

            if call.entry:
                call.entry.ran(request.batch, submitted)
            if request.error is None:
                yield from self._encode_and_reply(call, handle, decoded, request.result, began)
                if self.observers:
                    # To a capture or a rollout, an answer that was explained is an answer like any other.
                    why = handle.explanations if call.codec.explains else None
                    outputs = why.split(request.result)[0] if why else request.result
                    rows = request.inputs, outputs, [call], [request.rows]
                    facts = monotonic() - began, request.config, [decoded.id], decoded.kept
                    notify(self.observers, Answered(handle, *rows, *facts))
            elif is_proxy and isinstance(request.error, ModelChanged) and successors < MAX_SUCCESSORS:
                successors += 1
                yield from self._run_in_thread(call, 0, self.engine.follow, handle.model)
            else:
                self._fail(call, request.error)

    def would_answer(self, call: Call, body: Any) -> bool:
        """Run a request without a reply, and wait for it. Unlike the rest, this is for another thread."""
        handle, ended = self.engine.current(), SimpleQueue[Request]()
        try:
            decoded = _decode_and_check(call, body, handle)
            if call.codec.explains:
                self.engine.add_explain()
                handle = self.engine.current()
            handle = handle.method(decoded.method)
            timeout = min(decoded.timeout or _PATIENCE, call.timeout or _PATIENCE)
            inputs, outputs = decoded.inputs, decoded.outputs
            if (
                handle.submit(inputs, outputs, ended.put, timeout, decoded.config, call.codec.explains)
                is None
            ):
                return False
            self.engine.dispatch()
            if (request := ended.get(timeout=_PATIENCE)).error:
                return False
            _encode(call, handle, decoded, request.result)
        except Exception:
            return False
        return True

    def _on_done(self, call: Call, loop_thread: int, request: Request) -> None:
        """From any thread. A request that ended inside `submit` needs no wake-up, unless it has a cache."""
        if call.steps.gi_running and get_ident() == loop_thread and self.config.cache is None:
            call.request = request
        else:
            self._deliver_soon(self._resume, call, request)

    def _encode_and_reply(
        self, call: Call, handle: VersionHandle, decoded: DecodedRequest, outputs: Tensors, began: float
    ) -> Steps:
        if decoded.is_slow_to_encode(outputs) or (call.codec.explains and decoded.records > _FEW_EXPLAINED):
            text, blobs = yield from self._run_in_thread(call, 0, _encode, call, handle, decoded, outputs)
        else:
            text, blobs = _encode(call, handle, decoded, outputs)
        if call.data is None:
            call.reply(text, blobs)
            self.stats.answered(1, monotonic() - began)

    def _infer_alone(self, call: Call, body: Any, began: float, is_retry: bool) -> None:
        if call.on_failure:
            call.on_failure = partial(call.on_failure, body=body)
        call.steps = self._infer(call, body, began, is_retry)
        self._resume(call)

    def _reply_alone(
        self, call: Call, handle: VersionHandle, decoded: DecodedRequest, outputs: Tensors, began: float
    ) -> None:
        call.steps = self._encode_and_reply(call, handle, decoded, outputs, began)
        self._resume(call)

    def _resume(self, call: Call, _finished: object = None) -> None:
        """Run the call's steps until they wait or end. An error becomes its reply."""
        try:
            next(call.steps, None)
        except Exception as error:
            self._fail(call, error)

    def _run_in_thread(
        self, call: Call, size: int, work: Callable[..., T], *arguments: Any
    ) -> Generator[None, None, T]:
        """`size` is the bytes that the work holds while it waits. It is dropped if the call ends first."""
        if size and self._undecoded_bytes and self._undecoded_bytes + size > MAX_QUEUED_BYTES:
            raise Overloaded("too many large requests wait to be decoded")
        self._undecoded_bytes += size
        self._thread_jobs += 1
        if (explains := call.codec.explains) not in self._threads:
            count, name = (1, "rowcall-explain") if explains else (2, "rowcall-codec")
            self._threads[explains] = ThreadPoolExecutor(count, name)
        future = self._threads[explains].submit(lambda: work(*arguments) if call.data is None else None)
        future.add_done_callback(partial(self._deliver_soon, self._resume, call))
        yield
        self._undecoded_bytes -= size
        self._thread_jobs -= 1
        while self._threads and not self._thread_jobs:  # an idle model holds no thread
            self._threads.popitem()[1].shutdown(wait=False)
        if call.data is not None:
            raise Cancelled
        return cast(T, future.result())

    def _fail(self, call: Call, error: BaseException) -> None:
        if isinstance(error, InvalidInput):
            self.engine.on_invalid_input()
        failure = self.stats.failed(error).origin
        if failure not in ("", self._last_failure):
            self._last_failure = failure  # a repeated failure is logged once
            log.error("%s failed with %s", self.name, failure)
        if call.on_failure:
            call.on_failure(call, error)
        call.fail(error)


def _time_left(timeout: float, began: float) -> float:
    if (left := timeout - (monotonic() - began)) <= 0:
        raise timed_out(timeout)
    return left


def _decode_and_check(call: Call, body: Any, handle: VersionHandle) -> DecodedRequest:
    """Checking may convert large arrays. When `submit` checks again, nothing is left to convert."""
    decoded = call.codec.decode(body, call.json_size, handle)
    decoded.inputs = handle.method(decoded.method).signature.check(decoded.inputs)
    return decoded


def _encode(call: Call, handle: VersionHandle, decoded: DecodedRequest, outputs: Tensors) -> Reply:
    if decoded.top:
        outputs = top_classes(outputs, decoded.top, handle.classes, handle.row_axis.of_output)
        decoded.top = None
    return call.codec.encode(handle, decoded, outputs)

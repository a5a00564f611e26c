"""One served model, and the path of a request through it. Every transport and API comes through here."""

import asyncio
import logging
import traceback
from collections.abc import Callable, Generator
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from rowcall.engine.serving_engine import MAX_QUEUED_BYTES, ServingEngine, VersionHandle
from rowcall.errors import ModelChanged, Overloaded
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.server.call import Call, Steps
from rowcall.server.coalescer import Coalescer
from rowcall.server.request_stats import RequestStats
from rowcall.tensors import Tensors
from rowcall.wire.codec import DecodedRequest

log = logging.getLogger("rowcall")

T = TypeVar("T")


class Endpoint:
    """Everything here runs on the event loop's thread.

    A request's steps are a generator, which yields when it has to wait and is continued by `_resume`. That
    reads like a coroutine, but needs no task and no future, which would cost more than a small request does.
    """

    def __init__(self, name: str, version: str, model: Model, config: ModelConfig) -> None:
        self.name, self.version, self.config = name, version, config
        self.engine = ServingEngine(name, version, model, config)
        self.stats = RequestStats()
        self._coalescer = Coalescer(self.engine, self.stats, self._infer_alone, self._reply_alone)
        self._undecoded_bytes = 0  # of the bodies that wait for another thread
        self._last_failure = ""

    def infer(self, call: Call, body: Any, linger: float = 0.0) -> None:
        """Answer the call, now or later. On the fast path it waits `linger` seconds for more requests."""
        if call.fingerprint or not self._coalescer.add(call, body, linger):
            call.steps = self._infer(call, body, monotonic())
            self._resume(call)

    def infer_compressed(self, call: Call, max_size: int, decompress: Callable[[], Any]) -> None:
        def steps() -> Steps:
            body = yield from self._run_in_thread(call, max_size, decompress)
            if call.data is None:
                self.infer(call, body)

        call.steps = steps()
        self._resume(call)

    def _infer(self, call: Call, body: Any, began: float) -> Steps:
        """The main path: decode, check, submit, encode."""
        done, request = partial(self._coalescer.deliver_soon, self._resume, call), None
        while request is None:  # it starts over if a swap retires the version before the request is queued
            handle = self.engine.current()
            if call.fingerprint is not None and call.fingerprint != handle.fingerprint:
                raise ModelChanged("the model has been replaced since its metadata was read")

            if size := call.codec.slow_size(body, call.json_size):
                decoded = yield from self._run_in_thread(call, size, _decode_and_check, call, body, handle)
            else:
                decoded = call.codec.decode(body, call.json_size, handle)
            if call.data is not None:  # it timed out, or the client left
                return

            # `submit` checks the inputs against the signature, and queues them.
            timeout = min(filter(None, (decoded.timeout, call.timeout)), default=None)
            self._coalescer.dispatch_soon()
            request = handle.submit(decoded.inputs, decoded.outputs, done, timeout, decoded.config)

        call.request, body = request, None  # the body may be large, and is no longer needed
        yield  # until the engine calls `done`

        if request.error is not None:
            self._fail(call, request.error)
        else:
            yield from self._encode_and_reply(call, handle, decoded, request.result, began)

    def _encode_and_reply(
        self, call: Call, handle: VersionHandle, decoded: DecodedRequest, outputs: Tensors, began: float
    ) -> Steps:
        if decoded.is_slow_to_encode(outputs):
            text, blobs = yield from self._run_in_thread(call, 0, call.codec.encode, handle, decoded, outputs)
        else:
            text, blobs = call.codec.encode(handle, decoded, outputs)
        if call.data is None:
            call.reply(text, blobs)
            self.stats.answered(1, monotonic() - began)

    def _infer_alone(self, call: Call, body: Any, began: float) -> None:
        call.steps = self._infer(call, body, began)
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
        """`size` is the number of bytes that the work holds while it waits for a thread."""
        if size and self._undecoded_bytes and self._undecoded_bytes + size > MAX_QUEUED_BYTES:
            raise Overloaded("too many large requests wait to be decoded")
        self._undecoded_bytes += size
        future = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
        future.add_done_callback(partial(self._resume, call))
        yield
        self._undecoded_bytes -= size
        return future.result()

    def _fail(self, call: Call, error: BaseException) -> None:
        if self.stats.failed(error) == "model":
            # The log says only where the error was raised, because its message may quote a caller's data.
            cause = error.__cause__ or error
            places = [
                f"{f.filename}:{f.lineno} in {f.name}" for f in traceback.extract_tb(cause.__traceback__)
            ]
            failure = f"{type(cause).__name__} at {', from '.join(reversed(places[-3:])) or 'its outputs'}"
            if failure != self._last_failure:  # a repeated failure is logged once
                self._last_failure = failure
                log.error("%s failed with %s", self.name, failure)
        call.fail(error)


def _decode_and_check(call: Call, body: Any, handle: VersionHandle) -> DecodedRequest:
    """Checking may convert large arrays. When `submit` checks again, nothing is left to convert."""
    decoded = call.codec.decode(body, call.json_size, handle)
    decoded.inputs = handle.signature.check(decoded.inputs)
    return decoded

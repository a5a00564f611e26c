"""One served version. Its description and its figures last, and its `Endpoint` comes and goes."""

import asyncio
import math
import threading
from collections.abc import Callable, Sized
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal

from rowcall.backends.copies import Copy
from rowcall.engine.serving_engine import MAX_QUEUED_BYTES, Counters, Stats, timed_out
from rowcall.errors import Overloaded, Unavailable
from rowcall.models.config import ModelConfig
from rowcall.models.description import Description
from rowcall.server.call import Call
from rowcall.server.endpoint import Endpoint
from rowcall.server.observers import Observer
from rowcall.server.repository.source import Source
from rowcall.server.repository.stamps import Stamp
from rowcall.server.request_stats import RequestStats
from rowcall.tensors.methods import DEFAULT
from rowcall.wire.oip.timeout import timeout_of

State = Literal["loaded", "loading", "not loaded", "unavailable"]

_CALL_BYTES = 1 << 16  # what a waiting call is taken to hold, besides a body whose size is known


class Slot:
    """A version is *untried* until it first loads. If a later load fails, it gets a `reason`."""

    def __init__(self, name: str, version: str, load: Callable[["Slot"], None]) -> None:
        self.name, self.version = name, version
        self.source: Source | None = None  # None if it is not to be loaded
        self.reason = ""
        self.skipped = False  # it lies in a served folder, but cannot be served
        self.endpoint: Endpoint | None = None
        self.description: Description | None = None  # of the model that it held last
        self.config = ModelConfig()
        self.stats, self.counters, self.observers = RequestStats(), Counters(), list[Observer]()
        self.used = 0.0  # when it was last called
        self.callers: dict[int, _Caller] = {}  # those that wait for its load

        # The loader keeps these. It holds the lock while it loads the version or evicts it.
        self.lock = threading.RLock()
        self.stamp: Stamp | None = None  # the state of its files just before the last load
        self.served: Stamp = {}  # the state of the files that its model came from
        self.copy: tuple[Source, Copy] | None = None  # of a remote model: its source, and its files here
        self.digest = ""  # of the served files, if the version may be part of a rollout
        self.is_listed = True  # whether its source is up and still has it
        self.retry_at, self.failures = math.inf, 0  # when it may load again with no change, after failures

        self._pins: dict[str, str | None] = {}
        self._load, self._loading, self._starting = load, Future[None](), threading.Lock()
        self._loading.set_result(None)
        self._waiting_bytes = 0

    def __str__(self) -> str:
        return f"{self.name}, version {self.version}"

    @property
    def available(self) -> bool:
        """Whether it may have a role: it has loaded at some time, or nothing is known against it."""
        return self.source is not None and (self.description is not None or not self.reason)

    @property
    def can_answer(self) -> bool:
        """It has a model in memory or in a local copy, or else nothing is known against its source."""
        return bool(self.endpoint or self.copy or (self.source and not self.reason))

    @property
    def state(self) -> State:
        if self.endpoint:
            return "loaded"
        if not self._loading.done():
            return "loading"
        return "not loaded" if self.can_answer else "unavailable"

    @property
    def ready(self) -> bool:
        endpoint = self.endpoint
        return endpoint.engine.ready if endpoint else self.can_answer

    @property
    def pins(self) -> dict[str, str | None]:
        """The fingerprint that remote callers know each method by."""
        if endpoint := self.endpoint:
            return {name: each.fingerprint for name, each in endpoint.engine.current().methods.items()}
        return self._pins

    @property
    def fingerprint(self) -> str | None:
        return self.pins.get(DEFAULT)

    @property
    def revision(self) -> int:
        """It changes with the model."""
        return hash((self.fingerprint, *(method.signature for method in self.describe().methods)))

    @property
    def waiting_rows(self) -> int:
        endpoint = self.endpoint
        return endpoint.engine.waiting_rows if endpoint else 0

    def engine_stats(self) -> Stats:
        endpoint = self.endpoint
        return endpoint.engine.stats() if endpoint else self.counters.snapshot()

    def describe(self) -> Description:
        if endpoint := self.endpoint:
            return endpoint.engine.current().describe()
        if self.description is None:
            raise Untried(self)
        return self.description

    def hold(self, endpoint: Endpoint | None) -> Endpoint | None:
        """Put this endpoint in, or none, and return the one before."""
        old = self.endpoint
        self.endpoint = endpoint or old
        if self.endpoint:
            self.description, self._pins, self.config = self.describe(), self.pins, self.endpoint.config
        self.endpoint = endpoint
        return old

    def load(self) -> Future[None]:
        """From any thread. All who ask meanwhile share one load, which fails with `Unavailable`."""

        def work(loading: Future[None]) -> None:
            try:
                self._load(self)
            except Exception as error:
                loading.set_exception(
                    Unavailable(f"model {self.name!r} is not ready: {self.reason or error}")
                )
            else:
                loading.set_result(None)

        with self._starting:
            if self._loading.done():
                self._loading = loading = Future[None]()
                loading.set_running_or_notify_cancel()  # so that no caller can cancel it
                threading.Thread(target=work, args=(loading,), name="rowcall-load", daemon=True).start()
            return self._loading

    def loaded(self) -> Endpoint:
        """Wait for it to be in memory. This is not for the event loop's thread."""
        self.used = monotonic()
        while (endpoint := self.endpoint) is None:
            self.load().result()
        return endpoint

    def infer(self, call: Call, body: Any) -> None:
        """Answer the call, now or later. On the event loop's thread."""
        self.used = monotonic()
        if endpoint := self.endpoint:
            endpoint.infer(call, body)
            return
        size = len(body) if isinstance(body, Sized) else call.codec.slow_size(body, call.json_size)
        if self.callers and self._waiting_bytes + size > MAX_QUEUED_BYTES:
            self.stats.failed(error := Overloaded("too many requests wait for the model to load"))
            raise error
        caller = _Caller(self, call, body, self.used, size + _CALL_BYTES)
        call.request = self.callers[id(call)] = caller
        self._waiting_bytes += caller.size
        if seconds := timeout_of(call.codec, body, call.json_size):
            caller.timer = asyncio.get_running_loop().call_later(seconds, caller.refuse, timed_out(seconds))
        if len(self.callers) == 1:
            asyncio.wrap_future(self.load()).add_done_callback(self._resume)

    def _resume(self, loading: asyncio.Future[None]) -> None:
        endpoint, error = self.endpoint, loading.exception()
        if self.callers and not (endpoint or error):  # it was evicted before these callers came
            asyncio.wrap_future(self.load()).add_done_callback(self._resume)
            return
        for caller in list(self.callers.values()):
            call = caller.call
            if endpoint:
                self._let_go(caller)
                endpoint.infer_after_wait(call, caller.body, caller.began)
            elif call.reroute and (other := call.reroute()) not in (None, self):
                self._let_go(caller)
                try:
                    other.infer(call, caller.body)
                except Overloaded as full:
                    call.fail(full)
            elif error:
                caller.refuse(error)

    def _let_go(self, caller: "_Caller") -> bool:
        caller.call.request = None
        if caller.timer:
            caller.timer.cancel()
        if waited := self.callers.pop(id(caller.call), None):
            self._waiting_bytes -= caller.size
        return waited is not None


@dataclass
class _Caller:
    slot: Slot
    call: Call
    body: Any
    began: float
    size: int
    timer: asyncio.TimerHandle | None = None

    def fail(self, error: BaseException) -> None:
        """It no longer waits. The transport calls this too, if the client leaves or its time is up."""
        if self.slot._let_go(self):
            self.slot.stats.failed(error)

    def refuse(self, error: BaseException) -> None:
        self.fail(error)
        self.call.fail(error)


class Untried(Exception):
    """Only a load can tell what was asked of this version. The transport has it loaded, and asks again."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot

    def retry(self, again: Callable[[], None], fail: Callable[[BaseException], None]) -> None:
        """If it fails its first load, another version may be the default by then."""
        was_available = self.slot.available

        def done(loading: asyncio.Future[None]) -> None:
            fail(error) if (error := loading.exception()) and not was_available else again()

        asyncio.wrap_future(self.slot.load()).add_done_callback(done)

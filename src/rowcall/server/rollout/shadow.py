"""Mirrors the default's answered requests to another version, on a thread of its own, with time to spare."""

import asyncio
import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from queue import Empty, SimpleQueue

import msgspec

from rowcall import host
from rowcall.engine.serving_engine import Request, ServingEngine, VersionHandle
from rowcall.errors import (
    EngineClosed,
    InvalidInput,
    Overloaded,
    RowcallError,
    Unavailable,
    UnsuitedOption,
    WrongInputs,
)
from rowcall.server.errors import Cancelled, origin_of
from rowcall.server.observers import Answered
from rowcall.server.rollout.policy import Figures
from rowcall.server.rollout.settings import PromotionRule
from rowcall.server.slot import Slot
from rowcall.tensors import Tensors, join_rows, misaligned, row_shapes, size_in_bytes, take_rows
from rowcall.tensors.methods import method_for

log = logging.getLogger("rowcall")

PAUSE = 0.05  # seconds over which the server's load is measured, before each turn
MAX_LOAD = 0.5  # of the event loop's thread, and of all the CPUs
MAX_WAITING = 4096  # answered requests, or joined groups of them
MAX_WAITING_BYTES = 32 << 20
PATIENCE = 60.0  # seconds, after which a mirrored request counts as failed

_TURN = 0.02  # seconds that a turn should take
_MAX_TURN_ROWS = 1024
# While callers come, a turn is followed by a rest. This thread's own work holds the GIL, and so delays the
# requests that come meanwhile: it must be rare enough to stay out of their 99th percentile.
_REST_FOR_PYTHON, _REST_FOR_MODEL, _LONGEST_REST = 200, 4, 5.0


class Shadow:
    """A caller pays only for `_observe`, which puts its answer in a bounded queue or counts it as skipped."""

    def __init__(
        self,
        default: Slot,
        slot: Slot,
        rule: PromotionRule,
        keeps_rows: Callable[[], bool],
        on_turn: Callable[["Shadow"], None],
    ) -> None:
        from rowcall.server.rollout.evidence import Evidence  # only a server with a shadow needs the metrics

        self._default, self._slot, self._on_turn = default, slot, on_turn
        self._evidence, self._cpus = Evidence(rule, keeps_rows), host.usable_cpus()
        self._fingerprints = set(default.pins.values())
        self._waiting = deque[tuple[Answered, int]]()  # each with its size
        self._opened = deque[Answered]()  # what is left of the one that was taken last, request by request
        self._bytes_in = self._bytes_out = self._skipped = self._observed = 0  # one thread writes each
        self._figures, self._turn_rows, self._rested_at = Figures(), 1, 0.0
        self._loop: asyncio.AbstractEventLoop
        self._engine: ServingEngine  # during a turn
        self._running, self._stopped = threading.Lock(), threading.Event()
        default.observers.append(self._observe)

    @property
    def figures(self) -> Figures:
        skipped = self._figures.skipped + self._skipped
        return msgspec.structs.replace(self._figures, against=self._default.version, skipped=skipped)

    @property
    def failure(self) -> str:
        return self._evidence.failure

    def stop(self) -> None:
        if not self._stopped.is_set():
            self._default.observers.remove(self._observe)
            self._stopped.set()

    def _observe(self, answered: Answered) -> None:
        """On the event loop's thread."""
        self._observed += 1
        if len(self._waiting) >= MAX_WAITING or self._bytes_in - self._bytes_out >= MAX_WAITING_BYTES:
            self._skipped += sum(answered.rows)
        elif answered.rows[0]:
            size = size_in_bytes(answered.inputs) + size_in_bytes(answered.outputs)
            self._bytes_in += size
            self._waiting.append((msgspec.structs.replace(answered, calls=()), size))
            if self._running.acquire(blocking=False):
                self._loop = asyncio.get_running_loop()
                threading.Thread(target=self._run, name="rowcall-shadow", daemon=True).start()

    def _run(self) -> None:
        """The thread lives only while rows wait."""
        while self._await_spare_time(self._rested_at):
            try:
                self._engine = self._slot.loaded().engine
            except Unavailable:
                self._stopped.wait(_LONGEST_REST)
                continue
            began, own = time.monotonic(), time.thread_time()
            rows = self._turn()
            del self._engine  # it may be evicted
            self._figures = self._evidence.figures()
            self._on_turn(self)
            seconds, own = time.monotonic() - began, time.thread_time() - own
            rest = min(_REST_FOR_PYTHON * own + _REST_FOR_MODEL * seconds, _LONGEST_REST)
            self._rested_at = time.monotonic() + rest
            self._turn_rows = min(math.ceil(rows * min(_TURN / seconds, 8)), _MAX_TURN_ROWS) or 1
            if not self._waiting and not self._opened:
                self._running.release()
                if not (self._waiting and self._running.acquire(blocking=False)):  # some came just now
                    return

    def _await_spare_time(self, rested_at: float) -> bool:
        """Returns False once the shadow is stopped. A rest ends early if no caller comes."""
        while not self._stopped.is_set():
            observed, began = self._observed, time.monotonic()
            used, looped = time.process_time(), self._loop_time()
            if self._stopped.wait(PAUSE):
                break
            looped, used, now = self._loop_time() - looped, time.process_time() - used, time.monotonic()
            spare = all(each < MAX_LOAD * (now - began) for each in (looped, used / self._cpus))
            queued = self._default.waiting_rows or self._slot.waiting_rows
            if spare and not queued and (now >= rested_at or observed == self._observed):
                return True
        return False

    def _loop_time(self) -> float:
        """The CPU time of the event loop's thread. It is NaN if the loop is held up, or has ended."""
        answer = SimpleQueue[float]()
        try:
            self._loop.call_soon_threadsafe(lambda: answer.put(time.thread_time()))
            return answer.get(timeout=1)
        except (Empty, RuntimeError):
            return math.nan

    def _turn(self) -> int:
        """Mirror the oldest requests, and return how many rows they had."""
        groups, rows = defaultdict[object, list[Answered]](list), 0
        while rows < self._turn_rows and (request := self._next_request()):
            kind = *request.inputs, row_shapes(request.inputs), *request.outputs, row_shapes(request.outputs)
            groups[*kind, request.config, request.handle.method_name].append(request)
            rows += request.rows[0]
        for number, requests in enumerate(groups.values()):
            try:
                if not number:  # one goes alone, to be timed
                    self._mirror(requests.pop(0), timed=True)
                if len(requests) < 2 or not self._mirror_joined(requests):
                    for request in requests:
                        self._mirror(request)
            except Cancelled:
                break
            except Exception as error:
                self._evidence.failed(len(requests) or 1, f"the comparison failed with {origin_of(error)}")
        return rows

    def _next_request(self) -> Answered | None:
        """A large one is cut where the shadow allows it, so that callers have the CPUs back within a turn."""
        while self._waiting and not self._opened:
            answered, size = self._waiting.popleft()
            self._bytes_out += size
            if answered.handle.fingerprint in self._fingerprints:  # not the model before a swap
                self._opened.extend(_split(answered, answered.rows))
        if not self._opened:
            return None
        request = self._opened.popleft()
        rest = request.rows[0] - self._turn_rows
        if rest > 0 and _is_in_rows(request) and self._handle_for(request).verdict.independent:
            request, later = _split(request, [self._turn_rows, rest], shares_time=True)
            self._opened.appendleft(later)
        return request

    def _mirror(self, answered: Answered, *, timed: bool = False) -> None:
        handle, ended, began = self._handle_for(answered), SimpleQueue[Request](), time.monotonic()
        try:
            request = handle.submit(answered.inputs, answered.outputs, ended.put, None, answered.config)
            if request is None:
                raise Unavailable("a swap has retired the version")
            if error := self._await(ended, answered.rows[0]).error:
                raise error
        except (Overloaded, Unavailable, EngineClosed):
            self._evidence.skipped(answered.rows[0])
        except (WrongInputs, UnsuitedOption) as error:  # these quote only the names of tensors
            self._evidence.failed(
                answered.rows[0], f"it refuses the inputs, or lacks one of the outputs: {error}"
            )
        except InvalidInput as error:
            self._evidence.failed(answered.rows[0], "it refuses the inputs", error)
        except RowcallError as error:
            self._evidence.failed(answered.rows[0], f"the model failed with {origin_of(error)}", error)
        else:
            if timed:
                self._evidence.timed(answered.seconds, time.monotonic() - began)
            self._compare(answered, handle, request.result)

    def _mirror_joined(self, requests: list[Answered]) -> bool:
        """Returns False if they must go one by one: either model is coupled, or something failed."""
        first, ended = requests[0], SimpleQueue[Request]()
        if first.config or not all(map(_is_in_rows, requests)):
            return False
        inputs, handle = join_rows([each.inputs for each in requests]), self._handle_for(first)
        if not handle.submit_joined(inputs, first.outputs, ended.put, None):
            return False
        if (request := self._await(ended, sum(each.rows[0] for each in requests))).error:
            return False
        outputs = join_rows([each.outputs for each in requests])
        self._compare(msgspec.structs.replace(first, inputs=inputs, outputs=outputs), handle, request.result)
        return True

    def _compare(self, answered: Answered, handle: VersionHandle, outputs: Tensors) -> None:
        self._evidence.add(
            answered.handle, handle, answered.inputs, answered.config, answered.outputs, outputs
        )

    def _await(self, ended: SimpleQueue[Request], rows: int) -> Request:
        """A version that hangs is sent nothing more, so it takes up one worker at most."""
        self._engine.dispatch()
        deadline = time.monotonic() + PATIENCE
        while not self._stopped.is_set():
            try:
                return ended.get(timeout=min(PATIENCE, 1))
            except Empty:
                if time.monotonic() >= deadline:
                    deadline = math.inf
                    self._evidence.failed(rows, f"it gave no answer within {PATIENCE:g} s")
                    self._figures = self._evidence.figures()
                    self._on_turn(self)
        raise Cancelled

    def _handle_for(self, answered: Answered) -> VersionHandle:
        """The method that the same request would have reached in this version."""
        handle, method = self._engine.current(), answered.handle.method_name
        if method in handle.choices or method not in handle.methods:
            method = method_for(handle.choices, answered.inputs)
        return handle.method(method)


def _is_in_rows(answered: Answered) -> bool:
    rows = answered.rows[0]
    return (
        answered.handle.row_axis.row_for_row
        and not misaligned(answered.inputs, rows)
        and not misaligned(answered.outputs, rows)
    )


def _split(answered: Answered, sizes: Sequence[int], *, shares_time: bool = False) -> Iterator[Answered]:
    """Parts with these numbers of rows. Requests that ran as one each took the whole time."""
    if len(sizes) == 1:
        yield answered
        return
    for start, stop in pairwise([0, *accumulate(sizes)]):
        inputs, outputs = (
            take_rows(side, slice(start, stop)) for side in (answered.inputs, answered.outputs)
        )
        seconds = answered.seconds * ((stop - start) / answered.rows[0] if shares_time else 1)
        yield msgspec.structs.replace(
            answered, inputs=inputs, outputs=outputs, rows=[stop - start], seconds=seconds
        )

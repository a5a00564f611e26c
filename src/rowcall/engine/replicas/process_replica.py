"""Replicas in worker processes, which are replaced when they die or hang."""

import logging
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic

from rowcall import host
from rowcall.engine.options import MAX_RUN
from rowcall.engine.replicas.child_process import TICK, ChildProcess
from rowcall.engine.replicas.code_snapshot import CodeSnapshot
from rowcall.engine.replicas.hang_detector import HangDetector, WorkerHung
from rowcall.engine.replicas.replica import Replica
from rowcall.engine.replicas.worker_error import WorkerDied
from rowcall.engine.request import Request
from rowcall.errors import EngineClosed, ModelError, RowcallError, Unavailable
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.pickling import pickled
from rowcall.tensors import Tensors, loose_row_count
from rowcall.tensors.methods import DEFAULT

log = logging.getLogger("rowcall")

_CLOSE_TIMEOUT = 2.0  # seconds for a worker to close its model and exit
_LOADING = 600.0  # seconds
_TRIES = 3  # failed starts in a row, after which requests no longer wait for the next
_LONGEST_PAUSE = 30.0


def in_processes(model: Model, config: ModelConfig, *, owned: bool) -> list[Replica]:
    """Start them all at once, and return when each has loaded the model."""
    payload = CodeSnapshot.take(), pickled(model, repr(model), "a worker process", loaded_by_name=owned)
    # Each process would hold its own copy of the weights on every GPU.
    count = config.workers or (1 if model.traits.on_gpu else host.usable_cpus())
    hangs = {method: HangDetector() for method in model.methods}  # their rows may cost more or less
    threads, max_run = max(1, host.usable_cpus() // count), config.max_run or MAX_RUN
    replicas: list[ProcessReplica] = []
    try:
        replicas.extend(ProcessReplica(model, payload, threads, hangs, max_run) for _ in range(count))
        for replica in replicas:
            replica.await_start()
    except BaseException:
        for replica in replicas:
            replica.abandon()
        raise
    return [*replicas]


class ProcessReplica(Replica):
    """One worker process. A supervisor thread starts it, waits for its end, and starts another.

    `model` is the parent's copy, which describes it and is never run.
    """

    def __init__(
        self, model: Model, payload: object, threads: int, hangs: Mapping[str, HangDetector], max_run: float
    ) -> None:
        self.model, self.up = model, False
        self._payload, self._threads, self._hangs, self._max_run = payload, threads, hangs, max_run
        self._changed = threading.Condition(threading.Lock())  # guards `up` and the next four
        self._child: ChildProcess | None = None
        self._closed = False
        self._failures = 0
        self._error: RowcallError | None = None  # of the last start that failed
        self._turn = threading.Lock()  # each method's pool has a thread for this process
        self._running: tuple[int, float, HangDetector] | None = None  # the rows, and since when
        self._hung: ChildProcess | None = None
        self._leave_by = 0.0
        self._retried_start = False  # the last process was killed as it loaded, and got a second try
        self._supervisor = threading.Thread(target=self._supervise, name="rowcall-supervisor", daemon=True)
        self._supervisor.start()

    @property
    def ready(self) -> bool:
        if (running := self._running) is None:
            return self.up
        rows, started, hangs = running
        return self.up and not (hangs.runs and hangs.overdue(rows, monotonic() - started))

    def await_start(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.up or self._error)
            if self._error:
                raise self._error

    def wait_until_free(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: self.up or self._closed or self._failures >= _TRIES, timeout
            )

    def run(
        self,
        inputs: Tensors,
        config: str = "",
        callers: Sequence[Request] = (),
        hang_factor: float = math.inf,
        method: str = DEFAULT,
    ) -> Tensors:
        for last in (False, True):
            with self._turn:
                child = self._await_child(callers)
                with suppress(WorkerDied):
                    return self._run_on(child, inputs, config, callers, hang_factor, method)
            child.ended.wait()
            # An operator or the kernel may have killed it, so these rows get a second try.
            if last or not child.was_signalled_to_end:
                break
        raise WorkerDied(f"the model's worker process {child.exit_reason}")

    def for_method(self, method: str) -> Replica:
        return self

    def begin_close(self) -> None:
        with self._changed:
            self._closed, self._leave_by = True, monotonic() + _CLOSE_TIMEOUT
            self._changed.notify_all()
            if self._child and self.up:
                self._child.begin_close()
            elif self._child:
                self._child.kill()

    def close(self) -> None:
        self._supervisor.join(self._leave_by - monotonic())
        self.abandon()

    def abandon(self) -> None:
        self.begin_close()
        if child := self._child:
            child.kill()
        self._supervisor.join(_CLOSE_TIMEOUT)  # bounded: a process inside a driver's call may not die at once
        self._payload = None

    def _await_child(self, callers: Sequence[Request]) -> ChildProcess:
        while not self.wait_until_free(TICK):
            if callers and not any(request.wanted for request in callers):
                raise WorkerHung("nobody waits for the answer any more")
        with self._changed:
            if self._closed:
                raise EngineClosed("the engine was closed before this request was answered")
            if self._failures >= _TRIES:
                raise Unavailable("a worker process ended, and cannot be replaced: ", self._error)
            assert self._child is not None
            return self._child

    def _run_on(
        self,
        child: ChildProcess,
        inputs: Tensors,
        config: str,
        callers: Sequence[Request],
        hang_factor: float,
        method: str,
    ) -> Tensors:
        rows, started, hangs = self._running = loose_row_count(inputs), monotonic(), self._hangs[method]

        def check() -> None:
            seconds = monotonic() - started
            allowance = hang_factor if all(request.wanted for request in callers) else 1
            if seconds > self._max_run or hangs.overdue(rows, seconds / allowance):
                self._hung = child
                log.warning("%r: replacing process %d, silent for %.1f s", self.model, child.pid, seconds)
                raise WorkerHung(f"the model hung: no answer within {self._max_run:g} s (max_run)")

        try:
            outputs: Tensors = child.ask((inputs, config, method), check)
        finally:
            self._running = None
            with self._changed:
                if child.killed and child is self._child:  # before its supervisor has noticed
                    self.up = False
        hangs.runs.append((rows, monotonic() - started))
        return outputs

    def _supervise(self) -> None:
        pause = 0.0
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._closed, pause):
                    return
            try:
                self._run_process()
                pause = 0.0
            except Exception as error:
                self._note_failed_start(error)
                pause = min(_LONGEST_PAUSE, 2 * pause + TICK)

    def _run_process(self) -> None:
        """One process from its start to its end. Raises if it never came up."""
        child, deadline = ChildProcess(self._threads), monotonic() + _LOADING

        def check() -> None:
            if self._closed or monotonic() > deadline:
                raise ModelError(f"a worker process did not load the model within {_LOADING:g} s")

        loaded = False
        try:
            self._child = child
            with suppress(WorkerDied):
                child.ask(self._payload, check)
                with self._changed:
                    self.up = loaded = not self._closed
                    self._failures = 0
                    self._changed.notify_all()
                if loaded:
                    child.wait()
        finally:
            with self._changed:
                self.up = False
            child.reap()
        # As in a run, one such death may not be the model's fault, and should not fail a swap.
        self._retried_start = not loaded and child.was_signalled_to_end and not self._retried_start
        if not loaded and not self._retried_start:
            raise ModelError(f"a worker process {child.exit_reason} as it loaded the model")
        if not self._closed and child is not self._hung:
            log.warning("%r: replacing process %d, which %s", self.model, child.pid, child.exit_reason)

    def _note_failed_start(self, error: Exception) -> None:
        if not isinstance(error, RowcallError):
            error = ModelError(f"cannot start a worker process: {error}")
        with self._changed:
            self._error = error
            self._failures += 1
            self._changed.notify_all()
        if self._failures == _TRIES:
            log.error("%r: %s. It will be tried again", self.model, self._error)

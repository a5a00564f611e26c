"""Replicas in worker processes, which are replaced when they die or hang."""

import logging
import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from rowcall import host
from rowcall.engine.options import MAX_RUN, Options
from rowcall.engine.replicas.child_process import TICK, Child
from rowcall.engine.replicas.hang_detector import Hung, Patience
from rowcall.engine.replicas.replica import Replica
from rowcall.engine.replicas.worker_error import Died
from rowcall.engine.request import Request
from rowcall.errors import EngineClosed, ModelError, RowcallError, Unavailable
from rowcall.models import Model
from rowcall.models.pickling import pickled
from rowcall.tensors import Tensors, loose_row_count

log = logging.getLogger("rowcall")

_FAREWELL = 2.0  # seconds for a worker to close its model and exit
_LOADING = 600.0  # seconds
_TRIES = 3  # failed starts in a row, after which requests no longer wait for the next
_LONGEST_PAUSE = 30.0


def in_processes(model: Model, options: Options, *, owned: bool) -> list[Replica]:
    """Start them all at once, and return when each has loaded the model."""
    payload = pickled(model, repr(model), "a worker process", untouched=owned or model._untouched)
    # Each process would hold its own copy of the weights on every GPU.
    count, patience = options.workers or (1 if model._on_gpu else host.usable_cpus()), Patience()
    threads, max_run = max(1, host.usable_cpus() // count), options.max_run or MAX_RUN
    replicas: list[ProcessReplica] = []
    try:
        replicas.extend(ProcessReplica(model, payload, threads, patience, max_run) for _ in range(count))
        for replica in replicas:
            replica.await_start()
    except BaseException:
        for replica in replicas:
            replica.abandon()
        raise
    return [*replicas]


class ProcessReplica(Replica):
    """A place for one process. Its keeper thread starts each, waits for its end, and starts the next.

    `model` is the parent's copy, which describes it and is never run.
    """

    def __init__(
        self, model: Model, payload: bytes, threads: int, patience: Patience, max_run: float
    ) -> None:
        self.model, self.up = model, False
        self._payload, self._threads, self._patience, self._max_run = payload, threads, patience, max_run
        self._changed = threading.Condition(threading.Lock())  # guards `up` and the next four
        self._child: Child | None = None
        self._closed = False
        self._failures = 0
        self._error: RowcallError | None = None  # of the last start that failed
        self._running: tuple[int, float] | None = None  # the rows, and since when
        self._hung: Child | None = None
        self._leave_by = 0.0
        self._excused = False  # the last process was killed as it loaded, and got a second try
        self._keeper = threading.Thread(target=self._keep, name="rowcall-keeper", daemon=True)
        self._keeper.start()

    @property
    def ready(self) -> bool:
        if (running := self._running) is None or not self._patience.runs:
            return self.up
        return self.up and not self._patience.overdue(running[0], monotonic() - running[1])

    def await_start(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.up or self._error)
            if self._error:
                raise self._error

    def comes_free(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: self.up or self._closed or self._failures >= _TRIES, timeout
            )

    def run(self, inputs: Tensors, callers: Sequence[Request] = (), stretch: float = math.inf) -> Tensors:
        for last in (False, True):
            child = self._await_child(callers)
            with suppress(Died):
                return self._run_on(child, inputs, callers, stretch)
            child.ended.wait()
            # An operator or the kernel may have picked it for no fault of these rows.
            if last or not child.was_signalled_to_end:
                break
        raise Died(f"the model's worker process {child.fate}")

    def dismiss(self) -> None:
        with self._changed:
            self._closed, self._leave_by = True, monotonic() + _FAREWELL
            self._changed.notify_all()
            if self._child and self.up:
                self._child.dismiss()
            elif self._child:
                self._child.kill()

    def close(self) -> None:
        self._keeper.join(self._leave_by - monotonic())
        self.abandon()

    def abandon(self) -> None:
        self.dismiss()
        if child := self._child:
            child.kill()
        self._keeper.join(_FAREWELL)  # bounded: a process inside a driver's call may not die at once
        self._payload = b""

    def _await_child(self, callers: Sequence[Request]) -> Child:
        while not self.comes_free(TICK):
            if callers and not any(request.wanted for request in callers):
                raise Hung("nobody waits for the answer any more")
        with self._changed:
            if self._closed:
                raise EngineClosed("the engine was closed before this request was answered")
            if self._failures >= _TRIES:
                raise Unavailable(f"a worker process ended, and cannot be replaced: {self._error}")
            assert self._child is not None
            return self._child

    def _run_on(self, child: Child, inputs: Tensors, callers: Sequence[Request], stretch: float) -> Tensors:
        rows, started = self._running = loose_row_count(inputs), monotonic()

        def look() -> None:
            seconds = monotonic() - started
            allowance = stretch if all(request.wanted for request in callers) else 1
            if seconds > self._max_run or self._patience.overdue(rows, seconds / allowance):
                self._hung = child
                log.warning("%r: replacing process %d, silent for %.1f s", self.model, child.pid, seconds)
                raise Hung(f"the model hung: no answer within {self._max_run:g} s (max_run)")

        try:
            outputs: Tensors = child.ask(inputs, look)
        finally:
            self._running = None
            with self._changed:
                if child.killed and child is self._child:  # before its keeper has noticed
                    self.up = False
        self._patience.runs.append((rows, monotonic() - started))
        return outputs

    def _keep(self) -> None:
        pause = 0.0
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._closed, pause):
                    return
            try:
                self._live()
                pause = 0.0
            except Exception as error:
                self._note_failed_start(error)
                pause = min(_LONGEST_PAUSE, 2 * pause + TICK)

    def _live(self) -> None:
        """One process from its start to its end. Raises if it never came up."""
        child, deadline = Child(self._threads), monotonic() + _LOADING

        def look() -> None:
            if self._closed or monotonic() > deadline:
                raise ModelError(f"a worker process did not load the model within {_LOADING:g} s")

        loaded = False
        try:
            self._child = child
            with suppress(Died):
                child.ask(self._payload, look)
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
        # As in a run, one such death may be none of the model's doing. It would otherwise cost a swap.
        self._excused = not loaded and child.was_signalled_to_end and not self._excused
        if not loaded and not self._excused:
            raise ModelError(f"a worker process {child.fate} as it loaded the model")
        if not self._closed and child is not self._hung:
            log.warning("%r: replacing process %d, which %s", self.model, child.pid, child.fate)

    def _note_failed_start(self, error: Exception) -> None:
        if not isinstance(error, RowcallError):
            error = ModelError(f"cannot start a worker process: {error}")
        with self._changed:
            self._error = error
            self._failures += 1
            self._changed.notify_all()
        if self._failures == _TRIES:
            log.error("%r: %s. It will be tried again", self.model, self._error)

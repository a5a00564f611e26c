"""Threads that take batches from a backlog: the `batched` and `sequential` modes."""

import math
import threading
from contextlib import nullcontext
from time import monotonic, sleep

from rowcall import host
from rowcall.engine.batching.backlog import Backlog
from rowcall.engine.options import Policy
from rowcall.engine.pools.pool import Pool
from rowcall.engine.replicas.replica import Replica
from rowcall.engine.request import Request
from rowcall.engine.version import Version
from rowcall.errors import Overloaded
from rowcall.models.config import ModelConfig
from rowcall.tensors import Tensors

# The share of a timeout that a forecast may take, since it leaves out transport and noise.
_TIMEOUT_SHARE = 0.7
_RESTART_PAUSE = 0.02  # seconds for which a worker whose process is down leaves the backlog to others
IDLE_SECONDS = 2.0  # after which a server's worker ends, since a server may hold hundreds of models


class WorkerPool(Pool):
    def __init__(self, version: Version, config: ModelConfig, *, policy: Policy) -> None:
        super().__init__(version)
        # A server keeps its batches short for the sake of other callers. A larger batch of any other model
        # would have to be checked, which only a job has enough rows to repay.
        is_cheap = version.independence.verdict.by_construction and not policy.on_event_loop
        bulk = policy.regroups_rows or is_cheap
        self._backlog = Backlog(config, on_gpu=version.model.traits.on_gpu, bulk=bulk, is_cheap=is_cheap)
        self._wake = threading.Condition(self._lock)
        self._running: dict[int, list[Request]] = {}
        self._running_cost, self._sheds_load = 0, policy.sheds_load
        self._workers = len(version.replicas)
        self._may_run_inline = version.predictable_time and config.mode == "batched" and not config.max_wait
        self._placed = host.on_a_free_cpu if version.predictable_time and self._workers > 1 else nullcontext
        self._inline_replica = version.replicas[0]
        self._inline: tuple[Request, ...] | None = None  # what runs on a caller's thread now
        self._stopped_waiting = False
        # Then every row takes as long as the last, and the model needs no copy of it.
        self._rows_are_alike = version.model.traits.trusted_io and all(
            spec.shape and None not in spec.shape[1:] for spec in version.signature.inputs
        )
        self._row_budget = 0.0  # seconds that a lone row may take in `run_row`, or 0 while that is shut
        self._linger = IDLE_SECONDS if policy.on_event_loop else None
        self._threads: set[threading.Thread] = set()
        self._unmanned, self._asleep = list(version.replicas), 0  # replicas with no thread; waiting threads
        self._last: threading.Thread | None = None  # the one that frees the version
        with self._lock:
            while self._unmanned and self._linger is None:
                self._call_worker()

    def offer(self, request: Request, timeout: float | None, *, accepted: bool = False) -> bool:
        request.withdraw = self._withdraw
        with self._lock:
            if self._retired:
                return False
            if timeout and self._sheds_load and not accepted:
                delay = self._backlog.delay(request, self._running_cost, self._workers)
                # Under overload, a queue served in order would spend its time on answers that come too late.
                if delay > _TIMEOUT_SHARE * timeout:
                    raise Overloaded(
                        f"about {delay:.2g} s of work waits, too much for a timeout of {timeout:.3g} s"
                    )
            if request.open:  # it may have timed out before it could be withdrawn
                self._backlog.add(request, monotonic(), accepted)
        return True

    @property
    def waiting_rows(self) -> int:
        return self._backlog.rows

    def run_inline(self, request: Request, budget: float) -> bool:
        sizer = self._backlog.sizer(request) if self._may_run_inline and request.group is not None else None
        if sizer is None or request.cost > sizer.limit or sizer.seconds(request.cost) > budget:
            return False
        if not self._enter_inline((request,)):
            return False
        try:
            self.version.run([request], self._inline_replica, sizer)
        finally:
            self._leave_inline()
        if request.rows == 1 and self._rows_are_alike:
            is_short = request.error is None and sizer.seconds(request.cost) <= budget
            self._row_budget = budget if is_short else 0.0
        return True

    def run_row(self, inputs: object, counted: bool = True) -> Tensors | None:
        if not self._row_budget:
            return None
        version = self.version
        checked = version.signature.check(inputs)
        if set(map(len, checked.values())) != {1}:
            self._row_budget = 0.0  # so that a run of larger requests is not checked twice
            return None
        began = monotonic()
        if not self._enter_inline(()):
            return None
        try:
            if counted:
                version.counters.accepted(1)
            outputs = self._inline_replica.run(checked)
            version.independence.check_outputs(checked, outputs, "")
        finally:
            self._leave_inline()
            # This clock also counts the wait for the GIL. So `run_inline` times the next row, and decides.
            if (seconds := monotonic() - began) > self._row_budget:
                self._row_budget = 0.0
        version.counters.computed(1, seconds)
        return outputs

    def _enter_inline(self, requests: tuple[Request, ...]) -> bool:
        """The gate for every run on a caller's thread. It never waits for the model.

        Only one run is inline at a time, so the requests that come meanwhile are still merged. None is while
        a worker runs, since that worker's answers would wait for the event loop.
        """
        with self._lock:
            if self._inline is not None or self._running or self._backlog.groups or self._retired:
                return False
            if (model_lock := self._inline_replica.lock) and not model_lock.acquire(blocking=False):
                return False
            self._inline = requests
        return True

    def _leave_inline(self) -> None:
        if model_lock := self._inline_replica.lock:
            model_lock.release()
        with self._lock:
            self._inline = None
            if self._retired:
                self._wake.notify_all()

    def dispatch(self) -> None:
        if self._backlog.groups:
            with self._lock:
                if self._backlog.groups:
                    self._call_worker()

    def stop_waiting(self) -> None:
        with self._lock:
            self._stopped_waiting = True
            self._wake.notify_all()

    def is_worker_thread(self) -> bool:
        return (thread := threading.current_thread()) in self._threads or thread is self._last

    def retire(self) -> None:
        with self._lock:
            if not self._retired and not self._threads:
                self._call_worker()
            self._retired = self._stopped_waiting = True
            self._wake.notify_all()

    def unfinished(self) -> list[Request]:
        with self._lock:
            running = (request for batch in self._running.values() for request in batch)
            return [*self._backlog.requests(), *running, *(self._inline or ())]

    def _call_worker(self) -> None:
        """Under the lock."""
        if self._asleep:
            self._wake.notify()
        elif self._unmanned:
            replica = self._unmanned.pop(0)
            thread = threading.Thread(target=self._work, args=(replica,), name="rowcall-worker", daemon=True)
            thread.start()
            self._threads.add(thread)

    def _work(self, replica: Replica) -> None:
        while self._work_once(replica):
            if not replica.up:
                sleep(_RESTART_PAUSE)
        if self._last is threading.current_thread():
            self._free()

    def _leave(self, replica: Replica) -> None:
        """Under the lock."""
        self._threads.remove(thread := threading.current_thread())
        self._unmanned.append(replica)
        if self._retired:
            self._last = None if self._threads else thread
            self._wake.notify_all()

    def _work_once(self, replica: Replica) -> bool:
        with self._lock:
            is_idle = False
            while (
                group := self._backlog.next_group(math.inf if self._stopped_waiting else monotonic())
            ) is None:
                due = self._backlog.next_due()
                is_drained = not self._running and self._inline is None
                if is_drained if self._retired else is_idle and due is None:
                    self._leave(replica)
                    return False
                self._asleep += 1
                is_idle = not self._wake.wait(self._linger if due is None else due - monotonic()) and not due
                self._asleep -= 1
            if not replica.up and any(other.up for other in self.version.replicas):
                self._call_worker()
                return True
            batch = self._backlog.take(group, self._workers, self._running_cost)
            self._running[id(batch)] = batch
            cost = sum([request.cost for request in batch])
            self._running_cost += cost
            if self._backlog.groups:
                self._call_worker()
        began = monotonic()
        if group.key is not None:
            with self._placed():
                self.version.run(batch, replica, group.sizer)
        elif not self._probe_first(batch[0], replica):
            self.version.run(batch, replica)
        with self._lock:
            del self._running[id(batch)]
            self._running_cost -= cost
            if len(batch) > 1:
                self._backlog.answered(group, cost, monotonic() - began, monotonic())
        return True

    def _probe_first(self, request: Request, replica: Replica) -> bool:
        """Prepare a lone request. Returns True if it ended, or was queued again to be merged or split."""
        if not self.version.prepare(request, replica):
            return True
        group = self.version.group_of(request)
        if group is None:
            return False
        with self._lock:
            if request.open:
                request.group = group
                self._backlog.add(request, request.queued_at, force=True)
        return True

    def _withdraw(self, request: Request) -> None:
        with self._lock:
            self._backlog.remove(request)

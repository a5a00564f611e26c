"""One loaded model: it checks requests, and answers batches of them on its replicas."""

import itertools
import logging
import math
import secrets
import time
from functools import partial

import numpy as np

from rowcall import host
from rowcall.checks.monitor import IndependenceMonitor
from rowcall.checks.neighbours import Run
from rowcall.engine.batching.batch_sizer import TARGET_SECONDS, BatchSizer, most_rows
from rowcall.engine.batching.bisect_failures import bisect_failure, fail
from rowcall.engine.batching.oom_limits import OomLimits
from rowcall.engine.options import MAX_QUEUED_ROWS
from rowcall.engine.replicas.hang_detector import WorkerHung
from rowcall.engine.replicas.replica import Replica, replicate
from rowcall.engine.request import Done, Request
from rowcall.engine.stats import Counters
from rowcall.errors import InvalidInput, ModelError, Option, RowcallError
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.replaceable import upstream_of
from rowcall.models.row_axis import RowAxis
from rowcall.models.verdict import Verdict
from rowcall.tensors import (
    Rows,
    Tensors,
    join_rows,
    listed,
    loose_row_count,
    row_count,
    row_shapes,
    take_rows,
)
from rowcall.tensors.categorical import plain
from rowcall.tensors.explanations import Explanations, unexplained
from rowcall.tensors.json_values import copied
from rowcall.tensors.methods import DEFAULT, EXPLAIN, choices_among

log = logging.getLogger("rowcall")

_CHEAP_ROW = 0.001  # seconds
_LARGEST_SAMPLE = 64 << 20  # bytes


class Version:
    """A request is bound to one version from its check to its answer, which makes a swap all or nothing.

    It answers the default method. Each of the `others` is a version that borrows its `owner`'s replicas.
    """

    def __init__(
        self,
        model: Model,
        config: ModelConfig,
        counters: Counters,
        *,
        owned: bool,
        owner: "Version | None" = None,
        method: str = DEFAULT,
        takes_categorical: bool = False,
    ) -> None:
        self.model, self.method = model, method
        self.signature = model.signature
        self.explanations = None
        if method == EXPLAIN:
            self.explanations = Explanations(unexplained(model.signature), model.classes, model.traits.scale)
        self.choices = choices_among(model.signatures)
        self.independence = IndependenceMonitor(model, config, counters.revoked)
        self._row_axis = RowAxis(self.signature, self.independence.verdict)
        self.upstream = upstream_of(model)
        self.predictable_time = model.traits.predictable_time and not config.processes
        self.all_outputs = self.signature.select(None)
        self.sample: Tensors | None = None  # a small request that was answered, to try the next version on
        self.earlier_sample: Tensors | None = None  # the same from an earlier version
        self.cheap_rows = False  # whether the last batch's rows cost less to compute than to handle
        #: Tells a remote caller that this is still the same model. A proxy's could be out of date.
        self.pin = None if self.upstream else model.fingerprint or secrets.token_hex(16)
        self.counters = counters
        self._owned = owned
        self._seconds, self._rows = 0.0, 0  # rough totals, which take no lock
        self._batched = config.mode == "batched"
        self._may_join = not config.processes  # a hung worker process is traced to one request of its batch
        self._oom_limits = OomLimits()
        texts = [s for s in self.signature.inputs if (s.is_string or s.is_json) and not s.column.is_category]
        by_text = not config.max_batch and any(spec.dtype.kind == "U" for spec in texts)
        self._documents = frozenset(spec.name for spec in texts if by_text)
        self.has_categories = any(spec.column.is_category for spec in self.signature.inputs)
        # CPU time leaves out the wait for the GIL, which would make a short run look long.
        self._clock = time.thread_time if self.predictable_time else time.perf_counter
        self._owner, self._drained = owner, itertools.count(1)
        self._method_of_replicas = method if owner else DEFAULT  # `explain` has replicas of its own
        self.replicas: list[Replica]
        if owner and (config.processes or not model.thread_safe):
            self.replicas = [replica.for_method(method) for replica in owner.replicas]
        elif config.processes:
            from rowcall.engine.replicas.process_replica import in_processes  # it imports only on Linux

            self.replicas = in_processes(model, config, owned=owned)
        else:
            # The cache and the checks of independence read outputs, and need them plain.
            unread = config.cache is None and self.independence.verdict.by_construction
            self.replicas = replicate(model, config.workers, for_job=takes_categorical and unread)
        self.others: dict[str, Version] = {
            name: Version(other, config, counters, owned=False, owner=self, method=name)
            for name, other in model.methods.items()
            if name != DEFAULT
        }

    @property
    def row_axis(self) -> RowAxis:
        """By the verdict as it is now."""
        if self._row_axis.verdict is not self.independence.verdict:
            self._row_axis = RowAxis(self.signature, self.independence.verdict)
        return self._row_axis

    def measure(self, inputs: Tensors) -> Rows:
        """For inputs that passed the signature's check."""
        if self.independence.coupled:  # its inputs need not agree on axis 0
            return Rows.measure(inputs, loose_row_count(inputs))
        return Rows.measure(inputs, _counted(inputs), self._documents)

    def request(self, checked: Rows, outputs: tuple[str, ...], done: Done, config: str = "") -> Request:
        request = Request(checked, None, outputs, done, config)
        request.needs_probe = self.independence.needs_probe(checked.tensors)
        request.group = None if request.needs_probe else self.group_of(request)
        return request

    def group_of(self, request: Request) -> tuple[object, ...] | None:
        """Requests of one group may share a batch. None means that it runs alone and whole."""
        if self._batched and self.independence.independent and request.rows:
            return *row_shapes(request.inputs), request.config
        return None

    def answer_if_empty(self, request: Request) -> bool:
        """Answer zero rows without the model, where the signature gives the outputs' whole shapes."""
        specs = [spec for spec in self.signature.outputs if spec.name in request.outputs]
        shapes = [(0, *spec.shape[1:]) for spec in specs if spec.shape]
        if self.independence.coupled or len(shapes) < len(specs) or any(None in shape for shape in shapes):
            return False
        empty = {
            spec.name: np.empty([n or 0 for n in shape], object if spec.is_string else spec.dtype)
            for spec, shape in zip(specs, shapes, strict=True)
        }
        request.finish({name: empty[name] for name in request.outputs})
        return True

    @property
    def row_seconds(self) -> float:
        return self._seconds / self._rows if self._rows else math.inf

    def prepare(self, request: Request, replica: Replica, *, ask_upstream: bool = True) -> bool:
        """Do the checks that come before a request's run. Returns whether it must still run."""
        try:
            if request.check_only and ask_upstream and self.upstream:
                self.upstream.check_unchanged()
            run, monitor = partial(self._call, replica, [request], math.inf), self.independence
            if request.cached is not None:
                monitor.audit_hit(run, request.inputs, request.cached)
            # Another request may have settled it while this one waited.
            elif request.needs_probe and monitor.needs_probe(request.inputs):
                monitor.probe(run, request.inputs, request.config)
            if request.check_only and monitor.is_new_request(request.inputs, request.rows):
                self._check_request(run, request.checked)
        except BaseException as error:
            fail([request], error)
        if request.check_only:
            request.finish({})
        return request.open

    def verdict_for(self, checked: Rows, *, as_request: bool) -> Verdict:
        """The verdict, after probing these inputs on this thread if they need that.

        `as_request` also checks them as a request that is about to be split.
        """
        request = self.request(checked, self.all_outputs, lambda _: None)
        request.check_only = as_request
        self.prepare(request, self.replicas[0], ask_upstream=False)
        return self.independence.verdict

    def run(self, batch: list[Request], replica: Replica, sizer: BatchSizer | None = None) -> None:
        """End every request of the batch, whatever happens."""
        try:
            self._answer(batch, replica, sizer)
        except BaseException as error:
            fail(batch, error)

    def keep_sample(self, request: Request) -> None:
        """Remember an answered request, or its first row."""
        if request.rows and (self.independence.independent or request.size < _LARGEST_SAMPLE):
            inputs = take_rows(request.inputs, slice(1)) if self.independence.independent else request.inputs
            self.sample = {name: np.array(array) for name, array in inputs.items()}

    def share_models(self) -> list[Model]:
        """The caller may swap a graph back in later, so it is no longer closed here, only collected."""
        self._owned = self._owned and not self.model.traits.trusted_io
        return [replica.model for replica in self.replicas]

    def take_over(self, serving: "Version") -> None:
        """Before a swap: each method is tried on the rows that it answered last, or keeps them for later."""
        sample = serving.sample or serving.earlier_sample
        if self.model.traits.not_warmed:
            self._warm_up(sample or serving.model.traits.example or {})
        elif self.signature.inputs == serving.signature.inputs:
            self.earlier_sample = sample
        for method in self.others.keys() & serving.others.keys():
            self.others[method].take_over(serving.others[method])

    def hand_over(self, successor: "Version") -> None:
        """A model that is swapped in for itself must not be closed under its successor."""
        if successor.model is self.model:
            successor._owned, self._owned = self._owned, False

    def free(self) -> None:
        """Close the copies made here, and the model unless the caller handed it over loaded."""
        if self._owner:
            owner, self._owner = self._owner, None
            owner.free()
            return
        if next(self._drained) <= len(self.others):  # another method still has requests
            return
        for replica in self.replicas:
            replica.begin_close()
        for replica in self.replicas:
            replica.close()
        models = {id(replica.model): replica.model for replica in self.replicas}
        ours = [model for model in models.values() if self._owned or model is not self.model]
        for model in ours:
            try:
                model.close()
            except Exception as error:
                log.warning("%r failed to close: %s", model, error)
        if ours:  # it takes milliseconds, which a short job with the caller's own model would notice
            host.release_memory()

    def _warm_up(self, sample: Tensors) -> None:
        """Try a model that ran no made-up row on inputs that the current one runs. A failure is its fault."""
        names, example = [spec.name for spec in self.signature.inputs], Option("example")
        if len(sample) == len(names) and sample.keys() != set(names):  # the inputs were renamed
            sample = dict(zip(names, sample.values(), strict=True))
        try:
            checked = self.signature.check(sample)
        except InvalidInput:
            log.warning("%r has run no row yet. To try it before a swap, give %s.", self.model, example)
            return
        try:
            self.replicas[0].run(checked, method=self._method_of_replicas)
        except RowcallError as error:  # its message may quote a caller's values, and this one is logged
            problem = f"{self.model!r} fails on rows that the current model answered"
            raise ModelError(problem, ". If it is meant to refuse them, load it with ", example) from error
        self.sample = checked

    def _check_request(self, run: Run, request: Rows) -> None:
        most = most_rows(request.size // request.count, on_gpu=self.model.traits.on_gpu)
        self.independence.check_request(run, request, most, TARGET_SECONDS)

    def _answer(
        self, batch: list[Request], replica: Replica, sizer: BatchSizer | None, hang_factor: float = math.inf
    ) -> None:
        first, monitor = batch[0], self.independence
        mixed = len(batch) > 1 or first.regrouped  # the answers are right only if the rows are independent
        if len(batch) == 1:
            inputs, rows, cost = first.inputs, first.rows, first.cost
        else:
            parts, own_join = [request.inputs for request in batch], self.model.traits.join_rows
            inputs = own_join(list(map(plain, parts))) if own_join else join_rows(parts)
            rows, hang_factor = row_count(inputs), 1
            cost = sum([request.cost for request in batch]) if self._documents else rows
        run, first.batch = partial(self._call, replica, batch, hang_factor), (rows, time.monotonic())
        try:
            for whole in [r.whole for r in batch if r.whole and not r.start] if mixed else ():
                if monitor.is_new_request(whole.inputs, whole.rows):
                    self._check_request(run, whole.checked)
            if monitor.independent:
                compute = partial(self._compute, run, sizer, cost / max(rows, 1), mixed)
                # The sizer counts text by its cost, and a limit on memory counts rows.
                outputs = self._oom_limits.run(compute, inputs, rows, sizer if cost == rows else None)
            elif not mixed:
                outputs = self._compute(run, None, 1, False, inputs, rows)
        except RowcallError as error:
            if len(batch) == 1 and hang_factor < math.inf and isinstance(error, WorkerHung):
                raise  # it is tried again later, with no limit
            if monitor.independent or not mixed:
                bisect_failure(batch, error, lambda some, factor: self._answer(some, replica, None, factor))
                return
        if mixed and not monitor.independent:
            self.cheap_rows = False
            self._answer_each_whole(batch, replica)
            return
        if self.sample is None:
            self.keep_sample(first)
        if len(batch) == 1:
            first.finish({name: outputs[name] for name in first.outputs})
            return
        start = 0
        for request in batch:
            stop, request.batch = start + request.rows, first.batch
            request.finish({name: copied(outputs[name][start:stop]) for name in request.outputs})
            start = stop

    def _answer_each_whole(self, batch: list[Request], replica: Replica) -> None:
        """The model has turned out to be coupled, so whatever was merged or split is thrown away."""
        for request in batch:
            if request.whole is not None:
                request = request.whole
                if not request.claim():
                    continue
                if request.withdraw is not None:
                    request.withdraw(request)  # its other parts
            if request.regrouped:
                request.fail(self.independence.error())
            elif request.open:
                self.run([request], replica)

    def _compute(
        self, run: Run, sizer: BatchSizer | None, row_cost: float, mixed: bool, inputs: Tensors, rows: int
    ) -> Tensors:
        started = self._clock()
        outputs = run(inputs)
        seconds = self._clock() - started
        self._seconds, self._rows = self._seconds + seconds, self._rows + rows
        if sizer is not None:
            sizer.record(round(rows * row_cost), seconds)
            self.cheap_rows = self._may_join and seconds < _CHEAP_ROW * rows
        self.counters.computed(rows, seconds)
        if mixed:
            self.independence.after_run(run, inputs, outputs, rows, seconds)
        return outputs

    def _call(self, replica: Replica, callers: list[Request], hang_factor: float, inputs: Tensors) -> Tensors:
        outputs = replica.run(inputs, callers[0].config, callers, hang_factor, self._method_of_replicas)
        self.independence.check_outputs(inputs, outputs, callers[0].config)
        return outputs


def _counted(inputs: Tensors) -> int:
    try:
        rows = row_count(inputs)
    except InvalidInput as error:
        hint = ". If axis 0 does not count rows in each, load the model with "
        raise InvalidInput(error, hint, Option("independence", "coupled")) from None
    if rows > MAX_QUEUED_ROWS and not any(array.size for array in inputs.values()):
        raise InvalidInput(f"{listed(inputs)}: expected values in {rows:,} rows, got none")
    return rows

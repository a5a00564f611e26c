"""One loaded model: it checks requests, and answers batches of them on its replicas."""

import logging
import math
import secrets
import time
from contextlib import suppress
from functools import partial

import numpy as np

from rowcall import host
from rowcall.engine.batching.batch_sizer import Pace
from rowcall.engine.batching.bisect_failures import fail, find_culprit
from rowcall.engine.batching.oom_limits import Ceilings
from rowcall.engine.options import MAX_QUEUED_ROWS, Options
from rowcall.engine.replicas.hang_detector import Hung
from rowcall.engine.replicas.replica import Replica, replicate
from rowcall.engine.request import Done, Request
from rowcall.engine.stats import Counters
from rowcall.errors import InvalidInput, ModelError, RowcallError
from rowcall.models import Model, Verdict
from rowcall.models.model import misaligned, row_kind
from rowcall.models.probe.experiment import verdict_of
from rowcall.models.probe.real_rows import RealRows
from rowcall.tensors import Tensors, join_rows, listed, loose_row_count, row_count

log = logging.getLogger("rowcall")

_CHEAP_ROW = 0.001  # seconds


class Version:
    """A request is bound to one version from its check to its answer, which makes a swap all or nothing."""

    verdict: Verdict
    undecided: bool
    _coupled: bool
    _splits: bool

    def __init__(self, model: Model, options: Options, counters: Counters, *, owned: bool) -> None:
        self.model = model
        self.signature = model.signature
        self.steady = model._steady and not options.processes
        self.all_outputs = self.signature.select(None)
        self.sample: Tensors | None = None  # a small request that was answered, to try a successor on
        self.cheap_rows = False  # whether rows of the last batch cost little beside their handling
        #: What tells a remote caller that this is still the same model. A proxy's own may be out of date.
        self.pin = None if model._moves else model.fingerprint or secrets.token_hex(16)
        self._owned = owned
        self.counters = counters
        self._caching = options.cache is not None
        self._seconds, self._rows = 0.0, 0  # rough totals, which take no lock
        self._batched = options.mode == "batched"
        self._real_rows, self._ceilings = RealRows(), Ceilings()
        # CPU time leaves out the wait for the GIL, which would make a short run look long.
        self._clock = time.thread_time if self.steady else time.perf_counter
        self._adopt(verdict_of(model))
        if options.processes:
            from rowcall.engine.replicas.process_replica import in_processes  # it imports only on Linux

            self.replicas = in_processes(model, options, owned=owned)
        else:
            self.replicas = replicate(model, options.workers)

    def request(self, inputs: Tensors, outputs: tuple[str, ...], done: Done) -> Request:
        """A request for inputs that passed the signature's check."""
        if self._coupled:  # its inputs need not agree on axis 0
            return Request(inputs, loose_row_count(inputs), None, outputs, done)
        try:
            rows = row_count(inputs)
        except InvalidInput as error:
            raise InvalidInput(
                f"{error}. If axis 0 does not count rows in each, load the model with independence='coupled'"
            ) from None
        request = Request(inputs, rows, self.group_of(inputs, rows), outputs, done)
        if rows > MAX_QUEUED_ROWS and not any(array.size for array in inputs.values()):
            raise InvalidInput(f"{listed(inputs)}: expected values in {rows:,} rows, got none")
        if self._real_rows.narrow and self._real_rows.surprises(inputs):
            request.group, request.instructive = None, True
        return request

    def group_of(self, inputs: Tensors, rows: int) -> tuple[object, ...] | None:
        return row_kind(inputs) if self._merges and rows else None

    def answer_if_empty(self, request: Request) -> bool:
        """Answer zero rows without the model, where the signature gives the outputs' whole shapes."""
        specs = [spec for spec in self.signature.outputs if spec.name in request.outputs]
        shapes = [(0, *spec.shape[1:]) for spec in specs if spec.shape]
        if self._coupled or len(shapes) < len(specs) or any(None in shape for shape in shapes):
            return False
        empty = {
            spec.name: np.empty([n or 0 for n in shape], object if spec.is_string else spec.dtype)
            for spec, shape in zip(specs, shapes, strict=True)
        }
        request.finish({name: empty[name] for name in request.outputs})
        return True

    @property
    def cacheable(self) -> bool:
        """Whether the same input is known to get the same answer."""
        vouched = self.model._pure or self.verdict == "independent" or self._real_rows.repeatable
        return vouched and not self.verdict.random

    @property
    def unproven(self) -> bool:
        """Whether something that matters has yet to be learned from real rows."""
        return self.undecided or (self._caching and not self.cacheable and not self.verdict.random)

    @property
    def row_seconds(self) -> float:
        return self._seconds / self._rows if self._rows else math.inf

    def prepare(self, request: Request, replica: Replica) -> bool:
        """Learn what a request can teach. Returns whether it must still run: one for no output need not."""
        try:
            if not request.outputs:  # the cache asks, and must not answer for a model that has been replaced
                self.model._confirm()
            if self.unproven or request.instructive:
                self._examine(request, replica)
        except BaseException as error:
            fail([request], error)
        if not request.outputs:
            request.finish({})
        return request.open

    def _examine(self, request: Request, replica: Replica) -> None:
        run, inputs = partial(self._call, replica, [request], math.inf), request.inputs
        if self._coupled:
            with suppress(InvalidInput, ModelError):  # the request meets the same failure when it runs
                self.verdict = self._real_rows.repeat(run, inputs) or self.verdict
        elif (verdict := self._real_rows.examine(run, inputs)) != "auto" and not self._coupled:
            self._adopt(verdict)
            with suppress(AttributeError):  # a property of the user's
                self.model.independence = verdict

    def run(self, batch: list[Request], replica: Replica, pace: Pace | None = None) -> None:
        """End every request of the batch, whatever happens."""
        try:
            self._answer(batch, replica, pace)
        except BaseException as error:
            fail(batch, error)

    def lend_models(self) -> list[Model]:
        """Whoever holds a graph may swap it back in later, so it is now freed with its last reference."""
        self._owned = self._owned and not self.model._pure
        return [replica.model for replica in self.replicas]

    def hand_over(self, successor: "Version") -> None:
        """A model that is swapped in for itself must not be closed under its successor."""
        if successor.model is self.model:
            successor._owned, self._owned = self._owned, False

    def free(self) -> None:
        """Close the copies made here, and the model unless the caller handed it over loaded."""
        for replica in self.replicas:
            replica.dismiss()
        for replica in self.replicas:
            replica.close()
        models = {id(replica.model): replica.model for replica in self.replicas}
        for model in models.values():
            if self._owned or model is not self.model:
                try:
                    model.close()
                except Exception as error:
                    log.warning("%r failed to close: %s", model, error)
        host.release_memory()

    def _answer(
        self, batch: list[Request], replica: Replica, pace: Pace | None, stretch: float = math.inf
    ) -> None:
        first = batch[0]
        if len(batch) == 1:
            inputs, rows = first.inputs, first.rows
        else:
            inputs, stretch = (self.model._join or join_rows)([request.inputs for request in batch]), 1
            rows = row_count(inputs)
        compute = partial(self._compute, replica, batch, stretch, pace)
        try:
            outputs = (
                self._ceilings.run(compute, inputs, rows, pace) if self._splits else compute(inputs, rows)
            )
        except RowcallError as error:
            if len(batch) == 1 and stretch < math.inf and isinstance(error, Hung):
                raise  # it has yet to be given its full time
            find_culprit(batch, error, lambda some, stretch: self._answer(some, replica, None, stretch))
            return
        if self.sample is None and 0 < first.rows <= 64:
            self.sample = {name: array.copy() for name, array in first.inputs.items()}
        if len(batch) == 1:
            first.finish({name: outputs[name] for name in first.outputs})
            return
        start = 0
        for request in batch:
            stop = start + request.rows
            request.finish({name: outputs[name][start:stop].copy() for name in request.outputs})
            start = stop

    def _compute(
        self,
        replica: Replica,
        batch: list[Request],
        stretch: float,
        pace: Pace | None,
        inputs: Tensors,
        rows: int,
    ) -> Tensors:
        started = self._clock()
        outputs = self._call(replica, batch, stretch, inputs)
        seconds = self._clock() - started
        self._seconds, self._rows = self._seconds + seconds, self._rows + rows
        if pace is not None:
            pace.record(rows, seconds)
            self.cheap_rows = self.steady and seconds < _CHEAP_ROW * rows
        self.counters.computed(rows, seconds)
        return outputs

    def _call(self, replica: Replica, callers: list[Request], stretch: float, inputs: Tensors) -> Tensors:
        outputs = replica.run(inputs, callers, stretch)
        # A graph's free axis need not count rows, so there the probe decides. In a signature that someone
        # wrote or that an example showed, it does.
        if not self.verdict.row_for_row or (self.model._pure and (self.undecided or self._coupled)):
            return outputs
        counts = set(map(len, inputs.values()))
        if len(counts) == 1 and (problem := misaligned(outputs, counts.pop())):
            raise ModelError(
                f"the model returned the wrong number of rows: {problem}. If its outputs are not one a row, "
                "load it with independence='coupled'"
            )
        return outputs

    def _adopt(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.undecided, self._coupled = verdict == "auto", verdict == "coupled"
        self._splits = verdict == "independent"
        self._merges = self._batched and self._splits
        if verdict == "coupled" and not verdict.declared:
            override = " To batch it anyway, load it with independence='independent' (--independence)."
            log.warning(
                "%r is coupled: %s. Each request will run alone and whole.%s",
                *(self.model, verdict.reason, override if verdict.row_for_row else ""),
            )

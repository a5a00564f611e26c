"""One loaded model: it checks requests, and answers batches of them on its replicas."""

import logging
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np

from rowcall import host
from rowcall.engine.options import Options
from rowcall.engine.pace import Pace
from rowcall.engine.replicas import Replica, replicate
from rowcall.engine.request import Done, Request
from rowcall.engine.statistics import Counters
from rowcall.errors import ModelError, RowcallError
from rowcall.models import Model, Verdict
from rowcall.models.contract import misaligned
from rowcall.models.independence import verdict_of
from rowcall.models.real_rows import RealRows
from rowcall.tensors import Tensors, join_rows, row_count

log = logging.getLogger("rowcall")

_CHEAP_ROW = 0.001  # seconds


class Version:
    """A request is bound to one version from its check to its answer, which makes a swap all or nothing."""

    def __init__(self, model: Model, options: Options, counters: Counters, *, owned: bool) -> None:
        self.model = model
        self.signature = model.signature
        self.replicas = replicate(model, options.workers)
        self.all_outputs = self.signature.select(None)
        self.sample: Tensors | None = None  # a small request that was answered, to try a successor on
        self.cheap_rows = False  # whether rows of the last batch cost little beside their handling
        self._owned = owned
        self._counters = counters
        self._batched = options.mode == "batched"
        self._real_rows = RealRows()
        # CPU time leaves out the wait for the GIL, which would make a short run look long.
        self._clock = time.thread_time if model._steady else time.perf_counter
        self._adopt(verdict_of(model))

    def request(self, inputs: Tensors, outputs: tuple[str, ...], done: Done) -> Request:
        """A request for inputs that passed the signature's check."""
        if not self.verdict.row_for_row:
            rows = next((len(array) for array in inputs.values() if array.ndim), 1)
            return Request(inputs, rows, None, outputs, done)
        rows = row_count(inputs)
        return Request(inputs, rows, self.group_of(inputs, rows), outputs, done)

    def group_of(self, inputs: Tensors, rows: int) -> tuple[object, ...] | None:
        return tuple([array.shape[1:] for array in inputs.values()]) if self._merges and rows else None

    def answer_if_empty(self, request: Request) -> bool:
        """Answer zero rows without the model, where the signature gives the outputs' whole shapes."""
        specs = [spec for spec in self.signature.outputs if spec.name in request.outputs]
        shapes = [(0, *spec.shape[1:]) for spec in specs if spec.shape]
        if not self.verdict.row_for_row or len(shapes) < len(specs) or any(None in shape for shape in shapes):
            return False
        empty = {
            spec.name: np.empty([n or 0 for n in shape], object if spec.is_string else spec.dtype)
            for spec, shape in zip(specs, shapes, strict=True)
        }
        request.finish({name: empty[name] for name in request.outputs})
        return True

    def examine(self, inputs: Tensors, replica: Replica) -> None:
        """Probe an undecided model on these rows."""
        with suppress(Exception, SystemExit):  # the request meets the same failure when it runs
            verdict = self._real_rows.examine(partial(self._call, replica), inputs)
            if verdict != "auto" and self.undecided:
                self._adopt(verdict)
                self.model.independence = verdict

    def run(self, batch: list[Request], replica: Replica, pace: Pace | None = None) -> None:
        """End every request of the batch, whatever happens."""
        try:
            self._answer(batch, replica, pace)
        except BaseException as error:
            failure = ModelError(f"the model raised {type(error).__name__}: {error}")
            failure.__cause__ = error
            for request in batch:
                request.fail(failure)
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise

    def hand_over(self, successor: "Version") -> None:
        """A model that is swapped in for itself must not be closed under its successor."""
        if successor.model is self.model:
            successor._owned, self._owned = self._owned, False

    def free(self) -> None:
        """Close the copies made here, and the model unless the caller handed it over loaded."""
        models = {id(replica.model): replica.model for replica in self.replicas}
        for model in models.values():
            if self._owned or model is not self.model:
                try:
                    model.close()
                except Exception as error:
                    log.warning("%r failed to close: %s", model, error)
        host.release_memory()

    def _answer(self, batch: list[Request], replica: Replica, pace: Pace | None) -> None:
        first = batch[0]
        if len(batch) == 1:
            inputs, rows = first.inputs, first.rows
        else:
            inputs = join_rows([request.inputs for request in batch])
            rows = row_count(inputs)
        started = self._clock()
        try:
            outputs = self._call(replica, inputs)
        except RowcallError as error:
            if len(batch) == 1:
                first.fail(error)
                return
            # Halving finds the culprit in a few runs, and everyone else is answered on the way.
            for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
                if half := [request for request in half if request.open]:
                    self._answer(half, replica, None)
            return
        if pace is not None:
            seconds = self._clock() - started
            pace.record(rows, seconds)
            self.cheap_rows = self.model._steady and seconds < _CHEAP_ROW * rows
        self._counters.computed(rows)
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

    def _call(self, replica: Replica, inputs: Tensors) -> Tensors:
        outputs = replica.run(inputs)
        # A graph's free axis need not count rows, so there the probe decides. In a signature that someone
        # wrote or that an example showed, it does.
        checked = self.verdict.row_for_row and not (self.undecided and self.model._pure)
        if checked and (problem := misaligned(outputs, row_count(inputs))):
            raise ModelError(
                f"the model returned the wrong number of rows: {problem}. If its outputs are not one a row, "
                "load it with independence='coupled'"
            )
        return outputs

    def _adopt(self, verdict: Verdict) -> None:
        self.verdict = verdict
        self.undecided = verdict == "auto"
        self._merges = self._batched and verdict == "independent"
        if verdict == "coupled" and not verdict.declared:
            override = " To batch it anyway, load it with independence='independent' (--independence)."
            log.warning(
                "%r is coupled: %s. Each request will run alone and whole.%s",
                *(self.model, verdict.reason, override if verdict.row_for_row else ""),
            )

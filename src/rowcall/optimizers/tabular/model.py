"""A tabular model on its kernel. Its library takes the doubtful rows, and audits the others."""

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from rowcall.backends.boosters.model import BoosterModel, default_workers
from rowcall.checks.budget import AuditBudget
from rowcall.checks.neighbours import Run
from rowcall.models.model import Model, set_verdict
from rowcall.models.traits import uncounted
from rowcall.models.verdict import Verdict
from rowcall.models.wrapper import Wrapper
from rowcall.optimizers.tabular.checks import Faults, compare
from rowcall.optimizers.tabular.form import KernelForm
from rowcall.optimizers.tabular.hard_rows import hard_features, hard_inputs
from rowcall.optimizers.tabular.plan import Features, Plan
from rowcall.optimizers.tabular.signals import Mismatch, require
from rowcall.tensors import Array, Tensors, row_count, take_rows
from rowcall.tensors.categorical import labels_of, plain
from rowcall.tensors.column import SMALL_FLOATS
from rowcall.tensors.spec import small_types

_AUDITED_ROWS = 16
_MAX_STALL = 0.05  # seconds that the library may take for a row of a batch that runs on the event loop


class OptimizedModel(Wrapper):
    """In all but speed it is the model that it wraps. Making it raises `Unsupported` or `Mismatch`."""

    wrapped: Any

    def __init__(self, original: Model, plan: Plan) -> None:
        super().__init__(original)
        self.form = KernelForm(plan)
        self.is_whole = isinstance(plan.features, Features)  # or else the library runs the steps
        self._splits_batches = isinstance(plan.features, Features) or plan.features.are_known
        self._outputs = [(spec.name, len(spec.shape or ()) == 1) for spec in self.signature.outputs]
        for spec in self.signature.outputs:
            if spec.name == "label" and self.form.output != "prediction":
                classes = [0, 1] if self.form.has_several_labels else self.classes
                require(len(classes or ()) > 1, "it does not choose one of several classes")
                self._labels = np.array(classes, object if spec.is_string else spec.dtype)
            else:
                require(spec.name == self.form.output, f"it has the output {spec.name!r}")
                require(spec.dtype == self.form.dtype, f"it gives {spec.name!r} as {spec.dtype}")
        # The kernel's steps compute in float64, so float32 in these inputs is for the library.
        self._typed = [s.name for s in self.signature.inputs if s.column.keeps_small_types and self.is_whole]
        self._counts_unseen = bool(self.wrapped.unseen.counters())
        self._check(plan)

        started = perf_counter()
        self._library(self.wrapped.traits.example)
        seconds = perf_counter() - started
        self._faults, self._budget = Faults(self), AuditBudget(seconds)
        if self.is_whole:
            set_verdict(self, Verdict("independent", "its kernel takes each row alone", by_construction=True))
            self.concurrency = default_workers() if self.thread_safe else 1
            self.traits = replace(self.traits, predictable_time=seconds < _MAX_STALL)

    def run(self, inputs: Tensors) -> Tensors:  # type: ignore[override]
        outputs: Tensors | None = None
        is_float64 = not self._typed or SMALL_FLOATS.isdisjoint(small_types(inputs, self._typed))
        if is_float64 and "optimizer_mismatches" not in self._faults.counts and row_count(inputs):
            outputs = self._run_on_kernel(inputs)
        if outputs is None:
            outputs = self.wrapped.run(inputs)
        elif self._counts_unseen:
            is_booster = isinstance(self.wrapped, BoosterModel)
            self.wrapped.unseen.count(inputs if is_booster else self.wrapped.table.columns(inputs))
        return outputs

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        try:  # a new process may have to compile the kernel, which no request should wait for
            self.form.run(self.wrapped.traits.example)
        except Exception as error:
            self._faults.report_error(error)

    def outputs_of(self, found: Tensors) -> Tensors:
        """The signature's outputs, from those of the form."""
        return {
            name: labels_of(found[name], self._labels)
            if name == "label"
            else found[name].ravel()
            if flat
            else found[name]
            for name, flat in self._outputs
        }

    def _run_on_kernel(self, inputs: Tensors) -> Tensors | None:
        """None if the library has to answer the whole batch."""
        started = perf_counter()
        try:
            found = self.form.run(inputs)
        except Exception as error:
            self._faults.report_error(error)
            return None
        doubtful = found["doubtful"]
        if (doubts := np.count_nonzero(doubtful)) and (doubts == len(doubtful) or not self._splits_batches):
            return None
        if self._budget.allows(perf_counter() - started) and not self._passes_audit(inputs, found):
            return None
        return (
            self._with_library_rows(found, inputs, np.flatnonzero(doubtful))
            if doubts
            else self.outputs_of(found)
        )

    def _with_library_rows(self, found: Tensors, inputs: Tensors, rows: Array) -> Tensors:
        for name, answers in self._library(take_rows(inputs, rows)).items():
            if name == "label":
                places = {label: place for place, label in enumerate(self._labels.tolist())}
                found[name][rows] = np.vectorize(places.__getitem__, otypes=[int])(answers)
            else:
                found[name][rows] = answers.reshape(len(rows), -1)
        return self.outputs_of(found)

    def _library(self, inputs: Tensors) -> Tensors:
        """For rows that nobody sent, or that are counted with their batch."""
        with uncounted():
            return plain(self.wrapped.run(inputs))

    def _passes_audit(self, inputs: Tensors, found: Tensors) -> bool:
        started = perf_counter()
        rows = np.flatnonzero(~found["doubtful"])
        rows = rows[:: -(-len(rows) // _AUDITED_ROWS)]
        try:
            compare([self.outputs_of(take_rows(found, rows))], self._library, take_rows(inputs, rows))
        except Mismatch as mismatch:
            self._faults.report_mismatch(mismatch)
            return False
        self._budget.spent(perf_counter() - started)
        return True

    def _check(self, plan: Plan) -> None:
        form, rows = self.form, self.wrapped.traits.example
        if isinstance(plan.features, Features):
            rows = hard_inputs(plan.features, plan.predictor, rows)
        else:
            from rowcall.optimizers.tabular.library_steps import last_step_of  # it imports scikit-learn

            last, matrix = (
                last_step_of(self.wrapped),
                hard_features(plan.predictor, range(plan.predictor.width)),
            )
            self._check_loops(
                lambda rows, loop: form.from_slots(*form.columns.slots_of(rows["X"]), loop=loop),
                lambda rows: last(rows["X"]),
                {"X": matrix},
            )
        self._check_loops(form.run, self._library, rows)

    def _check_loops(self, run: Callable[[Tensors, Any], Tensors], library: Run, rows: Tensors) -> None:
        """Compare each loop's answers for the rows that are not doubtful."""
        found = [run(rows, loop) for loop in self.form.scorer.loops]
        kept = np.flatnonzero(~np.all([each["doubtful"] for each in found], axis=0))
        require(len(kept), "the library would have to answer every row")
        compare([self.outputs_of(take_rows(each, kept)) for each in found], library, take_rows(rows, kept))

"""A tabular model on its kernel. Its library takes the doubtful rows, and audits the others."""

import asyncio
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from rowcall.backends.boosters.model import default_workers
from rowcall.checks.budget import AuditBudget
from rowcall.models.model import Model, set_verdict
from rowcall.models.traits import uncounted
from rowcall.models.verdict import Verdict
from rowcall.models.wrapper import Wrapper
from rowcall.optimizers.tabular.checks import Faults, check_last_steps, compare, each_loop
from rowcall.optimizers.tabular.form import Form, form_of
from rowcall.optimizers.tabular.plan import Combined, Plan
from rowcall.optimizers.tabular.signals import Mismatch, Unsupported, require
from rowcall.tensors import Array, Tensors, row_count, take_rows
from rowcall.tensors.categorical import labels_of, plain

Reader = Callable[[Model, Tensors | None], Plan | Combined]

_AUDITED_ROWS = 16
_MAX_STALL = 0.05  # seconds that the library may take for a row of a batch that runs on the event loop
_MOST_FORMS = 4  # for rows in float32. Each holds the trees again


class OptimizedModel(Wrapper):
    """In all but speed it is the model that it wraps. Making it raises `Unsupported` or `Mismatch`."""

    wrapped: Any

    def __init__(self, original: Model, read: Reader) -> None:
        """`read` gives a model's plan: for the types of an example row, or else for the model's own."""
        super().__init__(original)
        plan = read(original, None)
        self.form, self._read = form_of(plan), read
        self.is_whole = not plan.library_steps()
        # A user's own step may read other rows, so a doubtful row then takes its whole batch to the library.
        self._splits_batches = self.is_whole or self.thread_safe
        self._outputs = [spec for spec in self.signature.outputs if spec.name != "label"]
        self._labels = None
        for spec in self.signature.outputs:
            if spec.name == "label" and plan.output != "prediction":
                classes = [0, 1] if self.form.has_several_labels else self.classes
                require(len(classes or ()) > 1, "it does not choose one of several classes")
                self._labels = np.array(classes, object if spec.is_string else spec.dtype)
            else:
                require(spec.name == plan.output, f"it has the output {spec.name!r}")
                require(spec.dtype.kind == "f", f"it gives {spec.name!r} as {spec.dtype}")
        self._typed = [spec.name for spec in self.signature.inputs if spec.column.keeps_small_types]
        self._small_forms: dict[str, Form | None] = {}  # by the types of those inputs
        self._counts_unseen = bool(self.wrapped.unseen.counters())
        self._check(plan, self.form)

        started = perf_counter()
        self._library(self.wrapped.traits.example)
        seconds = perf_counter() - started
        self._faults, self._budget = Faults(self), AuditBudget(seconds)
        after = f", after {' and '.join(plan.library_steps())} in its library" * (not self.is_whole)
        self.traits = replace(self.traits, form=f"the kernel{after}")
        if self.is_whole:
            set_verdict(self, Verdict("independent", "its kernel takes each row alone", by_construction=True))
            self.concurrency = default_workers() if self.thread_safe else 1
            self.traits = replace(self.traits, predictable_time=seconds < _MAX_STALL)

    def run(self, inputs: Tensors) -> Tensors:  # type: ignore[override]
        outputs: Tensors | None = None
        if "optimizer_mismatches" not in self._faults.counts and row_count(inputs):
            outputs = self._run_on_kernel(inputs)
        if outputs is None:
            outputs = self.wrapped.run(inputs)
        elif self._counts_unseen:
            self.wrapped.count_unseen(inputs)
        return outputs

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        try:  # a new process may have to compile the kernel, which no request should wait for
            self.form.run(self.wrapped.traits.example)
        except Exception as error:
            self._faults.report_error(error)

    def outputs_of(self, found: Tensors) -> Tensors:
        """The signature's outputs, from those of the form."""
        outputs = {} if self._labels is None else {"label": labels_of(found["label"], self._labels)}
        for spec in self._outputs:
            values = found[spec.name].astype(spec.dtype, copy=False)
            outputs[spec.name] = values.ravel() if len(spec.shape or ()) == 1 else values
        return outputs

    def form_for(self, inputs: Tensors) -> Form | None:
        """Steps compute in float32 if the rows come in it. Such a form is made when it is first needed."""
        if not self._typed or not (types := self.wrapped.table.small_types(inputs)):
            return self.form
        # Making a form takes as long as loading, which an event loop must not wait for.
        if (
            types not in self._small_forms
            and len(self._small_forms) < _MOST_FORMS
            and not asyncio._get_running_loop()
        ):
            self._small_forms[types], example = None, self.wrapped.traits.example
            with warnings.catch_warnings(action="ignore"), suppress(Unsupported):
                example = example | {name: example[name].astype(inputs[name].dtype) for name in self._typed}
                plan = self._read(self.wrapped, example)
                self._check(plan, form := form_of(plan))
                self._small_forms[types] = form
        return self._small_forms.get(types)

    def _run_on_kernel(self, inputs: Tensors) -> Tensors | None:
        """None if the library has to answer the whole batch."""
        try:
            form, started = self.form_for(inputs), perf_counter()
            found = form.run(inputs) if form else None
        except Exception as error:
            self._faults.report_error(error)
            return None
        if form is None or found is None:
            return None
        doubtful = found["doubtful"]
        if (doubts := np.count_nonzero(doubtful)) and (doubts == len(doubtful) or not self._splits_batches):
            return None
        if self._budget.allows(perf_counter() - started) and not self._passes_audit(inputs, found, form):
            return None
        if doubts:
            self._add_library_rows(found, inputs, np.flatnonzero(doubtful))
        return self.outputs_of(found)

    def _add_library_rows(self, found: Tensors, inputs: Tensors, rows: Array) -> None:
        for name, answers in self._library(take_rows(inputs, rows)).items():
            if name == "label" and self._labels is not None:
                places = {label: place for place, label in enumerate(self._labels.tolist())}
                found[name][rows] = np.vectorize(places.__getitem__, otypes=[int])(answers)
            else:
                found[name][rows] = answers.reshape(len(rows), -1)

    def _library(self, inputs: Tensors) -> Tensors:
        """For rows that nobody sent, or that are counted with their batch."""
        with uncounted():
            return plain(self.wrapped.run(inputs))

    def _passes_audit(self, inputs: Tensors, found: Tensors, form: Form) -> bool:
        started = perf_counter()
        rows = np.flatnonzero(~found["doubtful"])
        rows = rows[:: -(-len(rows) // _AUDITED_ROWS)]
        try:
            compare([self.outputs_of(take_rows(found, rows))], self._library, take_rows(inputs, rows), form)
        except Mismatch as mismatch:
            self._faults.report_mismatch(mismatch)
            return False
        self._budget.spent(perf_counter() - started)
        return True

    def _check(self, plan: Plan | Combined, form: Form) -> None:
        check_last_steps(plan)
        samples = {id(leaf.rows): leaf.rows for leaf in plan.leaves()}.values()
        checked = [each_loop(form, self.outputs_of, self._library, rows) for rows in samples]
        require(any(checked), "the library would have to answer every row")

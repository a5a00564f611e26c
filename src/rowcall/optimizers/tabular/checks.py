"""Holds the kernel against the library, and counts its faults.

What is said here is logged, so it leaves out an error's message, which may quote a caller's values.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rowcall.checks.closeness import IDENTICAL, KERNEL, difference
from rowcall.checks.neighbours import Run
from rowcall.errors import Option
from rowcall.models.model import Model, title_of
from rowcall.optimizers.tabular.form import Form, form_of
from rowcall.optimizers.tabular.hard_rows import hard_features
from rowcall.optimizers.tabular.plan import Combined, LibraryFeatures, Plan
from rowcall.optimizers.tabular.signals import Mismatch
from rowcall.tensors import Tensors, take_rows

log = logging.getLogger("rowcall")


def check_last_steps(plan: Plan | Combined) -> None:
    """Where inputs cannot be made to lie on the thresholds, the trees are tried alone on such features."""
    if isinstance(plan, Combined):
        for part in [*plan.parts, *filter(None, [plan.then])]:
            check_last_steps(part)
    elif last_step := plan.last_step:
        predictor, name = plan.predictor, plan.output
        rows = {"X": hard_features(predictor, range(predictor.width))}
        form = form_of(replace(plan, features=LibraryFeatures(lambda rows, _: rows["X"])))
        each_loop(
            form,
            lambda found: {name: found[name].ravel()},
            lambda rows: {name: last_step(rows["X"]).ravel()},
            rows,
        )


def each_loop(form: Form, outputs_of: Run, library: Run, rows: Tensors) -> int:
    """Compare each loop's answers for the rows that are not doubtful. Returns how many those are."""
    found = [each for loop in form.loops if (each := form.run(rows, loop))]
    if found and len(kept := np.flatnonzero(~np.all([each["doubtful"] for each in found], axis=0))):
        compare([outputs_of(take_rows(each, kept)) for each in found], library, take_rows(rows, kept), form)
        return len(kept)
    return 0


def compare(answers: Sequence[Tensors], library: Run, inputs: Tensors, form: Form) -> None:
    """Raise `Mismatch` unless each of the answers is the library's."""
    tolerance = replace(KERNEL, single=max(KERNEL.single, form.error), double=max(KERNEL.double, form.error))
    try:
        expected = library(inputs)
    except MemoryError:
        return
    except Exception as error:
        raise Mismatch(f"the library refused a row that was answered ({type(error).__name__})") from error
    for name, right in expected.items():
        for got in (np.asarray(outputs[name]) for outputs in answers):
            if (got.dtype, got.shape) != (right.dtype, right.shape):
                raise Mismatch(f"{name!r} is {got.dtype}{[*got.shape]}, not {right.dtype}{[*right.shape]}")
            if how := difference(right, got, IDENTICAL if name == "label" else tolerance):
                raise Mismatch(f"{name!r} {how}")


class Faults:
    """Adds the faults of a model's kernel to that model's counters."""

    def __init__(self, model: Model) -> None:
        self.counts, self._title, self._others = Counter[str](), title_of(model), model.traits.counters
        model.traits = replace(model.traits, counters=self.counters)

    def counters(self) -> dict[str, int]:
        return {**(self._others() if self._others else {}), **self.counts}

    def report_mismatch(self, mismatch: Mismatch) -> None:
        self.counts["optimizer_mismatches"] += 1
        self._log(
            "%s runs in its own library from now on, since its kernel gave another answer: %s.", mismatch
        )

    def report_error(self, error: Exception) -> None:
        self.counts["kernel_errors"] += 1
        if self.counts["kernel_errors"] == 1:
            text = (
                "The kernel of %s raised %s. Its library answers instead, and later errors are only counted."
            )
            self._log(text, type(error).__name__)

    def _log(self, text: str, cause: object) -> None:
        remedy = " This is a fault in rowcall. To load the model without its kernel, give %s"
        log.error(text + remedy, self._title, cause, Option("optimize", "off"))

"""Holds the faster form against the library, at load and while it runs."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rowcall.errors import Option
from rowcall.models.model import Model, title_of
from rowcall.optimizers.tabular.signals import Deferred, Mismatch, require
from rowcall.tensors import Tensors, join_rows, row_count, take_rows

log = logging.getLogger("rowcall")

Run = Callable[[Tensors], Tensors]

_TOLERANCES = {np.dtype(np.float64): 1e-9, np.dtype(np.float32): 1e-6}  # relative, for values above 1


def compare(outputs: Tensors, library: Run, inputs: Tensors) -> None:
    """Raise `Mismatch` unless the library gives these outputs too."""
    try:
        expected = library(inputs)
    except MemoryError:
        return
    except Exception as error:
        raise Mismatch(f"the library refused a row that was answered ({error})") from error
    for name, right in expected.items():
        got = outputs[name]
        if (got.dtype, got.shape) != (right.dtype, right.shape):
            raise Mismatch(f"{name!r} is {got.dtype}{[*got.shape]}, not {right.dtype}{[*right.shape]}")
        same = got == right
        if name != "label" and (tolerance := _TOLERANCES.get(right.dtype)):
            same |= np.abs(got - right) <= tolerance * np.maximum(np.abs(right), 1)
        if not same.all():
            raise Mismatch(f"{name!r} has {got[~same][0]}, not {right[~same][0]}")


def check_rows(run: Run, library: Run, rows: Tensors) -> Tensors:
    """Compare the rows that `run` does not defer, alone and as a batch, and return them."""
    answers = {}
    for n in range(row_count(rows)):
        with suppress(Deferred):
            answers[n] = run(take_rows(rows, [n]))
    require(answers, "the library would have to answer every row")
    rows = take_rows(rows, list(answers))
    compare(join_rows(list(answers.values())), library, rows)
    with suppress(Deferred):
        compare(run(rows), library, rows)
    return rows


class Mismatches:
    """A model's counters, with one more once its faster form has been wrong."""

    def __init__(self, model: Model) -> None:
        self.count, self._title, self._others = 0, title_of(model), model.traits.counters

    @classmethod
    def of(cls, model: Model) -> "Mismatches":
        mismatches = cls(model)
        model.traits = replace(model.traits, counters=mismatches.counters)
        return mismatches

    def counters(self) -> dict[str, int]:
        own = {"optimizer_mismatches": self.count} if self.count else {}
        return {**(self._others() if self._others else {}), **own}

    def report(self, mismatch: Mismatch) -> None:
        self.count += 1
        log.error(
            "%s runs in its own library from now on, since its faster form gave another answer: %s. "
            "This is a fault in rowcall. To load it without that form, give %s",
            self._title,
            mismatch,
            Option("optimize", "off"),
        )

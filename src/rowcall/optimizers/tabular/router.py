"""Which of the two forms runs a batch: the one that has been faster at that size."""

from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from rowcall.optimizers.tabular.checks import Run
from rowcall.optimizers.tabular.signals import Deferred
from rowcall.tensors import Tensors, row_count, take_rows

GRAPH, LIBRARY = 0, 1

_MAX_PATIENCE = 200
_MAX_RISE = 1.25  # one run that was interrupted must not change the choice


@dataclass
class _Size:
    costs: list[float]  # seconds a row, for each form
    patience: float  # the slower form is tried again after this many times its own cost
    waited: float = 0.0


class Router:
    """Sizes within a factor of two share their timings. It takes no lock: a lost update does no harm."""

    def __init__(self, fixed: list[float], each_row: list[float]) -> None:
        """The seconds that each form takes for a call, and for each row of it, as a first guess."""
        self.fixed, self._sizes = fixed, []
        for bits in range(64):
            costs = [a / max(1, 0.75 * 2**bits) + b for a, b in zip(fixed, each_row, strict=True)]
            self._sizes.append(_Size(costs, min((max(costs) / min(costs)) ** 4, _MAX_PATIENCE)))

    @classmethod
    def timed(cls, graph: Run, library: Run, rows: Tensors, batch: int) -> "Router":
        one, many = take_rows(rows, [0]), take_rows(rows, np.arange(batch) % row_count(rows))
        fixed = [_seconds(run, one) for run in (graph, library)]
        totals = [_seconds(run, many) for run in (graph, library)]
        return cls(fixed, [max(t - a, 0) / batch for a, t in zip(fixed, totals, strict=True)])

    def choose(self, rows: int) -> int:
        size = self._sizes[rows.bit_length()]
        faster = GRAPH if size.costs[GRAPH] <= size.costs[LIBRARY] else LIBRARY
        size.waited += size.costs[faster]
        if size.waited < size.patience * size.costs[1 - faster]:
            return faster
        size.waited, size.patience = 0.0, min(4 * size.patience, _MAX_PATIENCE)
        return 1 - faster

    def record(self, form: int, rows: int, seconds: float) -> None:
        costs = self._sizes[rows.bit_length()].costs
        costs[form] = min(seconds / rows, _MAX_RISE * costs[form])


def _seconds(run: Run, rows: Tensors) -> float:
    times = []
    for _ in range(2):
        started = perf_counter()
        with suppress(Deferred):
            run(rows)
        times.append(perf_counter() - started)
    return min(times)

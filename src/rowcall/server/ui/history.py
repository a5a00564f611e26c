"""Each version's totals over the last minutes. A timer takes them, so a request pays nothing for this."""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from rowcall.server.repository.repository import Repository
from rowcall.server.request_stats import CALLERS_CAUSES, CAUSES, LATENCY_BOUNDS, quantile
from rowcall.server.slot import Slot
from rowcall.tensors import Array

STEP, STEPS = 5.0, 60  # seconds in a step, and the steps in the window
_FEW_STEPS = 3  # the last 10 to 15 seconds
_BUCKETS = len(LATENCY_BOUNDS) + 1


class Counts(NamedTuple):
    answered: int = 0
    failed: int = 0  # by the fault of the model or the server
    invalid_input: int = 0
    cancelled: int = 0


class _Totals(NamedTuple):
    time: float
    counts: Counts
    details: Array  # as `_totals_of` lays them out


_NONE_YET = _Totals(0, Counts(), np.zeros(2 * _BUCKETS + len(CAUSES) + 3))


class History:
    """All versions share the steps, so their figures compare. A step without requests is not kept."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._starts = deque([monotonic()], maxlen=STEPS)
        self._totals = WeakKeyDictionary[Slot, deque[_Totals]]()
        self._waits: dict[Slot, int] = {}  # at how many steps in a row it had requests that waited

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(STEP)
            self.begin_step()

    def begin_step(self) -> None:
        now, slots = monotonic(), self._repository.slots.values()
        self._waits = {
            slot: self._waits.get(slot, 0) + 1 for slot in slots if slot.waiting_rows or slot.callers
        }
        for slot in slots:
            if slot.stats.requests != sum(self._at(slot, now).counts):
                self._totals.setdefault(slot, deque(maxlen=STEPS + 1)).append(_totals_of(slot, now))
        self._starts.append(now)

    def covers(self, time: float) -> bool:
        return time >= self._starts[0]

    def is_stalled(self, slot: Slot) -> bool:
        return self._waits.get(slot, 0) >= _FEW_STEPS and not self.counts(slot, _FEW_STEPS).answered

    def counts(self, slot: Slot, steps: int = STEPS) -> Counts:
        """In the last steps, of which the present one is the last."""
        return Counts(*map(int.__sub__, _counts_of(slot), self._at(slot, self._start(steps)).counts))

    def figures(self, slots: Sequence[Slot]) -> dict[str, Any]:
        """Of these versions together. `rate` is the current one, and the rest cover the whole window."""
        now, start = monotonic(), self._starts[0]
        gains = (_totals_of(slot, now).details - self._at(slot, start).details for slot in slots)
        *details, rows, batches, hits = sum(gains, _NONE_YET.details).tolist()
        latencies, sums = details[:_BUCKETS], details[_BUCKETS : 2 * _BUCKETS]
        causes = dict(zip(CAUSES, map(int, details[2 * _BUCKETS :]), strict=True))
        callers = sum(causes[cause] for cause in CALLERS_CAUSES)
        current = sum(sum(self.counts(slot, _FEW_STEPS)) for slot in slots)
        return {
            "seconds": now - start,
            "rate": current / max(1, now - self._start(_FEW_STEPS)),
            "answered": int(sum(latencies)),
            "failed": sum(causes.values()) - callers,
            "callers": callers,
            "causes": causes,
            "p50": quantile(latencies, sums, 0.5),
            "p99": quantile(latencies, sums, 0.99),
            "batch": rows / batches if batches else None,
            "hits": hits / (hits + rows) if hits + rows else None,
        }

    def steps(self, slots: Sequence[Slot]) -> list[tuple[float, ...]]:
        """For each step: its seconds, the answers, the callers' errors and the failures."""
        totals = np.zeros((len(self._starts) + 1, len(Counts._fields)), int)
        for slot in slots:
            totals += [*(self._at(slot, start).counts for start in self._starts), _counts_of(slot)]
        spans = pairwise([*self._starts, monotonic()])
        counts = map(Counts._make, np.diff(totals, axis=0).tolist())
        return [
            (round(end - start, 2), each.answered, each.invalid_input + each.cancelled, each.failed)
            for (start, end), each in zip(spans, counts, strict=True)
        ]

    def _start(self, steps: int) -> float:
        return self._starts[-min(steps, len(self._starts))]

    def _at(self, slot: Slot, time: float) -> _Totals:
        kept = self._totals.get(slot, ())
        return kept[place - 1] if (place := bisect_right(kept, time, key=itemgetter(0))) else _NONE_YET


def _counts_of(slot: Slot) -> Counts:
    errors = slot.stats.errors
    total, invalid, cancelled = errors.total(), errors["invalid_input"], errors["cancelled"]
    return Counts(slot.stats.requests - total, total - invalid - cancelled, invalid, cancelled)


def _totals_of(slot: Slot, time: float) -> _Totals:
    stats, engine = slot.stats, slot.engine_stats()
    own = *stats.latencies, *stats.sums, *stats.errors.values()
    return _Totals(
        time, _counts_of(slot), np.array([*own, engine.rows_computed, engine.batches, engine.cache_hits])
    )

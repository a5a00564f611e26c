"""Each slot's totals over the last minutes. A timer takes them, so a request pays nothing for this."""

import asyncio
from collections import deque
from itertools import pairwise
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rowcall.server.repository.repository import Repository
from rowcall.server.request_stats import quantile
from rowcall.server.slot import Slot

STEP, WINDOW = 5.0, 300.0  # seconds


class _Totals(NamedTuple):
    time: float
    latencies: list[int]
    errors: dict[str, int]
    rows_computed: int = 0
    batches: int = 0
    cache_hits: int = 0


class History:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._totals = WeakKeyDictionary[Slot, deque[_Totals]]()

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(STEP)
            for slot in self._repository.available():
                if slot.stats.last or slot.stats.errors.total():  # hundreds may never be called
                    self._kept(slot).append(_totals_of(slot))

    def recent(self, slot: Slot) -> dict[str, Any]:
        """The figures since the oldest totals. `steps` has the seconds, answers and failures of each step."""
        totals = [*self._kept(slot), _totals_of(slot)]
        first, last = totals[0], totals[-1]
        latencies = [new - old for old, new in zip(first.latencies, last.latencies, strict=True)]
        counts = [(each.time, sum(each.latencies), sum(each.errors.values())) for each in totals]
        return {
            "seconds": last.time - first.time,
            "answered": sum(latencies),
            "failed": {cause: count - first.errors[cause] for cause, count in last.errors.items()},
            "p50": quantile(latencies, 0.5),
            "p99": quantile(latencies, 0.99),
            "rows_computed": last.rows_computed - first.rows_computed,
            "batches": last.batches - first.batches,
            "cache_hits": last.cache_hits - first.cache_hits,
            "steps": [[round(b - a, 2) for a, b in zip(*pair, strict=True)] for pair in pairwise(counts)],
        }

    def _kept(self, slot: Slot) -> deque[_Totals]:
        if slot not in self._totals:
            stats = slot.stats
            start = _Totals(stats.began, [0] * len(stats.latencies), dict.fromkeys(stats.errors, 0))
            self._totals[slot] = deque([start], maxlen=round(WINDOW / STEP))
        return self._totals[slot]


def _totals_of(slot: Slot) -> _Totals:
    requests, engine = slot.stats, slot.engine_stats()
    own = monotonic(), list(requests.latencies), dict(requests.errors)
    return _Totals(*own, engine.rows_computed, engine.batches, engine.cache_hits)

"""Counts and latencies of one served model's requests. Only the event loop's thread uses them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from math import inf
from time import time
from typing import NamedTuple

from rowcall.errors import DeadlineExceeded, EngineClosed, InvalidInput, Overloaded, Unavailable
from rowcall.server.errors import Cancelled, message_of, origin_of

# Ten to a decade, so that an estimate of a quantile is within a quarter of its value. Prometheus also has 60.
_DECADE = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
LATENCY_BOUNDS = sorted([60.0, *(float(f"{n}e{power}") for power in range(-5, 3) for n in _DECADE)])
_EDGES = (0.0, *LATENCY_BOUNDS, inf)

_CAUSES: dict[type[BaseException], str] = {
    InvalidInput: "invalid_input",
    Overloaded: "overloaded",
    DeadlineExceeded: "timeout",
    Cancelled: "cancelled",
    Unavailable: "unavailable",
    EngineClosed: "unavailable",
}
CAUSES = (*dict.fromkeys(_CAUSES.values()), "model")
CALLERS_CAUSES = ("invalid_input", "cancelled")


class Failure(NamedTuple):
    time: float  # by the wall clock
    origin: str  # of a model's error: its type and place
    message: str  # it may quote a caller's data


class RequestStats:
    def __init__(self) -> None:
        self.requests = 0  # answered or failed
        self.latencies = [0] * (len(LATENCY_BOUNDS) + 1)  # a histogram of the answered requests
        self.sums = [0.0] * len(self.latencies)  # the seconds of each bucket's requests
        self.errors = Counter(dict.fromkeys(CAUSES, 0))
        self.last = 0.0  # the wall-clock time of the last answer
        self.last_failures: dict[str, Failure] = {}  # by cause

    @property
    def seconds(self) -> float:
        return sum(self.sums)

    def answered(self, requests: int, seconds: float) -> None:
        bucket = bisect_left(LATENCY_BOUNDS, seconds)
        self.requests += requests
        self.latencies[bucket] += requests
        self.sums[bucket] += requests * seconds
        self.last = time()

    def failed(self, error: BaseException) -> Failure:
        cause = next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), "model")
        self.requests += 1
        self.errors[cause] += 1
        self.last_failures[cause] = Failure(
            time(), origin_of(error) if cause == "model" else "", message_of(error)
        )
        return self.last_failures[cause]


def quantile(latencies: Sequence[float], sums: Sequence[float], share: float) -> float | None:
    """An estimate that spreads a bucket's requests evenly around their mean. For a lone one it is exact."""
    below = [0, *accumulate(latencies)]
    if not (rank := share * below[-1]):
        return None
    bucket = bisect_left(below, rank) - 1
    count = latencies[bucket]
    mean = sums[bucket] / count
    reach = min(mean - _EDGES[bucket], _EDGES[bucket + 1] - mean) * (1 - 1 / count)
    return mean + reach * (2 * (rank - below[bucket]) / count - 1)

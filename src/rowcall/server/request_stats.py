"""Counts and latencies of one served model's requests. Only the event loop's thread uses them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from time import monotonic, time

from rowcall.errors import DeadlineExceeded, EngineClosed, InvalidInput, Overloaded, Unavailable
from rowcall.server.errors import Cancelled

# Ten to a decade, so that an estimate of a quantile is within about a quarter of its value.
_DECADE = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
LATENCY_BOUNDS = (*(float(f"{n}e{power}") for power in range(-5, 1) for n in _DECADE), 10.0, 25.0, 60.0)

_CAUSES: dict[type[BaseException], str] = {
    InvalidInput: "invalid_input",
    Overloaded: "overloaded",
    DeadlineExceeded: "timeout",
    Cancelled: "cancelled",
    Unavailable: "unavailable",
    EngineClosed: "unavailable",
}
CAUSES = (*dict.fromkeys(_CAUSES.values()), "model")


class RequestStats:
    def __init__(self) -> None:
        self.latencies = [0] * (len(LATENCY_BOUNDS) + 1)  # a histogram of the answered requests
        self.began, self.seconds = monotonic(), 0.0
        self.errors = Counter(dict.fromkeys(CAUSES, 0))
        self.last = 0.0  # the wall-clock time of the last answer

    def answered(self, requests: int, seconds: float) -> None:
        self.latencies[bisect_left(LATENCY_BOUNDS, seconds)] += requests
        self.seconds += requests * seconds
        self.last = time()

    def failed(self, error: BaseException) -> str:
        """Count the error, and return its cause."""
        cause = next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), "model")
        self.errors[cause] += 1
        return cause


def quantile(latencies: Sequence[int], share: float) -> float | None:
    """An estimate from a histogram, which takes a bucket's requests to be spread evenly."""
    below = [0, *accumulate(latencies)]
    if not (rank := share * below[-1]):
        return None
    edges, bucket = (0.0, *LATENCY_BOUNDS, LATENCY_BOUNDS[-1]), bisect_left(below, rank) - 1
    return edges[bucket] + (edges[bucket + 1] - edges[bucket]) * (rank - below[bucket]) / latencies[bucket]

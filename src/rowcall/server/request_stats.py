"""Counts and latencies of one served model's requests. Only the event loop's thread uses them."""

import time
from bisect import bisect_left
from collections import Counter

from rowcall.errors import DeadlineExceeded, EngineClosed, InvalidInput, Overloaded, Unavailable
from rowcall.server.errors import Cancelled

LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0)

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
        self.seconds = 0.0
        self.errors = Counter(dict.fromkeys(CAUSES, 0))
        self.last = 0.0  # the wall-clock time of the last answer

    def answered(self, requests: int, seconds: float) -> None:
        self.latencies[bisect_left(LATENCY_BOUNDS, seconds)] += requests
        self.seconds += requests * seconds
        self.last = time.time()

    def failed(self, error: BaseException) -> str:
        """Count the error, and return its cause."""
        cause = next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), "model")
        self.errors[cause] += 1
        return cause

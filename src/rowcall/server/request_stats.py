"""What one served model has been asked. Only the event loop's thread touches it."""

import time
from bisect import bisect_left
from collections import Counter

from rowcall.errors import DeadlineExceeded, EngineClosed, InvalidInput, Overloaded, Unavailable

LATENCY_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0)


class Cancelled(Exception):
    """The client has left, or has withdrawn the request."""


_CAUSES: dict[type[BaseException], str] = {
    InvalidInput: "invalid_input",
    Overloaded: "overloaded",
    DeadlineExceeded: "timeout",
    Cancelled: "cancelled",
    Unavailable: "unavailable",
    EngineClosed: "unavailable",
}
CAUSES = (*dict.fromkeys(_CAUSES.values()), "model")


class Traffic:
    def __init__(self) -> None:
        self.latencies = [0] * (len(LATENCY_BOUNDS) + 1)  # answered requests, by the first bound not exceeded
        self.seconds = 0.0
        self.errors = Counter(dict.fromkeys(CAUSES, 0))
        self.last = 0.0  # when one was last answered, by the wall clock

    def answered(self, requests: int, seconds: float) -> None:
        self.latencies[bisect_left(LATENCY_BOUNDS, seconds)] += requests
        self.seconds += requests * seconds
        self.last = time.time()

    def failed(self, error: BaseException) -> str:
        cause = next((cause for kind, cause in _CAUSES.items() if isinstance(error, kind)), "model")
        self.errors[cause] += 1
        return cause

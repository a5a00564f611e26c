"""What an engine has done."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """Counts since the engine started, across swaps. Probes and warm-up are not in them."""

    requests: int
    """Requests accepted."""
    rows: int
    """Rows in those requests."""
    rows_computed: int
    """Rows that the model answered."""
    batches: int
    """Calls in which it answered them."""
    cache_hits: int
    """Rows answered without the model."""
    cache_writes_dropped: int
    """Rows that the cache could not put on disk."""
    verdicts_revoked: int = 0
    """Times that a check or an audit showed a model to be coupled, or a cached answer to be wrong."""


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._steps = [[0, 0.0] for _ in range(64)]
        self._requests = self._rows = self._rows_computed = self._batches = self._hits = self._revoked = 0

    def accepted(self, rows: int, requests: int = 1) -> None:
        with self._lock:
            self._requests += requests
            self._rows += rows

    def computed(self, rows: int, seconds: float) -> None:
        with self._lock:
            step = self._steps[(rows - 1).bit_length() if rows else 0]
            step[0] += 1
            step[1] += seconds
            self._batches += 1
            self._rows_computed += rows

    def batches_by_size(self) -> dict[int, tuple[int, float]]:
        """For each power of two: the batches that it is the nearest bound of, and their seconds."""
        with self._lock:
            return {1 << step: (int(count), took) for step, (count, took) in enumerate(self._steps) if count}

    def hit(self, rows: int) -> None:
        with self._lock:
            self._hits += rows

    def revoked(self) -> None:
        with self._lock:
            self._revoked += 1

    def snapshot(self, dropped: int = 0) -> Stats:
        with self._lock:
            counts = self._requests, self._rows, self._rows_computed, self._batches, self._hits
            return Stats(*counts, dropped, self._revoked)

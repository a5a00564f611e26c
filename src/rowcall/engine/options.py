"""An engine's options, checked once."""

import math
import sys
from dataclasses import dataclass
from numbers import Integral, Real

from rowcall.cache import Cache
from rowcall.errors import InvalidInput
from rowcall.tensors import listed

MAX_QUEUED_ROWS = 1 << 20
MAX_QUEUED_BYTES = 1 << 30
MAX_RUN = 600.0  # seconds


@dataclass(frozen=True, kw_only=True)
class Options:
    workers: int | None = None
    mode: str = "batched"
    balance: str = "fifo"
    max_batch: int | None = None
    max_wait: float = 0.0
    max_queue: int | None = None
    processes: bool = False
    max_run: float | None = None
    cache: Cache | None = None
    sheds: bool = False  # whether to refuse at once a request that could not be answered in its time
    waits_for_disk: bool = False  # whether a cache that falls behind holds work up, instead of dropping rows
    follows: bool = True  # whether requests go on to the successor of a remote model that is replaced

    def __post_init__(self) -> None:
        choices = {"mode": ("batched", "sequential", "inplace"), "balance": ("fifo", "round_robin")}
        for name, words in choices.items():
            if (word := getattr(self, name)) not in words:
                raise InvalidInput(f"{name}: expected one of {listed(words)}, got {word!r}")
        for name in ("workers", "max_batch", "max_queue"):
            count = getattr(self, name)
            if count is not None and (not isinstance(count, Integral) or count < 1):
                raise InvalidInput(f"{name}: expected a whole number from 1 up, got {count!r}")
        if not isinstance(self.max_wait, Real) or not 0 <= self.max_wait < 86_400:
            raise InvalidInput(
                f"max_wait: expected seconds, from 0 to less than a day, got {self.max_wait!r}"
            )
        if not isinstance(self.processes, bool):
            raise InvalidInput(
                f"processes: expected True or False, got {self.processes!r}; workers= says how many"
            )
        if self.processes and sys.platform != "linux":
            raise InvalidInput(f"processes: expected Linux, got {sys.platform}")
        if self.max_run is not None:
            if not isinstance(self.max_run, Real) or not self.max_run > 0:
                raise InvalidInput(f"max_run: expected seconds above 0, got {self.max_run!r}")
            if not self.processes:
                raise InvalidInput("max_run needs processes=True, since a thread cannot be stopped")


def as_cache(cache: object) -> Cache | None:
    return cache if isinstance(cache, Cache | None) else Cache(cache)  # type: ignore[arg-type]


def checked_timeout(timeout: float | None) -> float | None:
    """Seconds to wait, or None for no limit. A negative timeout has simply passed."""
    if timeout is None:
        return None
    if not isinstance(timeout, Real) or math.isnan(timeout):
        raise InvalidInput(f"timeout: expected seconds or None, got {timeout!r}")
    return None if timeout > 1e9 else max(0.0, float(timeout))

"""How long a run may take before its worker is suspected of hanging. No I/O, no clock."""

from collections import deque

from rowcall.errors import RowcallError

_MIN_SECONDS = 2.0  # seconds
_SLOWDOWN = 10
_REMEMBERED = 256


class WorkerHung(RowcallError):
    """A worker was killed for taking too long. The probe would take a `ModelError` as evidence."""


class HangDetector:
    """Shared by the replicas of one version. An overdue run has taken ten times the slowest recent one."""

    def __init__(self) -> None:
        self.runs: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED)  # the rows and seconds of each

    def overdue(self, rows: int, seconds: float) -> bool:
        if seconds <= _MIN_SECONDS:
            return False
        runs = self.runs.copy()
        slowest = max((took for _, took in runs), default=0.0)
        largest = max((count for count, _ in runs), default=1)
        return seconds > _SLOWDOWN * slowest * max(1.0, rows / max(1, largest))

"""When the next audit is due, so that audits take at most 1% of the model's time. No I/O, no clock."""

_SHARE = 0.01


class AuditBudget:
    """Workers share it with no lock: a lost update moves one audit a little."""

    def __init__(self, now: float) -> None:
        self._balance = 0.0  # seconds
        self._cost = 0.001  # of the last audit of a batch
        self._hits = 0
        self._next_hit = now + self._cost / _SHARE

    def earn(self, model_seconds: float) -> None:
        self._balance += _SHARE * model_seconds

    def allows_batch(self, row_seconds: float) -> bool:
        return self._balance >= max(self._cost, 2 * row_seconds)

    def spent_on_batch(self, seconds: float) -> None:
        self._balance, self._cost = min(self._balance, 10 * seconds) - seconds, seconds

    def allows_hit(self, hits: int, now: float) -> bool:
        """Hits take none of the model's time. So one in a hundred runs again, for 1% of the time at most."""
        self._hits += hits
        if self._hits < 1 / _SHARE or now < self._next_hit:
            return False
        self._hits, self._next_hit = 0, now + 1  # until it is known what this one costs
        return True

    def spent_on_hit(self, seconds: float, now: float) -> None:
        self._next_hit = now + seconds / _SHARE

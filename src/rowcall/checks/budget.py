"""When the next audit is due, so that audits take at most 1% of some other time. No I/O, no clock."""

SHARE = 0.01
_UNKNOWN_COST = SHARE * 1.0  # while an audit is under way, the next one waits for another second's share
_MOST_SAVED = 10  # audits


class AuditBudget:
    """Threads share it with no lock: a lost update moves one audit a little."""

    def __init__(self, cost: float = 0.001) -> None:
        """`cost` is what the first audit is expected to take. Later it is what the last one took."""
        self._balance, self._cost = 0.0, cost  # seconds

    def allows(self, earned_seconds: float, least_cost: float = 0.0) -> bool:
        """Add a share of the time that has passed. After True, audit and then call `spent`."""
        self._balance += SHARE * earned_seconds
        if self._balance < self._cost or self._balance < least_cost:
            return False
        self._cost = self._balance + _UNKNOWN_COST
        return True

    def spent(self, seconds: float) -> None:
        self._balance, self._cost = min(self._balance, _MOST_SAVED * seconds) - seconds, seconds

"""How long a model takes over rows of one shape, and so how many to run at once. No I/O, no clock.

Sizes are in units of cost: a row of numbers is one unit, and a text is more the longer it is.
"""

import math

TARGET_SECONDS = 0.1  # a longer batch keeps others waiting, so it must be cheaper a row
_LONGEST = 2.0
_GAIN = 1.1  # a smaller difference between two batch sizes is noise
_FIRST_STEP = 5
_MOST_ROWS = 4096
_MOST_BULK_ROWS = 65_536
_LONGEST_JUMP = 4  # steps
_BATCH_BYTES = 32 << 20
_GPU_BATCH_BYTES = 128 << 20  # a GPU computes a smaller batch of images faster than it can be launched


def most_rows(row_bytes: int, *, on_gpu: bool) -> int:
    return max(1, min(_MOST_ROWS, (_GPU_BATCH_BYTES if on_gpu else _BATCH_BYTES) // max(1, row_bytes)))


class BatchSizer:
    """Seconds a unit at each power-of-two batch size, or step. `limit` climbs and falls along the steps.

    With `bulk`, short batches climb several steps at once, and past the usual most. That hides the fixed cost
    of a call. With `is_cheap`, rows are known to take microseconds, and the climb starts at the usual most.
    """

    def __init__(
        self,
        row_bytes: int,
        max_batch: int | None,
        *,
        on_gpu: bool = False,
        row_cost: int = 1,
        bulk: bool = False,
        is_cheap: bool = False,
    ) -> None:
        self._fixed = max_batch
        self._memory_limit: int | None = None
        self._last = (most_rows(row_bytes, on_gpu=on_gpu) * row_cost).bit_length() - 1
        bulk_rows = min(_MOST_BULK_ROWS, _BATCH_BYTES // max(1, row_bytes))
        self._last_bulk = bulk_rows.bit_length() - 1 if bulk and not on_gpu else 0
        self._step = min(_FIRST_STEP + min(3, row_cost.bit_length() - 1), self._last)
        self._step = self._last if is_cheap else self._step
        self._cost: dict[int, float] = {}
        self.limit = max_batch or 1 << self._step

    def seconds(self, size: int) -> float:
        """A cautious forecast: rows cost no less than in the nearest smaller batch that was measured."""
        step = (size - 1).bit_length()
        for smaller in range(step, -1, -1):
            if smaller in self._cost:
                return size * self._cost[smaller]
        return math.inf

    def record(self, size: int, seconds: float) -> None:
        step, cost = (size - 1).bit_length(), seconds / size
        # Interruptions only add time, so a faster run moves the estimate more than a slower one.
        known = self._cost.get(step, cost)
        self._cost[step] = known + (cost - known) * (0.5 if cost < known else 0.125)
        if step >= self._step and not self._fixed:  # one long text may be larger than the limit
            self._step = self._next_step(step)
            self.cap(self._memory_limit)

    def cap(self, memory_limit: int | None) -> None:
        """Keep `limit` to the size that fits in memory, if that is known."""
        self._memory_limit = memory_limit
        if memory_limit is not None:
            self._step = min(self._step, (memory_limit - 1).bit_length())
        limit = self._fixed or 1 << self._step
        self.limit = min(limit, memory_limit or limit)

    def _next_step(self, step: int) -> int:
        seconds = self._cost[step] * (1 << step)
        if step < self._last_bulk and seconds < TARGET_SECONDS / 2:
            jump = int(math.log2(TARGET_SECONDS / max(seconds, 1e-9)))
            return min(self._last_bulk, step + min(jump, _LONGEST_JUMP))
        return max(0, min(max(self._last, self._last_bulk), step + self._direction(step)))

    def _direction(self, step: int) -> int:
        here, below, above = (self._cost.get(step + offset) for offset in (0, -1, 1))
        assert here is not None
        seconds = here * (1 << step)
        if seconds < TARGET_SECONDS / 2:
            return 1
        if seconds < _LONGEST and above is not None and above * _GAIN < here:
            return 1
        if seconds > TARGET_SECONDS and step and (below is None or below < here * _GAIN):
            return -1
        return 1 if seconds < _LONGEST and above is None else 0

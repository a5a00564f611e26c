"""The requests that wait, and which of them run next. No I/O, no lock; the time is passed in."""

import math
from collections import deque
from collections.abc import Hashable

from rowcall.engine.batching.batch_sizer import BatchSizer
from rowcall.engine.options import MAX_QUEUED_BYTES, MAX_QUEUED_ROWS
from rowcall.engine.request import Request
from rowcall.errors import Option, Overloaded
from rowcall.memo import Memo
from rowcall.models.config import ModelConfig

_WORTH_SHARING = 0.001  # seconds: shorter work is done before another worker has woken
_LONG_RUN = 0.01  # seconds
_PAUSE = 0.05  # of a long run
_LONGEST_PAUSE = 0.005  # seconds
_FEW, _LARGE = 8, 16_384  # rows


class Capacity:
    """The bound on what waits. An empty queue takes any request, or a large one could never run."""

    def __init__(self, max_rows: int | None) -> None:
        self._max_rows = max_rows or MAX_QUEUED_ROWS
        self.rows = self.size = 0

    def reserve(self, request: Request, force: bool = False) -> None:
        rows, size = self.rows + request.rows, self.size + request.size
        if (rows > self._max_rows or size > MAX_QUEUED_BYTES) and self.size and not force:
            raise Overloaded(
                f"the queue is full: {self.rows:,} rows ({self.size >> 20:,} MiB) wait, and the limits "
                f"are {self._max_rows:,} rows (",
                Option("max_queue"),
                f") and {MAX_QUEUED_BYTES >> 20:,} MiB",
            )
        self.rows, self.size = rows, size

    def release(self, rows: int, size: int) -> None:
        self.rows -= rows
        self.size -= size


class Group:
    """The waiting requests whose rows have one shape."""

    __slots__ = ("cost", "expected_cost", "key", "requests", "sizer", "until")

    def __init__(self, key: Hashable | None, sizer: BatchSizer) -> None:
        self.key, self.sizer, self.cost = key, sizer, 0
        self.requests: deque[Request] = deque()
        self.expected_cost = 0  # of rows that are likely to come soon
        self.until = 0.0  # how long to wait for them


class Backlog:
    """A batch is whatever queued while the workers were busy. Groups take turns, so none starves."""

    def __init__(
        self, config: ModelConfig, *, on_gpu: bool = False, bulk: bool = False, is_cheap: bool = False
    ) -> None:
        self._config, self._on_gpu, self._bulk, self._is_cheap = config, on_gpu, bulk, is_cheap
        self._capacity = Capacity(config.max_queue)
        self._known = Memo[Hashable | None, Group](1024)
        self.groups: dict[Hashable | None, Group] = {}  # those with requests, in the order of their turns

    def add(self, request: Request, now: float, force: bool = False) -> None:
        self._capacity.reserve(request, force)
        group = self.groups.get(request.group)
        if group is None:
            group = self.groups[request.group] = self._known.get(request.group) or self._new_group(request)
        group.requests.append(request)
        group.cost += request.cost
        request.waiting, request.queued = request.rows, True
        request.queued_at = now

    def remove(self, request: Request) -> None:
        if request.queued:
            group = self.groups[request.group]
            group.requests.remove(request)
            self._capacity.release(request.waiting, request.size)
            group.cost -= request.checked.cost_from(request.rows - request.waiting)
            request.queued = False
            if not group.requests:
                del self.groups[group.key]

    def requests(self) -> list[Request]:
        return [request for group in self.groups.values() for request in group.requests]

    @property
    def rows(self) -> int:
        return self._capacity.rows

    def delay(self, request: Request, running_cost: int, workers: int) -> float:
        """A forecast of the seconds until it would be answered, if rows like its own already wait."""
        group = self.groups.get(request.group)
        if group is None or group.key is None:
            return 0.0
        # A large request lets others by after each batch, so it counts as one.
        ahead = min(group.cost, len(group.requests) * group.sizer.limit) + running_cost + request.cost
        batch = min(ahead, group.sizer.limit)
        seconds = group.sizer.seconds(batch) * (ahead / batch / workers + 1)
        return seconds if seconds < math.inf else 0.0

    def sizer(self, request: Request) -> BatchSizer | None:
        group = self._known.get(request.group)
        return None if group is None else group.sizer

    def next_group(self, now: float) -> Group | None:
        """The first group that need not wait for more rows."""
        for group in self.groups.values():
            if self._due(group) <= now:
                return group
        return None

    def next_due(self) -> float | None:
        return min(map(self._due, self.groups.values()), default=None)

    def take(self, group: Group, workers: int, running_cost: int) -> list[Request]:
        """The group's next batch. Costly rows are shared evenly among the workers."""
        requests = group.requests
        limit = requests[0].cost if group.key is None else self._limit(group, workers, running_cost)
        batch: list[Request] = []
        rows = cost = size = 0
        while requests:
            request = requests[0]
            start = request.rows - request.waiting
            left = request.checked.cost_from(start) if start else request.cost
            if cost + left > limit and (batch or request.waiting > 1):
                break
            requests.popleft()
            batch.append(request.part(start, request.rows) if start else request)
            rows, cost, size = rows + request.waiting, cost + left, size + request.size
            request.queued = False
            if group.key is None:
                break
        if not batch:
            # A large request gives one batch, then lets those behind it have a turn.
            rows = request.checked.count_within(start, limit)
            batch.append(request.part(start, start + rows))
            cost = batch[0].cost
            request.waiting -= rows
            requests.rotate(-1)
        self._capacity.release(rows, size)
        group.cost -= cost
        del self.groups[group.key]
        if requests:
            self.groups[group.key] = group
        return batch

    def answered(self, group: Group, cost: int, seconds: float, now: float) -> None:
        """After a slow batch, wait briefly so that the same callers can form the next one.

        The first of them would otherwise run alone, at a far higher cost a row.
        """
        if seconds > _LONG_RUN:
            group.expected_cost, group.until = cost, now + min(_PAUSE * seconds, _LONGEST_PAUSE)

    def _limit(self, group: Group, workers: int, running_cost: int) -> int:
        limit = group.sizer.limit
        if workers > 1 and not self._config.max_wait:
            if (whole := group.requests[0].cost) > limit and len(group.requests) == 1 and not self._on_gpu:
                # As many equal parts for each worker, so that none is left to finish alone.
                limit = math.ceil(whole / (workers * math.ceil(whole / (workers * limit))))
            # A job's next request is on its way, so halving a large or short one only doubles the fixed cost.
            is_job = self._bulk and group.requests[0].regrouped
            expected = (
                2 * whole if is_job and (whole > _LARGE or group.sizer.seconds(whole) < _LONG_RUN) else 0
            )
            share = -(-max(group.cost + running_cost, expected) // workers)
            if share < limit and group.sizer.seconds(group.cost) > _WORTH_SHARING:
                limit = share
        if self._on_gpu and _FEW < (ready := min(limit, group.cost)) < group.sizer.limit:
            # cuDNN plans each new batch size, which takes as long as several runs. So use powers of two.
            limit = 1 << ready.bit_length() - 1
        return limit

    def _due(self, group: Group) -> float:
        if group.key is None or group.cost >= group.sizer.limit:
            return 0.0
        due = group.requests[0].queued_at + self._config.max_wait
        return max(due, group.until) if group.cost < group.expected_cost else due

    def _new_group(self, request: Request) -> Group:
        row_bytes = request.checked.size // max(1, request.rows)
        row_cost = max(1, request.cost // max(1, request.rows))
        sizer = BatchSizer(
            row_bytes,
            self._config.max_batch,
            on_gpu=self._on_gpu,
            row_cost=row_cost,
            bulk=self._bulk,
            is_cheap=self._is_cheap,
        )
        return self._known.add(request.group, Group(request.group, sizer))

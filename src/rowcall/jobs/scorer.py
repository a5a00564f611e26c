"""Batches through an engine, in order, with each bad row found and named."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import numpy as np

from rowcall.data.batch import BATCH_BYTES, Batch
from rowcall.data.columns.mapping import Feed, Group
from rowcall.engine.job_engine import JobEngine
from rowcall.errors import BadData, InvalidInput, ModelError
from rowcall.jobs.row_signature import RowSignature
from rowcall.tensors import Array, Tensors, join_rows, size_in_bytes, take_rows

_IN_FLIGHT = 3  # batches: the workers have the next ones while the caller uses the first
_AIM = 0.5  # seconds a batch, so that progress moves and a bad row is met soon
_FIRST_ROWS = 64
_MOST_REQUESTS = 1024  # for one batch


class Answer(NamedTuple):
    """Rows whose outputs have one shape: their positions in the batch, ascending, and what goes with them."""

    rows: Array
    outputs: Tensors
    labels: Array | None
    by: Array | None


@dataclass(frozen=True)
class Scored:
    """Every row of the batch is in one of `answers` or in `errors`."""

    batch: Batch
    answers: list[Answer]
    errors: dict[int, str]


class _Request(NamedTuple):
    group: Group
    start: int
    stop: int
    future: Future[Tensors]


class Started(NamedTuple):
    batch: Batch
    feed: Feed
    requests: list[list[_Request]]  # for each of the feed's groups


class Scorer:
    """One model's side of a job. With `on_error="stop"` the first bad row raises. One thread at a time."""

    def __init__(self, engine: JobEngine, on_error: str) -> None:
        if on_error not in ("stop", "keep"):
            raise InvalidInput(f"--on-error: expected 'stop' or 'keep', got {on_error!r}")
        self.keeps = on_error == "keep"
        self.classes = engine.model.classes
        self._engine = engine
        self._rows = RowSignature(engine.model)
        self.signature = self._rows.signature
        #: How many rows the next batch should have at most.
        self.limit = _FIRST_ROWS
        self._began: float | None = None
        self._finished_rows = 0

    def score(self, batches: Iterable[Batch], feed: Callable[[Batch], Feed]) -> Generator[Scored, None, None]:
        """The same rows in the same order, answered. Closing it withdraws what is in flight."""
        window: deque[Started] = deque()
        try:
            for batch in limited(batches, self):
                window.append(self.start(batch, feed(batch)))
                if len(window) == _IN_FLIGHT:
                    yield self.finish(window.popleft())
            while window:
                yield self.finish(window.popleft())
        finally:
            for started in window:
                _withdraw(started)

    def sample(self) -> Tensors | None:
        """The outputs for the model's example, if it has one."""
        if (example := self._engine.model.traits.example) is None:
            return None
        return self._rows.answer(self._engine.predict(self._rows.first_row(example)), 1)

    def start(self, batch: Batch, feed: Feed) -> Started:
        self._began = self._began or monotonic()
        requests = []
        for group in feed.groups:
            count = len(group.rows)
            step = count if self._engine.verdict(group.inputs) == "independent" else 1
            requests.append([self._submit(group, row, row + step) for row in range(0, count, step)])
        return Started(batch, feed, requests)

    def finish(self, started: Started) -> Scored:
        batch = started.batch
        errors: dict[int, Exception] = {row: BadData(text) for row, text in started.feed.errors.items()}
        answers: list[Answer] = []
        try:
            for group, requests in zip(started.feed.groups, started.requests, strict=True):
                answers += _joined(group, self._outputs(requests, batch, errors))
        finally:
            _withdraw(started)
        if errors and not self.keeps:
            first = errors[min(errors)]
            message = f"{str(first).rstrip('. ')}. To go on past bad rows, give --on-error keep"
            raise type(first)(message) from first.__cause__
        self._adjust(started, answers)
        return Scored(batch, answers, {row: str(errors[row]) for row in sorted(errors)})

    def _submit(self, group: Group, start: int, stop: int) -> _Request:
        inputs = self._rows.request(take_rows(group.inputs, slice(start, stop)))
        return _Request(group, start, stop, self._engine.submit(inputs))

    def _outputs(
        self, requests: list[_Request], batch: Batch, errors: dict[int, Exception]
    ) -> Iterator[tuple[Array, Tensors]]:
        """Positions in the group with their outputs. A request that fails is halved down to its culprits."""
        for group, start, stop, future in requests:
            row = int(group.rows[start])
            if errors and not self.keeps and min(errors) < row:
                future.cancel()  # an earlier row stops the job
                continue
            try:
                outputs = future.result()
            except (InvalidInput, ModelError) as error:
                if stop - start > 1:
                    middle = (start + stop) // 2
                    halves = [self._submit(group, start, middle), self._submit(group, middle, stop)]
                    yield from self._outputs(halves, batch, errors)
                else:
                    kind = ModelError if isinstance(error, ModelError) else BadData
                    errors[row] = kind(f"{batch.where(row)}: {error}")
                    errors[row].__cause__ = error.__cause__
            else:
                yield np.arange(start, stop), self._rows.answer(outputs, stop - start)

    def _adjust(self, started: Started, answers: list[Answer]) -> None:
        """A reader sizes batches by their inputs, which say nothing of a slow model or of wide outputs."""
        rows = len(started.batch)
        self._finished_rows += rows
        seconds = monotonic() - (self._began or 0)
        limits = [4 * self.limit, _AIM * self._finished_rows / max(seconds, 1e-6)]
        limits.append(_MOST_REQUESTS * rows / max(1, sum(map(len, started.requests))))
        room = 2 * BATCH_BYTES * rows / max(1, sum(size_in_bytes(answer.outputs) for answer in answers))
        self.limit = max(1, int(min(room, max(min(limits), _FIRST_ROWS))))


def limited(batches: Iterable[Batch], *scorers: Scorer) -> Iterator[Batch]:
    """The same rows, in batches within the scorers' limits of the moment."""
    since = 0.0
    for batch in batches:
        start = 0
        while start < len(batch):
            stop = start + min(scorer.limit for scorer in scorers)
            yield batch if stop - start >= len(batch) and not start else batch.piece(start, stop, since)
            start = stop
        since = batch.done


def _withdraw(started: Started) -> None:
    for requests in started.requests:
        for request in requests:
            request.future.cancel()


def _joined(group: Group, parts: Iterable[tuple[Array, Tensors]]) -> Iterator[Answer]:
    by_shape = defaultdict(list)
    for places, outputs in parts:
        by_shape[tuple(array.shape[1:] for array in outputs.values())].append((places, outputs))
    for alike in by_shape.values():
        places, outputs = alike[0]
        if len(alike) > 1:
            places, outputs = np.concatenate([p for p, _ in alike]), join_rows([o for _, o in alike])
        labels, by = (None if column is None else column[places] for column in (group.labels, group.by))
        yield Answer(group.rows[places], outputs, labels, by)

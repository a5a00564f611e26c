"""Runs batches through an engine in order, and finds the rows that fail."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import numpy as np

from rowcall.checks.monitor import RowsCoupled
from rowcall.data.batch import BATCH_BYTES, Batch
from rowcall.data.columns.mapping import Feed, InputGroup
from rowcall.data.columns.to_numpy import positions
from rowcall.engine.job_engine import JobEngine
from rowcall.errors import BadCategory, BadData, InvalidInput, ModelError, Option, RowcallError
from rowcall.jobs.row_signature import RowSignature
from rowcall.models.model import title_of, verdict_of
from rowcall.tensors import Array, Rows, Tensors, join_rows, size_in_bytes, take_rows
from rowcall.tensors.categorical import plain
from rowcall.tensors.explanations import unexplained

_IN_FLIGHT = 3  # batches: the workers have the next ones while the caller uses the first
_BATCH_SECONDS = 0.5  # so that the progress bar moves and a bad row is found soon
_FIRST_ROWS, _FIRST_CHEAP_ROWS = 64, 32_768  # the second is for a kernel or a booster
_GROWTH = 16  # from one batch to the next
_MAX_REQUESTS = 1024  # for one batch


#: Ends the message of a bad row that stops the job.
KEEP_HINT = ". To go on past bad rows, give ", Option("on_error", "keep")


class ScoredGroup(NamedTuple):
    """Rows whose outputs have one shape. `rows` are their positions in the batch, ascending."""

    rows: Array
    outputs: Tensors
    labels: Array | None
    by: Array | None


@dataclass(frozen=True)
class Scored:
    """Every row is in one of `groups` or in `errors`, except blank rows that the model cannot take."""

    batch: Batch
    groups: list[ScoredGroup]
    errors: dict[int, str]
    #: The model's time, which only `compare` measures.
    seconds: float = 0.0
    #: What the model was given, for an explanation's reasons.
    fed: Sequence[InputGroup] = ()

    def inputs_of(self, rows: Array) -> Tensors:
        """For a model whose rows all have one shape."""
        (group,) = self.fed
        return (
            group.inputs
            if len(rows) == len(group.rows)
            else take_rows(group.inputs, group.rows.searchsorted(rows))
        )


_Answered = tuple[Array, Tensors]  # places in a group, and their outputs


class _Request(NamedTuple):
    group: InputGroup
    checked: Rows | None  # all the group's rows, unless each must run alone
    places: Array  # of its rows in the group, ascending
    future: Future[Tensors]


class PendingBatch(NamedTuple):
    batch: Batch
    feed: Feed
    requests: list[list[_Request]]  # for each of the feed's groups


class Scorer:
    """Scores batches with one model, from one thread. With `on_error="stop"` the first bad row raises."""

    def __init__(self, engine: JobEngine, on_error: str) -> None:
        if on_error not in ("stop", "keep"):
            raise InvalidInput(Option("on_error"), f": expected 'stop' or 'keep', got {on_error!r}")
        self._keeps = on_error == "keep"
        self.classes, self.is_regressor = engine.model.classes, engine.model.traits.is_regressor
        self.model_title = title_of(engine.model)
        self._engine, self.model = engine, engine.model
        self._rows = RowSignature(engine.model)
        self._explains = bool(self.model.traits.scale)
        #: It leaves out the outputs of an explanation, so that they are not taken for scores.
        self.signature = unexplained(self._rows.signature) if self._explains else self._rows.signature
        # Inputs that reach the model unchanged. A wrapper that may change them takes no `Categorical`.
        unchanged = self.model.signature.inputs if self.model.traits.takes_categorical else ()
        self._columns = {spec.name for spec in unchanged if spec.shape == (None,)}
        #: How many rows the next batch should have at most.
        self.limit = _FIRST_CHEAP_ROWS if verdict_of(self.model).by_construction else _FIRST_ROWS
        self._began: float | None = None
        self._finished_rows = 0

    def score(self, batches: Iterable[Batch], feed: Callable[[Batch], Feed]) -> Generator[Scored, None, None]:
        """The same rows in the same order, answered. Closing it cancels the requests in flight."""
        window: deque[PendingBatch] = deque()
        try:
            for batch in within_limits(batches, self):
                window.append(self.start(batch, feed(batch)))
                if len(window) == _IN_FLIGHT:
                    yield self.finish(window.popleft())
            while window:
                yield self.finish(window.popleft())
        finally:
            for pending in window:
                _cancel(pending)

    def sample(self) -> Tensors | None:
        """The outputs for the model's example, if it has one."""
        if (example := self.model.traits.example) is None:
            return None
        return self._rows.answer(self._engine.predict(self._rows.first_row(example)), 1)

    def start(self, batch: Batch, feed: Feed) -> PendingBatch:
        self._began = self._began or monotonic()
        requests = []
        for group in feed.groups:
            count, checked = len(group.rows), self._engine.batchable(group.inputs)
            step = 1 if checked is None else count
            parts = positions(count).reshape(-1, step)
            requests.append([self._submit(group, checked, places) for places in parts])
        return PendingBatch(batch, feed, requests)

    def finish(self, pending: PendingBatch) -> Scored:
        batch = pending.batch
        errors: dict[int, RowcallError] = dict(pending.feed.errors)
        groups: list[ScoredGroup] = []
        try:
            for group, requests in zip(pending.feed.groups, pending.requests, strict=True):
                groups += _join_by_shape(group, self._outputs(requests, errors))
        finally:
            _cancel(pending)
        for row in errors.keys() - pending.feed.errors.keys():
            error = errors[row]
            kind = ModelError if isinstance(error, ModelError) else BadData
            errors[row] = kind(f"{batch.where(row)}: ", error)
            errors[row].__cause__ = error.__cause__
        if errors and not self._keeps:
            first = errors[min(errors)]
            *parts, last = first.parts
            raise type(first)(
                *parts, last.rstrip(". ") if isinstance(last, str) else last, *KEEP_HINT
            ) from first.__cause__
        self._adjust_limit(pending, groups)
        fed = pending.feed.groups if self._explains else ()
        return Scored(batch, groups, {row: str(errors[row]) for row in sorted(errors)}, fed=fed)

    def _submit(self, group: InputGroup, checked: Rows | None, places: Array) -> _Request:
        start, stop = int(places[0]), int(places[-1]) + 1
        rows = slice(start, stop) if stop - start == len(places) else places
        inputs = checked.take(rows) if checked else self._rows.request(plain(take_rows(group.inputs, rows)))
        return _Request(group, checked, places, self._engine.submit(inputs))

    def _outputs(self, requests: list[_Request], errors: dict[int, RowcallError]) -> Iterator[_Answered]:
        """A failed request is bisected to find its bad rows, which join `errors`."""
        for request in requests:
            row = int(request.group.rows[request.places[0]])
            if errors and not self._keeps and min(errors) < row:
                request.future.cancel()  # an earlier row stops the job
                continue
            try:
                outputs = request.future.result()
            except RowsCoupled:  # no row's fault
                raise
            except (InvalidInput, ModelError) as error:
                if len(request.places) == 1:
                    errors[row] = error
                elif self._keeps and isinstance(error, BadCategory) and error.column in self._columns:
                    yield from self._by_category(request, error.column, errors)
                else:
                    yield from self._in_halves(request, request.places, errors)
            else:
                yield request.places, self._rows.answer(outputs, len(request.places))

    def _in_halves(
        self, failed: _Request, places: Array, errors: dict[int, RowcallError]
    ) -> Iterator[_Answered]:
        halves = (half for half in np.split(places, [len(places) // 2]) if len(half))
        return self._outputs([self._submit(failed.group, failed.checked, half) for half in halves], errors)

    def _by_category(
        self, failed: _Request, column: str, errors: dict[int, RowcallError]
    ) -> Iterator[_Answered]:
        """Runs one row for each value of the column first. Rows that share a refused value need no run."""
        places, rows, firsts = failed.places, failed.group.rows, dict[object, int]()
        values = failed.group.inputs[column][places].tolist()
        first_alike = np.array(list(map(firsts.setdefault, values, places.tolist())))
        yield from self._in_halves(failed, places[first_alike == places], errors)
        left = first_alike != places
        tried = ((place, errors.get(rows[place])) for place in firsts.values())
        refused = {place: e for place, e in tried if isinstance(e, BadCategory) and e.column == column}
        alike = left & np.isin(first_alike, list(refused))
        errors.update(
            zip(rows[places[alike]].tolist(), map(refused.__getitem__, first_alike[alike]), strict=True)
        )
        yield from self._in_halves(failed, places[left & ~alike], errors)

    def _adjust_limit(self, pending: PendingBatch, groups: list[ScoredGroup]) -> None:
        """Limit the batch size for a slow model or wide outputs. A reader knows only the input's size."""
        rows = len(pending.batch)
        self._finished_rows += rows
        seconds = monotonic() - (self._began or 0)
        limits = [_GROWTH * self.limit, _BATCH_SECONDS * self._finished_rows / max(seconds, 1e-6)]
        limits.append(_MAX_REQUESTS * rows / max(1, sum(map(len, pending.requests))))
        room = 2 * BATCH_BYTES * rows / max(1, sum(size_in_bytes(group.outputs) for group in groups))
        self.limit = max(1, int(min(room, max(min(limits), _FIRST_ROWS))))


def within_limits(batches: Iterable[Batch], *scorers: Scorer) -> Iterator[Batch]:
    """The same rows, in batches no larger than any scorer's current `limit`."""
    since = 0.0
    for batch in batches:
        start = 0
        while start < len(batch):
            stop = start + min(scorer.limit for scorer in scorers)
            yield batch if stop - start >= len(batch) and not start else batch.piece(start, stop, since)
            start = stop
        since = batch.done


def _cancel(pending: PendingBatch) -> None:
    for requests in pending.requests:
        for request in requests:
            request.future.cancel()


def _join_by_shape(group: InputGroup, parts: Iterable[_Answered]) -> Iterator[ScoredGroup]:
    by_shape = defaultdict(list)
    for places, outputs in parts:
        by_shape[tuple(array.shape[1:] for array in outputs.values())].append((places, outputs))
    for alike in by_shape.values():
        places, outputs = alike[0]
        if len(alike) > 1:
            places, outputs = np.concatenate([p for p, _ in alike]), join_rows([o for _, o in alike])
            order = places.argsort(kind="stable")
            places, outputs = places[order], take_rows(outputs, order)
        own = slice(None) if len(places) == len(group.rows) else places
        labels, by = (None if column is None else column[own] for column in (group.labels, group.by))
        yield ScoredGroup(group.rows[own], outputs, labels, by)

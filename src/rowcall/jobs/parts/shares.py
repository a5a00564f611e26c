"""Divides files into shares, which can be read independently, and cuts each share's rows into parts."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from rowcall.data.batch import Batch
from rowcall.data.dataset import DataSet
from rowcall.data.formats.parquet_arrow import row_counts
from rowcall.data.part import Part
from rowcall.data.readahead import read_in_order
from rowcall.jobs.job import Job, OnBatch, Partial
from rowcall.jobs.scorer import Scorer

_MOST_BYTES = 128 << 20  # of input, for a share and for a part
_LEAST_BYTES = 64 << 10  # for a part
_LEAST_PATH_BYTES = 1 << 10  # in a table of paths, whose rows stand for whole files
_PARTS = 32  # so that a killed job loses about 3% of its work


class Piece(NamedTuple):
    """A file, or some of its row groups. Places count the bytes of all the job's files."""

    dataset: str
    source: Part
    file_start: int
    start: float
    stop: float

    def batches(self, columns: Mapping[str, list[str]]) -> Iterator[Batch]:
        """Each batch's `done` is its place."""
        for batch in self.source.batches(columns[self.dataset]):
            place = self.file_start + batch.done * self.source.file.size
            yield replace(batch, dataset=self.dataset, done=place)


class ShareSize(NamedTuple):
    pieces: int
    parts: int


@dataclass(frozen=True)
class Share:
    """Consecutive pieces, for one task. Its rows become the parts with these `numbers`."""

    pieces: Sequence[Piece]
    numbers: range
    #: The rows in each of its first parts, which an earlier run has finished.
    finished: Sequence[int] = ()

    def run(
        self, job: Job[Partial, Any], scorer: Scorer, threads: int = 1, on_batch: OnBatch | None = None
    ) -> Partial:
        """`on_batch` is called with each batch that has been scored. Its `done` is at most its place."""
        sources = (piece.batches(job.columns) for piece in self.pieces)
        with closing(read_in_order(sources, threads=threads, depth=2 * threads)) as batches:
            parts = (
                job.run_part([scorer], filter(None, map(itemgetter(1), own)), number, on_batch)
                for number, own in groupby(self._cut(batches), itemgetter(0))
            )
            return reduce(job.merge, parts)

    def _cut(self, batches: Iterator[Batch]) -> Generator[tuple[int, Batch | None], None, None]:
        """The rows that are left, each with its part's number. None starts a part, which may stay empty.

        Only places decide the cuts, so a task that runs twice writes the same rows to the same parts.
        """
        since, end = (self.pieces[0].start, self.pieces[-1].stop) if self.pieces else (0, 0)
        cuts = np.linspace(since, end, len(self.numbers) + 1)[1:-1].tolist()
        index, skip = len(self.finished), sum(self.finished)
        yield self.numbers[index], None
        for batch in batches:
            start = min(skip, len(batch))
            skip -= start
            while index < len(cuts) and batch.done > cuts[index]:
                stop = max(start, math.ceil(len(batch) * (cuts[index] - since) / (batch.done - since)))
                if start < stop:
                    yield self.numbers[index], batch.piece(start, stop, since)
                start, index = stop, index + 1
                yield self.numbers[index], None
            if start < len(batch):
                yield self.numbers[index], batch.piece(start, len(batch), since)
            since = batch.done
        yield from ((number, None) for number in self.numbers[index + 1 :])


def pieces_of(datasets: Sequence[DataSet]) -> list[Piece]:
    pieces, place = [], 0
    for dataset in datasets:
        for file, sources in groupby(dataset.parts(), lambda source: source.file):
            edges = None
            for source in sources:
                start, stop = 0, file.size
                if (groups := source.row_groups) is not None:
                    edges = np.cumsum([0, *row_counts(file)]) if edges is None else edges
                    start, stop = (edges[[groups.start, groups.stop]] / max(edges[-1], 1) * stop).tolist()
                pieces.append(Piece(dataset.name, source, place, place + start, place + stop))
            place += file.size
    return pieces


def share_count(pieces: Sequence[Piece], cores: int) -> int:
    """A whole number of shares for each core."""
    return max(1, min(len(pieces), cores * math.ceil(_size(pieces) / _MOST_BYTES / cores)))


def divide(pieces: Sequence[Piece], count: int, *, cut: bool) -> list[ShareSize]:
    """Without `cut`, each share is one part."""
    least = _LEAST_PATH_BYTES if pieces and pieces[0].source.paths else _LEAST_BYTES
    part_bytes = min(max(_size(pieces) // _PARTS, least), _MOST_BYTES) if cut else math.inf
    bounds = np.linspace(0, len(pieces), count + 1).round().astype(int).tolist()
    return [ShareSize(b - a, max(1, int(_size(pieces[a:b]) / part_bytes))) for a, b in pairwise(bounds)]


def shares_of(pieces: Sequence[Piece], sizes: Sequence[ShareSize]) -> list[Share]:
    shares, piece, part = [], 0, 0
    for size in sizes:
        shares.append(Share(pieces[piece : piece + size.pieces], range(part, part + size.parts)))
        piece, part = piece + size.pieces, part + size.parts
    return shares


def _size(pieces: Sequence[Piece]) -> float:
    return pieces[-1].stop - pieces[0].start if pieces else 0

"""The steps of every job: plan, run a part, merge, finish."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Generic, TypeVar

import pyarrow as pa

from rowcall.data.batch import Batch
from rowcall.data.columns.mapping import ColumnMap, Feed
from rowcall.data.columns.names import Selector
from rowcall.jobs.scorer import Scored, Scorer

Partial = TypeVar("Partial")
Result = TypeVar("Result")
Inputs = Mapping[str, Selector] | Selector | None
Progress = Callable[[int, float], object]
OnBatch = Callable[[Batch], None]
#: One batch, as scored by each of the job's models.
ScoredByModel = Sequence[Scored]


class Job(ABC, Generic[Partial, Result]):
    """What to do with the rows. A runner decides where the models run and how the rows are divided.

    The runner calls `plan` once, `run_part` for each part, `merge` on the partial results, and `finish`.
    A job holds no model and no rows, so after `plan` it can be pickled and its parts can run anywhere.
    """

    on_error: str
    inputs: Inputs
    label: Selector | None
    #: Whether rows need a label.
    reads_labels = False
    #: Whether the model's method `explain` answers.
    explains = False
    #: The role of each column, by data set. Set by `plan`.
    maps: dict[str, ColumnMap]

    @abstractmethod
    def plan(self, scorers: Sequence[Scorer], schemas: Mapping[str, pa.Schema]) -> None:
        """Check the options against the models and each data set's schema, before any row is read."""

    @property
    def columns(self) -> dict[str, list[str]]:
        """The columns to read, by data set."""
        return {dataset: columns.columns for dataset, columns in self.maps.items()}

    def run_part(
        self,
        scorers: Sequence[Scorer],
        batches: Iterable[Batch],
        part: int = 0,
        on_batch: OnBatch | None = None,
    ) -> Partial:
        """Score the rows of the part with this number. Each batch names its data set."""
        with closing(self.score(scorers, batches)) as results:
            return self.collect(results if on_batch is None else _reporting(results, on_batch), part)

    def score(
        self, scorers: Sequence[Scorer], batches: Iterable[Batch]
    ) -> Generator[ScoredByModel, None, None]:
        """The same rows in the same order, with the model's outputs."""
        (scorer,) = scorers
        with closing(scorer.score(batches, self.feed)) as results:
            yield from ((scored,) for scored in results)

    def feed(self, batch: Batch) -> Feed:
        return self.maps[str(batch.dataset)].feed(
            batch, labels=self.reads_labels, advise=self.on_error == "stop"
        )

    @abstractmethod
    def collect(self, results: Iterable[ScoredByModel], part: int) -> Partial:
        """Write or count one part's scored rows."""

    @abstractmethod
    def merge(self, a: Partial, b: Partial) -> Partial:
        """Combine two partial results, in any order. It may change `a`."""

    @abstractmethod
    def finish(self, total: Partial) -> Result:
        """What the user gets for all the rows."""


def _reporting(results: Iterable[ScoredByModel], on_batch: OnBatch) -> Iterable[ScoredByModel]:
    for scored in results:
        yield scored
        on_batch(scored[0].batch)

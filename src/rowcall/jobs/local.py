"""Runs a job in this process."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from rowcall.data.batch import Batch
from rowcall.data.dataset import DataSet
from rowcall.engine.job_engine import JobEngine
from rowcall.jobs.counters import counters_of, report_counters
from rowcall.jobs.interleave import interleave
from rowcall.jobs.job import Job, OnBatch, Partial, Progress, Result
from rowcall.jobs.method import method_for_job
from rowcall.jobs.scorer import Scorer
from rowcall.loading import Owned, is_owned, open_model
from rowcall.models.config import ModelConfig


def run_locally(
    job: Job[Partial, Result],
    models: Sequence[object],
    datasets: Sequence[DataSet],
    *,
    processes: bool,
    progress: Progress | None,
    cache: object = None,
    uneven: str = "relocate",
) -> Result:
    """All the rows, as one part."""
    with (
        planned(job, models, datasets, processes=processes, cache=cache) as scorers,
        closing(interleave(datasets, job.columns, uneven)) as batches,
    ):
        total = job.run_part(scorers, batches, on_batch=reporting(progress))
    return job.finish(total)


@contextmanager
def planned(
    job: Job[Partial, Result],
    models: Sequence[object],
    datasets: Sequence[DataSet],
    *,
    processes: bool,
    cache: object,
) -> Iterator[list[Scorer]]:
    """Plans the job, and gives a scorer for each model."""
    with ExitStack() as stack:
        methods = (_opened(model, job, datasets) for model in models)
        engines = [stack.enter_context(JobEngine(m, processes=processes, cache=cache)) for m in methods]
        scorers = [Scorer(engine, job.on_error) for engine in engines]
        job.plan(scorers, {dataset.name: dataset.schema for dataset in datasets})
        before = {scorer: counters_of(scorer.model) for scorer in scorers}
        yield scorers
        for scorer in scorers:
            report_counters(counters_of(scorer.model) - before[scorer])


def reporting(progress: Progress | None, end: float = 1) -> OnBatch | None:
    """Tells `progress` the rows so far and the fraction done. `end` is the last batch's `done`."""
    if progress is None:
        return None
    rows, done = 0, 0.0

    def report(batch: Batch) -> None:
        nonlocal rows, done
        rows, done = rows + len(batch), max(done, batch.done / end)
        progress(rows, done)

    return report


def _opened(source: object, job: Job[Any, Any], datasets: Sequence[DataSet]) -> object:
    method = method_for_job(open_model(source, ModelConfig()), job, (each.schema for each in datasets))
    return Owned(method) if is_owned(source) else method

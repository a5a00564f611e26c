"""Runs a job in this process, as one part."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

from rowcall.data.dataset import DataSet
from rowcall.engine.job_engine import JobEngine
from rowcall.jobs.interleave import interleave
from rowcall.jobs.job import Job, Partial, Progress, Result
from rowcall.jobs.scorer import Scorer
from rowcall.jobs.select_signature import open_form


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
    with ExitStack() as stack:
        forms = (open_form(model, job, (dataset.schema for dataset in datasets)) for model in models)
        engines = [stack.enter_context(JobEngine(m, processes=processes, cache=cache)) for m in forms]
        scorers = [Scorer(engine, job.on_error) for engine in engines]
        job.plan(scorers, {dataset.name: dataset.schema for dataset in datasets})
        batches = stack.enter_context(closing(interleave(datasets, job.columns, uneven)))
        total = job.run_part(scorers, batches, progress=progress)
    return job.finish(total)

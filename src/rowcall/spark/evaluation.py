"""`rowcall.spark.evaluate`"""

import os
from collections.abc import Mapping, Sequence
from typing import Unpack

from rowcall.data.columns.names import Selector
from rowcall.jobs.evaluation import EvaluateJob
from rowcall.jobs.interleave import open_datasets
from rowcall.jobs.judging import JudgingSettings, page_path, split_settings
from rowcall.jobs.parts.shares import divide, pieces_of, shares_of
from rowcall.jobs.stored_predictions import with_data
from rowcall.metrics import Metric, Report
from rowcall.metrics.options import RowLoss
from rowcall.models.keywords import checks_keywords
from rowcall.spark import session
from rowcall.spark.frames import DATA, schema_of
from rowcall.spark.runner import SparkRunner
from rowcall.spark.sources import is_frame, task_count
from rowcall.tensors.explanations import asks_why


@checks_keywords
def evaluate(
    model: object,
    df: object,
    *,
    label: Selector,
    metrics: Sequence[str | Metric | RowLoss] | None = None,
    inputs: Mapping[str, Selector] | Selector | None = None,
    by: Selector | None = None,
    weight: str | None = None,
    query: str | None = None,
    require: str | Sequence[str] | None = None,
    cache: object = None,
    on_error: str = "stop",
    missing_as_nan: bool = False,
    report: str | os.PathLike[str] | None = None,
    explain: bool = False,
    partitions: int | None = None,
    **settings: Unpack[JudgingSettings],
) -> Report:
    """`rowcall.evaluate` in one pass over a DataFrame, or over paths that every executor can read.

    `cache` is a folder on each executor. `partitions` is the number of tasks that paths are shared among.
    """
    options, reading = split_settings(metrics, settings, weight=weight, query=query, require=require)
    job = EvaluateJob(
        label, inputs, by, options, on_error, page_path(report), missing_as_nan, asks_why(explain, None)
    )
    if is_frame(df, partitions=partitions, **reading):
        model = with_data(model, schema_of(df), label, options)
        return job.finish(SparkRunner(job, model, {DATA: schema_of(df)}, cache).run_frame(df))
    datasets = open_datasets(df, reading)
    model = with_data(model, datasets[0], label, options)
    runner = SparkRunner(job, model, {dataset.name: dataset.schema for dataset in datasets}, cache)
    pieces, spark = pieces_of(datasets), session.current()
    shares = shares_of(pieces, divide(pieces, task_count(spark, pieces, partitions), cut=False))
    return job.finish(runner.run_shares(spark, shares))

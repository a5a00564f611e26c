"""`rowcall.spark.evaluate`"""

import copy
import math
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Unpack

import cloudpickle
import pyarrow as pa
from pyspark.sql import DataFrame

from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.columns.names import Selector
from rowcall.engine.job_engine import JobEngine
from rowcall.jobs.evaluation import column_maps, page_path, write_page
from rowcall.jobs.interleave import open_datasets
from rowcall.jobs.judging import Settings, judge, sorted_out
from rowcall.jobs.scorer import Scorer
from rowcall.metrics import Evaluation, Metric, Report
from rowcall.metrics.options import RowLoss
from rowcall.models.loading import load
from rowcall.spark import session
from rowcall.spark.frames import DATA, Selection, schema_of
from rowcall.spark.shares import Share, check_source, shares_of
from rowcall.spark.shipping import portable, with_model

_FAN_IN = 8  # partial results that one task, or the driver, merges


def evaluate(
    model: object,
    df: object,
    *,
    label: Selector,
    metrics: Sequence[str | Metric | RowLoss] | None = None,
    inputs: Mapping[str, Selector] | Selector | None = None,
    by: str | None = None,
    cache: object = None,
    on_error: str = "stop",
    report: str | os.PathLike[str] | None = None,
    partitions: int | None = None,
    **settings: Unpack[Settings],
) -> Report:
    """`rowcall.evaluate` in one pass over a DataFrame, or over paths that every executor can read.

    `cache` is a folder on each executor. `partitions` is the number of tasks that paths are shared among.
    """
    options, reading = sorted_out(metrics, settings)
    check_source(df, partitions=partitions, **reading)
    page, loaded = page_path(report), load(model)
    datasets = [] if isinstance(df, DataFrame) else open_datasets(df, reading)
    schemas = {DATA: schema_of(df)} if isinstance(df, DataFrame) else {d.name: d.schema for d in datasets}
    with JobEngine(loaded, workers=1) as engine:
        scorer = Scorer(engine, on_error)
    blank = Evaluation(scorer.signature.outputs, scorer.classes, options, page=page is not None)
    maps = column_maps(schemas, scorer, inputs, label, by, options)

    spark = df.sparkSession if isinstance(df, DataFrame) else session.current()
    context = session.context_of(spark)
    with session.readable(), session.small_batches(spark):
        if isinstance(df, DataFrame):
            (columns,) = maps.values()
            selection, frame = Selection.of(df, columns.columns, columns.columns)
            work = with_model(context, loaded, cache, on_error, partial(_of_frame, blank, columns, selection))
            partials = frame.mapInArrow(work, "partial binary").rdd.map(itemgetter(0))
        else:
            work = with_model(context, loaded, cache, on_error, partial(_of_files, blank, maps))
            partials = shares_of(context, datasets, partitions).mapPartitions(work)
        depth = max(1, math.ceil(math.log(max(1, partials.getNumPartitions()), _FAN_IN)))
        merge = portable(_merged)
        total = partials.treeAggregate(None, merge, merge, depth)
    result = (blank if total is None else pickle.loads(total)).report()
    write_page(result, page, loaded, list(schemas))
    return result


def _of_frame(
    blank: Evaluation,
    columns: ColumnMap,
    selection: Selection,
    scorer: Scorer,
    partition: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    evaluation = copy.deepcopy(blank)
    for scored in scorer.score(
        selection.batches(partition), lambda b: columns.feed(selection.dense(b), labels=True)
    ):
        judge(evaluation, scored, columns.label, skip_bad=scorer.keeps)
    yield pa.record_batch({"partial": [cloudpickle.dumps(evaluation)]})


def _of_files(
    blank: Evaluation, maps: dict[str, ColumnMap], scorer: Scorer, shares: Iterable[Share]
) -> Iterator[bytes]:
    evaluation, names = copy.deepcopy(blank), {name: columns.columns for name, columns in maps.items()}
    batches = (batch for share in shares for batch in share.batches(names))
    for scored in scorer.score(batches, lambda batch: maps[str(batch.dataset)].feed(batch, labels=True)):
        judge(evaluation, scored, maps[str(scored.batch.dataset)].label, skip_bad=scorer.keeps)
    yield cloudpickle.dumps(evaluation)


def _merged(a: bytes | None, b: bytes | None) -> bytes | None:
    """Pickled by cloudpickle throughout, because a user's metric may be a lambda."""
    if a is None or b is None:
        return a or b
    with session.marked():
        return bytes(cloudpickle.dumps(pickle.loads(a).merge(pickle.loads(b))))

"""Runs a job on Spark: plan and finish on the driver, one part in each task, and a merge in a tree."""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import itemgetter
from typing import Any, Generic

import cloudpickle
import pyarrow as pa
from pyspark import RDD
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from rowcall.data.dataset import DataSet
from rowcall.engine.job_engine import JobEngine
from rowcall.jobs.job import Job, Partial, Result
from rowcall.jobs.scorer import Scorer
from rowcall.jobs.select_signature import form_for_job
from rowcall.models.loading import load
from rowcall.spark import executor, session
from rowcall.spark.frames import FrameColumns
from rowcall.spark.shares import Share, shares_of
from rowcall.spark.shipping import portable, with_model

_FAN_IN = 8  # partial results that one task, or the driver, merges


class SparkRunner(Generic[Partial, Result]):
    """Plans the job when it is made, which needs no Spark session.

    Partial results travel as bytes from cloudpickle, because a user's metric may be a lambda.
    """

    def __init__(
        self, job: Job[Partial, Result], model: object, schemas: Mapping[str, pa.Schema], cache: object
    ) -> None:
        self._job, self._model, self._cache = job, form_for_job(load(model), job, schemas.values()), cache
        with JobEngine(self._model, workers=1) as engine:
            job.plan([Scorer(engine, job.on_error)], schemas)

    def run_files(
        self,
        datasets: Sequence[DataSet],
        partitions: int | None,
        around: Callable[[int], AbstractContextManager[object]] = nullcontext,
    ) -> Partial:
        """`around` gets the number of parts, and is held while their tasks run."""
        spark = session.current()
        with session.readable():
            shares = shares_of(session.context_of(spark), datasets, partitions)
            task = self._with_model(spark, partial(_run_files, self._job))
            with around(shares.getNumPartitions()):
                return self._merge(shares.mapPartitions(task))

    def run_frame(self, frame: DataFrame) -> Partial:
        session.context_of(frame.sparkSession)  # refuses Spark Connect
        with session.readable(), session.small_batches(frame.sparkSession):
            (names,) = self._job.columns.values()
            selection, frame = FrameColumns.of(frame, names, names)
            task = self._with_model(frame.sparkSession, partial(_run_frame, self._job, selection))
            return self._merge(frame.mapInArrow(task, "partial binary").rdd.map(itemgetter(0)))

    def map_frame(self, frame: DataFrame, task: executor.Task, schema: StructType) -> DataFrame:
        """A lazy DataFrame of the batches that `task` yields for each partition."""
        return frame.mapInArrow(self._with_model(frame.sparkSession, task, lazy=True), schema)

    def _with_model(self, spark: SparkSession, task: executor.Task, lazy: bool = False) -> Callable[..., Any]:
        context = session.context_of(spark)
        return with_model(context, self._model, self._cache, self._job.on_error, task, lazy=lazy)

    def _merge(self, partials: RDD) -> Partial:
        depth = max(1, math.ceil(math.log(max(1, partials.getNumPartitions()), _FAN_IN)))
        merge = portable(partial(_merge_pickled, self._job))
        total = partials.treeAggregate(None, merge, merge, depth)
        return self._job.collect([], 0) if total is None else pickle.loads(total)


def _run_files(job: Job[Any, Any], scorer: Scorer, shares: Iterable[Share]) -> Iterator[bytes]:
    for share in shares:
        yield cloudpickle.dumps(job.run_part([scorer], share.batches(job.columns), share.number))


def _run_frame(
    job: Job[Any, Any], selection: FrameColumns, scorer: Scorer, partition: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    result = job.run_part([scorer], map(selection.dense, selection.batches(partition)))
    yield pa.record_batch({"partial": [cloudpickle.dumps(result)]})


def _merge_pickled(job: Job[Any, Any], a: bytes | None, b: bytes | None) -> bytes | None:
    if a is None or b is None:
        return a or b
    with session.marked():
        return bytes(cloudpickle.dumps(job.merge(pickle.loads(a), pickle.loads(b))))

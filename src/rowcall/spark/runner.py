"""Runs a job on Spark: plan and finish on the driver, a share of the rows in each task, and a merge."""

import math
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Generic

import cloudpickle
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from rowcall.engine.job_engine import JobEngine
from rowcall.jobs.counters import counters_of, report_counters
from rowcall.jobs.job import Job, Partial, Result
from rowcall.jobs.method import method_for_job
from rowcall.jobs.parts.shares import Share
from rowcall.jobs.scorer import Scorer
from rowcall.loading import load
from rowcall.spark import executor, session
from rowcall.spark.frames import FrameColumns
from rowcall.spark.shipping import portable, with_model

if TYPE_CHECKING:
    from pyspark import RDD

_FAN_IN = 8  # partial results that one task, or the driver, merges
_PARTIALS = "partial binary, bucket long"


class SparkRunner(Generic[Partial, Result]):
    """Plans the job when it is made, which needs no Spark session.

    Each partial result travels with what the model counted, as bytes from cloudpickle, because a user's
    metric may be a lambda. Spark Connect has no RDDs, so there they travel as the rows of a DataFrame.
    """

    def __init__(
        self, job: Job[Partial, Result], model: object, schemas: Mapping[str, pa.Schema], cache: object
    ) -> None:
        self._job, self._model, self._cache = job, method_for_job(load(model), job, schemas.values()), cache
        with JobEngine(self._model, workers=1) as engine:
            job.plan([Scorer(engine, job.on_error)], schemas)

    def run_shares(self, spark: SparkSession, shares: Sequence[Share]) -> Partial:
        with session.readable():
            if not session.is_connect(spark):
                task = self._with_model(spark, partial(_run_shares, self._job))
                return self._merge_rdd(
                    spark.sparkContext.parallelize(shares, len(shares)).mapPartitions(task)
                )
            # Every task gets them all, and unpickles only its own.
            task = self._with_model(spark, partial(_run_numbered, self._job, list(map(pickle.dumps, shares))))
            with session.small_batches(spark):
                numbers = spark.range(len(shares), numPartitions=len(shares))
                return self._merge_frame(numbers.mapInArrow(task, _PARTIALS))

    def run_frame(self, frame: DataFrame) -> Partial:
        spark = frame.sparkSession
        with session.readable(), session.small_batches(spark):
            (names,) = self._job.columns.values()
            selection, frame = FrameColumns.of(frame, names, names)
            task = self._with_model(spark, partial(_run_frame, self._job, selection))
            partials = frame.mapInArrow(task, _PARTIALS)
            if session.is_connect(spark):
                return self._merge_frame(partials)
            return self._merge_rdd(partials.rdd.map(itemgetter(0)))

    def map_frame(self, frame: DataFrame, task: executor.Task, schema: StructType) -> DataFrame:
        """A lazy DataFrame of the batches that `task` yields for each partition."""
        with session.readable():
            return frame.mapInArrow(self._with_model(frame.sparkSession, task, lazy=True), schema)

    def _with_model(self, spark: SparkSession, task: executor.Task, lazy: bool = False) -> Callable[..., Any]:
        return with_model(spark, self._model, self._cache, self._job.on_error, task, lazy=lazy)

    def _merge_rdd(self, partials: "RDD") -> Partial:
        depth = max(1, math.ceil(math.log(max(1, partials.getNumPartitions()), _FAN_IN)))
        merge = portable(partial(_merge_pickled, self._job))
        return self._unpickled(partials.treeAggregate(None, merge, merge, depth))

    def _merge_frame(self, partials: DataFrame) -> Partial:
        # By a key and not round robin, so that a task that is run again sends its row to the same place.
        merge = portable(partial(_merge_rows, self._job))
        rows = partials.repartition("bucket").mapInArrow(merge, _PARTIALS).collect()
        return self._unpickled(reduce(partial(_merge_pickled, self._job), map(itemgetter(0), rows), None))

    def _unpickled(self, pickled: bytes | None) -> Partial:
        total, counts = (self._job.collect([], 0), Counter()) if pickled is None else pickle.loads(pickled)
        report_counters(counts)
        return total


def _pickled_result(scorer: Scorer, run: Callable[[], object]) -> bytes:
    before = counters_of(scorer.model)  # a worker keeps its model, which has counted for earlier tasks
    return bytes(cloudpickle.dumps((run(), counters_of(scorer.model) - before)))


def _as_row(pickled: bytes) -> pa.RecordBatch:
    return pa.record_batch({"partial": [pickled], "bucket": [TaskContext.get().partitionId() % _FAN_IN]})


def _run_shares(job: Job[Any, Any], scorer: Scorer, shares: Iterable[Share]) -> Iterator[bytes]:
    return (_pickled_result(scorer, partial(share.run, job, scorer)) for share in shares)


def _run_numbered(
    job: Job[Any, Any], shares: list[bytes], scorer: Scorer, numbers: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    own = (pickle.loads(shares[number]) for batch in numbers for number in batch[0].to_pylist())
    return map(_as_row, _run_shares(job, scorer, own))


def _run_frame(
    job: Job[Any, Any], selection: FrameColumns, scorer: Scorer, partition: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    batches = map(selection.dense, selection.batches(partition))
    yield _as_row(_pickled_result(scorer, partial(job.run_part, [scorer], batches)))


def _merge_rows(job: Job[Any, Any], partition: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    partials = (value.as_py() for batch in partition for value in batch[0])
    if total := reduce(partial(_merge_pickled, job), partials, None):
        yield _as_row(total)


def _merge_pickled(job: Job[Any, Any], a: bytes | None, b: bytes | None) -> bytes | None:
    if a is None or b is None:
        return a or b
    (first, counts), (second, more) = pickle.loads(a), pickle.loads(b)
    with session.marked():
        return bytes(cloudpickle.dumps((job.merge(first, second), counts + more)))

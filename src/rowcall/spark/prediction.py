"""`rowcall.spark.predict`"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Unpack

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructField, StructType

from rowcall.data.columns.names import Selector
from rowcall.data.columns.stored_classes import CLASSES_KEY, stored_by_column
from rowcall.data.dataset import DataSet, ReadOptions
from rowcall.data.output.results import ResultTable
from rowcall.errors import InvalidInput, ModelError
from rowcall.jobs.parts.prediction import FixedTypesJob, FolderJob
from rowcall.jobs.parts.shares import divide
from rowcall.jobs.predict_job import PredictJob, Written, WrittenPart, count_nan_rows, report_nan_rows
from rowcall.jobs.scorer import Scorer
from rowcall.models.keywords import checks_keywords
from rowcall.spark import session
from rowcall.spark.frames import DATA, FrameColumns, numbered, schema_of, spark_type
from rowcall.spark.runner import SparkRunner
from rowcall.spark.sources import is_frame, task_count


@checks_keywords
def predict(
    model: object,
    df: object,
    *,
    to: str | os.PathLike[str] | None = None,
    inputs: Mapping[str, Selector] | Selector | None = None,
    label: Selector | None = None,
    keep: Selector | None = None,
    on_error: str = "stop",
    missing_as_nan: bool = False,
    escape_formulas: bool = True,
    cache: object = None,
    resume: bool = False,
    top_k: int | None = None,
    output: str | None = None,
    classes: Sequence[object] | str | None = None,
    threshold: float | None = None,
    positive: object = None,
    scores: str = "auto",
    explain: bool = False,
    reasons: int | None = None,
    partitions: int | None = None,
    **reading: Unpack[ReadOptions],
) -> DataFrame | Written:
    """`rowcall.predict` on Spark. A DataFrame gives a lazy DataFrame; paths go `to` a folder of parts.

    `cache` is a folder on each executor. `partitions` is the number of tasks that paths are shared among.
    `resume` keeps the parts that a killed job finished.
    """
    job = FixedTypesJob(
        *(to or "", inputs, label, keep, on_error, top_k, output, classes, (), missing_as_nan),
        *(escape_formulas, threshold, positive, scores, explain, reasons),
    )
    if is_frame(df, to=to, resume=resume or None, partitions=partitions, **reading):
        return _lazy_frame(job, SparkRunner(job, model, {DATA: schema_of(df)}, cache), df)
    dataset = DataSet(df, **reading)
    if to is None:
        raise InvalidInput("to: expected a folder for the predictions of files")
    job = FolderJob(job, dataset, reading, resume)
    runner, spark = SparkRunner(job, model, {dataset.name: dataset.schema}, cache), session.current()
    sizes = divide(job.pieces, task_count(spark, job.pieces, partitions), cut=partitions is None)
    return job.finish(job.write(sizes, partial(runner.run_shares, spark)))


def _lazy_frame(job: PredictJob, runner: SparkRunner[WrittenPart, Written], df: DataFrame) -> DataFrame:
    columns = job.maps[DATA]
    fed = {name for names in columns.inputs.values() for name in names}
    selection, frame = FrameColumns.of(df, columns.columns, fed)
    table = ResultTable(job.kept, job.outputs, errors=job.on_error == "keep", nested=True)
    added = list(table.schema)[len(job.kept) :]
    fields = [df.schema[name] for name in job.kept.names]
    stored = {name: {CLASSES_KEY: text} for name, text in stored_by_column(pa.schema(added)).items()}
    fields += [StructField(field.name, from_arrow_type(spark_type(field.type))) for field in added]
    names = zip(numbered(len(fields)), fields, strict=True)
    schema = StructType(
        [StructField(name, field.dataType, metadata=stored.get(field.name)) for name, field in names]
    )
    result = runner.map_frame(frame, partial(_predict_partition, job, selection), schema)
    return result.toDF(*(field.name for field in fields))


def _predict_partition(
    job: PredictJob, selection: FrameColumns, scorer: Scorer, partition: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    table = ResultTable(pa.schema([]), job.outputs, errors=job.on_error == "keep", nested=True)
    nan_rows = 0
    # Only the model gets dense vectors. A kept vector column goes back to Spark as it came.
    for scored in scorer.score(selection.batches(partition), lambda b: job.feed(selection.dense(b))):
        answers = job.outputs_of(scored)
        added = table.rows(scored.batch, answers, scored.errors)
        nan_rows += count_nan_rows(answers)
        for field, kind in zip(table.schema, added.schema.types, strict=True):
            if field.type != kind:
                raise ModelError(f"output {field.name!r}: the model declares {field.type}, and gave {kind}")
        columns = [scored.batch.columns[name] for name in job.kept.names]
        columns += [column.cast(spark_type(column.type)) for column in added.columns]
        yield pa.record_batch(columns, numbered(len(columns)))
    report_nan_rows(nan_rows)

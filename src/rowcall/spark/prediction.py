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
from rowcall.data.dataset import DataSet, ReadOptions
from rowcall.data.output.results import ResultTable
from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.jobs.prediction import PredictJob, Written, WrittenPart, count_nan_rows, report_nan_rows
from rowcall.jobs.scorer import Scorer
from rowcall.spark.frames import DATA, FrameColumns, numbered, schema_of, spark_type
from rowcall.spark.parts_folder import PartsFolder
from rowcall.spark.runner import SparkRunner
from rowcall.spark.shares import check_source
from rowcall.tensors import TensorSpec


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
    top_k: int | None = None,
    output: str | None = None,
    classes: Sequence[object] | str | None = None,
    threshold: float | None = None,
    positive: object = None,
    scores: str = "auto",
    partitions: int | None = None,
    **reading: Unpack[ReadOptions],
) -> DataFrame | Written:
    """`rowcall.predict` on Spark. A DataFrame gives a lazy DataFrame; paths go `to` a folder of parts.

    `cache` is a folder on each executor. `partitions` is the number of tasks that paths are shared among.
    """
    check_source(df, to=to, partitions=partitions, **reading)
    job = _SparkPredictJob(
        to or "", inputs, label, keep, on_error, top_k, output, classes, (), missing_as_nan, escape_formulas
    )
    job.threshold, job.positive, job.scores = threshold, positive, scores
    if isinstance(df, DataFrame):
        return _lazy_frame(job, SparkRunner(job, model, {DATA: schema_of(df)}, cache), df)
    dataset = DataSet(df, **reading)
    runner = SparkRunner(job, model, {dataset.name: dataset.schema}, cache)
    if to is None:
        raise InvalidInput("to: expected a folder for the predictions of files")
    job.folder = PartsFolder(to, dataset.files)
    total = runner.run_files([dataset], partitions, around=job.folder.writing)
    return job.finish(total)


class _SparkPredictJob(PredictJob):
    folder: PartsFolder

    def plan(self, scorers: Sequence[Scorer], schemas: Mapping[str, pa.Schema]) -> None:
        super().plan(scorers, schemas)
        self.outputs = [_with_known_rank(spec, scorers[0]) for spec in self.outputs]

    def output_path(self, part: int) -> str:
        # A part appears only when complete, so a task that Spark runs twice just replaces its own file.
        return self.folder.part(part)


def _with_known_rank(spec: TensorSpec, scorer: Scorer) -> TensorSpec:
    """Every task must give a column the same type, so its rank is fixed before they start."""
    if spec.shape is not None:
        return spec
    if (sample := scorer.sample()) is None or spec.name not in sample:
        raise InvalidInput(
            f"output {spec.name!r}: Spark needs its rank. Load the model with ",
            Option("example"),
        )
    return TensorSpec(spec.name, spec.dtype, [None] * sample[spec.name].ndim)


def _lazy_frame(job: PredictJob, runner: SparkRunner[WrittenPart, Written], df: DataFrame) -> DataFrame:
    columns = job.maps[DATA]
    fed = {name for names in columns.inputs.values() for name in names}
    selection, frame = FrameColumns.of(df, columns.columns, fed)
    added = list(ResultTable(job.kept, job.outputs, errors=job.on_error == "keep", nested=True).schema)[
        len(job.kept) :
    ]
    fields = [df.schema[name] for name in job.kept.names]
    fields += [StructField(field.name, from_arrow_type(spark_type(field.type))) for field in added]
    names = zip(numbered(len(fields)), fields, strict=True)
    schema = StructType([StructField(name, field.dataType) for name, field in names])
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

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
from rowcall.engine.job_engine import JobEngine
from rowcall.errors import InvalidInput, Option
from rowcall.jobs.prediction import Plan, Written, announce
from rowcall.jobs.scorer import Scorer
from rowcall.models.loading import load
from rowcall.spark import session
from rowcall.spark.frames import Selection, numbered, schema_of, spark_type
from rowcall.spark.parts_folder import PartsFolder
from rowcall.spark.shares import Share, check_source, shares_of
from rowcall.spark.shipping import with_model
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
    cache: object = None,
    top_k: int | None = None,
    output: str | None = None,
    classes: Sequence[object] | str | None = None,
    partitions: int | None = None,
    **reading: Unpack[ReadOptions],
) -> DataFrame | Written:
    """`rowcall.predict` on Spark. A DataFrame gives a lazy DataFrame; paths go `to` a folder of parts.

    `cache` is a folder on each executor. `partitions` is the number of tasks that paths are shared among.
    """
    check_source(df, to=to, partitions=partitions, **reading)
    dataset, loaded = None if isinstance(df, DataFrame) else DataSet(df, **reading), load(model)
    with JobEngine(loaded, workers=1) as engine:
        scorer = Scorer(engine, on_error)
        schema = dataset.schema if dataset else schema_of(df)
        plan = Plan(scorer, schema, inputs, label, keep, top_k, output, classes)
        plan.outputs = [_ranked(spec, scorer) for spec in plan.outputs]
    if isinstance(df, DataFrame):
        context = session.context_of(df.sparkSession)
        fed = {name for names in plan.columns.inputs.values() for name in names}
        selection, frame = Selection.of(df, plan.columns.columns, fed)
        made = list(ResultTable(plan.columns.kept, plan.outputs, errors=scorer.keeps).schema)[
            len(plan.columns.kept) :
        ]
        fields = [df.schema[name] for name in plan.columns.kept.names]
        fields += [StructField(field.name, from_arrow_type(spark_type(field.type))) for field in made]
        names = zip(numbered(len(fields)), fields, strict=True)
        work = with_model(context, loaded, cache, on_error, partial(_of_frame, plan, selection), lazy=True)
        result = frame.mapInArrow(work, StructType([StructField(n, f.dataType) for n, f in names]))
        return result.toDF(*(field.name for field in fields))
    if dataset is None or to is None:
        raise InvalidInput("to: expected a folder for the predictions of files")
    context = session.context_of(session.current())
    folder, shares = PartsFolder(to, dataset.files), shares_of(context, [dataset], partitions)
    work = with_model(context, loaded, cache, on_error, partial(_of_files, plan, dataset.name, folder))
    with folder.filling(shares.getNumPartitions()), session.readable():
        counts = shares.mapPartitions(work).collect()
    return announce(Written(*map(sum, zip(*counts, strict=True))), to)


def _ranked(spec: TensorSpec, scorer: Scorer) -> TensorSpec:
    """Every task must give a column the same type, so its rank is settled before any has seen a row."""
    if spec.shape is not None:
        return spec
    if (sample := scorer.sample()) is None or spec.name not in sample:
        raise InvalidInput(
            f"output {spec.name!r}: Spark needs its rank. Load the model with ",
            Option("example"),
        )
    return TensorSpec(spec.name, spec.dtype, [None] * sample[spec.name].ndim)


def _of_frame(
    plan: Plan, selection: Selection, scorer: Scorer, partition: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    results = ResultTable(pa.schema([]), plan.outputs, errors=scorer.keeps)
    for scored in scorer.score(selection.batches(partition), lambda b: plan.columns.feed(selection.dense(b))):
        made = results.rows(scored.batch, plan.answers(scored), scored.errors)
        columns = [scored.batch.columns[name] for name in plan.columns.kept.names]
        columns += [column.cast(spark_type(column.type)) for column in made.columns]
        yield pa.record_batch(columns, numbered(len(columns)))


def _of_files(
    plan: Plan, dataset: str, folder: PartsFolder, scorer: Scorer, shares: Iterable[Share]
) -> Iterator[tuple[int, int]]:
    for share in shares:
        # A part appears whole under a name that is its own, so a second attempt only replaces the first.
        batches = share.batches({dataset: plan.columns.columns})
        written = plan.write(scorer, batches, folder.part(share.number))
        yield written.rows, written.bad_rows

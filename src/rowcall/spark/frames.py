"""A DataFrame's columns as Arrow batches, and Arrow's types as Spark's."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.errors import PySparkTypeError
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import DataType

from rowcall.data.batch import Batch, rows_per_batch
from rowcall.data.columns.names import name_list
from rowcall.data.columns.stored_classes import CLASSES_KEY, with_classes
from rowcall.data.part import check_distinct
from rowcall.errors import InvalidInput, Option

DATA = "the data"  # what the local jobs call a table
_SPARSE = 0  # the `type` of a pyspark.ml vector
# Older versions of Spark lack this keyword, and always give UTC.
_IN_UTC = {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_type).parameters else {}
_WIDER = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
}


def schema_of(frame: DataFrame) -> pa.Schema:
    """The DataFrame's schema in Arrow's types, with each vector as a list."""
    check_distinct(frame.columns, DATA)
    vectors = _vectors(frame)
    kinds = {field.name: _arrow_type(field.dataType) for field in frame.schema}
    kinds |= dict.fromkeys(vectors, pa.list_(pa.float64()))
    # A column of a type that Arrow lacks is refused only if the job uses it.
    fields = (pa.field(name, pa.binary() if kind is None else kind) for name, kind in kinds.items())
    return pa.schema(with_classes(f, (frame.schema[f.name].metadata or {}).get(CLASSES_KEY)) for f in fields)


def _arrow_type(kind: DataType) -> pa.DataType | None:
    try:
        return to_arrow_type(kind, **_IN_UTC)
    except PySparkTypeError:
        return None


def spark_type(kind: pa.DataType) -> pa.DataType:
    """Spark has no unsigned integers and no half floats."""
    return pa.list_(spark_type(kind.value_type)) if pa.types.is_list(kind) else _WIDER.get(kind, kind)


def numbered(count: int) -> list[str]:
    """Temporary column names, because Spark reads a dot in a name as a nested field."""
    return [f"c{index}" for index in range(count)]


@dataclass(frozen=True)
class FrameColumns:
    """The columns that cross from the JVM, and those among them that hold vectors to be fed."""

    names: Sequence[str]
    vectors: Sequence[str]

    @classmethod
    def of(
        cls, frame: DataFrame, names: Sequence[str], fed: Iterable[str]
    ) -> tuple["FrameColumns", DataFrame]:
        if stuck := [name for name in names if _arrow_type(frame.schema[name].dataType) is None]:
            raise InvalidInput(
                f"Spark cannot hand {name_list(stuck)} to Python: cast it, or leave it out with ",
                Option("keep"),
            )
        own = dict(zip(frame.columns, numbered(len(frame.columns)), strict=True))
        narrowed = frame.toDF(*own.values()).selectExpr(*(own[name] for name in names))
        return cls(names, sorted(_vectors(frame).intersection(fed))), narrowed

    def batches(self, partition: Iterable[pa.RecordBatch]) -> Iterator[Batch]:
        source, first = f"partition {TaskContext.get().partitionId()}", 1
        for columns in partition:
            batch = Batch(columns.rename_columns(self.names), source, first, dataset=DATA)
            first += len(batch)
            # Size the batches by the dense size of sparse vectors.
            width = sum(pc.max(batch.columns[name].field("size")).as_py() or 0 for name in self.vectors)
            step = rows_per_batch(8 * width)
            for start in range(0, len(batch), step):
                yield from batch.slice(start, start + step).split(1.0)

    def dense(self, batch: Batch) -> Batch:
        columns = batch.columns
        for name in self.vectors:
            columns = columns.set_column(self.names.index(name), name, _as_lists(columns[name]))
        return replace(batch, columns=columns)


def _vectors(frame: DataFrame) -> set[str]:
    return {field.name for field in frame.schema if type(field.dataType).__name__ == "VectorUDT"}


def _as_lists(vectors: pa.StructArray) -> pa.Array:
    kind, size, indices, values = vectors.flatten()
    sparse = pc.equal(kind, _SPARSE).fill_null(False).to_numpy(zero_copy_only=False)
    if not sparse.any():
        return values
    stored = values.value_lengths().fill_null(0).to_numpy()
    offsets = np.append(0, np.where(sparse, size.fill_null(0).to_numpy(), stored).cumsum())
    rows = np.repeat(np.arange(len(vectors)), stored)
    places = np.arange(len(rows)) - np.repeat(stored.cumsum() - stored, stored)
    places[sparse[rows]] = indices.filter(sparse).flatten().to_numpy()
    flat = np.zeros(offsets[-1])
    flat[offsets[rows] + places] = values.flatten().to_numpy()
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), flat, mask=vectors.is_null())

"""What `predict` returns when it writes no file: a frame of the caller's own kind, or an Arrow table."""

import sys
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowcall.data.columns.stored_classes import CLASSES_KEY, stored_by_column
from rowcall.data.formats.pandas_frames import as_frame
from rowcall.models.registry import instance

_SCORES = pa.list_(pa.float32()), pa.list_(pa.float64())


def without_nameless_index(data: Any) -> Any:
    """The result gets the index from the caller's frame, so there is nothing to say about leaving it out."""
    if not instance("pandas", "DataFrame")(frame := as_frame(data)):
        return data
    return frame.reset_index([i for i, name in enumerate(frame.index.names) if name is None], drop=True)


def result_for(data: Any, columns: list[str], table: pa.Table, kept: int) -> Any:
    """`columns` are the data's, as the job saw them. The first `kept` columns of `table` passed through.

    A frame's own columns are taken from it, so that they keep the types that Arrow lacks.
    """
    data = as_frame(data)
    place_of = {name: place for place, name in enumerate(columns)}
    places, added = [place_of[name] for name in table.column_names[:kept]], table.column_names[kept:]
    if instance("pandas", "DataFrame")(data):
        # A named index comes after the frame's columns.
        own = data.iloc[:, [place for place in places if place < data.shape[1]]]
        outputs = [_series(table[name]).set_axis(data.index).rename(name) for name in added]
        frame = sys.modules["pandas"].concat([own, *outputs], axis=1)
        if stored := stored_by_column(table.schema):
            frame.attrs[CLASSES_KEY] = stored
        return frame
    if instance("polars", "DataFrame")(data):
        polars = sys.modules["polars"]
        return polars.DataFrame([*map(data.to_series, places), *polars.from_arrow(table.select(added))])
    if instance("polars", "LazyFrame")(data):
        polars, types = sys.modules["polars"], data.collect_schema()
        # Python objects came as text, which no cast turns back.
        own = {name: types[name] for name in table.column_names[:kept] if types[name] != polars.Object}
        return polars.DataFrame([c.cast(own.get(c.name, c.dtype)) for c in polars.from_arrow(table)])
    return table


def _series(column: pa.ChunkedArray) -> Any:
    """With a bad row among them, pandas would make floats of integers, and round the long ones."""
    if column.null_count and (pa.types.is_integer(column.type) or column.type == pa.bool_()):
        return column.to_pandas(integer_object_nulls=True).convert_dtypes()
    if column.type in _SCORES and not column.null_count and len(pc.list_value_length(column).unique()) == 1:
        matrix = pc.list_flatten(column).to_numpy().reshape(len(column), len(column[0]))
        # NumPy makes the rows' views in half of pyarrow's time.
        return sys.modules["pandas"].Series(np.fromiter(matrix, object, len(matrix)), copy=False)
    return column.to_pandas()

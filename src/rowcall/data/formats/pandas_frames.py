"""Frames, arrays and Python's own values as tables, where Arrow's conversion would lose or change some."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from rowcall.data.columns.arrow_types import (
    ARRAY_COLUMN,
    arrow_would_change,
    column_of_values,
    from_numpy,
    is_number,
    is_text,
    with_nulls,
)
from rowcall.data.columns.stored_classes import CLASSES_KEY, with_classes
from rowcall.data.formats.parse_numbers import text_field
from rowcall.errors import InvalidInput
from rowcall.models.registry import instance
from rowcall.tensors.column import holds_bins, with_named_bins


def as_frame(data: Any) -> Any:
    """A pandas or Polars series as a frame of one column. Anything else as it is."""
    if instance("pandas", "Series")(data) or instance("polars", "Series")(data):
        return data.to_frame(ARRAY_COLUMN if data.name in (None, "") else data.name)
    return data


def table_of(data: Any) -> pa.Table:
    """An Arrow table, a data frame, an array or a dict of columns.

    A column of Python objects that have no one type is text, as it is in JSON Lines.
    """
    data = as_frame(data)
    try:
        if isinstance(data, np.ndarray):
            data = np.atleast_1d(data)
            data = {name: data[name] for name in data.dtype.names or ()} or {ARRAY_COLUMN: data}
        if isinstance(data, Mapping):
            return _from_columns(data)
        if instance("polars", "DataFrame")(data):
            return _from_polars(data)
        table = _from_pandas(data) if instance("pandas", "DataFrame")(data) else pa.table(data)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise InvalidInput(f"data: {'; '.join(map(str, error.args))}") from None
    # After filtering or shuffling, Arrow turns row numbers into a column. Any other index holds keys.
    nameless = [field for field in table.schema if field.name.startswith("__index_level_")]
    return table.drop_columns([field.name for field in nameless if is_number(field.type)])


def _from_columns(data: Mapping[Any, Any]) -> pa.Table:
    fields, columns = [], []
    for name, values in data.items():
        if _holds_objects(values):
            column = None if isinstance(values, np.ndarray) else _in_one_type(values)
            values = values.tolist() if column is None else column
        if is_mixed := _is_mixed(values, column := _column(values)):  # perhaps only with missing values
            column = _column(values := with_nulls(values))
            is_mixed = _is_mixed(values, column)
        columns.append(column)
        fields.append(_mixed_field(str(name), column) if is_mixed else pa.field(str(name), column.type))
    if len(set(map(len, columns))) > 1:
        lengths = ", ".join(f"{len(column)} in {name!r}" for name, column in zip(data, columns, strict=True))
        raise ValueError(f"expected the same number of rows in every column, got {lengths}")
    return pa.table(columns, schema=pa.schema(fields))


def _holds_objects(values: Any) -> bool:
    dtype = getattr(values, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind == "O" and values.ndim == 1


def _column(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, list | tuple):
        if any(getattr(row, "ndim", 0) > 1 for row in values[:1]):
            values = [row.tolist() if hasattr(row, "tolist") else row for row in values]
        return column_of_values(values, None)
    if getattr(values, "ndim", 1) > 1 or isinstance(values, np.ndarray):
        return from_numpy(np.asanyarray(values))
    if isinstance(values, str | bytes):
        raise ValueError(f"expected an array or a list for each column, got {values[:20]!r}")
    return pa.array(values)


def _is_mixed(values: Any, column: pa.Array | pa.ChunkedArray) -> bool:
    is_listed_text = isinstance(values, list | tuple) and is_text(column.type)
    return is_listed_text and not all(issubclass(kind, str | None) for kind in set(map(type, values)))


def _mixed_field(name: str, text: pa.Array) -> pa.Field:
    return text_field(name, text.drop_null()[:200].to_pylist())


def _from_pandas(frame: Any) -> pa.Table:
    frame, mixed = frame.copy(deep=False), {}
    for place, dtype in enumerate(frame.dtypes):
        if holds_bins(dtype):
            # In Arrow, the bins of `pd.cut` would lose which end is closed.
            frame.isetitem(place, with_named_bins(frame.iloc[:, place]))
        elif instance("pandas", "SparseDtype")(dtype):  # which Arrow lacks
            frame.isetitem(place, frame.iloc[:, place].sparse.to_dense())
        elif dtype == np.dtype(object):
            objects = frame.iloc[:, place]
            if (column := _in_one_type(objects)) is None:
                column = mixed[place] = pa.array(objects.map(str, na_action="ignore"), pa.string())
            frame.isetitem(place, sys.modules["pandas"].arrays.ArrowExtensionArray(column))
    levels = list(map(frame.index.get_level_values, range(frame.index.nlevels)))
    if odd := [n for n, keys in enumerate(levels) if _holds_objects(keys) and _in_one_type(keys) is None]:
        levels = [keys.map(str, na_action="ignore") if n in odd else keys for n, keys in enumerate(levels)]
        frame = frame.set_index(levels)
    table = pa.table(frame)
    fields = [_mixed_field(f.name, mixed[n]) if n in mixed else f for n, f in enumerate(table.schema)]
    if isinstance(stored := frame.attrs.get(CLASSES_KEY), dict):
        fields = [with_classes(field, stored.get(field.name)) for field in fields]
    return pa.table(table.columns, schema=pa.schema(fields, table.schema.metadata))


def _in_one_type(objects: Any) -> pa.Array | None:
    with suppress(pa.ArrowException, OverflowError, TypeError):
        column = pa.array(objects, from_pandas=True)
        if is_text(column.type) or not arrow_would_change(objects.dropna().tolist(), from_pandas=True):
            return column
    return None


def _from_polars(frame: Any) -> pa.Table:
    """Polars would hand over a Python object as its address, and has 128-bit integers, which Arrow lacks."""
    polars = sys.modules["polars"]
    odd = [column for column in frame if str(column.dtype) in ("Object", "Int128", "UInt128")]
    texts = [polars.Series(c.name, [v if v is None else str(v) for v in c], polars.String) for c in odd]
    return pa.table(frame.with_columns(texts) if texts else frame)


def with_index_marked(schema: pa.Schema) -> pa.Schema:
    """The fields alone, with those that pandas saved from an index marked as such."""
    try:
        index = list(schema.pandas_metadata["index_columns"])
    except (ValueError, TypeError, KeyError, RecursionError):  # none, or not as pandas writes it
        index = []
    return pa.schema(with_origin(field, "index") if field.name in index else field for field in schema)


def with_origin(field: pa.Field, place: str) -> pa.Field:
    return field.with_metadata((field.metadata or {}) | {b"rowcall.place": place.encode()})


def origin_of(field: pa.Field) -> str:
    """Where a column comes from, or "" for an ordinary one.

    "index": a data frame's index. "folder": the names of folders. "file": the bytes of files. "corpus": a
    .txt file whose header may be its first text. "capture": a server wrote it beside a request's inputs.
    "prediction": a `column://` model reads it, or it was given as the label.
    """
    return str((field.metadata or {}).get(b"rowcall.place", b"").decode(errors="replace"))

"""Columns of strings as codes and a dictionary, made with no Python object for a cell."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowcall.data.columns.arrow_types import is_text, values_type, without_views
from rowcall.data.columns.to_numpy import numbers_of, objects_of
from rowcall.tensors import Array, Signature
from rowcall.tensors.categorical import Categorical
from rowcall.tensors.signature import column_names
from rowcall.tensors.spec import names_for

_LEAST_ROWS = 256  # of a frame: fewer are quicker to check cell by cell


def encoded(column: pa.Array) -> tuple[Array, pa.Array]:
    """Each row's code, and the values that the codes stand for. A null is one of the values."""
    if not pa.types.is_dictionary(column.type):
        column = pc.dictionary_encode(without_views(column))
    codes, values = column.indices, without_views(column.dictionary)
    codes = codes if codes.type == pa.int32() else codes.cast(pa.int32())
    if len(values) > len(codes):  # a slice of a table keeps the whole table's dictionary
        used = pc.dictionary_encode(codes)
        codes, values = used.indices, values.take(used.dictionary)
    if codes.null_count:
        codes, values = codes.fill_null(len(values)), pa.concat_arrays([values, pa.nulls(1, values.type)])
    return numbers_of(codes) if len(codes) else np.empty(0, np.int32), values


def frame_columns(frame: Any, signature: Signature) -> object:
    """A frame's columns by input, with a `Categorical` for each category. Otherwise the frame as it is."""
    present = column_names(frame) or []
    names = names_for(signature.inputs, present)
    is_large = hasattr(frame, "__len__") and len(frame) >= _LEAST_ROWS
    if None in names or not is_large or not signature._takes_columns(present):
        return frame
    columns = {spec.name: frame[name] for spec, name in zip(signature.inputs, names, strict=True)}
    for spec in signature.inputs:
        if spec.column.is_category and spec.shape == (None,):
            columns[spec.name] = _as_categorical(columns[spec.name])
    return columns


def _as_categorical(series: Any) -> Any:
    """A column that holds anything but strings is left to the signature's check."""
    with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
        column = series.to_arrow() if hasattr(series, "to_arrow") else series
        column = column if isinstance(column, pa.Array | pa.ChunkedArray) else pa.array(column)
        if is_text(values_type(column.type)):
            codes, values = encoded(
                column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
            )
            return Categorical(codes, objects_of(values))
    return series

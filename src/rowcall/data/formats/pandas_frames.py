"""What pandas needs beyond Arrow's own conversion: its index, and columns of mixed objects."""

from typing import Any

import pyarrow as pa

from rowcall.data.columns.arrow_types import ARRAY_COLUMN, as_table, is_number
from rowcall.data.columns.stored_classes import CLASSES_KEY, with_classes
from rowcall.data.formats.parse_numbers import text_field
from rowcall.errors import InvalidInput
from rowcall.models.registry import instance
from rowcall.tensors.column import with_named_bins


def as_frame(data: Any) -> Any:
    """A pandas or Polars series as a frame of one column. Anything else as it is."""
    if instance("pandas", "Series")(data) or instance("polars", "Series")(data):
        return data.to_frame(ARRAY_COLUMN if data.name in (None, "") else data.name)
    return data


def table_of(data: Any) -> pa.Table:
    """As `as_table`. A pandas column whose values have no one type is text, as it is in JSON Lines."""
    data = _with_named_bins(as_frame(data))
    try:
        table = as_table(data)
    except InvalidInput:
        if not (hasattr(data, "iloc") and hasattr(data, "columns")):
            raise
        table = _table_of_odd_columns(data)
    if instance("pandas", "DataFrame")(data) and isinstance(stored := data.attrs.get(CLASSES_KEY), dict):
        fields = [with_classes(field, stored.get(field.name)) for field in table.schema]
        table = pa.table(table.columns, schema=pa.schema(fields, table.schema.metadata))
    # After filtering or shuffling, Arrow turns row numbers into a column. Any other index holds keys.
    nameless = [field for field in table.schema if field.name.startswith("__index_level_")]
    return table.drop_columns([field.name for field in nameless if is_number(field.type)])


def _with_named_bins(data: Any) -> Any:
    """The bins of `pd.cut` as pandas shows them. In Arrow they would lose which end is closed."""
    if instance("pandas", "DataFrame")(data):
        for place, dtype in enumerate(data.dtypes):
            if instance("pandas", "IntervalIndex")(getattr(dtype, "categories", None)):
                data = data.copy(deep=False)
                data.isetitem(place, with_named_bins(data.iloc[:, place]))
    return data


def _table_of_odd_columns(frame: Any) -> pa.Table:
    mixed, frame = [], frame.copy(deep=False)
    for place, (name, column) in enumerate(list(frame.items())):
        if hasattr(column, "sparse"):  # which Arrow lacks
            frame.isetitem(place, column.sparse.to_dense())
        elif column.dtype == object and not _has_one_type(column):
            frame.isetitem(place, column.map(str, na_action="ignore"))
            mixed.append(str(name))
    table = as_table(frame)
    for place, name in enumerate(table.column_names):
        if name in mixed:
            text = table.column(place).cast(pa.string())
            table = table.set_column(place, text_field(name, text.drop_null()[:200].to_pylist()), text)
    return table


def _has_one_type(column: Any) -> bool:
    try:
        pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return False
    return True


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

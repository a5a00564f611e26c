"""`label=` as a series, an array, a list or a frame, which becomes columns of the data."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any, Protocol

import pyarrow as pa

from rowcall.data.columns.names import ColumnNames, Selector
from rowcall.data.formats.pandas_frames import as_frame, table_of, with_origin
from rowcall.data.streams import Chunk, are_paths, are_records, stream_of
from rowcall.errors import InvalidInput, Option
from rowcall.models.registry import instance


class LabelValues(Protocol):
    def __array__(self) -> Any: ...


def _are_names(label: Any) -> bool:
    """A list names columns, unless it has an item twice, or one that cannot be a name."""
    if isinstance(label, list | tuple) or instance("pandas", "Index")(label):
        return all(isinstance(item, str | Integral) for item in label) and len(set(label)) == len(label)
    return not hasattr(label, "__array__")


def with_labels(data: Any, label: Any) -> tuple[object, Selector]:
    """The data with a column for each one of the labels, and their names. A label that is a name is kept."""
    if _are_names(label):
        return data, label
    if are_paths(data) or (isinstance(data, list | tuple) and not are_records(data)):
        problem = (
            ": expected a column's name, since the labels themselves go only with one data set in Python"
        )
        raise InvalidInput(Option("label"), problem)
    own = list(getattr(label, "columns", [getattr(label, "name", None)]))
    label, rows = as_frame(label), as_frame(data)
    if instance("pandas", "DataFrame")(label):
        index = rows.index if instance("pandas", "DataFrame")(rows) else label.index
        if not index.equals(label.index) and set(index) == set(label.index):
            problem = ": its index has the data's rows in another order. Give labels.loc[data.index]"
            raise InvalidInput(Option("label"), problem, ", or labels.to_numpy() to pair them by position")
        label = label.reset_index(drop=True)
    table, stream = table_of(label if hasattr(label, "columns") else {"label": label}), stream_of(data)
    names: list[str] = []
    for name in table.column_names:
        while ColumnNames([*stream.schema.names, *names]).find(name):
            name = f"{name} (given)"
        names.append(name)

    def check_rows(count: int, more: str = "") -> None:
        if count != len(table):
            problem = f": expected one for each row, got {len(table):,} for {count:,}{more} rows"
            raise InvalidInput(Option("label"), problem)

    def read(wanted: list[str]) -> Iterator[Chunk]:
        start = 0
        for chunk in stream.read([name for name in wanted if name not in names] or stream.schema.names[:1]):
            if start + len(chunk) > len(table):
                check_rows(start + len(chunk), " or more")
            chunk = pa.table(chunk)
            for name, column in zip(names, table.slice(start, len(chunk)).columns, strict=True):
                chunk = chunk.append_column(name, column)
            start += len(chunk)
            yield chunk
        check_rows(start)

    if stream.rows is not None:
        check_rows(stream.rows)
    # With label=frame["y"], the frame's own column y is no feature.
    fields = [with_origin(field, "prediction") if field.name in own else field for field in stream.schema]
    schema = pa.schema([*fields, *(field.with_name(n) for field, n in zip(table.schema, names, strict=True))])
    return replace(stream, schema=schema, read=read), names

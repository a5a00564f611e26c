"""Outputs of the type `json` as nested columns: lists and structs that hold every row's value."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import Any

import msgspec
import pyarrow as pa

from rowcall.data.output.to_text import JsonText
from rowcall.errors import ModelError, Option
from rowcall.tensors import TensorSpec

log = logging.getLogger("rowcall")

#: What values have shown: None (nothing yet), a scalar's type, a list of one layout, or a dict of layouts.
Layout = Any

_MOST_FIELDS = 256  # more keys than these are data, such as words, and not the names of fields
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_LARGE_INT = "an integer that a float would round"
_WIDER = {frozenset({int, float}): float, frozenset({int, _LARGE_INT}): _LARGE_INT}


class _NoType(Exception):
    """No one column type holds all the values."""


class NestedColumn:
    """Learns a column's type from its values."""

    def __init__(self, sample: bytes) -> None:
        self._layout: Layout = None
        self.learn(msgspec.json.decode(sample))

    def learn(self, values: Iterable[Any]) -> None:
        try:
            for value in values if self._layout is not _NoType else ():
                self._layout = _widened(self._layout, value)
        except _NoType:
            self._layout = _NoType

    def arrow_type(self, *, complete: bool = False) -> pa.DataType | None:
        """None if the values must stay JSON text. With `complete`, also if a list has shown no item."""
        try:
            return _arrow_type(self._layout, complete)
        except _NoType:
            return None


def declared_type(spec: TensorSpec) -> pa.DataType | None:
    """The type that the output's sample shows, for a job whose tasks must agree on it before they start."""
    return NestedColumn(spec.column.json_sample).arrow_type(complete=True)


def as_declared(spec: TensorSpec, values: Sequence[Any]) -> pa.Array:
    """Arrow by itself would drop a field that the type lacks."""
    column = NestedColumn(spec.column.json_sample)
    declared = column.arrow_type()
    column.learn(values)
    if (needed := column.arrow_type()) != declared:
        raise ModelError(
            f"output {spec.name!r}: every part has the type that the model's example showed, {declared}, but "
            f"some rows need {needed or 'JSON text'}. Write JSON Lines, or give an ",
            Option("example"),
            " whose answers show every field",
        )
    return pa.array(values, declared)


class Nester:
    """Turns the `JsonText` columns of tables into nested ones, once it has learned from all of them."""

    def __init__(self, schema: pa.Schema) -> None:
        kinds = enumerate(schema.types)
        self._columns = {n: NestedColumn(kind.sample) for n, kind in kinds if isinstance(kind, JsonText)}

    def learn(self, table: pa.Table) -> None:
        for place, column in self._columns.items():
            column.learn(_values(table.column(place)))

    def nested(self, table: pa.Table) -> pa.Table:
        for place, column in self._columns.items():
            kind, text = column.arrow_type(), table.column(place)
            made = text.cast(pa.string()) if kind is None else pa.array(_values(text), kind)
            table = table.set_column(place, table.field(place).name, made)
        return table

    def report(self, schema: pa.Schema) -> None:
        for place, column in self._columns.items():
            if column.arrow_type() is None:
                log.warning("%r holds JSON text, since no one type fits its values", schema.names[place])


def with_nested_columns(table: pa.Table) -> pa.Table:
    nester = Nester(table.schema)
    nester.learn(table)
    nester.report(table.schema)
    return nester.nested(table)


class NestingWriter:
    """A file's schema comes before its rows, so they wait in a temporary file until the last has shown it."""

    def __init__(self, open_writer: Callable[[pa.Schema], Any], schema: pa.Schema) -> None:
        self._open_writer, self._schema, self._nester = open_writer, schema, Nester(schema)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._spool = pa.ipc.new_stream(self._file, schema, options=pa.ipc.IpcWriteOptions(compression="lz4"))

    def write_table(self, table: pa.Table) -> None:
        self._nester.learn(table)
        self._spool.write_table(table.combine_chunks())

    def finish(self) -> None:
        self._spool.close()
        self._file.seek(0)
        self._nester.report(self._schema)
        schema = self._nester.nested(pa.Table.from_batches([], self._schema)).schema
        with closing(self._open_writer(schema)) as writer:
            for batch in pa.ipc.open_stream(self._file):
                writer.write_table(self._nester.nested(pa.Table.from_batches([batch])))

    def close(self) -> None:
        self._file.close()


def _values(column: pa.ChunkedArray) -> list[Any]:
    return [text and msgspec.json.decode(text) for text in column.cast(pa.string()).to_pylist()]


def _widened(layout: Layout, value: Any) -> Layout:
    """A layout that also holds `value`. It may be `layout` itself, changed."""
    kind: Any = type(value)
    if kind in (list, dict):
        layout = ([None] if kind is list else {}) if layout is None else layout
        if type(layout) is not kind:
            raise _NoType
        for key, item in value.items() if kind is dict else ((0, item) for item in value):
            layout[key] = _widened(layout.get(key) if kind is dict else layout[0], item)
        if len(layout) > _MOST_FIELDS:
            raise _NoType
        return layout
    if kind is int and abs(value) > 2**53:
        if value >= 2**63:
            raise _NoType
        kind = _LARGE_INT
    if value is None or layout is kind:
        return layout
    if isinstance(layout, list | dict):
        raise _NoType
    if wider := kind if layout is None else _WIDER.get(frozenset({layout, kind})):
        return wider
    raise _NoType


def _arrow_type(layout: Layout, complete: bool) -> pa.DataType:
    if layout is _NoType or layout == {} or (layout is None and complete):  # Parquet has no empty struct
        raise _NoType
    if isinstance(layout, list):
        return pa.list_(_arrow_type(layout[0], complete))
    if isinstance(layout, dict):
        return pa.struct([(key, _arrow_type(inner, complete)) for key, inner in layout.items()])
    return pa.null() if layout is None else _SCALARS[int if layout is _LARGE_INT else layout]

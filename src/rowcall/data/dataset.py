"""A data set: files or a table, streamed in order."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypedDict

import pyarrow as pa

from rowcall.data.batch import Batch
from rowcall.data.columns.names import Names, some
from rowcall.data.files import FORMATS, File, find_files
from rowcall.data.formats.csv import CsvReader
from rowcall.data.formats.csv_sniff import Dialect
from rowcall.data.formats.jsonl import jsonl_batches, jsonl_schema
from rowcall.data.formats.npy import numpy_batches, numpy_schema
from rowcall.data.formats.pandas_frames import from_place, table_of, with_index_marked
from rowcall.data.formats.parquet_arrow import (
    arrow_batches,
    arrow_schema,
    parquet_batches,
    parquet_schema,
    row_groups,
)
from rowcall.data.formats.parse_numbers import holds, text_field, widened
from rowcall.data.readahead import in_order
from rowcall.errors import BadData, InvalidInput
from rowcall.host import usable_cpus
from rowcall.tensors import listed

log = logging.getLogger("rowcall")

# At most _THREADS x _DEPTH batches wait. A thread must hold most of a row group to be of use to the next.
_THREADS = 4
_DEPTH = 8


@dataclass(frozen=True)
class Part:
    """A file, or some row groups of a Parquet file. It can be pickled and read in another process."""

    file: File
    dialect: Dialect
    #: The data set's columns, whose names the batches take.
    columns: tuple[str, ...] = ()
    row_groups: range | None = None
    #: The schema of a JSON Lines file, which takes a pass over the file to learn.
    schema: pa.Schema | None = None

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        """The part's rows. `done` is the fraction of the file."""
        file = self.file
        with file.blamed():
            schema, read = self.open()
            if not schema.names:
                return
            own = self._match(schema.names, columns)
            since = None
            # A batch without columns has no rows, so one is read even if the folders hold all that is wanted.
            for batch in read(list(own.values()) or schema.names[:1]):
                rows = batch.columns.rename_columns(list(own)) if own else batch.columns
                for name in (name for name in columns if name not in own):
                    value = file.partition.get(name)
                    rows = rows.append_column(name, pa.repeat(value, len(batch)))
                yield from replace(batch, columns=rows.select(columns)).split(
                    batch.done * (self.row_groups is not None) if since is None else since
                )
                since = batch.done

    def open(self) -> tuple[pa.Schema, Callable[[list[str]], Iterator[Batch]]]:
        """The file's own schema, and a function that reads some of its columns."""
        file = self.file
        with file.blamed():
            read: Callable[[list[str]], Iterator[Batch]]
            if file.format == "parquet":
                schema, read = parquet_schema(file), partial(parquet_batches, file, groups=self.row_groups)
            elif file.format == "arrow":
                schema = arrow_schema(file)
                read = partial(arrow_batches, file, schema)
            elif file.format == "csv":
                reader = CsvReader(file, self.dialect)
                schema, read = reader.schema, reader.batches
            elif file.format == "jsonl":
                schema = jsonl_schema(file) if self.schema is None else self.schema
                return schema, lambda names: jsonl_batches(file, pa.schema(map(schema.field, names)))
            else:
                schema, read = numpy_schema(file), partial(numpy_batches, file)
        _check_distinct(schema.names, file.name)
        return schema, read

    def _match(self, present: list[str], columns: Sequence[str]) -> dict[str, str]:
        """This file's name for each of the data set's `columns` that it holds."""
        # A column that bears one of the data set's names exactly cannot stand in for another.
        exact, known = set(present), set(self.columns)
        others = Names([name for name in present if name not in known])
        found = {name: name if name in exact else others.find(name) for name in columns}
        own = {name: its for name, its in found.items() if its is not None}  # "" is a name too
        missing = [name for name in columns if name not in own and name not in self.file.partition]
        # JSON leaves out a key that has no value, and may do so on every line of a file.
        if missing and self.file.format != "jsonl":
            raise InvalidInput(
                f"{self.file.name} lacks {some(missing)}, which the first file has; its columns are "
                f"{some(present)}. Leave the file out, or choose other columns with --input and --keep"
            )
        first = Names(self.columns)
        extra = [name for name in present if name not in known and first.find(name) is None]
        if extra and not (self.row_groups and self.row_groups.start):
            log.warning("%s: left out %s, which the first file does not have", self.file.name, some(extra))
        return own


class Reading(TypedDict, total=False):
    """The options that a job passes on to its data sets."""

    format: str | None
    delimiter: str | None
    decimal: str | None
    header_row: int | None
    quotes: bool


class DataSet:
    """A path, folder, glob or URI, a list of them, or a table, data frame, array or dict of arrays.

    `schema` has the first file's columns, with types that hold the values of every file.
    """

    def __init__(
        self,
        data: object,
        *,
        format: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        header_row: int | None = None,
        quotes: bool = True,
    ) -> None:
        if format is not None and format not in FORMATS:
            raise InvalidInput(f"--format: expected one of {listed(FORMATS)}, got {format!r}")
        dialect = Dialect("\t" if delimiter in ("tab", r"\t") else delimiter, decimal, header_row, quotes)
        self.files: list[File] = []
        self._whole: list[Part] = []
        self._table: pa.Table | None = None
        paths: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
        if paths and all(isinstance(path, str | os.PathLike) for path in paths):
            locations = [os.fspath(path) for path in paths]
            self.name = ", ".join(locations)
            self.files = [file for location in locations for file in find_files(location, format)]
            self.schema = self._survey(dialect)
        else:
            self.name, self._table = "the data", table_of(data)
            self.schema = with_index_marked(self._table.schema)
            _check_distinct(self.schema.names, self.name)
        if not self.schema.names:
            raise BadData(f"{self.name} is empty: it has no columns")

    def parts(self) -> Iterator[Part]:
        """The pieces of the files that can be read independently, in order."""
        for part in self._whole:
            if part.file.format != "parquet":
                yield part
                continue
            with part.file.blamed():
                runs = list(row_groups(part.file))
            yield from (replace(part, row_groups=run) for run in runs)

    def batches(self, columns: Sequence[str] | None = None) -> "Batches":
        """The rows of these columns, or of all, as an iterable that reads them afresh each time."""
        names = self.schema.names if columns is None else list(dict.fromkeys(columns))
        if not names or not set(names) <= set(self.schema.names):
            raise InvalidInput(f"expected some of the columns {some(self.schema.names)}, got {some(names)}")
        return Batches(partial(self._read_files if self._table is None else self._read_table, names))

    def _survey(self, dialect: Dialect) -> pa.Schema:
        """List the files that have columns in `_whole`, and find the schema."""
        fields: dict[str, pa.Field] = {}
        known, settled = Names([]), False
        for file in self.files:
            if not file.size and file.format in ("csv", "jsonl"):
                continue
            part = Part(file, dialect)
            if settled and file.format == "csv":
                # Its columns can only be text, so there is nothing to learn by opening it yet.
                if self._whole[-1].file.format != "csv":
                    fields = {name: widened(field, pa.string()) for name, field in fields.items()}
                self._whole.append(part)
                continue
            if not (schema := part.open()[0]).names:
                continue
            self._whole.append(replace(part, schema=schema) if file.format == "jsonl" else part)
            if not settled:
                fields = {field.name: field for field in with_index_marked(schema)}
                fields |= {key: self._folder_field(key) for key in file.partition if key not in fields}
                # A file that is only a header cannot tell which columns are numbers, so the next is asked.
                known, settled = Names(list(fields)), any(holds(field) != "nothing" for field in schema)
            for field in schema:
                if (name := field.name if field.name in fields else known.find(field.name)) is not None:
                    fields[name] = widened(fields[name], field.type)
        columns = tuple(fields)
        self._whole = [replace(part, columns=columns) for part in self._whole]
        return pa.schema(fields.values())

    def _folder_field(self, key: str) -> pa.Field:
        return from_place(text_field(key, [file.partition.get(key) or "" for file in self.files]), "folder")

    def _read_table(self, names: list[str]) -> Generator[Batch, None, None]:
        assert self._table is not None
        read, total = 0, self._table.num_rows
        for rows in self._table.select(names).to_batches():
            if rows.num_rows:
                before, read = read, read + rows.num_rows
                yield from Batch(rows, self.name, before + 1, done=read / total).split(before / total)

    def _read_files(self, names: list[str]) -> Generator[Batch, None, None]:
        starts, total = {}, 0
        for part in self._whole:
            starts[part.file] = total
            total += part.file.size

        def read(part: Part) -> Iterator[Batch]:
            for batch in part.batches(names):
                yield replace(batch, done=(starts[part.file] + batch.done * part.file.size) / total)

        threads = min(usable_cpus(), _THREADS)
        with closing(in_order(map(read, self.parts()), threads=threads, depth=_DEPTH)) as batches:
            yield from batches


@dataclass(frozen=True)
class Batches:
    """Batches that can be iterated any number of times. Closing an iterator stops its threads."""

    read: Callable[[], Generator[Batch, None, None]]

    def __iter__(self) -> Generator[Batch, None, None]:
        return self.read()


def _check_distinct(names: Sequence[str], source: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise BadData(f"{source}: more than one column is called {some(repeated)}; rename all but one")

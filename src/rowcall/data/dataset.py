"""A data set: files or a table, streamed in order."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, TypedDict

import pyarrow as pa

from rowcall.data.batch import Batch
from rowcall.data.columns.file_columns import contents_field
from rowcall.data.columns.names import ColumnNames, name_list
from rowcall.data.files import File, find_files
from rowcall.data.formats import FORMATS
from rowcall.data.formats.csv_sniff import CsvDialect
from rowcall.data.formats.pandas_frames import origin_of, with_index_marked, with_origin
from rowcall.data.formats.parse_numbers import content_of, text_field, widen_field
from rowcall.data.formats.whole_files import in_runs
from rowcall.data.part import Part
from rowcall.data.path_column import PathColumn
from rowcall.data.readahead import read_in_order
from rowcall.data.streams import NAME, Stream, are_paths, first_rows, stream_of
from rowcall.errors import BadData, InvalidInput, Option, without_passwords
from rowcall.host import usable_cpus
from rowcall.tensors import listed

# At most _THREADS x _DEPTH batches wait. Threads overlap only if each can buffer most of a row group.
_THREADS = 4
_DEPTH = 8


class ReadOptions(TypedDict, total=False):
    """The options that a job passes on to its data sets."""

    format: str | None
    delimiter: str | None
    decimal: str | None
    header_row: int | None
    quotes: bool
    encoding: str | None
    sheet: str | None
    path_column: str | None


class DataSet:
    """A path, folder, glob or URI, a list of them, or any data in Python that `streams` knows.

    `schema` has the first file's columns, with types that hold the values of every file.
    With `alone`, no other data set shares the options, so one that this data cannot use is refused.
    """

    def __init__(
        self,
        data: Any,
        *,
        format: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        header_row: int | None = None,
        quotes: bool = True,
        encoding: str | None = None,
        sheet: str | None = None,
        path_column: str | None = None,
        alone: bool = True,
    ) -> None:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise InvalidInput(
                Option("encoding"), f": expected a name such as 'cp1252' or 'utf-16', got {encoding!r}"
            ) from None
        if format is not None and format not in FORMATS:
            raise InvalidInput(Option("format"), f": expected one of {listed(FORMATS)}, got {format!r}")
        dialect = CsvDialect("\t" if delimiter in ("tab", r"\t") else delimiter, decimal, header_row, quotes)
        self.files: list[File] = []
        self._file_parts: list[Part] = []
        self._stream: Stream | None = None
        if are_paths(data):
            locations = [os.fspath(path) for path in (data if isinstance(data, list | tuple) else [data])]
            self.name = ", ".join(map(without_passwords, locations))
            forced = None if format is None else FORMATS[format]
            found = (file for location in locations for file in find_files(location, forced))
            sheet = None if sheet is None else str(sheet)
            self.files = [replace(file, encoding=encoding, sheet=sheet) for file in found]
        else:
            self.name, self._stream = NAME, stream_of(data)
        given = vars(dialect) | {"quotes": None if quotes else False, "encoding": encoding, "sheet": sheet}
        given["format"] = None if self.files else format
        used = {option for file in self.files for option in file.format.options}
        #: The options that were given and that change nothing for this data.
        self.unused = [name for name, value in given.items() if value is not None and name not in used]
        if alone:
            check_options_used([self])
        self.schema = self._infer_schema(dialect) if self._stream is None else self._stream.schema
        if not self.schema.names:
            raise BadData(f"{self.name} is empty: it has no columns")
        self._paths = None if path_column is None else PathColumn.of(self.schema, path_column)
        if self._paths:
            self.schema = self.schema.append(contents_field(self._paths.contents, self._paths.name))
            self._file_parts = [replace(part, paths=self._paths) for part in self._file_parts]

    def parts(self) -> Iterator[Part]:
        """The pieces of the files that can be read independently, in order."""
        for part in self._file_parts:
            format = part.file.format
            if format.parts is None:
                yield part
                continue
            with part.file.naming_errors():
                runs = list(format.load(format.parts)(part.file))
            yield from (replace(part, row_groups=run) for run in runs)

    def batches(self, columns: Sequence[str] | None = None) -> "Batches":
        """The rows of these columns, or of all, as an iterable that reads them afresh each time.

        Data that may be an iterator needs `streams.rereadable` first, for more than one pass.
        """
        names = self.schema.names if columns is None else list(dict.fromkeys(columns))
        if not names or not set(names) <= set(self.schema.names):
            raise InvalidInput(
                f"expected some of the columns {name_list(self.schema.names)}, got {name_list(names)}"
            )
        if self._stream is None:
            return Batches(partial(self._read_files, names))
        if (paths := self._paths) and paths.contents in names:
            stored = Batches(partial(self._stream.batches, paths.stored(names)))
            return Batches(partial(paths.read, stored, names))
        return Batches(partial(self._stream.batches, names))

    def head(self, columns: Sequence[str]) -> list[Batch]:
        """The first rows, at no loss to data that can be read only once."""
        if self._stream is not None and self._stream.once:
            rest = self._stream.batches(self._stream.schema.names)
            first = first_rows(rest)
            self._stream = replace(self._stream, read=lambda names: (b.columns for b in chain(first, rest)))
            return first
        with closing(iter(self.batches(columns))) as batches:
            return first_rows(batches)

    def _infer_schema(self, dialect: CsvDialect) -> pa.Schema:
        """List the files that have columns in `_file_parts`, and find the schema."""
        fields: dict[str, pa.Field] = {}
        known, settled, optional = ColumnNames([]), False, set[str]()
        for file in in_runs(self.files):
            if not file.size and file.format.is_text:
                continue
            part = Part(file, dialect)
            if settled and file.format.is_flat:
                # Its columns can only be text, so there is nothing to learn by opening it yet.
                if not self._file_parts[-1].file.format.is_flat:
                    fields = {name: widen_field(field, pa.string()) for name, field in fields.items()}
                self._file_parts.append(part)
                continue
            if not (schema := part.open().schema).names:
                continue
            self._file_parts.append(replace(part, schema=schema) if file.format.is_schemaless else part)
            if not settled:
                fields = {field.name: field for field in with_index_marked(schema)}
                fields |= {key: self._folder_field(key) for key in file.partition if key not in fields}
                # A header without rows does not show which columns are numbers. The next file may.
                settled = any(content_of(field) != "nothing" for field in schema)
                known = ColumnNames(list(fields))
            for field in schema:
                if origin_of(field) == "capture":
                    optional.add(fields.setdefault(field.name, field).name)
                if (name := field.name if field.name in fields else known.find(field.name)) is not None:
                    fields[name] = widen_field(fields[name], field.type)
        columns = tuple(fields)
        self._file_parts = [
            replace(part, columns=columns, optional=frozenset(optional)) for part in self._file_parts
        ]
        return pa.schema(fields.values())

    def _folder_field(self, key: str) -> pa.Field:
        return with_origin(text_field(key, [file.partition.get(key) or "" for file in self.files]), "folder")

    def _read_files(self, names: list[str]) -> Generator[Batch, None, None]:
        starts, total = {}, 0
        for part in self._file_parts:
            starts[part.file] = total
            total += part.file.size

        def read(part: Part) -> Iterator[Batch]:
            for batch in part.batches(names):
                yield replace(batch, done=(starts[part.file] + batch.done * part.file.size) / total)

        threads = min(usable_cpus(), _THREADS)
        with closing(read_in_order(map(read, self.parts()), threads=threads, depth=_DEPTH)) as batches:
            yield from batches


def check_options_used(datasets: Sequence[DataSet]) -> None:
    for name in datasets[0].unused:
        if all(name in dataset.unused for dataset in datasets):
            titles = dict.fromkeys(file.format.title for dataset in datasets for file in dataset.files)
            option = Option(name, False) if name == "quotes" else Option(name)
            raise InvalidInput(
                option, f" does not apply to {' or '.join(titles) or 'data in Python'}: leave it out"
            )


@dataclass(frozen=True)
class Batches:
    """Batches that can be iterated any number of times. Closing an iterator stops its threads."""

    read: Callable[[], Generator[Batch, None, None]]

    def __iter__(self) -> Generator[Batch, None, None]:
        return self.read()

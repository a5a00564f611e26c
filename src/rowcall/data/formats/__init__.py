"""The file formats. To add one, write its module in this folder and add a row to `FORMATS`.

Rows name their code by import string, so that `rowcall --help` can list them without importing pyarrow.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import pyarrow as pa

    from rowcall.data.batch import Batch


class PartReader(Protocol):
    """Reads one `Part`, which is the only argument of its constructor."""

    #: The file's own columns.
    schema: "pa.Schema"

    def batches(self, names: Sequence[str]) -> Iterator["Batch"]: ...


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    title: str
    #: Help and messages show `suffixes`. `other_suffixes` are only recognised.
    suffixes: tuple[str, ...]
    other_suffixes: tuple[str, ...] = ()
    #: A `PartReader` class, which gives the schema and the rows.
    reader: str
    #: `(file)` -> ranges of row groups that can be read independently. By default a file is one part.
    parts: str | None = None
    #: For a table that is a folder: the name of its log there, and `(filesystem, path, location)` -> files.
    log_folder: str | None = None
    files: str | None = None
    #: `(stream, schema, file_name)` -> an object with `write_table(table)` and `close()`.
    writer: str | None = None
    #: Text, which may be compressed or empty.
    is_text: bool = False
    #: Every cell is text. An output of fixed size is written as one column for each value.
    is_flat: bool = False
    #: Each row names its own columns. So a file may lack a column, and its schema takes a full pass.
    is_schemaless: bool = False
    #: Each file is one row, with its bytes in a column of this name.
    row_column: str | None = None
    #: The reading options that it follows.
    options: tuple[str, ...] = ()

    def load(self, member: str) -> Any:
        """The reader, parts or writer that this row names as "module:name"."""
        return resolve_name(f"{__name__}.{member}")


# rowcall's own models cannot decode these. They are listed to be bad rows, and not to be skipped.
_OTHER_IMAGES = (".heic", ".heif", ".avif", ".jp2", ".jxl", ".ppm", ".pgm", ".dcm")
_JSON_LINES = Format(
    name="jsonl",
    title="JSON Lines",
    suffixes=(".jsonl",),
    other_suffixes=(".ndjson",),
    options=("encoding",),
    reader="json.lines:JsonReader",
    writer="json.lines:JsonLinesWriter",
    is_text=True,
    is_schemaless=True,
)

FORMATS = {
    row.name: row
    for row in (
        Format(
            name="parquet",
            title="Parquet",
            suffixes=(".parquet",),
            other_suffixes=(".pq",),
            reader="parquet_arrow:ParquetReader",
            parts="parquet_arrow:row_groups",
            writer="parquet_arrow:parquet_writer",
        ),
        Format(
            name="csv",
            title="CSV",
            suffixes=(".csv", ".tsv"),
            other_suffixes=(".tab", ".txt"),
            reader="csv:CsvReader",
            writer="csv:CsvWriter",
            options=("delimiter", "decimal", "header_row", "quotes", "encoding"),
            is_text=True,
            is_flat=True,
        ),
        _JSON_LINES,
        # Either name may hold either layout, so they share a reader. It is written as JSON Lines.
        replace(_JSON_LINES, name="json", title="JSON", suffixes=(), other_suffixes=(".json",)),
        Format(
            name="lines",
            title="text",
            suffixes=(),
            reader="lines:LinesReader",
            is_text=True,
            is_flat=True,
            options=("encoding",),
        ),
        Format(
            name="excel",
            title="Excel",
            suffixes=(".xlsx",),
            other_suffixes=(".xlsm", ".xlsb", ".xls", ".ods"),
            reader="workbook.sheet:WorkbookReader",
            options=("sheet", "decimal", "header_row"),
        ),
        Format(
            name="delta",
            title="Delta",
            suffixes=(),
            log_folder="_delta_log",
            files="delta:table_files",
            reader="delta:DeltaReader",
            parts="parquet_arrow:row_groups",
        ),
        Format(
            name="arrow",
            title="Arrow",
            suffixes=(".arrow",),
            other_suffixes=(".arrows", ".feather", ".ipc"),
            reader="parquet_arrow:ArrowReader",
            writer="parquet_arrow:arrow_writer",
        ),
        Format(name="npy", title="NumPy", suffixes=(".npy",), reader="npy:NumpyReader"),
        Format(name="npz", title="NumPy", suffixes=(".npz",), reader="npy:NumpyReader"),
        Format(
            name="images",
            title="images",
            suffixes=(".jpg", ".png", ".webp"),
            other_suffixes=(".jpeg", ".jfif", ".gif", ".bmp", ".tif", ".tiff", *_OTHER_IMAGES),
            reader="whole_files:WholeFilesReader",
            row_column="image",
        ),
        Format(
            name="audio",
            title="audio",
            suffixes=(".wav", ".flac", ".mp3"),
            other_suffixes=(".ogg", ".oga", ".opus", ".aif", ".aiff", ".m4a", ".aac", ".wma", ".amr"),
            reader="whole_files:WholeFilesReader",
            row_column="audio",
        ),
        Format(
            name="files",
            title="whole files",
            suffixes=(),
            reader="whole_files:WholeFilesReader",
            row_column="file",
        ),
    )
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_ONLY_READ = {".xz": "xz", ".zip": "zip"}


def format_of(path: str) -> tuple[Format | None, str | None]:
    """The format and the compression that a file's name declares."""
    stem, suffix = os.path.splitext(path.lower())
    if codec := (COMPRESSIONS | _ONLY_READ).get(suffix):
        suffix = os.path.splitext(stem)[1]
    return next((f for f in FORMATS.values() if suffix in f.suffixes + f.other_suffixes), None), codec


def output_suffixes(*, text_only: bool = False) -> str:
    """The suffixes that can be written, for help and messages."""
    writable = (f for f in FORMATS.values() if f.writer and (f.is_text or not text_only))
    return or_list([suffix for f in writable for suffix in f.suffixes])


def or_list(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"

"""Parquet and Arrow files."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from rowcall.data.batch import BATCH_BYTES, MAX_ROWS, Batch, rows_per_batch
from rowcall.data.columns.arrow_types import is_text
from rowcall.data.columns.names import name_list
from rowcall.data.files import File
from rowcall.data.formats.int96 import Int96, choose_unit
from rowcall.data.part import Part
from rowcall.errors import InvalidInput, Option

_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}
# A footer does not say how long dictionary-encoded strings are once decoded, so they are taken to be long,
# unless they are read as a dictionary.
_STRING_BYTES = 512
_CODE_BYTES = 4


@lru_cache(maxsize=8)
def _footer(file: File) -> pq.FileMetaData:
    """Parsed once for all of a file's row groups. Files compare by identity, so no entry is stale."""
    with file.open() as raw:
        return pq.read_metadata(raw)


@lru_cache(maxsize=8)
def _int96(file: File) -> Int96:
    with file.open() as raw:
        return choose_unit(raw, _footer(file))


def _open_parquet(file: File, raw: pa.NativeFile, dictionaries: Sequence[int] = ()) -> pq.ParquetFile:
    # With any other buffering, pyarrow holds a whole row group however small the batches are.
    return pq.ParquetFile(
        raw,
        metadata=_footer(file),
        read_dictionary=list(dictionaries),
        pre_buffer=False,
        buffer_size=65536,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=_int96(file).unit,
    )


class ParquetReader:
    def __init__(self, part: Part) -> None:
        self._file, self._groups = part.file, part.row_groups
        with part.file.open() as raw:
            self.schema = _open_parquet(part.file, raw).schema_arrow

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        file, footer = self._file, _footer(self._file)
        groups = range(footer.num_row_groups) if self._groups is None else self._groups
        if far := [name for name in names if name in _int96(file).overflowing]:
            raise InvalidInput(
                f"{file.name}: no timestamp type holds both its nanoseconds and the dates before 1677 or "
                f"after 2262 in {name_list(far)}. Leave that out with ",
                Option("keep"),
            )
        # The footer's own total is not used, since some writers leave it at 0.
        counts = row_counts(file)
        rows, read, total = sum(counts[groups.start : groups.stop]), sum(counts[: groups.start]), sum(counts)
        end = read + rows
        with file.open() as raw:
            parquet = _open_parquet(file, raw)
            wanted = set(names)
            leaves = [i for i, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]
            size = _decoded_size(parquet, groups, leaves)
            if repeating := _repeating_strings(parquet, groups, leaves):
                size -= len(repeating) * rows * (_STRING_BYTES - _CODE_BYTES)
                parquet = _open_parquet(file, raw, repeating)
            step = rows_per_batch(size / max(rows, 1))
            if repeating and (largest := max(counts[groups.start : groups.stop])) > step:
                # A batch ends with its row group's dictionary, so equal ones leave no short batch there.
                step = min(-(-largest // round(largest / step)), MAX_ROWS)
            for columns in parquet.iter_batches(step, groups, names, use_threads=False) if rows > 0 else ():
                first, read = read + 1, read + columns.num_rows
                yield Batch(_checked(columns.select(names)), file.name, first, done=read / max(total, read))
            # A column that is not a list has a value for each row.
            flat = [leaf for leaf in leaves if not footer.schema.column(leaf).max_repetition_level]
            lengths = {sum(footer.row_group(n).column(leaf).num_values for n in groups) for leaf in flat}
            if read != end or lengths - {rows}:
                raise ValueError(f"its footer declares {rows:,} rows where its columns hold another number")


def parquet_writer(stream: pa.NativeFile, schema: pa.Schema, file_name: str) -> pq.ParquetWriter:
    # Floats rarely repeat, so dictionary encoding them only costs time.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    return pq.ParquetWriter(stream, schema, use_dictionary=repeating)


def row_groups(file: File) -> Iterator[range]:
    """Ranges of row groups, each large enough for a thread or a task of its own."""
    footer = _footer(file)
    start = size = 0
    for index in range(footer.num_row_groups):
        size += footer.row_group(index).total_byte_size
        if size >= BATCH_BYTES // 4 or index + 1 == footer.num_row_groups:
            yield range(start, index + 1)
            start, size = index + 1, 0


@lru_cache(maxsize=8)
def row_counts(file: File) -> list[int]:
    footer = _footer(file)
    return [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]


def _decoded_size(parquet: pq.ParquetFile, groups: range, leaves: list[int]) -> int:
    """pyarrow ends the process when asked about a column chunk that is damaged or encrypted.

    Its reader raises an error instead, so a chunk is asked about only once the reader has opened it.
    """
    columns = {leaf: parquet.schema.column(leaf) for leaf in leaves}
    widths = {leaf: _VALUE_BYTES.get(column.physical_type, _STRING_BYTES) for leaf, column in columns.items()}
    varying = [n for n in leaves if columns[n].max_repetition_level or widths[n] == _STRING_BYTES]
    size, fixed_width = 0, sum(widths.values()) - sum(widths[leaf] for leaf in varying)
    for index in groups:
        group = parquet.metadata.row_group(index)
        if group.num_rows < 0:
            raise ValueError(f"its footer declares {group.num_rows:,} rows")
        if opened := varying if group.num_rows else leaves:  # nothing else opens a group with no rows
            next(parquet.reader.iter_batches(1, [index], opened, use_threads=False), None)
        size += group.num_rows * fixed_width
        for leaf in varying:
            chunk = group.column(leaf)
            size += max(chunk.total_uncompressed_size, chunk.num_values * widths[leaf])
    return size


def _repeating_strings(parquet: pq.ParquetFile, groups: range, leaves: list[int]) -> list[int]:
    """The columns of strings that are stored as codes into a small dictionary. Call `_decoded_size` first."""
    schema, paths = parquet.schema_arrow, parquet.reader.column_paths

    def repeats(leaf: int) -> bool:
        if len(paths[leaf]) > 1 or not is_text(schema.field(paths[leaf][0]).type):
            return False
        chunks = [parquet.metadata.row_group(index).column(leaf) for index in groups]
        # Any plain string takes more than a code. pyarrow makes no dictionary from a delta encoding.
        return bool(chunks) and all(
            chunk.total_uncompressed_size < _CODE_BYTES * chunk.num_values
            and not any(encoding.startswith("DELTA") for encoding in chunk.encodings)
            for chunk in chunks
        )

    return list(filter(repeats, leaves))


class ArrowReader:
    def __init__(self, part: Part) -> None:
        self._file = part.file
        with part.file.open() as raw:
            self.schema = _open_arrow(raw, []).schema

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        with self._file.open() as raw:
            reader = _open_arrow(raw, sorted(map(self.schema.get_field_index, names)))
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                count = reader.num_record_batches
                stored = ((reader.get_batch(index), (index + 1) / count) for index in range(count))
            else:
                stored = ((columns, raw.tell() / self._file.size) for columns in reader)
            first = 1
            for columns, done in stored:
                yield Batch(_checked(columns.select(names)), self._file.name, first, done=done)
                first += columns.num_rows


def arrow_writer(stream: pa.NativeFile, schema: pa.Schema, file_name: str) -> pa.ipc.RecordBatchStreamWriter:
    return (pa.ipc.new_stream if file_name.endswith(".arrows") else pa.ipc.new_file)(stream, schema)


def _checked(columns: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow's readers trust a file's offsets, indices and UTF-8. A wrong offset would crash the process."""
    columns.validate()
    for place, kind in enumerate(columns.schema.types):
        if not pa.types.is_primitive(kind) and not pa.types.is_decimal(kind):
            columns.column(place).validate(full=True)
    return columns


def _open_arrow(
    raw: pa.NativeFile, fields: list[int]
) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    """An .arrow file may have Arrow's file or stream layout. Empty `fields` means all columns."""
    opener = pa.ipc.open_file if raw.read(6) == b"ARROW1" else pa.ipc.open_stream
    raw.seek(0)
    return opener(raw, options=pa.ipc.IpcReadOptions(included_fields=fields))

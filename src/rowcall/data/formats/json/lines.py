"""JSON files: one object a line, or one array of objects."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from rowcall.data.batch import BATCH_BYTES, Batch
from rowcall.data.columns.arrow_types import column_of_values, common_type, is_list, leaves, value_as_text
from rowcall.data.files import File
from rowcall.data.formats.json.array import items_as_lines
from rowcall.data.formats.parse_numbers import text_field
from rowcall.data.output.to_text import as_json
from rowcall.data.part import Part
from rowcall.errors import InvalidInput

_BLANK_LINE = re.compile(rb"\n\s")  # or an indented one
_LONG_INTEGER = re.compile(rb"(?<![0-9.])[0-9]{16,}+(?![.eE])")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")  # JavaScript leaves one alone when it cuts a text in an emoji
_DEEPEST = 100  # as in Arrow's parser. Python's goes deeper than the code after it can
_LONGEST_LINE = 256 << 20  # Arrow parses a block of under 2 GiB, and a line is copied for each chunk it spans


class JsonReader:
    def __init__(self, part: Part) -> None:
        self._file = part.file
        self.schema = _infer_schema(part.file) if part.schema is None else part.schema

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        schema, first = pa.schema(map(self.schema.field, names)), 1
        for block, done in _blocks(self._file):
            problems = {}
            try:
                columns = [column.combine_chunks() for column in _parse(block, schema).columns]
            except pa.ArrowException:
                records = list(map(_record, _lines(block).values()))
                problems = {row: record for row, record in enumerate(records) if isinstance(record, str)}
                objects = [record if isinstance(record, dict) else {} for record in records]
                columns = [
                    column_of_values([o.get(field.name) for o in objects], field.type) for field in schema
                ]
            rows = pa.RecordBatch.from_arrays(columns, schema=schema)
            count = block.count(b"\n")
            numbers = first if rows.num_rows == count else first + np.fromiter(_lines(block), int)
            yield Batch(rows, self._file.name, numbers, problems, done)
            first += count


class JsonLinesWriter:
    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, file_name: str) -> None:
        self._stream = stream

    def write_table(self, table: pa.Table) -> None:
        for rows in table.to_batches(1024):
            lines = pc.binary_join_element_wise(as_json(rows.to_struct_array()), "\n", "")
            self._stream.write("".join(lines.to_pylist()).encode())

    def close(self) -> None:
        """The format has no footer."""


def _infer_schema(file: File) -> pa.Schema:
    """The schema of the whole file, since a key may first appear, or first hold a decimal, on any line.

    A column of mixed types becomes text. An odd value in it is then a bad row, or is copied unchanged.
    """
    types: dict[str, pa.DataType] = {}
    samples: dict[str, list[str]] = {}
    identifiers = set()
    orders: dict[str, list[str]] = {}
    for block, _ in _blocks(file):
        block.decode()  # pyarrow 20 would pass on text that is not UTF-8
        try:
            table = _parse(block, None)
            columns = dict(zip(table.column_names, table.columns, strict=True))
        except pa.ArrowException:
            records = [r if isinstance(r, dict) else {} for r in map(_record, _lines(block).values())]
            names = dict.fromkeys(name for record in records for name in record)
            columns = {name: column_of_values([r.get(name) for r in records], None) for name in names}
        for keys in _key_orders(block, columns.values()):
            orders |= {key: keys for key in keys if len(keys) > len(orders.get(key, ()))}
        for name, column in columns.items():
            types[name] = common_type(types.get(name, pa.null()), _dates_as_text(column.type))
            if not samples.get(name):
                samples[name] = [value_as_text(value) for value in column.drop_null()[:20].to_pylist()]
            for path, values in leaves((name,), column):
                if values.type in (pa.int64(), pa.float64()) and path not in identifiers:
                    largest = max(abs(v or 0) for v in pc.min_max(values).as_py().values())
                    if largest >= 2**53 and _LONG_INTEGER.search(block):
                        identifiers.add(path)
    if not types and (start := next((b.strip() for b, _ in _blocks(file) if b.strip()), b"")):
        line = start.split(b"\n", 1)[0].strip()
        hint = ". A line ends with LF or CRLF, not with CR alone" if b"\r" in line else ""
        raise InvalidInput(
            f"{file.name}: expected one whole object on each line, or one array of objects, got neither. "
            f"It starts with {line[:60].decode(errors='replace')!r}{hint}"
        )
    rounded = {
        name
        for name in {path[0] for path in identifiers}
        for path, values in leaves((name,), pa.nulls(0, types[name]))
        if path in identifiers and values.type == pa.float64()
    }
    return pa.schema(
        text_field(name, samples[name])
        if types[name] == pa.string() or name in rounded
        else pa.field(name, types[name])
        for name in dict.fromkeys([*_merge_key_orders(orders.values()), *types])
    )


def _key_orders(block: bytes, columns: Iterable[pa.Array]) -> list[list[str]]:
    """For each column, the keys of the line with the most values, among the lines that have the column."""
    columns, rows = list(columns), {0}
    if gaps := [c.is_valid().to_numpy(zero_copy_only=False) for c in columns if c.null_count]:
        counts = np.sum(gaps, axis=0)
        rows = {int((counts * valid).argmax()) for valid in gaps}
    lines = list(_lines(block).values()) if gaps else block.lstrip().split(b"\n", 1)
    records = (_record(lines[row]) for row in sorted(rows))
    return [list(record) for record in records if isinstance(record, dict)]


def _merge_key_orders(orders: Iterable[list[str]]) -> list[str]:
    """The longest order of keys. Each key of another order is inserted before its successor there."""
    merged: list[str] = []
    for keys in sorted(dict.fromkeys(map(tuple, orders)), key=len, reverse=True):
        place = len(merged)
        for key in reversed(keys):
            if key in merged:
                place = merged.index(key)
            else:
                merged.insert(place, key)
    return merged


def _blocks(file: File) -> Iterator[tuple[bytes, float]]:
    """Runs of whole lines, with the fraction of the file read."""
    chunks = file.chunks(BATCH_BYTES)
    first, done = next(chunks, (b"", 1.0))
    chunks, rest = chain([(first, done)], chunks), b""
    if first.lstrip().startswith(b"["):
        chunks = items_as_lines(chunks, file.name, _LONGEST_LINE)
    for chunk, done in chunks:
        block = rest + chunk
        end = block.rfind(b"\n") + 1
        if len(rest := block[end:]) > _LONGEST_LINE:
            raise InvalidInput(f"{file.name}: expected lines of at most {_LONGEST_LINE >> 20} MiB")
        if end:
            yield block[:end], done
    if rest:
        yield rest + b"\n", 1.0


def _parse(block: bytes, schema: pa.Schema | None) -> pa.Table:
    table = pyarrow.json.read_json(
        pa.BufferReader(block),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
        pyarrow.json.ParseOptions(
            explicit_schema=schema, unexpected_field_behavior="infer" if schema is None else "ignore"
        ),
    )
    # Arrow ignores line ends between objects, which would make all later row numbers wrong.
    gaps = block[:1].isspace() or _BLANK_LINE.search(block)
    if table.num_rows != (len(_lines(block)) if gaps else block.count(b"\n")):
        raise pa.ArrowInvalid("not one object a line")
    return table


def _lines(block: bytes) -> dict[int, bytes]:
    """The lines that are not blank, by position."""
    return {place: line for place, line in enumerate(block.split(b"\n")) if line and not line.isspace()}


def _record(line: bytes) -> dict[str, Any] | str:
    """The object on a line, or what is wrong with the line."""
    text = line.decode()
    try:
        record = json.loads(text)
        if _SURROGATE.search(text):
            json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        return f"expected whole characters, got {error.object[error.start]!r}, which is half of one"
    except (ValueError, RecursionError):
        record = None
    if text.count("[") + text.count("{") > _DEEPEST and _is_too_deep(record):
        record = None
    return record if isinstance(record, dict) else f"expected one JSON object, got {text.strip()[:60]!r}"


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(_DEEPEST):
        nested = (
            each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)
        )
        level = list(chain.from_iterable(nested))
    return bool(level)


def _dates_as_text(kind: pa.DataType) -> pa.DataType:
    """Arrow takes text that looks like a date for a timestamp, and would write it back another way."""
    if is_list(kind):
        return pa.list_(_dates_as_text(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_dates_as_text(field.type)) for field in kind])
    return pa.string() if pa.types.is_timestamp(kind) else kind

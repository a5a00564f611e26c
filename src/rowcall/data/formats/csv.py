"""CSV and TSV files."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from rowcall.data.batch import BATCH_BYTES, Batch
from rowcall.data.files import File
from rowcall.data.formats.csv_sniff import LONGEST_ROW, CsvLayout, find_layout, split_rows, total_problem
from rowcall.data.output.to_text import as_cells
from rowcall.data.part import Part
from rowcall.errors import InvalidInput, Option
from rowcall.tensors import Array

log = logging.getLogger("rowcall")

_SAMPLE_BYTES = 1 << 16


class CsvReader:
    def __init__(self, part: Part) -> None:
        file, dialect = part.file, part.dialect
        self._file = file
        self._quotes = dialect.quotes
        self._layout: CsvLayout = find_layout(_sample(file, dialect.header_row or 0), dialect, file.name)
        self.schema = self._layout.schema
        # As Arrow reads it, a quote opens a cell only at the cell's start. Arrow would also let a stray one
        # swallow the rows after it, so here it must close at the end of a cell.
        edge = re.escape(self._layout.delimiter) + r"\r\n"
        quote = rf'(?:(?<![^{edge}])"(?:[^"]++|"")*+"(?= *[{edge}])|(?<=[^{edge}])")'
        cells = rf'[^"\r\n]*+(?:{quote}[^"\r\n]*+)*+' if dialect.quotes else r"[^\r\n]*+"
        row = rf"(?:{cells}(?:\r?\n|\r(?=[^\n])))"
        self._row, self._rows = re.compile(row.encode()), re.compile(f"{row}*+".encode())

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        layout = self._layout
        if layout.notice:
            log.warning("%s: %s", self._file.name, layout.notice)
        held: list[Batch] = []  # from a row that looks like totals, until it is known to be the last
        problem = ""
        for batch, tail in self._blocks(names):
            if len(batch) > len(batch.blank):
                yield from held
                held = []
                *above, last = tail.rstrip(layout.delimiter + ' "\t\r\n').splitlines() or [""]
                problem = total_problem(self._cells(last), map(self._cells, above))
            if problem:
                held.append(batch)
            else:
                yield batch
        if held:
            batch = held[0]
            row = next(row for row in reversed(range(len(batch))) if batch.number(row) not in batch.blank)
            yield from (replace(batch, problems={**batch.problems, row: problem}), *held[1:])

    def _blocks(self, names: Sequence[str]) -> Iterator[tuple[Batch, str]]:
        """Each block's rows, with the end of its text."""
        layout = self._layout
        rest, number = b"", 1
        # Blocks are cut here, not by Arrow's streaming reader, to know each row's number and the fraction
        # read. The last line may lack its line end.
        for chunk, done in chain(self._file.chunks(BATCH_BYTES), [(b"", 1.0)]):
            if not chunk and not rest:
                break
            block = rest + (chunk or b"\n")
            while number <= layout.header_row and (skipped := self._row.match(block)):
                block, number = block[skipped.end() :], number + 1
            end = self._whole_rows(block)
            if end:
                batch, count = self._parse(memoryview(block)[:end], number, names, done)
                number += count
                yield batch, block[max(end - _SAMPLE_BYTES, 0) : end].decode(errors="replace")
            if len(rest := block[end:]) > LONGEST_ROW:
                raise _too_long(f"{self._file.name}, row {number}", self._quotes and b'"' in rest)
        if rest:
            raise InvalidInput(
                f"{self._file.name}, row {number}: a cell starts with a quote and does not end with one. "
                "Give ",
                Option("quotes", False),
                " if quotes are ordinary text in this file",
            )

    def _whole_rows(self, block: bytes) -> int:
        if (not self._quotes or b'"' not in block) and (end := block.rfind(b"\n") + 1):
            return end
        if end := _rows_with_regular_quotes(block, self._layout.delimiter):
            return end
        return match.end() if (match := self._rows.match(block)) else 0

    def _parse(self, block: memoryview, first: int, names: Sequence[str], done: float) -> tuple[Batch, int]:
        """The rows of a block, and how many it held, empty lines included."""
        width, named = self._layout.width, len(self.schema)
        uneven: list[csv.InvalidRow] = []

        def note(row: csv.InvalidRow) -> str:
            uneven.append(row)
            return "skip"

        str(block, "utf-8")  # Arrow would print this error from an uneven row, and raise another
        keys = [str(i) for i in range(width)]
        table = csv.read_csv(
            pa.BufferReader(pa.py_buffer(block)),
            csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(block) + 1),
            csv.ParseOptions(
                delimiter=self._layout.delimiter,
                quote_char='"' if self._quotes else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
        columns = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        count = table.num_rows + len(uneven)
        places = np.delete(np.arange(count), [row.number - 1 for row in uneven])
        problems = {}
        if uneven:
            blank = self._layout.delimiter + ' \t"'
            uneven = [row for row in uneven if row.text.strip(blank)]
            problems = {
                row.number - 1: f"expected {width} fields, got {row.actual_columns}: {row.text[:60]!r}"
                for row in uneven
                if not named <= row.actual_columns < width
            }
            cells = [self._cells(row.text) for row in uneven]
            columns = [
                pa.concat_arrays([column, pa.array([row[i] or None for row in cells], pa.string())])
                for i, column in enumerate(columns)
            ]
            places = np.concatenate([places, np.array([row.number - 1 for row in uneven], int)])
        if width > named:
            for place in places[~_blank(columns[named:])].tolist():
                problems[place] = f"expected {named} fields, got a value beyond the last named column"
        # In a file of one column, a quoted empty cell is how a missing value is told from a blank line.
        filled = ~_blank(columns) if width > 1 else columns[0].is_valid().to_numpy(zero_copy_only=False)
        indices = [self.schema.get_field_index(name) for name in names]
        schema = pa.schema([self.schema.field(i) for i in indices])
        rows = pa.RecordBatch.from_arrays([columns[i] for i in indices], schema=schema)
        if table.num_rows == count and not problems and filled.all():
            return Batch(rows, self._file.name, first, done=done), count
        origin = np.full(count, -1)
        origin[places] = np.arange(len(places))
        blank_rows = np.setdiff1d(places[~filled], list(problems))
        if width > 1 and len(blank_rows):
            # Delimiters alone are a row of missing values. So is an empty line, if there is one column.
            lines = self._row.findall(bytes(block) + b"\n")
            blank_rows = blank_rows[[bool(lines[place].strip(b" \r\n")) for place in blank_rows.tolist()]]
        kept = np.union1d(places[filled], np.array([*problems, *blank_rows], dtype=int))
        rows = rows.take(pa.array(origin[kept], mask=origin[kept] < 0))
        problems = {int(kept.searchsorted(place)): text for place, text in problems.items()}
        numbers = frozenset((first + blank_rows).tolist())
        return Batch(rows, self._file.name, first + kept, problems, done, blank=numbers), count

    def _cells(self, line: str) -> list[str]:
        """The cells of a row that has too few or too many, by position."""
        cells = [cell for row in split_rows(line, self._layout.delimiter, self._quotes) for cell in row]
        return cells + [""] * (self._layout.width - len(cells))


class CsvWriter:
    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, file_name: str) -> None:
        tabs = {"tsv", "tab"} & set(posixpath.basename(file_name).lower().split(".")[1:])
        options = csv.WriteOptions(delimiter="\t" if tabs else ",")
        header = pa.table([as_cells(pa.nulls(0, kind)) for kind in schema.types], schema.names)
        self._writer = csv.CSVWriter(stream, header.schema, write_options=options)
        self.close = self._writer.close

    def write_table(self, table: pa.Table) -> None:
        columns = [as_cells(column.combine_chunks()) for column in table.columns]
        self._writer.write_table(pa.table(columns, table.column_names))


def _rows_with_regular_quotes(block: bytes, delimiter: str) -> int:
    """The end of the last line, if quotes only enclose whole cells and none is open there. Otherwise 0.

    Programs write such files, and NumPy checks them many times faster than the regex for any file does.
    """
    data = np.frombuffer(block, np.uint8, block.rfind(b"\n") + 1)
    quotes = np.flatnonzero(data == ord('"'))
    allowed = np.zeros(256, bool)  # beside a quote, on the outside. Two quotes together are one in the text.
    allowed[list(f'{delimiter}\r\n"'.encode())] = True
    # Before the block's first byte lies index -1, which is a line end too.
    regular = len(quotes) % 2 == 0 and allowed[data[quotes[::2] - 1]].all()
    return len(data) if regular and allowed[data[quotes[1::2] + 1]].all() else 0


def _blank(columns: Sequence[pa.Array]) -> Array:
    """The rows in which every one of the columns is empty."""
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        lengths = pc.binary_length(pc.utf8_trim_whitespace(column))
        blank &= ~(lengths.to_numpy(zero_copy_only=False) > 0)
        if not blank.any():
            break
    return blank


def _too_long(where: str, has_quote: bool) -> InvalidInput:
    hint = ". If a stray quote joins many lines, give ", Option("quotes", False)
    limit = f"expected a row of at most {LONGEST_ROW >> 20} MiB, got a longer one"
    return InvalidInput(f"{where}: {limit}", *(hint if has_quote else ()))


def _sample(file: File, header_row: int) -> str:
    """The first whole lines of the file: at least 20 below `header_row`, or 3 if they are very long."""
    head, lines, end = bytearray(), 0, 0
    for chunk, _ in file.chunks(_SAMPLE_BYTES):
        if lines - header_row >= (20 if end < BATCH_BYTES else 3):
            return head[:end].decode()
        if ends := max(chunk.count(b"\n"), chunk.count(b"\r")):
            lines, end = lines + ends, len(head) + max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        head += chunk
        if len(head) - end > LONGEST_ROW:
            raise _too_long(f"{file.name}, row {lines + 1}", False)
    return head.decode()

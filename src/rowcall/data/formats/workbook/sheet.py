"""One sheet of a workbook as a table, under the rules that CSV has for titles and blank rows."""

import datetime
import logging
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rowcall.data.batch import Batch
from rowcall.data.files import File
from rowcall.data.formats.csv_sniff import (
    SAMPLE_ROWS,
    CsvDialect,
    decimal_marks,
    find_header,
    header_notice,
    total_problem,
)
from rowcall.data.formats.parse_numbers import Mark, as_marked, text_field
from rowcall.data.formats.workbook.cells import read_sheet
from rowcall.data.formats.workbook.xml_cells import Uncomputed
from rowcall.data.part import Part
from rowcall.tensors import Array

log = logging.getLogger("rowcall")

_LONG = 1e15  # a spreadsheet keeps 15 digits of a number
_UNCOMPUTED = "its formula was never computed: open the file in a spreadsheet program, and save it"
_NUMBERS = {int, float}


class _Sheet(NamedTuple):
    columns: pa.RecordBatch
    #: Each row's number in the sheet.
    numbers: Array
    notice: object
    problems: dict[int, str]
    #: The rows with a formula that has no value, by column.
    uncomputed: dict[str, list[int]]
    blank: frozenset[int]


class WorkbookReader:
    def __init__(self, part: Part) -> None:
        self._file, self._sheet = part.file, _table(part.file, part.dialect)
        self.schema = self._sheet.columns.schema

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        _table.cache_clear()
        sheet = self._sheet
        if sheet.notice:
            log.warning("%s: %s", self._file.name, sheet.notice)
        problems = {
            row: f"column {name!r}: {_UNCOMPUTED}" for name in names for row in sheet.uncomputed[name]
        }
        columns = sheet.columns.select(names)
        yield Batch(columns, self._file.name, sheet.numbers, problems | sheet.problems, blank=sheet.blank)


@lru_cache(maxsize=1)
def _table(file: File, dialect: CsvDialect) -> _Sheet:
    """Kept from the plan, which needs the schema, until the rows are read."""
    rows = read_sheet(file)
    filled = [place for place, row in enumerate(rows) if any(map(_is_filled, row))]
    if not filled:
        return _Sheet(pa.record_batch([]), np.zeros(0, int), "", {}, {}, frozenset())
    sample = [list(map(_text, row)) for row in rows[: max(filled[0], dialect.header_row or 0) + SAMPLE_ROWS]]
    header_row = find_header(sample, dialect, file.name, delimited=False)
    body = range(header_row or filled[0], filled[-1] + 1)
    blank = frozenset(place + 1 for place in set(body).difference(filled))
    for number in blank:
        rows[number - 1] = [""] * len(rows[0])  # spaces would make a column of numbers text
    columns: list[tuple[str, list[Any]]] = []
    for place in range(len(rows[0])):
        name = sample[header_row - 1][place].strip() if header_row else ""
        cells = [rows[r][place] for r in body]
        # A table often stands away from the sheet's edge.
        if name or any(map(_is_filled, cells)):
            columns.append((name or (f"Unnamed: {place}" if header_row else str(len(columns))), cells))
    names = [name for name, _ in columns]
    notice = header_notice(sample, header_row, names, dialect)
    total = total_problem(list(map(_text, rows[filled[-1]])), (list(map(_text, rows[r])) for r in body[:-1]))
    problems = {len(body) - 1: total} if total and body else {}
    uncomputed = {
        name: [n for n, cell in enumerate(cells) if type(cell) is Uncomputed] for name, cells in columns
    }
    texts = [[cell for cell in cells if type(cell) is str and cell][:SAMPLE_ROWS] for _, cells in columns]
    marks = decimal_marks(texts, "\t", dialect.decimal)
    typed = [_column(name, cells, mark) for (name, cells), mark in zip(columns, marks, strict=True)]
    table = pa.record_batch([column for _, column in typed], schema=pa.schema(field for field, _ in typed))
    return _Sheet(table, np.array(body, int) + 1, notice, problems, uncomputed, blank)


def _column(name: str, cells: list[Any], mark: Mark) -> tuple[pa.Field, pa.Array]:
    """In the type that all the cells have. Otherwise it is text, as in CSV, to be read with `mark`."""
    values = [None if cell == "" else cell for cell in cells]
    kinds = set(map(type, values)) - {type(None)}
    if kinds and kinds <= _NUMBERS:
        if all(value is None or (value % 1 == 0 and abs(value) < 2**63) for value in values):
            values = [None if value is None else _whole(value) for value in values]
            return pa.field(name, pa.int64()), pa.array(values, pa.int64())
        if not any(type(value) is int and abs(value) > 2**53 for value in values):
            return pa.field(name, pa.float64()), pa.array(values, pa.float64())
    if kinds == {datetime.date, datetime.datetime}:  # midnight comes as a date
        values = [value and datetime.datetime.fromisoformat(value.isoformat()) for value in values]
    elif len(kinds) != 1 or kinds & {str, Uncomputed, int}:
        text = [as_marked(_text(v), mark) if type(v) in _NUMBERS else _text(v) or None for v in cells]
        sample = [cell or "" for cell in text[:SAMPLE_ROWS]]
        return text_field(name, sample, mark), pa.array(text, pa.string())
    column = pa.array(values)
    return pa.field(name, column.type), column


def _whole(number: float) -> int:
    """The digits that were stored, which for a long number are not those of the nearest double."""
    return int(number) if abs(number) < _LONG else int(Decimal(repr(number)))


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e21:
        return str(_whole(cell))
    return str(cell).lower() if isinstance(cell, bool) else str(cell)


def _is_filled(cell: object) -> bool:
    return not isinstance(cell, str) or bool(cell.strip())

"""The layout of a delimited text file, worked out from its first rows. No I/O."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath

import pyarrow as pa

from rowcall.data.formats.pandas_frames import with_origin
from rowcall.data.formats.parse_numbers import Mark, is_missing, is_numeral, marks_in, text_field
from rowcall.errors import InvalidInput, Option, RowcallError

# In a tie the first wins. The comma is last because it often appears inside cells.
_DELIMITERS = "\t;|,"
LONGEST_ROW = 64 << 20
SAMPLE_ROWS = 200
_SAMPLE_CELLS = 20_000
_TOTAL = re.compile(r"((grand )?totals?|sum|average) ?:?", re.I)

Rows = list[list[str]]


@dataclass(frozen=True)
class CsvDialect:
    """What the user says about a delimited file. Whatever is None is worked out from the file."""

    delimiter: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    quotes: bool = True

    def __post_init__(self) -> None:
        if (d := self.delimiter) is not None and (len(d) != 1 or not d.isascii() or d in '"\r\n'):
            raise InvalidInput(Option("delimiter"), f": expected one ASCII character such as ';', got {d!r}")
        if self.decimal not in (None, ".", ","):
            raise InvalidInput(Option("decimal"), f": expected '.' or ',', got {self.decimal!r}")
        if self.header_row is not None and self.header_row < 0:
            raise InvalidInput(
                Option("header_row"), f": expected a row number, or 0 for none, got {self.header_row}"
            )


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    #: The number of the header's row, from 1; 0 where there is none.
    header_row: int
    #: Fields in a row. Those beyond the schema's are the empty ones that trailing delimiters leave.
    width: int
    schema: pa.Schema
    #: What the user should know about the choice of the header.
    notice: str | RowcallError = ""


def find_layout(sample: str, dialect: CsvDialect, name: str) -> CsvLayout:
    """The layout of the file `name`, which starts with `sample`."""
    start = max((dialect.header_row or 0) - 1, 0)
    count = start + SAMPLE_ROWS
    tables = {d: split_rows(sample, d, dialect.quotes, count) for d in dialect.delimiter or _DELIMITERS}
    is_txt = ".txt" in PurePath(name.lower()).suffixes[-2:]
    delimiter = max(tables, key=lambda d: _regular_share(tables[d][start:]))
    if not dialect.delimiter and not _regular_share(tables[delimiter][start:]):
        delimiter = "\t" if ".tsv" in name.lower() or is_txt else ","
    rows = tables[delimiter]
    if not any(map(_filled, rows)):
        return CsvLayout(delimiter, 0, 0, pa.schema([]))
    _check_delimiter([row for row in rows[start:] if _filled(row)], dialect, name)
    header_row = find_header(rows, dialect, name)
    body = [row for row in rows[header_row:] if _filled(row)]
    header = rows[header_row - 1] if header_row else [str(i) for i in range(_usual_width(body))]
    names = [cell.strip() for cell in header]
    while len(names) > 1 and not names[-1] and not any(_filled(row[len(names) - 1 :]) for row in body):
        names.pop()
    width = _usual_width(body)
    if width < len(names) or 2 * sum(bool(_filled(row[len(names) :])) for row in body) >= len(body):
        width = len(header)
    body = [row for row in body if len(row) == width][: max(_SAMPLE_CELLS // width, 10)]
    columns = [[row[i] for row in body] for i in range(len(names))]
    marks = decimal_marks(columns, delimiter, dialect.decimal)
    # pandas gives a nameless column this name, and users know it.
    names = [name or f"Unnamed: {i}" for i, name in enumerate(names)]
    fields = list(map(text_field, names, columns, marks))
    if is_txt and dialect.header_row is None and not _has_word_above_numbers(rows, header_row - 1):
        fields = [with_origin(field, "corpus") for field in fields]
    notice = header_notice(rows, header_row, names, dialect)
    return CsvLayout(delimiter, header_row, width, pa.schema(fields), notice)


def find_header(rows: Rows, dialect: CsvDialect, name: str, *, delimited: bool = True) -> int:
    """The number of the header's row, from 1, or 0 for none."""
    header_row = _header_row(rows, name, delimited) if dialect.header_row is None else dialect.header_row
    if header_row and not any(map(_filled, rows[header_row - 1 : header_row])):
        raise InvalidInput(
            f"{name}: expected column names in row {header_row} (", Option("header_row"), "), got none"
        )
    return header_row


def header_notice(rows: Rows, header_row: int, names: list[str], dialect: CsvDialect) -> str | RowcallError:
    if dialect.header_row is None and all(name.isdigit() for name in names):
        taken = f"the numbers in row {header_row} are taken as names; if they are data, give "
        return RowcallError(taken, Option("header_row", 0))
    title = next((cell for row in rows[: max(header_row - 1, 0)] for cell in row if cell.strip()), "")
    return f"the header is row {header_row}, below {title!r}" if title else ""


def total_problem(last_row: list[str], above: Iterable[list[str]]) -> str:
    """A row of totals has numbers where the others do, so nothing else would show that it is no data."""
    place, first = next(((i, cell.strip()) for i, cell in enumerate(last_row) if cell.strip()), (0, ""))
    if not _TOTAL.fullmatch(first) or not _has_number(last_row):
        return ""
    # In a column of ratings, "average" is a value like any other.
    if "total" not in first.lower() and any(row[place:] and row[place].strip() == first for row in above):
        return ""
    return (
        f"the last row starts with {first!r}, as a row of totals does. Remove it, or move it up if it is data"
    )


def _check_delimiter(rows: Rows, dialect: CsvDialect, name: str) -> None:
    """Refuse a layout that would split every row wrongly, since the later errors would not name the cause."""
    if not (body := rows[1:]):
        return
    if dialect.quotes and all(any(c[:1] == " " and c.lstrip()[:1] == '"' for c in row) for row in body):
        raise InvalidInput(
            f"{name}: a space stands between a delimiter and a quote, so the quote opens no cell. Remove "
            "those spaces, or give ",
            Option("quotes", False),
            " if quotes are ordinary text in this file",
        )
    if dialect.delimiter or len(rows[0]) > 1:
        return
    if any(len(row) > 1 for row in body) and all(is_numeral(",".join(row).strip()) for row in body):
        raise InvalidInput(
            f"{name}: the commas may be delimiters or part of one column's numbers. Give ",
            Option("delimiter", ";"),
            " and ",
            Option("decimal"),
            " for one column, or ",
            Option("delimiter", ","),
            " and ",
            Option("header_row"),
            " for several",
        )
    lines = [",".join(row).strip() for row in body]
    if not any(map(is_numeral, lines)) and all(is_numeral(word) for line in lines for word in line.split()):
        if any(re.search(r"^ |  ", ",".join(row)) for row in body):
            raise InvalidInput(f"{name}: the numbers are aligned by runs of spaces. Put commas between them")
        raise InvalidInput(f"{name}: the numbers are separated by spaces. Give ", Option("delimiter", " "))


def split_rows(sample: str, delimiter: str, quotes: bool, count: int = SAMPLE_ROWS) -> Rows:
    rows: Rows = []
    lines = io.StringIO(sample, newline="")
    reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE)
    # The module's limit on a cell, 128 KiB by default, would hide a long document's row from the sample.
    csv.field_size_limit(max(csv.field_size_limit(), len(sample)))
    with suppress(csv.Error):
        rows.extend(islice(reader, count))
    return rows


def _filled(row: list[str]) -> bool:
    return any(map(str.strip, row))


def _usual_width(rows: Rows) -> int:
    widths = Counter(len(row) for row in rows if _filled(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _regular_share(rows: Rows) -> float:
    """The share of rows that a delimiter cuts into the same number of fields, if that is more than one."""
    width, filled = _usual_width(rows), list(filter(_filled, rows))
    return sum(len(row) == width for row in filled) / len(filled) if width > 1 else 0


def _header_row(rows: Rows, name: str, delimited: bool) -> int:
    filled = {i: [cell.strip() != "" for cell in row] for i, row in enumerate(rows) if _filled(row)}
    width = _usual_width(rows)
    used = max(sum(cells) for cells in filled.values() if len(cells) == width)
    # A spreadsheet pads a title with empty cells, so the header is the first row that fills most columns.
    # Its first cell does not count: a data frame's index has no name.
    wide = (i for i, cells in filled.items() if len(cells) >= used and 2 * (1 + sum(cells[1:])) > used)
    first = min(filled)
    header = next(wide, first)
    if header != first and is_data(rows, header):
        header = first
    if header != first and _filled(rows[header - 1]) and not _has_word_above_numbers(rows, header):
        if not any(filled[first][1:]):
            raise _title_or_header(name, first + 1, header + 1, may_be_cut_wrongly=delimited)
        header = first
    if is_data(rows, header):
        raise InvalidInput(
            f"{name}: expected column names in row {header + 1}, got numbers. Give ",
            Option("header_row", 0),
            " if the file has no header, or ",
            Option("header_row", header + 1),
            " if these are the names",
        )
    # A title of several cells looks like a header. Suspect one if a fuller row, or the row after a blank
    # one, also holds names.
    later = (i for i in filled if i > header)
    rival = next((i for i in later if sum(filled[i]) > sum(filled[header]) or i - 1 not in filled), None)
    if rival and _has_word_above_numbers(rows, rival) and not _has_number(rows[rival]):
        raise _title_or_header(name, header + 1, rival + 1)
    return header + 1


def _title_or_header(name: str, row: int, later: int, *, may_be_cut_wrongly: bool = False) -> InvalidInput:
    other_delimiter = " with a ", Option("delimiter"), " that the cells do not hold"
    return InvalidInput(
        f"{name}: row {row} may be a title or the header. Give ",
        Option("header_row", later),
        " if it is a title, or ",
        Option("header_row", row),
        *(other_delimiter if may_be_cut_wrongly else [" if it is the header"]),
    )


def _has_number(row: list[str]) -> bool:
    return any(is_numeral(cell.strip()) for cell in row)


def is_data(rows: Rows, index: int) -> bool:
    """Whether a row has numbers where a header would have names."""
    cells = [cell.strip() for cell in rows[index] if cell.strip()]
    numbers = [cell for cell in cells if is_numeral(cell) and not cell.isalpha()]
    if not numbers:
        return any(_above_numbers(rows, index)) and not _has_word_above_numbers(rows, index)
    if numbers == [str(i) for i in range(len(numbers))]:
        # pandas names columns 0, 1, 2 and so on. But a short row of integer data may look the same.
        below = (cell.strip() for row in rows[index + 1 :] for cell in row)
        return len(numbers) < 8 and all(cell.isdigit() for cell in below if is_numeral(cell))
    return 2 * len(numbers) >= len(cells) or not _has_word_above_numbers(rows, index)


def _has_word_above_numbers(rows: Rows, index: int) -> bool:
    """Whether a row has a word above a column of numbers, as only a header does."""
    return not all(map(is_missing, _above_numbers(rows, index)))


def _above_numbers(rows: Rows, index: int) -> list[str]:
    """A row's cells that are no numbers, though those below them are."""
    body = [row for row in rows[index + 1 :] if len(row) == len(rows[index]) and _filled(row)]
    return [
        cell
        for i, cell in enumerate(map(str.strip, rows[index]))
        if not is_numeral(cell) and 2 * sum(is_numeral(row[i].strip()) for row in body) > len(body)
    ]


def decimal_marks(columns: Rows, delimiter: str, decimal: str | None) -> list[Mark]:
    """Each column's decimal mark: the one that its values show, else the usual one for the delimiter.

    Another column may only confirm the usual mark, since 3,7 may be a list of tags and 01.2024 a month.
    """
    if decimal:
        return [Mark.POINT if decimal == "." else Mark.COMMA] * len(columns)
    proven = [marks_in(column) for column in columns]
    in_file = set[Mark]().union(*proven)
    if delimiter == ",":
        usual = Mark.POINT if in_file == {Mark.POINT} else Mark.PLAIN
    elif delimiter == ";":
        usual = Mark.COMMA if in_file == {Mark.COMMA} else Mark.EITHER
    else:
        usual = Mark.EITHER if Mark.COMMA in in_file else Mark.PLAIN
    marks = []
    for column, own in zip(columns, proven, strict=True):
        # 3,750 above 950 looks like thousands, even where the other columns have decimal commas.
        doubtful = usual is Mark.COMMA and any("," in c for c in column) and any(map(str.isdigit, column))
        marks.append(own.pop() if len(own) == 1 else Mark.EITHER if doubtful or own else usual)
    return marks

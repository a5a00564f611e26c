"""The cells of a workbook's sheet, as a person sees them. calamine holds a whole sheet, hence the limits."""

import html
import io
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import reduce
from typing import Any
from xml.etree import ElementTree

from rowcall.data.columns.names import ColumnNames, name_list
from rowcall.data.files import File
from rowcall.errors import InvalidInput, Option, needs_extra

with needs_extra("excel", "A workbook"):
    import python_calamine as calamine

MOST_CELLS = 10_000_000
MOST_BYTES = 512 << 20  # unpacked
_TOO_LARGE = "Save the sheet as CSV, which is read in any size"

# calamine gives an error, and a formula that was never computed, as an empty cell. A model may impute that.
_CELL = rb'<c r="([A-Z]+)([0-9]+)"'
_ERROR = re.compile(_CELL + rb'[^>]* t="e"[^>]*>(?:<f[^>]*>(?:[^<]*</f>)?)?<v>([^<]*)<')
_UNCOMPUTED = re.compile(_CELL + rb'(?![^>]* t="str")[^>]*><f[^>]*>(?:([^<]*)</f>)?(?:<v ?/>|<v></v>)?</c>')

Cells = list[list[Any]]


def read_sheet(file: File) -> tuple[Cells, list[object]]:
    """The rows from A1 on, with "" for an empty cell, and the notices about them."""
    _check_size(file.size, file)
    with file.open() as raw:
        stream = io.BytesIO(raw.read())
    try:
        archive = zipfile.ZipFile(stream) if stream.getvalue().startswith(b"PK") else None
        _check_size(sum(member.file_size for member in archive.infolist()) if archive else 0, file)
        stream.seek(0)
        with calamine.CalamineWorkbook.from_filelike(stream) as book:
            sheet = _chosen_sheet(book, file)
        if sheet is None or sheet.end is None:
            return [], []
        if (sheet.end[0] + 1) * (sheet.end[1] + 1) > MOST_CELLS:
            raise InvalidInput(
                f"{file.name}: expected a sheet of at most {MOST_CELLS:,} cells, got values as far as row "
                f"{sheet.end[0] + 1:,} and column {sheet.end[1] + 1:,}. {_TOO_LARGE}"
            )
        rows: Cells = sheet.to_python(skip_empty_area=False)
        notices = _restore_failures(rows, _sheet_xml(archive, sheet.name))
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError) as error:
        raise ValueError(error) from None
    _fill_merged(rows, sheet.merged_cell_ranges or [])
    return rows, notices


def _check_size(size: int, file: File) -> None:
    if size > MOST_BYTES:
        raise InvalidInput(
            f"{file.name}: expected a workbook of at most {MOST_BYTES >> 20} MiB unpacked, got "
            f"{size >> 20:,} MiB. {_TOO_LARGE}"
        )


def _chosen_sheet(book: calamine.CalamineWorkbook, file: File) -> calamine.CalamineSheet | None:
    """The one that was named, or else the only visible one with any value."""
    sheets = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
    names = [each.name for each in sheets]
    if file.sheet is not None:
        if (name := ColumnNames(names).find(file.sheet)) is None:
            raise InvalidInput(
                Option("sheet"), f": {file.name} has no sheet {file.sheet!r}, only {name_list(names)}"
            )
        return book.get_sheet_by_name(name)
    visible = [each.name for each in sheets if each.visible == calamine.SheetVisibleEnum.Visible]
    filled = (sheet for sheet in map(book.get_sheet_by_name, visible) if sheet.end is not None)
    first = next(filled, None)
    if first is not None and next(filled, None) is not None:
        raise InvalidInput(
            f"{file.name} has several sheets, {name_list(visible)}: choose one, as in ",
            Option("sheet", first.name),
        )
    return first


def _sheet_xml(archive: zipfile.ZipFile | None, name: str) -> bytes:
    """Nothing, unless the workbook is an .xlsx file with the usual layout."""
    try:
        book, links = (
            ElementTree.fromstring(archive.read(member) if archive else b"<none/>")
            for member in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
        )
        entry = {sheet.get("name"): sheet for sheet in book.iterfind(".//{*}sheet")}[name]
        key = next((value for attribute, value in entry.items() if attribute.endswith("}id")), None)
        target = {link.get("Id"): link.attrib["Target"] for link in links}[key]
        return archive.read(posixpath.join("xl", target).lstrip("/")) if archive else b""
    except KeyError:
        return b""


def _restore_failures(rows: Cells, xml: bytes) -> list[object]:
    """Put errors and formulas without a value into `rows`, as the text that stands for them."""
    for row, column, text in _found(_ERROR, xml, rows) if b't="e"' in xml else ():
        rows[row][column] = text
    formulas = list(_found(_UNCOMPUTED, xml, rows)) if b"><f" in xml else []
    for row, column, text in formulas:
        rows[row][column] = f"={text}"
    advice = "They are read as text: open the file in a spreadsheet program and save it"
    return [f"formulas that were never computed: {len(formulas):,}. {advice}"] if formulas else []


def _found(pattern: re.Pattern[bytes], xml: bytes, rows: Cells) -> Iterator[tuple[int, int, str]]:
    for letters, number, text in pattern.findall(xml):
        row, column = int(number) - 1, reduce(lambda total, letter: 26 * total + letter - 64, letters, 0) - 1
        if 0 <= row < len(rows) and column < len(rows[0]):
            yield row, column, html.unescape(text.decode())


def _fill_merged(rows: Cells, ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """A cell that spans rows gives its value to each. One that spans columns is no value of the others."""
    for (top, left), (bottom, _) in ranges:
        for row in rows[top + 1 : bottom + 1] if left < len(rows[0]) else ():
            if any(cell != "" for cell in row):
                row[left] = rows[top][left]

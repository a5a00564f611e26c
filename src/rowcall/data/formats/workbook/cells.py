"""The cells of a workbook's sheet, as a person sees them. calamine holds a whole sheet, hence the limits."""

import io
import zipfile
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from xml.etree import ElementTree

from rowcall.data.columns.names import ColumnNames, name_list
from rowcall.data.files import File
from rowcall.data.formats.workbook.xml_cells import Merged, ods_cells, xlsx_cells
from rowcall.errors import InvalidInput, Option, needs_extra

with needs_extra("excel", "A workbook"):
    import python_calamine as calamine

MOST_CELLS = 10_000_000
MOST_BYTES = 512 << 20  # unpacked
_TOO_LARGE = "Save the sheet as CSV, which is read in any size"

# A workbook with a password is a compound file that holds a stream of this name.
_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")

Cells = list[list[Any]]


def read_sheet(file: File) -> Cells:
    """The rows from A1 on, with "" for an empty cell."""
    _check_size(file.size, file)
    with file.open() as raw:
        stream = io.BytesIO(raw.read())
    try:
        archive = zipfile.ZipFile(stream) if stream.getvalue().startswith(b"PK") else None
        _check_size(sum(member.file_size for member in archive.infolist()) if archive else 0, file)
        stream.seek(0)
        with calamine.CalamineWorkbook.from_filelike(stream) as book:
            is_ods = archive is not None and "content.xml" in archive.namelist()
            sheet = _chosen_sheet(book, partial(book.get_sheet_by_name, load_merged_cells=not is_ods), file)
        if sheet is None or sheet.end is None:
            return []
        _check_cells(sheet.end[0] + 1, sheet.end[1] + 1, file)
        rows: Cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        merged = [] if is_ods else sheet.merged_cell_ranges
        if archive:
            exact = ods_cells(archive, sheet.name, merged) if is_ods else xlsx_cells(archive, sheet.name)
            _restore(rows, exact, file)
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError) as error:
        if isinstance(error, calamine.PasswordError) or _ENCRYPTED in stream.getvalue():
            raise InvalidInput(f"{file.name} has a password: save a copy without one") from None
        raise ValueError(error) from None
    for row in rows:
        row[:] = [cell.value if type(cell) is calamine.CellError else cell for cell in row]
    _fill_merged(rows, merged)
    return rows


def _check_cells(height: int, width: int, file: File) -> None:
    if height * width > MOST_CELLS:
        raise InvalidInput(
            f"{file.name}: expected a sheet of at most {MOST_CELLS:,} cells, got values as far as row "
            f"{height:,} and column {width:,}. {_TOO_LARGE}"
        )


def _check_size(size: int, file: File) -> None:
    if size > MOST_BYTES:
        raise InvalidInput(
            f"{file.name}: expected a workbook of at most {MOST_BYTES >> 20} MiB unpacked, got "
            f"{size >> 20:,} MiB. {_TOO_LARGE}"
        )


def _chosen_sheet(
    book: calamine.CalamineWorkbook, load: Callable[[str], calamine.CalamineSheet], file: File
) -> calamine.CalamineSheet | None:
    """The one that was named, or else the only visible one with any value."""
    sheets = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
    names = [each.name for each in sheets]
    if file.sheet is not None:
        if (name := ColumnNames(names).find(file.sheet)) is None:
            raise InvalidInput(
                Option("sheet"), f": {file.name} has no sheet {file.sheet!r}, only {name_list(names)}"
            )
        return load(name)
    visible = [each.name for each in sheets if each.visible == calamine.SheetVisibleEnum.Visible]
    filled = (sheet for sheet in map(load, visible) if sheet.end is not None)
    first = next(filled, None)
    if first is not None and next(filled, None) is not None:
        raise InvalidInput(
            f"{file.name} has several sheets, {name_list(visible)}: choose one, as in ",
            Option("sheet", first.name),
        )
    return first


def _restore(rows: Cells, cells: Iterable[tuple[int, int, object]], file: File) -> None:
    """Put these cells into `rows`, which may end before the last of them."""
    width = len(rows[0])
    for row, column, value in cells:
        width = max(width, column + 1)
        _check_cells(max(len(rows), row + 1), width, file)
        rows += [[] for _ in range(row + 1 - len(rows))]
        rows[row] += [""] * (width - len(rows[row]))
        rows[row][column] = value
    for each in rows:
        each += [""] * (width - len(each))


def _fill_merged(rows: Cells, ranges: Merged) -> None:
    """A cell that spans rows gives its value to each. One that spans columns is no value of the others."""
    for (top, left), (bottom, _) in ranges:
        for row in rows[top + 1 : bottom + 1] if left < len(rows[0]) else ():
            if any(cell != "" for cell in row):
                row[left] = rows[top][left]

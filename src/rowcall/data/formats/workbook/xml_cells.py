"""The cells that calamine does not give as they are stored, read from a workbook's XML."""

import posixpath
import zipfile
from collections.abc import Iterator
from functools import reduce
from xml.etree import ElementTree

#: A row and a column, from 0, and the cell's value.
Found = Iterator[tuple[int, int, object]]
Merged = list[tuple[tuple[int, int], tuple[int, int]]]

_TABLE, _OFFICE = (f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "office"))
_ODS_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"


class Uncomputed(str):
    """The text of a formula that has no value."""


def _long_integer(text: str | None) -> int | None:
    """calamine reads every number as a double, which holds 15 digits."""
    return int(text) if text and 15 < len(text) < 40 and text.removeprefix("-").isdecimal() else None


def ods_cells(archive: zipfile.ZipFile, sheet: str, merged: Merged) -> Found:
    """Errors, uncomputed formulas and long integers. It also adds the sheet's merged cells to `merged`."""
    with archive.open("content.xml") as stream:
        row, name = 0, ""
        for event, element in ElementTree.iterparse(stream, ("start", "end")):
            if (event, element.tag) == ("start", f"{_TABLE}table"):
                row, name = 0, element.get(f"{_TABLE}name", "")
            elif (event, element.tag) == ("end", f"{_TABLE}table-row"):
                rows, column = range(row, row := row + _count(element, "rows-repeated")), 0
                for cell in element if name == sheet else ():
                    columns = range(column, column := column + _count(cell, "columns-repeated"))
                    if (span := _count(cell, "rows-spanned")) > 1:
                        merged.append(((rows.start, columns.start), (rows.start + span - 1, columns.start)))
                    if value := _ods_value(cell):
                        yield from ((r, c, value) for r in rows for c in columns)
                element.clear()


def _count(element: ElementTree.Element, what: str) -> int:
    return int(element.get(f"{_TABLE}number-{what}", 1))


def _ods_value(cell: ElementTree.Element) -> object:
    shown, formula = "".join(cell.itertext()).strip(), cell.get(f"{_TABLE}formula")
    if cell.get(_ODS_TYPE) == "error":
        return shown or "#VALUE!"
    # A formula that gave an empty text has no type either, but it has a paragraph.
    if formula and not cell.get(f"{_OFFICE}value-type") and cell.find("{*}p") is None:
        return Uncomputed(formula.removeprefix("of:"))
    return _long_integer(cell.get(f"{_OFFICE}value"))


def xlsx_cells(archive: zipfile.ZipFile, sheet: str) -> Found:
    """Uncomputed formulas and long integers. An .xlsb file gives none."""
    members = {name.lower().replace("\\", "/"): name for name in archive.namelist()}

    def parsed(path: str) -> ElementTree.Element:
        return ElementTree.fromstring(archive.read(members[path]) if path in members else b"<none/>")

    def links(path: str, key: str) -> dict[str, str]:
        folder, name = posixpath.split(path)
        targets = {}
        for link in parsed(posixpath.join(folder, "_rels", f"{name}.rels")):
            target = posixpath.normpath(posixpath.join("/", folder, link.get("Target", "")))
            targets[link.get(key, "").rpartition("/")[2]] = target.lstrip("/").lower()
        return targets

    path = links("", "Type").get("officeDocument", "xl/workbook.xml")
    if not path.endswith(".xml") or path not in members:
        return
    book = parsed(path)
    entries = (entry for entry in book.iterfind(".//{*}sheet") if entry.get("name") == sheet)
    key = next((value for entry in entries for name, value in entry.items() if name.endswith("}id")), "")
    if (member := members.get(links(path, "Id").get(key, ""))) is None:
        raise ValueError(f"the sheet {sheet!r} is not where the workbook says")
    # XlsxWriter stores 0 for every formula, and asks the next program to compute them all.
    stale = any(each.get("fullCalcOnLoad") in ("1", "true") for each in book.iterfind("{*}calcPr"))
    with archive.open(member) as stream:
        row = 0
        for _, element in ElementTree.iterparse(stream):
            if element.tag.endswith("}row"):
                row = int(element.get("r") or row + 1)
                yield from _in_row(element, row, stale)
                element.clear()


def _in_row(element: ElementTree.Element, row: int, stale: bool) -> Found:
    space = element.tag.removesuffix("row")
    reference, since = "", 0  # a cell without a reference follows the one before it
    for cell in element:
        reference, since = (own, 0) if (own := cell.get("r")) else (reference, since + 1)
        kind, formula = cell.get("t"), cell.findtext(f"{space}f")
        text = cell.findtext(f"{space}v")
        computed = (
            kind == "inlineStr" or (kind, text) == ("str", "") or (text and not (stale and text == "0"))
        )
        value: object = _long_integer(text) if kind in (None, "n") else None
        if formula is not None and not computed:
            value = Uncomputed(f"={formula}")
        if not value:
            continue
        letters = reference.rstrip("0123456789").upper()
        column = reduce(lambda total, letter: 26 * total + ord(letter) - 64, letters, 0) + since
        number = int(reference[len(letters) :] or row)
        if min(number, column) < 1:
            raise ValueError(f"expected a cell such as B3, got {reference!r:.20}")
        yield number - 1, column - 1, value

"""The errors and uncomputed formulas of an .xlsx sheet. calamine gives them as empty cells."""

import posixpath
import zipfile
from collections.abc import Iterator
from functools import reduce
from xml.etree import ElementTree


def failed_cells(archive: zipfile.ZipFile, sheet: str) -> Iterator[tuple[int, int, str]]:
    """The row and the column of each, from 0, and the text that stands for it. None in .ods and .xlsb."""
    members = {name.lower().replace("\\", "/"): name for name in archive.namelist()}

    def parsed(path: str) -> ElementTree.Element:
        return ElementTree.fromstring(archive.read(members[path]) if path in members else b"<none/>")

    def links(path: str, key: str) -> dict[str, str]:
        folder, name = posixpath.split(path)
        return {
            link.get(key, "").rpartition("/")[2]: posixpath.normpath(
                posixpath.join("/", folder, link.get("Target", ""))
            )
            .lstrip("/")
            .lower()
            for link in parsed(posixpath.join(folder, "_rels", f"{name}.rels"))
        }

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


def _in_row(element: ElementTree.Element, row: int, stale: bool) -> Iterator[tuple[int, int, str]]:
    space = element.tag.removesuffix("row")
    reference, since = "", 0  # a cell without a reference follows the one before it
    for cell in element:
        reference, since = (own, 0) if (own := cell.get("r")) else (reference, since + 1)
        kind, formula = cell.get("t"), cell.findtext(f"{space}f")
        if kind != "e" and formula is None:
            continue
        value = cell.findtext(f"{space}v")
        if kind == "e" and value:
            text = value
        elif (
            kind == "inlineStr" or (kind == "str" and value == "") or (value and not (stale and value == "0"))
        ):
            continue
        else:
            text = f"={formula or ''}"
        letters = reference.rstrip("0123456789").upper()
        column = reduce(lambda total, letter: 26 * total + ord(letter) - 64, letters, 0) + since
        number = int(reference[len(letters) :] or row)
        if min(number, column) < 1:
            raise ValueError(f"expected a cell such as B3, got {reference!r:.20}")
        yield number - 1, column - 1, text

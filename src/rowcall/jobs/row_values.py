"""What a listed row holds, as a report's page shows it: short texts and small pictures."""

import base64
import io
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import pyarrow as pa

from rowcall.data.batch import Batch
from rowcall.data.columns.arrow_types import decoded, is_bytes, is_list, is_text
from rowcall.data.columns.file_columns import bytes_of, with_contents
from rowcall.data.columns.select_columns import is_numeric
from rowcall.data.output.to_text import as_text
from rowcall.errors import RowcallError
from rowcall.metrics.accumulators.tallies import Picture, RowValues

_NAMES_A_ROW = re.compile(r"(.*[ _])?id|path|file|file_?name", re.IGNORECASE)
_MOST_NAMES, _MOST_COLUMNS, _MOST_ITEMS, _MOST_CHARACTERS = 3, 16, 8, 500
_PIXELS = 224  # twice the size at which the page shows a picture


def columns_to_show(schema: pa.Schema, used: Iterable[str], label: Sequence[str]) -> list[str]:
    """A few columns that identify a row, then the `used` ones, with texts and files before numbers."""
    used = [name for name in dict.fromkeys(used) if name not in label]
    plain = [f.name for f in schema if is_text(f.type) or pa.types.is_integer(f.type)]
    plain = [name for name in plain if name not in (*used, *label)]
    names = [
        name for name in plain if with_contents(schema, (name,))[0] in used or _NAMES_A_ROW.fullmatch(name)
    ]
    return names[:_MOST_NAMES] + sorted(used, key=lambda name: is_numeric(schema.field(name)))


def row_values(batch: Batch, columns: Sequence[str], number: int) -> RowValues:
    """Of the row that has this number in its source."""
    numbers = batch.numbers
    row = number - numbers if isinstance(numbers, int) else int((numbers == number).argmax())
    values = {name: _shown(batch.columns.column(name).slice(row, 1)) for name in columns[:_MOST_COLUMNS]}
    more = len(columns) - len(values)
    if batch.files:
        values.pop("path", None)
    return RowValues(values, more, batch.files[number] if batch.files else None)


def _shown(cell: pa.Array) -> str | Picture:
    cell = bytes_of(decoded(cell))
    if not cell[0].is_valid:
        return "(missing)"
    if isinstance(cell.type, pa.BaseExtensionType) and cell.type != pa.uuid():
        return _shown(cell.storage)
    if is_bytes(cell.type):
        data = cell[0].as_py()
        return _thumbnail(data) or f"{len(data):,} bytes"
    try:
        if is_list(cell.type):
            while is_list(cell.type):
                cell = cell.flatten()
            items = [str(_shown(cell.slice(at, 1)))[:40] for at in range(min(len(cell), _MOST_ITEMS))]
            return ", ".join(items) + f", ... ({len(cell):,} values)" * (len(cell) > _MOST_ITEMS)
        text = " ".join(as_text(cell)[0].as_py()[: 2 * _MOST_CHARACTERS].split())
    except (pa.ArrowException, UnicodeError):
        return f"({cell.type})"
    return text[:_MOST_CHARACTERS] + "..." * (len(text) > _MOST_CHARACTERS)


def _thumbnail(data: bytes) -> Picture | None:
    """None if the bytes are no image, or Pillow is not installed."""
    with suppress(RowcallError):
        from rowcall.backends.image_file import decode_image

        image, saved = decode_image(data, draft=_PIXELS), io.BytesIO()
        image.thumbnail((_PIXELS, _PIXELS))
        image.info.clear()  # a photo's own metadata does not belong in a page that is passed on
        image.save(saved, "JPEG", quality=80)
        return Picture("data:image/jpeg;base64," + base64.b64encode(saved.getvalue()).decode())
    return None

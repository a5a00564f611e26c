"""Columns that hold a file's bytes in each row."""

import pyarrow as pa

from rowcall.data.columns.arrow_types import is_bytes
from rowcall.data.formats.pandas_frames import with_origin

_PATHS = b"rowcall.paths"


def contents_field(name: str, paths: str | None = None) -> pa.Field:
    """A column of files' bytes. `paths` is the column that names the files."""
    return with_origin(
        pa.field(name, pa.binary(), metadata=None if paths is None else {_PATHS: paths}), "file"
    )


def with_contents(schema: pa.Schema, columns: tuple[str, ...]) -> tuple[str, ...]:
    """The columns, with the column of files' bytes in the place of the column of their paths."""
    last = schema.field(len(schema) - 1)
    paths = (last.metadata or {}).get(_PATHS)
    return tuple(last.name if name.encode() == paths else name for name in columns)


def is_file_struct(kind: pa.DataType) -> bool:
    """Hugging Face's `{bytes, path}`, for an image or a sound."""
    types = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
    return types.keys() == {"bytes", "path"} and is_bytes(types["bytes"])


def bytes_of(column: pa.Array) -> pa.Array:
    """The bytes of a `{bytes, path}` column. Any other column as it is."""
    if not is_file_struct(column.type):
        return column
    return column.flatten()[column.type.get_field_index("bytes")]


def without_bytes(kind: pa.DataType) -> pa.DataType:
    return pa.struct([kind.field("path")]) if is_file_struct(kind) else kind

"""The bytes of files as a column, such as those of the images that a column of paths names."""

import posixpath
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
from pyarrow import fs

from rowcall.data.batch import BATCH_BYTES, Batch
from rowcall.data.columns.arrow_types import decoded, is_text, values_type
from rowcall.data.columns.file_columns import is_file_struct
from rowcall.data.columns.names import ColumnNames, name_list
from rowcall.data.files import File
from rowcall.errors import InvalidInput, Option

MAX_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class PathColumn:
    """Adds the column `contents`, with the bytes of the file that each row's `name` names."""

    name: str
    contents: str

    @classmethod
    def of(cls, schema: pa.Schema, selector: str) -> Self:
        names = ColumnNames(schema.names).select(selector, Option("path_column"))
        kind = schema.field(names[0]).type if len(names) == 1 else pa.null()
        if not (is_file_struct(kind) or is_text(values_type(kind))):
            raise InvalidInput(
                Option("path_column"), f": expected one column of text, got {name_list(names)}"
            )
        contents = f"{names[0]}_bytes"
        while contents in schema.names:
            contents += "_"
        return cls(names[0], contents)

    def stored(self, names: Sequence[str]) -> list[str]:
        """The columns to read for `names`."""
        return list(dict.fromkeys(self.name if name == self.contents else name for name in names))

    def read(
        self,
        batches: Iterable[Batch],
        names: Sequence[str],
        table: File | None = None,
        from_start: bool = True,
    ) -> Generator[Batch, None, None]:
        """Batches of bounded size. A relative path starts from the folder of the `table`, if there is one."""
        since = 0.0 if from_start else None
        for batch in batches:
            yield from self._pieces(batch, batch.done if since is None else since, names, table)
            since = batch.done

    def files(self, batch: Batch, table: File) -> Iterator[File]:
        """The files that the rows name. A file that is not there has the size 0."""
        for cell in self._cells(batch):
            if isinstance(cell, str) and (path := _path_of(cell, table)):
                with suppress(OSError):  # the reader makes that a bad row
                    info = table.filesystem.get_file_info(path)
                    yield replace(table, path=path, size=info.size or 0, modified=info.mtime_ns)

    def _cells(self, batch: Batch) -> list[bytes | str | None]:
        cells = decoded(batch.columns.column(self.name)).to_pylist()
        return [cell["bytes"] or cell["path"] if isinstance(cell, dict) else cell for cell in cells]

    def _pieces(
        self, batch: Batch, since: float, names: Sequence[str], table: File | None
    ) -> Iterator[Batch]:
        filesystem = table.filesystem if table else fs.LocalFileSystem()
        contents, size = [], 0
        for row, cell in enumerate(self._cells(batch), 1):
            if isinstance(cell, bytes):  # Hugging Face's column may hold some files and name others
                found: bytes | str = cell
            elif path := _path_of(cell, table):
                found = contents_of(filesystem, path)
            else:
                found = f"expected a file's path, got {cell!r:.80}"
            contents.append(found if isinstance(found, bytes) else f"column {self.name!r}: {found}")
            if (size := size + len(found)) >= BATCH_BYTES or row == len(batch):
                piece, (column, problems) = batch.piece(row - len(contents), row, since), column_of(contents)
                columns = piece.columns.append_column(self.contents, column).select(names)
                yield replace(piece, columns=columns, problems={**problems, **piece.problems})
                contents, size = [], 0


def _path_of(cell: str | None, table: File | None) -> str | None:
    if not cell or "://" in cell or "\0" in cell:
        return None
    return posixpath.join(posixpath.dirname(table.path) if table else posixpath.abspath(""), cell.strip())


def contents_of(filesystem: fs.FileSystem, path: str) -> bytes | str:
    """The file's bytes, or what is wrong."""
    try:
        info = filesystem.get_file_info(path)
        if info.type != fs.FileType.File:  # a pipe or a device might never end
            return f"there is no file {path}"
        if info.size > MAX_FILE_BYTES:
            return f"expected a file of at most {MAX_FILE_BYTES >> 20} MiB, got {info.size:,} bytes"
        with filesystem.open_input_file(path) as file:
            return bytes(file.read(info.size))
    except (OSError, pa.ArrowException) as error:
        return f"cannot read the file: {error}"


def column_of(contents: Sequence[bytes | str]) -> tuple[pa.Array, dict[int, str]]:
    problems = {row: found for row, found in enumerate(contents) if isinstance(found, str)}
    files = [found if isinstance(found, bytes) else None for found in contents]
    return pa.array(files, pa.binary()), problems

"""Files that are one row each, such as images: those of a folder, and those that a column of paths names."""

import posixpath
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Self

import pyarrow as pa
from pyarrow import fs

from rowcall.data.batch import BATCH_BYTES, Batch
from rowcall.data.columns.arrow_types import decoded, is_text
from rowcall.data.columns.file_columns import contents_field, is_file_struct
from rowcall.data.columns.names import ColumnNames, name_list
from rowcall.data.files import File
from rowcall.errors import InvalidInput, Option

if TYPE_CHECKING:
    from rowcall.data.part import Part

MAX_FILE_BYTES = 256 << 20
_RUN_FILES = 32  # few enough that a small folder is shared among Spark's tasks


def in_runs(files: Iterable[File]) -> Iterator[File]:
    """One `File` for each run of a folder's whole files, to be read as a batch. Others stay as they are."""
    for (folder, column), alike in groupby(files, lambda f: (posixpath.dirname(f.name), f.format.row_column)):
        if column is None:
            yield from alike
            continue
        members: dict[int, File] = {}
        for number, file in enumerate(alike, 1):
            members[number] = file
            if len(members) == _RUN_FILES or _size(members) >= BATCH_BYTES:
                yield _run(folder, members)
                members = {}
        if members:
            yield _run(folder, members)


class WholeFilesReader:
    """The column `folder` comes from the run's `partition`."""

    def __init__(self, part: "Part") -> None:
        self._run, self._column = part.file, str(part.file.format.row_column)
        self.schema = pa.schema([pa.field("path", pa.string()), contents_field(self._column)])

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        files = self._run.members or {}
        paths = {number: file.name for number, file in files.items()}
        columns, problems = {"path": pa.array(paths.values(), pa.string())}, dict[int, str]()
        if self._column in names:
            contents = [_contents(file.filesystem, file.path) for file in files.values()]
            columns[self._column], problems = _column_of(contents)
        yield Batch(pa.record_batch(columns).select(names), self._run.name, min(files), problems, files=paths)


@dataclass(frozen=True)
class PathColumn:
    """Adds the column `contents`, with the bytes of the file that each row's `name` names."""

    name: str
    contents: str

    @classmethod
    def of(cls, schema: pa.Schema, selector: str) -> Self:
        names = ColumnNames(schema.names).select(selector, Option("path_column"))
        kind = schema.field(names[0]).type if len(names) == 1 else pa.null()
        if not (is_file_struct(kind) or is_text(kind.value_type if pa.types.is_dictionary(kind) else kind)):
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

    def _pieces(
        self, batch: Batch, since: float, names: Sequence[str], table: File | None
    ) -> Iterator[Batch]:
        filesystem = table.filesystem if table else fs.LocalFileSystem()
        folder = posixpath.dirname(table.path) if table else posixpath.abspath("")
        contents, size = [], 0
        for row, cell in enumerate(decoded(batch.columns.column(self.name)).to_pylist(), 1):
            path = cell["bytes"] or cell["path"] if isinstance(cell, dict) else cell
            if isinstance(path, bytes):  # Hugging Face's column may hold some files and name others
                found: bytes | str = path
            elif not path or "://" in path or "\0" in path:
                found = f"expected a file's path, got {path!r:.80}"
            else:
                found = _contents(filesystem, posixpath.join(folder, path.strip()))
            contents.append(found if isinstance(found, bytes) else f"column {self.name!r}: {found}")
            if (size := size + len(found)) >= BATCH_BYTES or row == len(batch):
                piece, (column, problems) = batch.piece(row - len(contents), row, since), _column_of(contents)
                columns = piece.columns.append_column(self.contents, column).select(names)
                yield replace(piece, columns=columns, problems={**problems, **piece.problems})
                contents, size = [], 0


def _size(members: dict[int, File]) -> int:
    return sum(file.size for file in members.values())


def _run(folder: str, members: dict[int, File]) -> File:
    first = next(iter(members.values()))
    return replace(first, name=folder or ".", size=max(_size(members), 1), members=members)


def _contents(filesystem: fs.FileSystem, path: str) -> bytes | str:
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


def _column_of(contents: Sequence[bytes | str]) -> tuple[pa.Array, dict[int, str]]:
    problems = {row: found for row, found in enumerate(contents) if isinstance(found, str)}
    return pa.array(
        [found if isinstance(found, bytes) else None for found in contents], pa.binary()
    ), problems

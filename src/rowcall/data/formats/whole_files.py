"""A folder's files that are one row each, such as images."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import pyarrow as pa

from rowcall.data.batch import BATCH_BYTES, Batch
from rowcall.data.columns.file_columns import contents_field
from rowcall.data.files import File
from rowcall.data.part import Part
from rowcall.data.path_column import column_of, contents_of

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

    def __init__(self, part: Part) -> None:
        self._run, self._column = part.file, str(part.file.format.row_column)
        self.schema = pa.schema([pa.field("path", pa.string()), contents_field(self._column)])

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        files = self._run.members or {}
        paths = {number: file.name for number, file in files.items()}
        columns, problems = {"path": pa.array(paths.values(), pa.string())}, dict[int, str]()
        if self._column in names:
            contents = [contents_of(file.filesystem, file.path) for file in files.values()]
            columns[self._column], problems = column_of(contents)
        yield Batch(pa.record_batch(columns).select(names), self._run.name, min(files), problems, files=paths)


def _size(members: dict[int, File]) -> int:
    return sum(file.size for file in members.values())


def _run(folder: str, members: dict[int, File]) -> File:
    first = next(iter(members.values()))
    return replace(first, name=folder or ".", size=max(_size(members), 1), members=members)

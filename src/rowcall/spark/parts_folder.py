"""The folder that Spark's tasks write their predictions into."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from pyarrow import fs

from rowcall.data.files import File, locate
from rowcall.data.formats import format_of
from rowcall.data.output.writer import output_format
from rowcall.errors import InvalidInput, Option, RowcallError

# This marker is not a valid data file, so reading an unfinished folder fails with its name.
_UNFINISHED = "UNFINISHED"
_OURS = re.compile(rf"\.?part-\d{{8}}\..*|{_UNFINISHED}\..*")


class PartsFolder:
    """`part-00000000.parquet` and so on, in input order. The folder's own suffix may name another format."""

    def __init__(self, to: str | os.PathLike[str], inputs: Sequence[File]) -> None:
        self._name = os.fspath(to).rstrip("/")
        self._filesystem, self._path = locate(self._name)
        format, codec = format_of(self._path)
        self._suffix = "." + ".".join(self._path.split(".")[-2 if codec else -1 :]) if format else ".parquet"
        self._location = self._name if "://" in self._name else self._path
        output_format(self.part(0), self._name)
        names = self._names()
        if self._filesystem.get_file_info(self._path).type == fs.FileType.File:
            raise InvalidInput(f"{self._name}: expected a folder for the parts, got a file")
        unfinished = any(name.startswith(_UNFINISHED) for name in names) and all(map(_OURS.fullmatch, names))
        if names and (not unfinished or any(file.path.startswith(f"{self._path}/") for file in inputs)):
            raise InvalidInput(
                f"{self._name}: expected a new or empty folder. Remove it, or change ", Option("to")
            )

    def part(self, number: int) -> str:
        return f"{self._location}/part-{number:08}{self._suffix}"

    @contextmanager
    def writing(self, count: int) -> Iterator[None]:
        """After an error, the folder is left marked as unfinished, and the next run may take it over."""
        # Any bytes are a valid text file, so the marker is named as compressed to make readers fail.
        format, codec = output_format(self.part(0), self._name)
        marker = _UNFINISHED + self._suffix + ".gz" * (format.is_text and not codec)
        try:
            self._filesystem.create_dir(self._path)
            self._write(marker, b'"The job that writes this folder has not finished.\0')
            self._remove_all_but({marker})
            yield
            parts = {self.part(number).rpartition("/")[2] for number in range(count)}
            if missing := parts - set(self._names()):
                raise RowcallError(
                    f"{self._name} lacks {len(missing):,} of its {count:,} parts: the driver and the "
                    "executors must share its file system"
                )
            self._remove_all_but({marker, *parts})  # temporary files of attempts that were killed
            self._write("_SUCCESS", b"")
            self._filesystem.delete_file(f"{self._path}/{marker}")
        except OSError as error:
            raise RowcallError(f"cannot write {self._name}: {error}") from None

    def _names(self) -> list[str]:
        with suppress(OSError):
            return [info.base_name for info in self._filesystem.get_file_info(fs.FileSelector(self._path))]
        return []

    def _write(self, name: str, data: bytes) -> None:
        with self._filesystem.open_output_stream(f"{self._path}/{name}", compression=None) as stream:
            stream.write(data)

    def _remove_all_but(self, kept: set[str]) -> None:
        for name in filter(_OURS.fullmatch, set(self._names()) - kept):
            with suppress(FileNotFoundError):
                self._filesystem.delete_file(f"{self._path}/{name}")

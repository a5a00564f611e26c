"""The files in a folder of parts."""

import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec
from pyarrow import fs

from rowcall.data.files import File, locate, sync, without_query
from rowcall.data.formats import format_of
from rowcall.data.output.writer import output_format
from rowcall.errors import InvalidInput, Option, RowcallError, without_passwords
from rowcall.file_modes import keep_access
from rowcall.jobs.parts.manifest import Manifest, read_manifest

# This marker is not a valid data file, so reading an unfinished folder fails with its name.
_UNFINISHED = "UNFINISHED"
_SUCCESS, _MANIFEST = "_SUCCESS", ".job.json"
_OURS = re.compile(rf"\.?part-\d{{8}}\..*|{_UNFINISHED}\..*|\.run-\w{{16}}|{_SUCCESS}|{re.escape(_MANIFEST)}")


class _Receipt(msgspec.Struct):
    """Written after its part. The size shows a part that a power cut has left short."""

    size: int
    counts: dict[str, int]


class PartsFolder:
    """`part-00000000.parquet` and so on, in input order. The folder's own suffix may name another format."""

    def __init__(self, to: str | os.PathLike[str], inputs: Sequence[File], resume: bool) -> None:
        plain = without_query(to := os.fspath(to))
        folder, self._query = plain.rstrip("/") or "/", to.removeprefix(plain)
        self.name = without_passwords(folder)
        self._filesystem, self._path = locate(folder + self._query)
        format, codec = format_of(self._path)
        self._suffix = "." + ".".join(self._path.split(".")[-2 if codec else -1 :]) if format else ".parquet"
        self._location = folder if "://" in folder else self._path
        format, codec = output_format(self._part_name(0), self.name)
        # Any bytes are a valid text file, so the marker is named as compressed to make readers fail.
        self._marker = _UNFINISHED + self._suffix + ".gz" * (format.is_text and not codec)
        #: It keeps the readers of the parts that were removed, for those that take their place.
        self.marker_path = f"{self._path}/{self._marker}"
        self._token = f".run-{secrets.token_hex(8)}"
        with self._naming_errors():
            if self._filesystem.get_file_info(self._path).type == fs.FileType.File:
                raise InvalidInput(f"{self.name}: expected a folder for the parts, got a file")
        names = self._sizes()
        unfinished = any(name.startswith(_UNFINISHED) for name in names)
        ours = (unfinished or (resume and _SUCCESS in names)) and all(map(_OURS.fullmatch, names))
        if names and (not ours or any(file.path.startswith(f"{self._path}/") for file in inputs)):
            raise InvalidInput(
                f"{self.name}: expected a new or empty folder. Remove it, or change ", Option("to")
            )

    def part(self, number: int) -> str:
        return f"{self._location}/{self._part_name(number)}{self._query}"

    def has_parts(self) -> bool:
        return any(name.startswith("part-") for name in self._sizes())

    def manifest(self) -> Manifest | None:
        """That of the job whose parts are here. None if there are none to keep."""
        names = self._sizes()
        with self._naming_errors():
            for name in (_SUCCESS, _MANIFEST):
                if name in names and (manifest := read_manifest(self._read(name), self.name)):
                    return manifest
        if self.has_parts():
            raise InvalidInput(
                f"cannot resume {self.name}: it does not say which job wrote its parts. Remove it"
            )
        return None

    def finished(self) -> dict[int, dict[str, int]]:
        """The counts of each part that is complete, by its number."""
        sizes, found = self._sizes(), {}
        for number in (int(name[6:14]) for name in sizes if re.fullmatch(r"\.part-\d{8}\.done", name)):
            with self._naming_errors(), suppress(msgspec.DecodeError):
                receipt = msgspec.json.decode(self._read(_receipt_name(number)), type=_Receipt)
                if receipt.size == sizes.get(self._part_name(number)):
                    found[number] = receipt.counts
        return found

    def begin(self, manifest: Manifest | None = None, kept: Sequence[int] = ()) -> None:
        """Remove all but the `kept` parts. With a `manifest`, it is another job's folder from now on."""
        keep = {self._marker, *map(self._part_name, kept), *map(_receipt_name, kept)}
        with self._naming_errors():
            self._filesystem.create_dir(self._path)
            if self._marker not in (names := self._sizes()):
                self._write(self._marker, b'"The job that writes this folder has not finished.\0')
            parts = [f"{self._path}/{name}" for name in names if name.startswith("part-")]
            if parts and isinstance(self._filesystem, fs.LocalFileSystem):
                keep_access(min(parts, key=lambda part: os.stat(part).st_mode & 0o044), self.marker_path)
            self._remove_all_but(keep if manifest else {*keep, _MANIFEST})
            self._write(self._token, b"")
            if manifest:
                self._write(_MANIFEST, msgspec.json.encode(manifest))
                sync(self._filesystem, f"{self._path}/{_MANIFEST}")

    def check_ours(self) -> None:
        """A later run removes this one's token. Tasks may outlive their driver, and must not write then."""
        with self._naming_errors():
            if self._filesystem.get_file_info(f"{self._path}/{self._token}").type != fs.FileType.File:
                raise RowcallError(
                    f"another job has taken over {self.name}, or it was removed. On Spark, the driver and "
                    "the executors must share its file system"
                )

    def record(self, number: int, counts: dict[str, int]) -> None:
        """Say that this part is complete."""
        with self._naming_errors():
            sync(self._filesystem, path := f"{self._path}/{self._part_name(number)}")
            size = self._filesystem.get_file_info(path).size
            self._write(_receipt_name(number), msgspec.json.encode(_Receipt(size, counts)))

    def finish(self, manifest: Manifest) -> None:
        parts = list(map(self._part_name, range(sum(share.parts for share in manifest.shares))))
        sizes = self._sizes()
        if missing := set(parts) - set(sizes):
            raise RowcallError(
                f"{self.name} lacks {len(missing):,} of its {len(parts):,} parts: some were removed"
            )
        for name, size in zip(parts, manifest.part_sizes, strict=False):
            if sizes[name] != size:
                raise RowcallError(
                    f"{self.name}/{name} was written with {size:,} bytes, and has {sizes[name]:,}. Remove "
                    "the folder, and run the job again"
                )
        manifest = msgspec.structs.replace(manifest, part_sizes=[sizes[name] for name in parts])
        with self._naming_errors():
            self._write(_SUCCESS, msgspec.json.encode(manifest))
            sync(self._filesystem, f"{self._path}/{_SUCCESS}")
            self._remove_all_but({_SUCCESS, self._marker, *parts})  # also what killed attempts left
            self._remove_all_but({_SUCCESS, *parts})

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RowcallError(f"cannot write {self.name}: {error}") from None

    def _part_name(self, number: int) -> str:
        return f"part-{number:08}{self._suffix}"

    def _sizes(self) -> dict[str, int]:
        """A listing that fails must not pass for an empty folder, whose parts a job would then remove."""
        with self._naming_errors():
            found = self._filesystem.get_file_info(fs.FileSelector(self._path, allow_not_found=True))
        return {info.base_name: info.size for info in found}

    def _read(self, name: str) -> bytes:
        with self._filesystem.open_input_stream(f"{self._path}/{name}", compression=None) as stream:
            return bytes(stream.read())

    def _write(self, name: str, data: bytes) -> None:
        with self._filesystem.open_output_stream(f"{self._path}/{name}", compression=None) as stream:
            stream.write(data)

    def _remove_all_but(self, kept: set[str]) -> None:
        for name in sorted(filter(_OURS.fullmatch, set(self._sizes()) - kept)):  # hidden ones go first
            with suppress(FileNotFoundError):
                self._filesystem.delete_file(f"{self._path}/{name}")


def _receipt_name(number: int) -> str:
    return f".part-{number:08}.done"

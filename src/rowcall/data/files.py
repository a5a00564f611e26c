"""Paths, folders, globs and URIs, resolved to the files that they name."""

import codecs
import errno
import hashlib
import lzma
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from rowcall.data.formats import FORMATS, Format, format_of
from rowcall.data.lakehouse import table_holding
from rowcall.data.media import data_among, media_format
from rowcall.errors import BadData, InvalidInput, Option, without_passwords
from rowcall.tensors import listed
from rowcall.text import printable

_NOT_DATA = re.compile(r"[._]|~\$|(thumbs\.db|desktop\.ini|(readme|licen[sc]e)(\.(md|txt|rst))?)$", re.I)
# What Spark, Delta Lake, macOS and Python leave beside the data.
_BOOKKEEPING = re.compile(r"_(temporary|spark_metadata|delta_log|change_data|_MACOSX|_pycache__)")
_DIGEST_BLOCK, _DIGEST_TAIL = 1 << 20, 64 << 10
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True, eq=False)
class File:
    filesystem: fs.FileSystem
    path: str
    #: As the user would write it, for messages.
    name: str
    size: int
    format: Format
    #: The `key=value` folders above it, which hold columns that the file itself leaves out.
    partition: dict[str, str | None]
    #: When it was last written, in nanoseconds.
    modified: int | None = None
    #: What the user says about a text file, and about a workbook.
    encoding: str | None = None
    sheet: str | None = None
    #: For a run of files that are one row each: those files, by their numbers in their folder.
    members: dict[int, "File"] | None = None
    #: The bytes of a file that is only in memory, such as a request's body.
    contents: bytes | None = None

    def open(self) -> pa.NativeFile:
        if self.contents is not None:
            return pa.BufferReader(self.contents)
        return self.filesystem.open_input_file(self.path)

    def chunks(self, size: int) -> Iterator[tuple[bytes, float]]:
        """The text as UTF-8, `size` bytes at a time, each with the fraction of the file read so far.

        A byte-order mark is left out.
        """
        with self._unpacked() as (stream, done):
            text = pa.transcoding_input_stream(stream, self.encoding, "utf-8") if self.encoding else stream
            chunk = text.read(size).removeprefix(codecs.BOM_UTF8)
            if b"\0" in chunk[:4]:  # no text starts so, though it is valid as UTF-8
                raise UnicodeError
            while chunk:
                yield chunk, min(done(), 1.0)
                chunk = text.read(size)

    @contextmanager
    def _unpacked(self) -> Iterator[tuple[pa.NativeFile, Callable[[], float]]]:
        with self.open() as raw:
            if (codec := format_of(self.path)[1]) not in ("xz", "zip"):
                with pa.input_stream(raw, compression=codec) as stream:
                    yield stream, lambda: raw.tell() / self.size
                return
            try:
                if codec == "xz":
                    with lzma.open(raw) as text:
                        yield pa.PythonFile(text, "r"), lambda: raw.tell() / self.size
                    return
                archive = zipfile.ZipFile(raw)
                names = [name for name in archive.namelist() if not name.endswith("/")]
                names = [name for name in names if not _NOT_DATA.match(posixpath.basename(name))] or names
                if len(names) != 1:
                    raise ValueError(f"expected one file in the archive, got {len(names)}: unpack it")
                with archive.open(names[0]) as member:
                    size = archive.getinfo(names[0]).file_size
                    yield pa.PythonFile(member, "r"), lambda: member.tell() / size
            except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
                raise ValueError(error) from None  # a RuntimeError asks for a password

    def check_unchanged(self) -> None:
        """Rows that were read while the file was written again may come from both versions of it."""
        if self.format.files or self.format.row_column:  # never written twice, or read in one step
            return
        now = self.filesystem.get_file_info(self.path)
        # Object storage may give whole seconds for one file, and finer times in a listing.
        slack = 0 if isinstance(self.filesystem, fs.LocalFileSystem) else 10**9
        if now.size != self.size or abs((now.mtime_ns or 0) - (self.modified or 0)) > slack:
            raise BadData(f"{self.name} changed while the job ran. Run it again when the file is complete")

    def digest(self) -> str:
        """A hash of a whole local file, since a copy may keep its time. In object storage, of its end."""
        digest, local = hashlib.sha256(), isinstance(self.filesystem, fs.LocalFileSystem)
        if self.size:
            with suppress(OSError), self.open() as raw:  # the reader reports a file that does not open
                for start in range(
                    0 if local else max(self.size - _DIGEST_TAIL, 0), self.size, _DIGEST_BLOCK
                ):
                    digest.update(raw.read_at(_DIGEST_BLOCK, start))
        return digest.hexdigest()[:32]

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Turn any error in reading this file into `BadData` that names the file."""
        try:
            yield
        except InvalidInput as error:
            raise BadData(error) from None
        except (pa.ArrowException, OSError, ValueError) as error:
            if isinstance(error, UnicodeError):
                raise BadData(
                    f"{self.name} is not {self.encoding or 'UTF-8'} text: name its encoding, as in ",
                    Option("encoding", "cp1252"),
                    " or ",
                    Option("encoding", "utf-16"),
                    ", or save it again as UTF-8",
                ) from None
            raise BadData(f"{self.name} cannot be read as {self.format.name}: {error}") from None


def without_query(location: str) -> str:
    """A URI may end in its file system's options, as in s3://bucket/out/?region=eu-west-1."""
    return location.partition("?")[0] if "://" in location else location


def locate(location: str) -> tuple[fs.FileSystem, str]:
    """The file system of a path or URI, and the absolute path in it."""
    if "://" not in location:
        return fs.LocalFileSystem(), check_utf8(Path(location).expanduser().absolute().as_posix())
    check_utf8(location)
    try:
        filesystem, path = fs.FileSystem.from_uri(location)
    except (pa.ArrowException, OSError, ValueError, ImportError) as error:
        raise InvalidInput(f"{location}: expected a URI that pyarrow can open: {error}") from None
    return filesystem, path.rstrip("/") or "/"


def sync(filesystem: fs.FileSystem, path: str) -> None:
    """Wait until a file and its name are on the disk. Object storage has both once the file is closed."""
    if not isinstance(filesystem, fs.LocalFileSystem) or os.name != "posix":
        return
    for each in (path, posixpath.dirname(path)):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
                raise
        finally:
            os.close(descriptor)


def check_not_read(output: object, option: Option, sources: Iterable[object]) -> None:
    """Refuse an output that is one of the local files among `sources`, such as the model or its example."""
    if not isinstance(output, str | os.PathLike) or not os.path.isfile(path := os.path.expanduser(output)):
        return
    for source in sources:
        own = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""
        if os.path.isfile(own) and os.path.samefile(own, path):
            raise InvalidInput(f"the output {output} would replace {source}, which is read: change ", option)


def check_utf8(path: str) -> str:
    """Refuse a path that is not UTF-8, which pyarrow cannot open."""
    try:
        path.encode()
    except UnicodeEncodeError:
        shown = printable(os.fsencode(path).decode(errors="backslashreplace"))
        raise InvalidInput(f"{shown}: expected a path in UTF-8: rename the file or its folder") from None
    return path


def find_files(location: str, format: Format | None) -> list[File]:
    """The data files at `location`, in the order of their names, with `part-2` before `part-10`."""
    filesystem, path = locate(location)
    try:
        info = filesystem.get_file_info(path)
        for kind in FORMATS.values() if format is None else [format]:
            if kind.files and (format or _has_log(filesystem, info, kind)):
                return list(kind.load(kind.files)(filesystem, path, location))
        if info.type == fs.FileType.File:
            _check_plain(filesystem, [path], format, location)
            return [_file(filesystem, info, without_passwords(location), format, [])]
        if info.type == fs.FileType.Unknown:
            raise InvalidInput(f"{location}: expected a file or a folder, got a pipe or a device")
        root, pattern = path, list[str]()
        while info.type != fs.FileType.Directory and _WILDCARD.search(root):
            root, _, segment = root.rpartition("/")
            pattern.insert(0, segment)
            info = filesystem.get_file_info(root or "/")
        if info.type != fs.FileType.Directory:
            raise InvalidInput(f"{location}: no such file or folder")
        marked: list[str] = []
        found = {info.path: info for info in _matches(filesystem, info, pattern, marked)}
    except OSError as error:
        raise InvalidInput(f"{location}: {error}") from None
    _check_plain(filesystem, found, format, location)
    shown = without_passwords(location).rstrip("/").split("/")[: -len(pattern) or None]
    files = []
    for path in sorted(data_among(found, format, location), key=_natural_order):
        below = path[len(root) :].strip("/").split("/")
        files.append(_file(filesystem, found[path], "/".join(shown + below), format, below[:-1]))
    # Beside images or audio, a table is no data of the job.
    of_media = any(file.format.row_column for file in files)
    if marked := [path for path in marked if media_format(path) or not of_media]:
        raise InvalidInput(
            f"{marked[0]} may be data, but some programs skip a file or folder whose name starts with '_'. "
            "Leave such names out with the glob 'FOLDER/[!_]*', and to read them add 'FOLDER/_*'"
        )
    if not files:
        raise InvalidInput(f"{location}: no data files {'match' if pattern else 'in this folder'}")
    return files


def _has_log(filesystem: fs.FileSystem, folder: fs.FileInfo, format: Format) -> bool:
    if folder.type != fs.FileType.Directory:
        return False
    return bool(filesystem.get_file_info(f"{folder.path}/{format.log_folder}").type == fs.FileType.Directory)


def _check_plain(
    filesystem: fs.FileSystem, paths: Iterable[str], format: Format | None, location: str
) -> None:
    parquet = (path for path in paths if (format or format_of(path)[0]) is FORMATS["parquet"])
    if table := table_holding(filesystem, parquet):
        raise InvalidInput(
            f"{location}: expected plain files, got those of {table}, which also hold its deleted and "
            "replaced rows. Name a Delta table's own folder. Export any other to Parquet, or read it with "
            "its own library and pass the result in Python"
        )


def _name_of(info: fs.FileInfo) -> str:
    try:
        return str(info.base_name)
    except UnicodeDecodeError as error:
        return os.fsdecode(error.object)


def _matches(
    filesystem: fs.FileSystem, info: fs.FileInfo, pattern: list[str], marked: list[str]
) -> Iterator[fs.FileInfo]:
    """The files that `pattern` names below `info`. A folder stands for all the files in it.

    Data files that are left out for a leading underscore are added to `marked`.
    """
    if info.type != fs.FileType.Directory:
        if not pattern or pattern == ["**"]:
            yield info
        return
    if pattern[:1] == ["**"]:
        yield from _matches(filesystem, info, pattern[1:], marked)
    segment, rest = (pattern[0], pattern[1:]) if pattern else ("*", [])
    for child in filesystem.get_file_info(fs.FileSelector(info.path)):
        name = _name_of(child)
        if not fnmatchcase(name, segment):
            continue
        below = _matches(filesystem, child, pattern if segment == "**" else rest, marked)
        if not _NOT_DATA.match(name) or segment[0] == name[0] or (name[0] == "_" and media_format(name)):
            check_utf8(f"{info.path}/{name}")
            yield from below
        elif name[0] == "_" and not _BOOKKEEPING.fullmatch(name):
            marked += [each.path for each in below if format_of(each.path)[0]]


def _file(
    filesystem: fs.FileSystem, info: fs.FileInfo, name: str, format: Format | None, folders: list[str]
) -> File:
    format = format or format_of(info.path)[0]
    if info.type != fs.FileType.File and not (format and format.row_column):  # that would be a bad row
        raise InvalidInput(f"{name}: expected a file, got a broken link, a pipe or a device")
    if not format:
        suffixes = listed(
            s for known in FORMATS.values() for s in (known.suffixes + known.other_suffixes)[:1]
        )
        raise InvalidInput(
            f"{name}: expected a name that ends in one of {suffixes}. Say what it holds with ",
            Option("format"),
            ", or leave it out with a glob such as 'FOLDER/*.csv'",
        )
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:])
    partition = {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
    if format.row_column:
        partition["folder"] = posixpath.basename(posixpath.dirname(posixpath.normpath(info.path)))
    return File(filesystem, info.path, name, info.size or 0, format, partition, info.mtime_ns)


def _natural_order(path: str) -> tuple[list[str | int], str]:
    return [int(run) if i % 2 else run for i, run in enumerate(re.split(r"([0-9]+)", path))], path

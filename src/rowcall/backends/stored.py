"""A model's file or folder under a URI that pyarrow opens. It is copied here, and loaded as a local one."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pyarrow as pa
from pyarrow import fs

from rowcall.errors import ModelError, RowcallError
from rowcall.models.model import Model
from rowcall.models.model_files import fetching

_FAILURES = pa.ArrowException, OSError, ValueError, ImportError


def load(uri: str, open_model: Callable[[object], Model]) -> Model:
    shown = without_keys(uri)
    try:
        filesystem, path = fs.FileSystem.from_uri(uri)
    except _FAILURES as error:
        raise ModelError(f"cannot read {shown}: {str(error).replace(uri, shown)}") from None
    if isinstance(filesystem, fs.LocalFileSystem):
        return open_model(Path(path))
    return load_from(filesystem, PurePosixPath(path), shown, open_model)


def without_keys(uri: str) -> str:
    return re.sub(r"(?<=://)[^/@]*:[^@]*@|\?.*", "", uri)


def load_from(
    filesystem: fs.FileSystem, path: PurePosixPath, shown: str, open_model: Callable[[object], Model]
) -> Model:
    def load_in(folder: Path) -> Model:
        store = _Store(filesystem, path, folder)
        if not store.copy():
            raise ModelError(f"{shown}: no such file or folder")
        with fetching(store.fetch):  # an ONNX file names its external weights only as it is read
            return open_model(store.local)

    try:
        return load_copy(shown.rstrip("/").rpartition("/")[0], load_in)
    except RowcallError:
        raise
    except _FAILURES as error:
        raise ModelError(f"cannot read {shown}: {error}") from None


def load_copy(shown: str, load_in: Callable[[Path], Model]) -> Model:
    """`load_in` gets a temporary folder, which lasts as long as the model. Errors call it `shown`."""
    folder = tempfile.TemporaryDirectory(prefix="rowcall-")
    try:
        model = load_in(Path(folder.name))
    except BaseException as error:
        folder.cleanup()
        if not isinstance(error, RowcallError):
            raise
        parts = (part.replace(folder.name, shown) if isinstance(part, str) else part for part in error.parts)
        raise type(error)(*parts) from error.__cause__
    model.traits = replace(model.traits, files=())  # the copy is not worth watching
    weakref.finalize(model, folder.cleanup)
    return model


class _Store:
    """`folder` stands for the one that holds `path`."""

    def __init__(self, filesystem: fs.FileSystem, path: PurePosixPath, folder: Path) -> None:
        self._filesystem, self._path, self._folder = filesystem, path, folder
        self.local = folder / path.name

    def copy(self) -> bool:
        found = [self._filesystem.get_file_info(str(self._path))]
        if found[0].type == fs.FileType.Directory:
            self.local.mkdir()
            found = self._filesystem.get_file_info(fs.FileSelector(str(self._path), recursive=True))
        for info in found:
            self._copy(info)
        return self.local.exists()

    def fetch(self, local: Path) -> None:
        if local.is_relative_to(self._folder) and not local.exists():
            self._copy(
                self._filesystem.get_file_info(str(self._path.parent / local.relative_to(self._folder)))
            )

    def _copy(self, info: fs.FileInfo) -> None:
        if info.type != fs.FileType.File:
            return
        below = PurePosixPath(info.path).relative_to(self._path.parent)
        if ".." in below.parts:  # an object's key may hold anything
            raise ModelError(f"{info.path} lies outside the model's folder")
        (local := self._folder / below).parent.mkdir(parents=True, exist_ok=True)
        with (
            self._filesystem.open_input_stream(info.path, compression=None) as source,
            local.open("wb") as copy,
        ):
            shutil.copyfileobj(source, copy, 1 << 24)

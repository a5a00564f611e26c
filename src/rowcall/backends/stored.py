"""A model's file or folder under a URI that pyarrow opens. It is copied here, and loaded as a local one."""

import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import pyarrow as pa
from pyarrow import fs

from rowcall.backends.copies import new_copy
from rowcall.errors import ModelError, RowcallError, without_passwords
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
    return without_passwords(uri.replace(" ", "%20")).partition("?")[0]


def load_from(
    filesystem: fs.FileSystem, path: PurePosixPath, shown: str, open_model: Callable[[object], Model]
) -> Model:
    try:
        with new_copy(shown) as copy:
            store = _Store(filesystem, path.parent, copy.folder)
            if not (local := store.download(path)).exists():
                raise ModelError(f"{shown}: no such file or folder")
            with fetching(store.fetch):  # an ONNX file names its external weights only as it is read
                return copy.open(local, open_model)
    except RowcallError:
        raise
    except _FAILURES as error:
        raise ModelError(f"cannot read {shown}: {error}") from None


class _Store:
    """The local `folder` stands for the store's `parent`."""

    def __init__(self, filesystem: fs.FileSystem, parent: PurePosixPath, folder: Path) -> None:
        self._filesystem, self._parent, self._folder = filesystem, parent, folder

    def download(self, path: PurePosixPath) -> Path:
        local, found = self._folder / path.name, [self._filesystem.get_file_info(str(path))]
        if found[0].type == fs.FileType.Directory:
            local.mkdir()
            found = self._filesystem.get_file_info(fs.FileSelector(str(path), recursive=True))
        for info in found:
            self._copy(info)
        return local

    def fetch(self, local: Path) -> None:
        if local.is_relative_to(self._folder) and not local.exists():
            self._copy(self._filesystem.get_file_info(str(self._parent / local.relative_to(self._folder))))

    def _copy(self, info: fs.FileInfo) -> None:
        if info.type != fs.FileType.File:
            return
        below = PurePosixPath(info.path).relative_to(self._parent)
        if ".." in below.parts:  # an object's key may hold anything
            raise ModelError(f"{info.path} lies outside the model's folder")
        (local := self._folder / below).parent.mkdir(parents=True, exist_ok=True)
        with (
            self._filesystem.open_input_stream(info.path, compression=None) as source,
            local.open("wb") as copy,
        ):
            shutil.copyfileobj(source, copy, 1 << 24)

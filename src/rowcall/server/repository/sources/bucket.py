"""A prefix in object storage, laid out as a served folder is.

A private folder holds its outline: a file for each object, with only the bytes that tell what it is. The
rules for folders read the outline, and its files change when the objects do. A load fetches the real ones.
"""

import re
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pyarrow as pa
from pyarrow import fs

from rowcall.backends import builtin, stored
from rowcall.errors import ModelError
from rowcall.models.model import Model
from rowcall.server.repository import triton_config
from rowcall.server.repository.sources.folder import FolderReader, is_one_model
from rowcall.server.repository.sources.lister import Found, Place, RemoteLister

_Objects = dict[str, tuple[int, int]]  # the size and the time of each key below the prefix

_HEAD = 256  # bytes, by which a booster's file is known
_MOST_TEXT = 16 << 20  # bytes of a config.pbtxt or a file of labels
_MOST_OBJECTS = 100_000
_VERSION = re.compile(r"([^/]+/)?[0-9]+(?=/)|[^/]+")  # the start of a key, which says what it belongs to


class Bucket(RemoteLister):
    def __init__(self, place: Place, filesystem: fs.FileSystem, prefix: str) -> None:
        super().__init__(place)
        self.shown = stored.without_keys(place.location).rstrip("/")
        self._filesystem, self._prefix = filesystem, prefix.rstrip("/")
        folder, last = tempfile.mkdtemp(prefix="rowcall-"), PurePosixPath(self._prefix).name
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.outline = Path(folder, last if last.strip(".") else "model")
        self._outlined, self._last = defaultdict[str, _Objects](dict), defaultdict[str, _Objects](dict)

    def read(self, served: Collection[str]) -> list[Found]:
        reader = FolderReader(served, allow_code=self.place.allow_code)
        found = reader.read(self.outline, self.name) if self.outline.is_dir() else []
        self.ignored_keys = reader.ignored_keys
        return [
            Found(f.version, replace(f.source, is_remote=True, store=self), self.spelled(f.reason))
            for f in found
        ]

    def spelled(self, text: str) -> str:
        return text.replace(str(self.outline), self.shown)

    def open(self, path: Path, open_model: Callable[[object], Model]) -> Model:
        files = list[Path]()

        def open_copy(copy: object) -> Model:
            assert isinstance(copy, Path)
            model = open_model(copy)
            own = (file for file in model.traits.files or [copy] if file.is_relative_to(copy.parent))
            files.extend(path.parent / file.relative_to(copy.parent) for file in own)
            if sum(map(Path.exists, model.traits.files)) > 1:  # a single object changes all at once
                self._check_unchanged(model, path, files)
            return model

        key = PurePosixPath(self._prefix, path.relative_to(self.outline))
        model = stored.load_from(self._filesystem, key, self.spelled(str(path)), open_copy)
        model.traits = replace(model.traits, files=tuple(files))
        return model

    def _check_unchanged(self, model: Model, path: Path, files: list[Path]) -> None:
        now = self._objects(path if path.is_dir() else path.parent)
        for key in (file.relative_to(self.outline).as_posix() for file in files):
            if now.get(key) != self._outlined.get(_version_of(key), {}).get(key):
                model.close()
                self.refresh()
                raise ModelError(f"the upload of {self.shown}/{key} is not finished")

    def _objects(self, folder: Path) -> _Objects:
        """pyarrow fetches every page of the listing. A key that would lead out of the outline is left out."""
        below = PurePosixPath(self._prefix, folder.relative_to(self.outline))
        infos = self._filesystem.get_file_info(fs.FileSelector(str(below), recursive=True))
        if len(infos) > _MOST_OBJECTS:
            raise ModelError(f"expected at most {_MOST_OBJECTS:,} objects, got {len(infos):,}")
        keys = ((info.path.removeprefix(f"{self._prefix}/"), info) for info in infos if info.is_file)
        return {key: (i.size, i.mtime_ns) for key, i in keys if {"", ".", ".."}.isdisjoint(key.split("/"))}

    def _list(self) -> tuple[bool, str]:
        """A version's objects count once two listings in a row agree on them."""
        now = defaultdict[str, _Objects](dict)
        for key, state in self._objects(self.outline).items():
            now[_version_of(key)][key] = state
        last, self._last = self._last if self.has_listed else now, now
        changed = [each for each in sorted({*now, *self._outlined}) if now[each] != self._outlined[each]]
        settled = [each for each in changed if now[each] == last[each]]
        keys = [key for v in settled for key, state in now[v].items() if state != self._outlined[v].get(key)]
        configs = (key for each in now.values() for key in each if key.endswith(triton_config.FILE))
        configured = tuple(key.removesuffix(triton_config.FILE) for key in configs)
        with ThreadPoolExecutor(16) as pool:
            heads = dict(zip(keys, pool.map(lambda key: self._head(key, configured), keys), strict=True))
        unread = {_version_of(key) for key, head in heads.items() if head is None}
        for version in (settled := [each for each in settled if each not in unread]):
            for key in self._outlined[version].keys() - now[version].keys():
                self._remove(self.outline / key)
        for key in (key for key in keys if _version_of(key) not in unread):
            with suppress(NotADirectoryError, FileExistsError, IsADirectoryError):  # a key may be a prefix
                (self.outline / key).parent.mkdir(parents=True, exist_ok=True)
                (self.outline / key).write_bytes(heads[key] or b"")
        # Only now, or a load could pass its check and then note the state of an outline that is behind.
        self._outlined.update({version: now[version] for version in settled})
        troubles = [f"the upload of {self.shown}/{v} is not finished" for v in changed if now[v] != last[v]]
        troubles += [f"{self.shown}/{each} is archived, or cannot be read" for each in sorted(unread)]
        return bool(settled), "; ".join(troubles[:5])

    def _head(self, key: str, configured: tuple[str, ...]) -> bytes | None:
        """None if it cannot be read. But a config.pbtxt, and the files beside it, are needed, and whole."""
        parts = key.split("/")
        is_setting = not any(map(str.isdigit, parts[:-1])) and key.startswith(configured)
        if builtin.backend_for(self.outline / "none" / parts[-1]) or (len(parts) > 3 and not is_setting):
            return b""
        with (
            suppress(*[OSError] * (not is_setting)),
            self._filesystem.open_input_file(f"{self._prefix}/{key}") as file,
        ):
            return bytes(file.read(min(file.size(), _MOST_TEXT if is_setting else _HEAD)))
        return None

    def _remove(self, path: Path) -> None:
        with suppress(OSError):  # it stops at the first folder that is not empty
            path.unlink()
            while (path := path.parent) != self.outline:
                path.rmdir()


def _version_of(key: str) -> str:
    return match[0] if (match := _VERSION.match(key)) else key


def lister_for(place: Place) -> Bucket | None:
    """A store that is down is taken for a single model if the name has a suffix."""
    try:
        filesystem, prefix = fs.FileSystem.from_uri(place.location)
    except (pa.ArrowException, OSError, ValueError, ImportError):
        return None  # loading it names the cause
    bucket = Bucket(place, filesystem, prefix)
    with suppress(OSError):
        if filesystem.get_file_info(prefix.rstrip("/")).is_file:
            return None
    bucket.refresh()
    if not bucket.has_listed:
        return None if PurePosixPath(prefix).suffix else bucket
    return None if is_one_model(bucket.outline, bucket.shown, place) else bucket

"""The files that a model was loaded from."""

import hashlib
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from rowcall.errors import ModelError

Fetch = Callable[[Path], None]  # brings a file to its place, if there is such a file

_MOST_HELD = 32  # some exports have a file for each weight
_fetch: ContextVar[Fetch | None] = ContextVar("fetch", default=None)
_served: ContextVar[Path | None] = ContextVar("served", default=None)


@contextmanager
def fetching(fetch: Fetch) -> Iterator[None]:
    """Around the load of a model whose files are not all here yet."""
    token = _fetch.set(fetch)
    try:
        yield
    finally:
        _fetch.reset(token)


@contextmanager
def confined_to(folder: Path | None) -> Iterator[None]:
    """Around the load of a model from a served folder, whose writers must not reach other files."""
    token = _served.set(folder and folder.absolute())
    try:
        yield
    finally:
        _served.reset(token)


class ModelFiles:
    """A model's files by name. They are held open, so a loaded model can be pickled after they are deleted.

    A pickled source carries their bytes. One that is to `keep` them can be sent on.
    """

    def __init__(
        self,
        path: Path,
        carried: dict[str, bytes] | None = None,
        *,
        fetch: Fetch | None = None,
        keep: bool = False,
    ) -> None:
        self._fetch, self._keep = fetch or _fetch.get(), keep
        self.path, self._folder, self._carried = path, path.absolute().parent, carried
        served = _served.get()  # a faster form's files lie elsewhere, and are rowcall's own
        self._served = served if served and self._folder.is_relative_to(served) else None
        self._digests: dict[str, bytes] = {}
        self._sought: set[str] = set()
        self._held: dict[str, BinaryIO] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._held)

    def read(self, name: str) -> bytes:
        data = self._contents(name)
        self._digests[name] = hashlib.sha256(data).digest()
        return data

    def has(self, name: str) -> bool:
        if self._fetch is not None:
            self._fetch(self._folder / name)
        self._sought.add(name)
        return (self._folder / name).is_file()

    def json(self, name: str, *, optional: bool = False, kind: type = dict) -> Any:
        if optional and not self.has(name):
            return kind()
        try:
            value = json.loads(self.read(name))
        except ValueError as error:
            raise ModelError(f"{self.path.parent / name} is not JSON: {error}") from None
        if not isinstance(value, kind):
            raise ModelError(f"{self.path.parent / name}: expected a {kind.__name__}, got {value!r:.40}")
        return value

    def whole_digest(self) -> bytes:
        """Of all that has been read."""
        return b"".join(digest for _, digest in sorted(self._digests.items()))

    def digest(self, name: str) -> bytes:
        return self._digests[name]

    def paths(self) -> tuple[Path, ...]:
        """Those that were read, and those that would have been if they existed."""
        names = (*self._digests, *sorted(self._sought - self._digests.keys()))
        return tuple(self._folder / name for name in names)

    def release(self) -> None:
        """The model has loaded, and carried bytes would only double its memory."""
        if not self._keep:
            self._carried = self._carried and {}

    def __reduce__(self) -> tuple[object, ...]:
        files = {name: self._contents(name) for name in self._digests}
        for name, data in files.items():
            if hashlib.sha256(data).digest() != self._digests[name]:
                raise ModelError(
                    f"{self.path.parent / name} was overwritten after the model was loaded from it"
                )
        return ModelFiles, (self.path, files)

    def _contents(self, name: str) -> bytes:
        if self._carried is not None:
            if name not in self._carried:
                raise ModelError(f"{self.path} came from another process, and cannot be sent on")
            return self._carried[name]
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ModelError(f"{self.path}: {name!r} lies outside the model's folder")
        if self._fetch is not None and name not in self._held:
            self._fetch(self._folder / name)
        try:
            with self._lock:
                if name not in self._held:
                    if len(self._held) >= _MOST_HELD:
                        with self._open(name) as file:
                            return file.read()
                    self._held[name] = self._open(name)
                elif self._held[name].seekable():
                    self._held[name].seek(0)
                return self._held[name].read()
        except OSError as error:
            raise ModelError(f"cannot read {self.path.parent / name}: {error.strerror}") from None

    def _open(self, name: str) -> BinaryIO:
        path = self._folder / name
        if self._served is None:
            return path.open("rb", buffering=0)
        real, served = Path(os.path.realpath(path)), os.path.realpath(self._served)
        if not real.is_relative_to(served):
            raise ModelError(
                f"{self.path.parent / name} is a link to a file outside the served folder {self._served}. "
                "Copy that file in, or name the model itself, on the command line or in rowcall.toml"
            )
        if os.open not in os.supports_dir_fd:
            return real.open("rb", buffering=0)
        # One step at a time and through no link, in case one has been made since the path was resolved.
        descriptor = os.open(served, os.O_RDONLY)
        for part in real.relative_to(served).parts:
            try:
                inner = os.open(part, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=descriptor)
            finally:
                os.close(descriptor)
            descriptor = inner
        return open(path, "rb", buffering=0, opener=lambda *_: descriptor)


def _close_all(files: dict[str, BinaryIO]) -> None:
    for file in files.values():
        file.close()

"""The files that a model was loaded from."""

import hashlib
import threading
import weakref
from pathlib import Path
from typing import BinaryIO

from rowcall.errors import ModelError

_MOST_HELD = 32  # some exports have a file for each weight


class Source:
    """A model's files by name. They are held open, so a loaded model can be pickled after they are deleted.

    A pickled source carries their bytes.
    """

    def __init__(self, path: Path, carried: dict[str, bytes] | None = None) -> None:
        self.path, self._folder, self._carried = path, path.absolute().parent, carried
        self._digests: dict[str, bytes] = {}
        self._held: dict[str, BinaryIO] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._held)

    def read(self, name: str) -> bytes:
        data = self._contents(name)
        self._digests[name] = hashlib.sha256(data).digest()
        return data

    def digest(self, name: str) -> bytes:
        return self._digests[name]

    def paths(self) -> list[Path]:
        return [self._folder / name for name in self._digests]

    def release(self) -> None:
        """The model has loaded, and carried bytes would only double its memory."""
        self._carried = self._carried and {}

    def __reduce__(self) -> tuple[object, ...]:
        files = {name: self._contents(name) for name in self._digests}
        for name, data in files.items():
            if hashlib.sha256(data).digest() != self._digests[name]:
                raise ModelError(
                    f"{self.path.parent / name} was overwritten after the model was loaded from it"
                )
        return Source, (self.path, files)

    def _contents(self, name: str) -> bytes:
        if self._carried is not None:
            if name not in self._carried:
                raise ModelError(f"{self.path} came from another process, and cannot be sent on")
            return self._carried[name]
        try:
            with self._lock:
                if name not in self._held:
                    if len(self._held) >= _MOST_HELD:
                        return (self._folder / name).read_bytes()
                    self._held[name] = (self._folder / name).open("rb", buffering=0)
                elif self._held[name].seekable():
                    self._held[name].seek(0)
                return self._held[name].read()
        except OSError as error:
            raise ModelError(f"cannot read {self.path.parent / name}: {error.strerror}") from None


def _close_all(files: dict[str, BinaryIO]) -> None:
    for file in files.values():
        file.close()

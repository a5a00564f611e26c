"""Every worker process of a version runs the same code, even one that starts after a file was edited."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

from rowcall.models.pickling import is_installed


@dataclass(frozen=True)
class CodeSnapshot:
    """In a worker it is an import hook. The user's own modules come from `sources`, and any other module
    that has changed since the snapshot is refused.
    """

    sources: dict[str, bytes]  # by file
    folders: tuple[str, ...]  # those on `sys.path`. Code that a library generates lies elsewhere
    taken_at: float

    @classmethod
    def take(cls) -> "CodeSnapshot":
        sources = {}
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and file.endswith(".py") and not is_installed(module):
                with suppress(OSError):
                    sources[os.path.abspath(file)] = Path(file).read_bytes()
        return cls(sources, tuple(map(os.path.abspath, sys.path)), time.time())

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or not spec.has_location or not (file := spec.origin):
            return spec
        if file in self.sources:
            spec.loader = _SnapshotLoader(name, file, self.sources[file])
        elif file.startswith(tuple(os.path.join(folder, name.partition(".")[0]) for folder in self.folders)):
            with suppress(OSError):  # it is in an archive
                if self.taken_at < os.path.getmtime(file) <= time.time():
                    raise ImportError(f"{file} has changed since the model was loaded: load the model again")
        return spec


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)

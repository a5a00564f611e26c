"""The Python modules that come with a model, kept apart from any others of the same names."""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")

_locks: dict[str, threading.RLock] = {}  # by the name of a top-level module


class OwnModules:
    """A process has one module of each name. So a model's modules are in place only while its code runs.

    They are in `folders`, and in any other folder under `root` that the model puts on `sys.path` itself.
    Models that share a name take turns.
    """

    def __init__(self, root: Path, folders: Iterable[str]) -> None:
        self._root = os.path.join(root, "")
        self.folders: list[str] = []
        self._names: list[str] = []
        self._modules: dict[str, ModuleType] = {}
        self._add([os.path.normpath(root / folder) for folder in folders])

    def run(self, function: Callable[[], T]) -> T:
        """It runs again if it has added a folder, and may have got another module than the one there."""
        clashes: list[str] = []
        try:
            with self._in_place(clashes):
                result = function()
        except Exception:
            if not clashes:
                raise
        return self.run(function) if clashes else result

    @contextmanager
    def _in_place(self, clashes: list[str]) -> Iterator[None]:
        with ExitStack() as locks:
            for name in (names := self._names):
                locks.enter_context(_locks.setdefault(name, threading.RLock()))
            others = _take_out(names)
            sys.modules.update(self._modules)
            sys.path[:0] = self.folders
            try:
                yield
            finally:
                entries = [entry for entry in sys.path if self._holds(entry)]
                added = self._add([e for e in map(os.path.normpath, entries) if e not in self.folders])
                clashes += [name for name in added if name in sys.modules and not self._owns(name)]
                modules = _take_out([*names, *(name for name in added if name not in clashes)])
                self._modules = {} if clashes else modules
                sys.modules.update(others)
                for entry in entries:
                    sys.path.remove(entry)

    def _add(self, folders: list[str]) -> list[str]:
        """Gives the names that are new."""
        if not folders:
            return []
        found = {path.name.partition(".")[0] for folder in folders for path in Path(folder).glob("*")}
        new = [name for name in found - sys.stdlib_module_names - {"", *self._names} if name[:2] != "__"]
        self.folders, self._names = [*dict.fromkeys(folders), *self.folders], sorted(self._names + new)
        importlib.invalidate_caches()
        return new

    def _holds(self, path: object) -> bool:
        return f"{path}{os.sep}".startswith(self._root)

    def _owns(self, name: str) -> bool:
        own = vars(sys.modules[name])
        return self._holds(own.get("__file__") or next(iter(own.get("__path__", ())), ""))


def _take_out(tops: list[str]) -> dict[str, ModuleType]:
    names = [name for name in tops if name in sys.modules]
    if packages := tuple(f"{name}." for name in names if hasattr(sys.modules[name], "__path__")):
        names += [name for name in list(sys.modules) if name.startswith(packages)]
    return {name: sys.modules.pop(name) for name in names}

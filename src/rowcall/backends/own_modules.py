"""The Python modules that come with a model, kept apart from any others of the same names."""

import importlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

_locks: dict[str, threading.RLock] = {}  # by the name of a top-level module


class OwnModules:
    """A process has one module of each name. So a model's modules are in place only while its code runs.

    Models that share a name take turns.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = [os.path.abspath(folder) for folder in folders]
        found = {path.name.partition(".")[0] for folder in folders for path in folder.glob("*")}
        self._names = sorted(name for name in found - sys.stdlib_module_names if name and name[:2] != "__")
        self._modules: dict[str, ModuleType] = {}
        importlib.invalidate_caches()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as locks:
            for name in self._names:
                locks.enter_context(_locks.setdefault(name, threading.RLock()))
            others = self._take_out()
            sys.modules.update(self._modules)
            sys.path[:0] = self._folders
            try:
                yield
            finally:
                self._modules = self._take_out()
                sys.modules.update(others)
                for entry in [entry for entry in sys.path if entry in self._folders]:
                    sys.path.remove(entry)

    def _take_out(self) -> dict[str, ModuleType]:
        names = [name for name in self._names if name in sys.modules]
        if packages := tuple(f"{name}." for name in names if hasattr(sys.modules[name], "__path__")):
            names += [name for name in list(sys.modules) if name.startswith(packages)]
        return {name: sys.modules.pop(name) for name in names}

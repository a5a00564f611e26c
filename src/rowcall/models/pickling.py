"""A model, or other code of the user's, as bytes that another process can load."""

import importlib
import inspect
import io
import os
import sys
import sysconfig
import threading
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

import rowcall
from rowcall.errors import InvalidInput, RowcallError
from rowcall.models.model import Model
from rowcall.models.python_code import FILE_MODULE
from rowcall.models.wrapper import users_object

_registering = threading.RLock()  # cloudpickle has one list of the modules that go by value
# Not all of `sys.prefix`, which may be /usr and so hold an application in /usr/src.
_HOMES = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), os.path.dirname(rowcall.__file__)
_INSTALLED = tuple(os.path.join(path, "") for home in _HOMES for path in (home, os.path.realpath(home)))
_MEMOIZED = type(lru_cache(id))
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}


def pickled(value: object, what: str, to: str, *, loaded_by_name: bool = False) -> bytes:
    """The user's own modules go by value: the receiver may lack them, or find them edited.

    If a model holds what cannot be pickled, such as a connection, and was `loaded_by_name` and not changed
    since, the receiver runs its module and takes the model from there.
    """
    own = users_object(value) if isinstance(value, Model) else None
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(FILE_MODULE)]
    home = inspect.getmodule(own) if own is not None else None
    with _registering, ExitStack() as undo:
        for module in {*modules, *([home] if home and not is_installed(home) else [])}:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return _dumps(value, {})
        except RowcallError:
            raise
        except Exception as error:
            if loaded_by_name:
                with suppress(Exception):
                    return _dumps(value, _by_name(own, [*([home] if home else []), *modules]))
            raise InvalidInput(f"{what} cannot be sent to {to}: {error}") from None


def is_installed(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    # The path as it is settles most modules, without a look at the disk.
    return not file or _is_installed(file) or _is_installed(os.path.realpath(file))


def _is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file


def _dumps(value: object, recipes: dict[int, tuple[object, ...]]) -> bytes:
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> object:
            if id(item) in recipes:
                return recipes[id(item)]
            if type(item) in _LOCKS:  # it guards this process's copy; the other copy gets its own
                return _LOCKS[type(item)], ()
            if type(item) is _MEMOIZED and _goes_by_value(item.__module__):  # it would go by its name
                return _memoized, (item.__wrapped__, item.cache_parameters())
            if type(item) is CodeType:  # cloudpickle leaves out its file, which a traceback needs
                return _in_file, (item.co_filename, *self.dispatch_table[CodeType](item))
            return super().reducer_override(item)

    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()


def _goes_by_value(module_name: str) -> bool:
    return module_name == "__main__" or module_name in cloudpickle.list_registry_pickle_by_value()


def _memoized(function: Any, parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def _in_file(file: str, make: Any, arguments: tuple[object, ...]) -> object:
    return make(*arguments).replace(co_filename=file)


def _by_name(own: object, modules: list[ModuleType]) -> dict[int, tuple[object, ...]]:
    """How to get `own` from its module: it is a global there, or `load` made it of a class that is."""
    own = own.__self__ if inspect.ismethod(own) else own
    for wanted in (own, *([type(own)] if isinstance(own, Model) else [])):
        for module in modules:
            for name in [name for name, value in vars(module).items() if value is wanted]:
                # The text travels too, so that a process started after an edit runs the same code.
                file = os.path.abspath(str(module.__file__))
                text = Path(file).read_bytes() if module.__name__.startswith(FILE_MODULE) else None
                return {id(own): (_taken, (module.__name__, file, text, name, wanted is not own))}
    return {}


def _taken(module_name: str, file: str, text: bytes | None, name: str, is_class: bool) -> object:
    if text is not None:
        module = sys.modules[module_name] = ModuleType(module_name)
        module.__file__ = file
        exec(compile(text, file, "exec"), vars(module))
    found = getattr(importlib.import_module(module_name), name)
    return found() if is_class else found

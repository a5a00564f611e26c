"""Python code that the local user named."""

import importlib
import os
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType

from rowcall.errors import ModelError

FILE_MODULE = "_rowcall_"  # starts the name of a module that was loaded from a file


def imported(source: str, name: str) -> object:
    """Run the user's code, which only a local caller can name. A file is read anew each time."""
    is_file = source.endswith(".py")
    folder = str(Path(source).expanduser().resolve().parent) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)  # its neighbours are importable, as if it had been run
    try:
        if is_file:
            path = Path(source).expanduser()
            module = ModuleType(FILE_MODULE + path.stem)
            module.__file__ = str(path)
            sys.modules[module.__name__] = module
            # Not through the bytecode cache, which misses an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        else:
            module = importlib.import_module(source)
        return reduce(getattr, name.split("."), module)
    except (Exception, SystemExit) as error:
        raise ModelError(f"cannot load {source}:{name}: {type(error).__name__}: {error}") from error

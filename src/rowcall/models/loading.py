"""From whatever names a model to a `Model`."""

import importlib
import os
import re
import sys
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from types import ModuleType

from rowcall import host
from rowcall.errors import InvalidInput, ModelError
from rowcall.models.contract import Model, call
from rowcall.models.function import FunctionModel
from rowcall.models.independence import WORDS, verdict_of
from rowcall.models.source import Source
from rowcall.models.view import View
from rowcall.tensors import Signature, listed

FILE_MODULE = "_rowcall_"  # starts the name of a module that was loaded from a file
URL = re.compile(r"\w+://")
_PYTHON_NAME = re.compile(r"(?P<module>.+\.py|\w+(\.\w+)*):(?P<name>\w+(\.\w+)*)")


def load(
    model: object,
    *,
    outputs: Iterable[str] | str | None = None,
    device: str = "cpu",
    independence: str = "auto",
    signature: Signature | None = None,
    example: object = None,
    api_key: str | None = None,
    timeout: float | None = None,
) -> Model:
    """Load an ONNX file, a URL, a "file.py:name" or "package.module:name", a callable or a `Model`.

    `outputs` are the outputs to keep; a graph's inner tensors may be named. `independence` overrides the
    check of whether rows may be batched. A callable needs a `signature`, or an `example` of real rows.
    Any model is tried on its `example`, if it has one. `api_key` and `timeout` are for a URL.
    """
    if device != "cpu":
        raise InvalidInput(f"device: expected 'cpu', got {device!r}")
    if api_key is not None or timeout is not None:
        if not (isinstance(model, str) and URL.match(model)):
            raise InvalidInput(f"api_key= and timeout= are for a URL, got {model!r}")
        model = _remote(model, api_key, timeout)
    return open_model(model, outputs=outputs, independence=independence, signature=signature, example=example)


def open_model(
    model: object,
    *,
    outputs: Iterable[str] | str | None = None,
    independence: str = "auto",
    signature: Signature | None = None,
    example: object = None,
    workers: int | None = None,
) -> Model:
    """`load`, for an engine that knows how many `workers` will share the CPUs."""
    if independence not in WORDS:
        raise InvalidInput(f"independence: expected one of {listed(WORDS)}, got {independence!r}")
    if signature is not None and not isinstance(signature, Signature):
        raise InvalidInput(f"signature: expected a rowcall.Signature, got a {type(signature).__name__}")
    names = list(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs or ())) or None

    if isinstance(model, str) and URL.match(model):
        model = _remote(model, None, None)
    if isinstance(model, str) and (match := python_name(model)):
        model = _imported(match["module"], match["name"])
    if isinstance(model, type) and issubclass(model, Model):
        model = model()
    if isinstance(model, str | os.PathLike | Model) and signature is not None:
        raise InvalidInput(f"signature= is for a callable; {model} describes itself")

    if isinstance(model, str | os.PathLike):
        from rowcall.models.onnx_model import OnnxModel

        loaded: Model = OnnxModel(Source(Path(model).expanduser()), names, independence, workers)
        host.release_memory()
    else:
        if not isinstance(model, Model):
            if not callable(model):
                kind = type(model).__name__
                raise InvalidInput(f"expected a path, a callable or a rowcall.Model, got a {kind}")
            if signature is None and example is None:
                signature, example = getattr(model, "signature", None), getattr(model, "example", None)
            model = FunctionModel(model, signature, example)
            model.independence = verdict_of(model)
            example = None if signature is None else example  # learning has run it
        if not isinstance(getattr(model, "signature", None), Signature):
            raise ModelError(f"{type(model).__name__} must set `signature` to a rowcall.Signature")
        loaded = model if names is None and independence == "auto" else View(model, names, independence)
    if example is not None:
        call(loaded, rows := loaded.signature.check(example))
        loaded._example, loaded._untried = rows, False
    return loaded


def python_name(source: str) -> re.Match[str] | None:
    """Its `module` and `name`, if `source` names Python code. A URL or an existing path never does."""
    return None if URL.match(source) or os.path.exists(source) else _PYTHON_NAME.fullmatch(source)


def _remote(url: str, api_key: str | None, timeout: float | None) -> Model:
    from rowcall.models.remote import RemoteModel

    return RemoteModel(url, api_key or os.environ.get("ROWCALL_REMOTE_API_KEY"), timeout)


def _imported(source: str, name: str) -> object:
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
    except Exception as error:
        raise ModelError(f"cannot load {source}:{name}: {type(error).__name__}: {error}") from error

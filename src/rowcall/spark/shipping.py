"""The driver's side of getting a model and a task to the executors."""

import hashlib
import inspect
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from pyspark import Broadcast, SparkContext, cloudpickle

import rowcall
from rowcall.engine.options import as_cache
from rowcall.engine.replicas import users_object
from rowcall.engine.shelves import require_identity
from rowcall.errors import InvalidInput, RowcallError
from rowcall.models import Model
from rowcall.models.independence import verdict_of
from rowcall.models.python_code import FILE_MODULE
from rowcall.spark import executor
from rowcall.spark.session import BEGIN, END

_REMEMBERED = 4

# Never unpersisted: a lazy DataFrame may still need one, and an executor would not fetch it again.
_sent: "weakref.WeakKeyDictionary[SparkContext, dict[str, Broadcast]]" = weakref.WeakKeyDictionary()


def with_model(
    context: SparkContext,
    model: Model,
    cache: object,
    on_error: str,
    task: executor.Task,
    *,
    lazy: bool = False,
) -> Callable[..., Any]:
    """A function over a partition, which runs `task` with a scorer of the model.

    The errors of a `lazy` one reach the user as they are, so they get no marks.
    """
    if settings := as_cache(cache):
        require_identity(model, settings)
        if settings.folder is not None and not str(settings.folder).startswith("~"):
            # An executor works in a folder that is new for each application.
            settings = replace(settings, folder=os.path.abspath(settings.folder))
    key, broadcast = _send(context, model)
    return portable(partial(executor.run, task, key, settings, on_error, lazy), broadcast)


def portable(function: Callable[..., Any], *first: object) -> Callable[..., Any]:
    """`partial(function, *first)`, in a form that can say so where rowcall is missing.

    Spark pickles the inner function by value, so it must use no name of this module.
    """
    payload, version, marks = _pickled(function, "a metric"), rowcall.__version__, f"{BEGIN} %s {END}"

    def call(*arguments: object) -> object:
        import pickle
        import socket
        import sys

        try:
            from rowcall import __version__ as found
        except ImportError:
            found = "none"
        if found != version:
            problem = (
                f"the executors need rowcall {version}, but {sys.executable} on {socket.gethostname()} has "
                f"{found}. Install it there, or set PYSPARK_PYTHON to an environment that has it"
            )
            raise RuntimeError(marks % problem)
        try:
            function = pickle.loads(payload)
        except ImportError as error:
            raise RuntimeError(
                marks % f"a metric needs {error.name} on the executors: install it there"
            ) from None
        return function(*first, *arguments)

    return call


def _send(context: SparkContext, model: Model) -> tuple[str, Broadcast]:
    """Broadcast the model, unless it was sent lately."""
    verdict, payload, own = verdict_of(model), None, users_object(model)
    if model._pure and model.fingerprint:
        key = f"{model.fingerprint} {verdict} {verdict.declared}"
    else:  # a user's fingerprint may be stale, and the pickle is what the executors will run
        key = hashlib.sha256(payload := _pickled(model, repr(model), own)).hexdigest()
    sent = _sent.setdefault(context, {})
    sent[key] = sent.pop(key, None) or context.broadcast(payload or _pickled(model, repr(model)))
    if len(sent) > _REMEMBERED:
        del sent[next(iter(sent))]
    return key, sent[key]


def _pickled(value: object, what: str, code: object = None) -> bytes:
    """The user's own modules go by value: executors may lack them, or have imported them before an edit."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(FILE_MODULE)]
    home = inspect.getmodule(code) if code is not None else None
    file = os.path.realpath(getattr(home, "__file__", None) or sys.base_prefix)
    installed = tuple(map(os.path.realpath, (sys.prefix, sys.base_prefix, os.path.dirname(rowcall.__file__))))
    if home and not file.startswith(installed) and "site-packages" not in file:
        modules.append(home)
    with ExitStack() as undo:
        for module in set(modules):
            if module.__name__ not in cloudpickle.cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(value))
        except RowcallError:
            raise
        except Exception as error:
            raise InvalidInput(f"{what} cannot be sent to the executors: {error}") from None

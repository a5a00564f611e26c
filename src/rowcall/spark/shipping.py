"""The driver's side of getting a model and a task to the executors."""

import hashlib
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyspark import Broadcast, SparkContext, cloudpickle

import rowcall
from rowcall.engine.options import as_cache
from rowcall.engine.shelves import require_identity
from rowcall.errors import InvalidInput, RowcallError
from rowcall.models import Model
from rowcall.models.independence import verdict_of
from rowcall.models.loading import FILE_MODULE
from rowcall.spark import executor
from rowcall.spark.session import BEGIN, END


@dataclass(frozen=True)
class _Sent:
    key: str
    broadcast: Broadcast


_latest: "weakref.WeakKeyDictionary[SparkContext, _Sent]" = weakref.WeakKeyDictionary()


def with_model(
    context: SparkContext, model: Model, cache: object, on_error: str, task: executor.Task
) -> Callable[..., Any]:
    """A function over a partition, which runs `task` with a scorer of the model."""
    if settings := as_cache(cache):
        require_identity(model, settings)
    sent = _send(context, model)
    return portable(partial(executor.run, task, sent.key, settings, on_error), sent.broadcast)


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
        return pickle.loads(payload)(*first, *arguments)

    return call


def _send(context: SparkContext, model: Model) -> _Sent:
    """Broadcast the model, unless it is the one that was sent last."""
    verdict, payload = verdict_of(model), None
    if model._pure and model.fingerprint:
        key = f"{model.fingerprint} {verdict} {verdict.declared}"
    else:  # a user's fingerprint may be stale, and the pickle is what the executors will run
        key = hashlib.sha256(payload := _pickled(model, repr(model))).hexdigest()
    latest = _latest.get(context)
    if latest is None or latest.key != key:
        if latest is not None:
            latest.broadcast.unpersist()  # a DataFrame that still needs it fetches it again
        latest = _latest[context] = _Sent(key, context.broadcast(payload or _pickled(model, repr(model))))
    return latest


def _pickled(value: object, what: str) -> bytes:
    for name, module in list(sys.modules.items()):
        if name.startswith(FILE_MODULE):  # the executors have no such file
            cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(value))
    except RowcallError:
        raise
    except Exception as error:
        raise InvalidInput(f"{what} cannot be sent to the executors: {error}") from None

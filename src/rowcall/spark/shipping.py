"""Sends a model and a task from the driver to the executors."""

import hashlib
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pyspark import Broadcast, SparkContext

import rowcall
from rowcall.cache.settings import as_cache
from rowcall.engine.pools.cache_scope import require_identity
from rowcall.models.model import Model
from rowcall.models.pickling import pickled
from rowcall.models.probe.verdict import verdict_of
from rowcall.spark import executor
from rowcall.spark.session import BEGIN, END

_MAX_BROADCASTS = 4
_pickled = partial(pickled, to="the executors")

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

    With `lazy`, Spark shows its errors to the user directly, so they are not marked for the driver.
    """
    if settings := as_cache(cache):
        require_identity(model, settings)
        if settings.folder is not None and not str(settings.folder).startswith("~"):
            # An executor works in a folder that is new for each application.
            settings = replace(settings, folder=os.path.abspath(settings.folder))
    key, broadcast = _send(context, model)
    return portable(partial(executor.run, task, key, settings, on_error, lazy), broadcast)


def portable(function: Callable[..., Any], *first: object) -> Callable[..., Any]:
    """`partial(function, *first)`, with a clear error on an executor that lacks rowcall.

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
    verdict, payload = verdict_of(model), None
    # A pipeline's fingerprint leaves out where its stages are.
    if model.traits.trusted_io and model.fingerprint and model.traits.platform != "pipeline":
        record = model.traits.optimization  # an exact form has the original's fingerprint
        key = f"{model.fingerprint} {verdict} {verdict.declared} {record and record.summary}"
    else:  # a user's fingerprint may be stale, and the pickle is what the executors will run
        key = hashlib.sha256(payload := _pickled(model, repr(model))).hexdigest()
    sent = _sent.setdefault(context, {})
    sent[key] = sent.pop(key, None) or context.broadcast(payload or _pickled(model, repr(model)))
    if len(sent) > _MAX_BROADCASTS:
        del sent[next(iter(sent))]
    return key, sent[key]

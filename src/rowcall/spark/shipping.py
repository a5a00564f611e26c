"""Sends a model and a task from the driver to the executors."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession

import rowcall
from rowcall.cache.settings import cache_of
from rowcall.engine.pools.cache_scope import require_identity
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, verdict_of
from rowcall.models.pickling import pickled
from rowcall.models.wrapper import Adapter
from rowcall.spark import executor
from rowcall.spark.session import BEGIN, END, is_connect

_MAX_BROADCASTS = 4
_pickled = partial(pickled, to="the executors")

# Never unpersisted: a lazy DataFrame may still need one, and an executor would not fetch it again.
# By Spark context, or by Spark Connect session.
_sent: "weakref.WeakKeyDictionary[object, dict[str, executor.Sent]]" = weakref.WeakKeyDictionary()


def with_model(
    spark: SparkSession,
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
    if settings := cache_of(ModelConfig(cache=cache)):
        require_identity(model, settings)
        if settings.folder is not None and not str(settings.folder).startswith("~"):
            # An executor works in a folder that is new for each application.
            settings = replace(settings, folder=os.path.abspath(settings.folder))
    key, sent = _send(spark, model)
    return portable(partial(executor.run, task, key, settings, on_error, lazy), sent)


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


def _send(spark: SparkSession, model: Model) -> tuple[str, executor.Sent]:
    """Send the model, unless it was sent lately."""
    verdict, payload = verdict_of(model), None
    # A pipeline's fingerprint leaves out where its stages are.
    if model.traits.trusted_io and model.fingerprint and model.traits.platform != "pipeline":
        record = model.traits.optimization  # a faster form may have the original's fingerprint
        rows = f"{verdict.word} {verdict.declared}"
        key = f"{model.fingerprint} {rows} {record and record.summary} {_layers(model)}"
    else:  # a user's fingerprint may be stale, and the pickle is what the executors will run
        key = hashlib.sha256(payload := _pickled(model, repr(model))).hexdigest()
    connect = is_connect(spark)
    sent = _sent.setdefault(spark if connect else spark.sparkContext, {})
    send = partial(_add_file, spark) if connect else spark.sparkContext.broadcast
    sent[key] = sent.pop(key, None) or send(payload or _pickled(model, repr(model)))
    if len(sent) > _MAX_BROADCASTS and not connect:  # a session keeps its files until it ends
        del sent[next(iter(sent))]
    return key, sent[key]


def _layers(model: object) -> list[str]:
    """The wrappers tell a tabular model in its own library from the same model on a kernel."""
    return [type(model).__name__, *(_layers(model.wrapped) if isinstance(model, Adapter) else [])]


def _add_file(spark: SparkSession, payload: bytes) -> str:
    """Spark Connect has no broadcasts. Each executor fetches a session's file once."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"rowcall-{hashlib.sha256(payload).hexdigest()}.model")
        path.write_bytes(payload)
        spark.addArtifact(str(path), file=True)
    return path.name

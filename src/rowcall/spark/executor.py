"""Runs in Spark's Python workers, which keep the model loaded between tasks."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import pyspark

from rowcall import host
from rowcall.cache import Cache
from rowcall.engine.job_engine import JobEngine
from rowcall.errors import ModelError
from rowcall.jobs.scorer import Scorer
from rowcall.spark.session import marked

Task = Callable[[Scorer, Iterable[Any]], Iterator[Any]]
#: A pickled model: a broadcast, or with Spark Connect the name of a file that the session has added.
Sent: TypeAlias = "pyspark.Broadcast | str"

# A worker runs one task at a time, so this needs no lock.
_engines: dict[tuple[object, ...], JobEngine] = {}


def run(
    task: Task,
    key: str,
    cache: Cache | None,
    on_error: str,
    lazy: bool,
    model: Sent,
    partition: Iterable[Any],
) -> Iterator[Any]:
    with marked(marks=not lazy):
        engine = _engine(key, cache, model)
        yield from task(Scorer(engine, on_error), partition)
        engine.flush()  # Spark ends idle workers without notice


def _engine(key: str, cache: Cache | None, model: Sent) -> JobEngine:
    cores = pyspark.TaskContext.get().cpus()
    wanted = key, cache, cores
    if wanted not in _engines:
        while _engines:
            engine = _engines.popitem()[1]
            engine.close()
            engine.model.close()
        try:
            loaded = pickle.loads(_payload(model))
        except ImportError as error:
            raise ModelError(f"the model needs {error.name} on the executors: install it there") from None
        host.release_memory()
        _engines[wanted] = JobEngine(loaded, workers=cores, cache=cache)
    return _engines[wanted]


def _payload(model: Sent) -> bytes:
    if isinstance(model, str):
        return Path(pyspark.SparkFiles.get(model)).read_bytes()
    payload: bytes = model.value
    # Free the broadcast's copy of the weights, if Spark can read it again: an encrypted one has no file.
    if hasattr(model, "_path"):
        del model._value
    return payload

"""Runs in Spark's Python workers, which keep the model loaded between tasks."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pyspark import Broadcast, TaskContext

from rowcall import host
from rowcall.cache import Cache
from rowcall.engine.job_engine import JobEngine
from rowcall.errors import ModelError
from rowcall.jobs.scorer import Scorer
from rowcall.spark.session import marked

Task = Callable[[Scorer, Iterable[Any]], Iterator[Any]]

# A worker runs one task at a time, so this needs no lock.
_engines: dict[tuple[object, ...], JobEngine] = {}


def run(
    task: Task,
    key: str,
    cache: Cache | None,
    on_error: str,
    lazy: bool,
    model: Broadcast,
    partition: Iterable[Any],
) -> Iterator[Any]:
    with marked(marks=not lazy):
        engine = _engine(key, cache, model)
        yield from task(Scorer(engine, on_error), partition)
        engine.flush()  # Spark ends idle workers without notice


def _engine(key: str, cache: Cache | None, model: Broadcast) -> JobEngine:
    cores = TaskContext.get().cpus()
    wanted = key, cache, cores
    if wanted not in _engines:
        while _engines:
            engine = _engines.popitem()[1]
            engine.close()
            engine.model.close()
        try:
            loaded = pickle.loads(model.value)
        except ImportError as error:
            raise ModelError(f"the model needs {error.name} on the executors: install it there") from None
        # Free the broadcast's copy of the weights, if Spark can read it again: an encrypted one has no file.
        if hasattr(model, "_path"):
            del model._value
        host.release_memory()
        _engines[wanted] = JobEngine(loaded, workers=cores, cache=cache)
    return _engines[wanted]

"""A Python worker's side: the model that it holds between tasks."""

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
_resident: dict[tuple[object, ...], JobEngine] = {}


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
    if wanted not in _resident:
        while _resident:
            engine = _resident.popitem()[1]
            engine.close()
            engine.model.close()
        try:
            loaded = pickle.loads(model.value)
        except ImportError as error:
            raise ModelError(f"the model needs {error.name} on the executors: install it there") from None
        # A second copy of the weights. Spark reads it again if asked, but an encrypted one has no file.
        if hasattr(model, "_path"):
            del model._value
        host.release_memory()
        _resident[wanted] = JobEngine(loaded, workers=cores, cache=cache)
    return _resident[wanted]

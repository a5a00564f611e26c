"""A batch that fails is retried in parts, so that only the request at fault gets the error."""

import math
import threading
from collections.abc import Callable

from rowcall.engine.replicas.hang_detector import WorkerHung
from rowcall.engine.replicas.worker_error import WorkerDied
from rowcall.engine.request import Request
from rowcall.errors import ModelError, RowcallError, Unavailable

# Runs requests and ends them. With a finite hang factor, a lone one that is overdue raises `WorkerHung`.
Answer = Callable[[list[Request], float], None]


def bisect_failure(batch: list[Request], error: RowcallError, answer: Answer) -> None:
    if len(batch) == 1 or isinstance(error, Unavailable):
        fail(batch, error)
    elif isinstance(error, WorkerDied | WorkerHung):
        _one_by_one(batch, answer)  # each halving would cost another process
    else:
        # Halving finds the culprit in a few runs, and everyone else is answered on the way.
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            if half := [request for request in half if request.wanted]:
                answer(half, math.inf)


def _one_by_one(batch: list[Request], answer: Answer) -> None:
    """A request that is overdue is retried last, so that it delays no other. It may only be slow."""
    slow: list[Request] = []
    for request in batch:
        try:
            if request.wanted:
                answer([request], math.inf if request is batch[-1] and not slow else 2.0 ** len(slow))
        except WorkerHung:
            slow.append(request)
    for request in slow:
        if request.wanted:
            answer([request], math.inf)


def fail(batch: list[Request], error: BaseException) -> None:
    """Whatever a model raises, its thread lives on. Only Ctrl-C goes further."""
    failure = error
    if isinstance(error, WorkerDied | WorkerHung):
        failure = ModelError(str(error))
    elif not isinstance(error, RowcallError):
        failure = ModelError(f"the model raised {type(error).__name__}: {error}")
    if failure is not error:
        failure.__cause__ = error
    for request in batch:
        request.fail(failure)
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error

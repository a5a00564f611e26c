"""The engine as Python callers see it: results, futures and coroutines."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any, Self

from rowcall.engine.dispatcher import Dispatcher
from rowcall.engine.options import IN_PROCESS, INLINE_BUDGET, Policy, checked_timeout
from rowcall.engine.request import Done, Request
from rowcall.engine.stats import Stats
from rowcall.models.config import EngineOptions, ModelConfig
from rowcall.models.keywords import takes_keywords
from rowcall.models.model import Model
from rowcall.tensors import Tensors
from rowcall.tensors.explanations import asks_why, boolean_fields
from rowcall.tensors.methods import EXPLAIN

_CLOSE_TIMEOUT = 5.0  # seconds that an engine which nobody closed gets to finish at exit


class Engine:
    """Runs a model for any number of threads and coroutines. `model` is anything that `load` takes.

    `batched` merges waiting requests up to `max_batch` rows and splits larger ones. `sequential` runs each
    by itself on the next free worker. `inplace` runs on the caller's thread with a borrowed replica: the
    longest-free one (`fifo`) or each in turn (`round_robin`). `max_queue` is in rows, times in seconds.
    `cache` is a folder or a `Cache`. With `processes`, each replica is a process, which is replaced if it
    dies or hangs; a run of more than `max_run` seconds always counts as a hang.
    """

    _copies = True  # the inputs of `submit`, which its caller is free to change

    @takes_keywords(EngineOptions)
    def __init__(self, model: object, **options: Any) -> None:
        self._start(model, ModelConfig(**vars(EngineOptions(**options))), IN_PROCESS)

    def _start(self, model: object, config: ModelConfig, policy: Policy) -> None:
        self._dispatcher = Dispatcher(model, config, policy)
        weakref.finalize(self, _close_when_collected, self._dispatcher)

    def predict(
        self,
        inputs: object,
        *,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        explain: bool = False,
        reasons: int | None = None,
    ) -> Tensors:
        """The outputs for a dict of arrays, or for a bare array if the model has one input.

        `explain` and `reasons` add what they do in `rowcall.predict`. The first such call may take seconds.
        """
        if outputs is None and timeout is None and self._dispatcher.closed is None:
            if explain is False and reasons is None:
                result = self._dispatcher.pool_for(inputs).run_row(inputs)
            else:
                result = _explain_row(self._dispatcher, explain, reasons, inputs)
            if result is not None:
                return result
        ended = threading.Lock()
        ended.acquire()
        request = self._offer(explain, reasons)(
            inputs,
            _as_tuple(outputs),
            lambda _: ended.release(),
            checked_timeout(timeout),
            # Rows are wanted after this call has ended only with a timeout or a cache.
            copy=timeout is not None or self._dispatcher.config.cache is not None,
            inline_budget=INLINE_BUDGET,
        )
        try:
            self._dispatcher.dispatch()
            ended.acquire()
        except BaseException:
            request.fail(CancelledError())
            raise
        if request.error is not None:
            raise request.error
        return request.result

    def submit(
        self,
        inputs: object,
        *,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        explain: bool = False,
        reasons: int | None = None,
    ) -> Future[Tensors]:
        """Like `predict`, without waiting. Bad input, a full queue and a closed engine raise at once."""
        future: Future[Tensors] = Future()

        def settle(request: Request) -> None:
            with suppress(InvalidStateError):  # cancelled meanwhile
                if request.error is None:
                    future.set_result(request.result)
                else:
                    future.set_exception(request.error)

        pending = [
            self._offer(explain, reasons)(
                inputs, _as_tuple(outputs), settle, checked_timeout(timeout), copy=self._copies
            )
        ]

        def release(future: Future[Tensors]) -> None:
            request = pending.pop()  # a future keeps its callbacks, but must not keep the inputs
            if future.cancelled():
                future.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would not notice
                request.fail(CancelledError())

        future.add_done_callback(release)
        self._dispatcher.dispatch()
        return future

    async def apredict(
        self,
        inputs: object,
        *,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        explain: bool = False,
        reasons: int | None = None,
    ) -> Tensors:
        """Like `predict`, for asyncio. Cancelling the task withdraws the request."""
        if asks_why(explain, reasons) and EXPLAIN not in self._dispatcher.pool.others:
            await asyncio.to_thread(self._dispatcher.explain_pool)
        future = self.submit(inputs, outputs=outputs, timeout=timeout, explain=explain, reasons=reasons)
        return await asyncio.wrap_future(future)

    def _offer(self, explain: bool, reasons: int | None) -> Callable[..., Request]:
        if (explain is False and reasons is None) or not asks_why(explain, reasons):
            return self._dispatcher.offer
        return partial(_offer_explained, self._dispatcher, explain, reasons)

    def swap(self, model: object) -> None:
        """Load, check and warm `model`, then send it every later request. On an error the old one stays."""
        self._dispatcher.swap(model)

    @property
    def replicas(self) -> list[Model]:
        """The models that the workers hold now."""
        return self._dispatcher.pool.version.share_models()

    def stats(self) -> Stats:
        """A snapshot of the counts of requests, rows and batches."""
        return self._dispatcher.stats()

    def close(self, timeout: float | None = None) -> None:
        """Finish accepted work. What is unanswered after `timeout` seconds fails with `EngineClosed`."""
        self._dispatcher.close(checked_timeout(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(0 if isinstance(error, KeyboardInterrupt) else None)


def _explain_row(
    dispatcher: Dispatcher, explain: bool, reasons: int | None, inputs: object
) -> Tensors | None:
    """As `Pool.run_row`."""
    if not asks_why(explain, reasons):
        return None
    if (result := (pool := dispatcher.explain_pool()).run_row(inputs)) is None:
        return None
    explanations: Any = pool.version.explanations
    checked, booleans = (
        (pool.version.signature.check(inputs), boolean_fields(inputs)) if reasons else ({}, ())
    )
    return dict(explanations.as_columns(checked, result, explain, reasons, booleans))


def _offer_explained(
    dispatcher: Dispatcher,
    explain: bool,
    reasons: int | None,
    inputs: object,
    outputs: Iterable[str] | None,
    done: Done,
    timeout: float | None,
    **options: Any,
) -> Request:
    """As `Dispatcher.offer`. The reasons need the label, so `outputs` are chosen afterwards."""
    booleans = boolean_fields(inputs) if reasons else ()

    def finish(request: Request) -> None:
        try:
            if request.error is None:
                result = explanations.as_columns(request.inputs, request.result, explain, reasons, booleans)
                request.result = {name: array for name, array in result.items() if name not in unwanted}
        except Exception as error:
            request.error = error
        done(request)

    while True:
        pool = dispatcher.explain_pool()
        explanations: Any = pool.version.explanations
        unwanted = {*pool.version.all_outputs[:-2]} - {*explanations.signature.select(outputs)}
        if (request := dispatcher.offer_to(pool, inputs, None, finish, timeout, **options)) is not None:
            return request


def _as_tuple(outputs: Iterable[str] | None) -> tuple[str, ...] | None:
    """A form that can be read twice, as it is when a swap intervenes."""
    return None if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs)


def _close_when_collected(dispatcher: Dispatcher) -> None:
    if not threading.main_thread().is_alive():
        dispatcher.close(_CLOSE_TIMEOUT)
    elif not dispatcher.closed:
        # The collector may run on any thread, under any lock, so the closing is left to a new one.
        threading.Thread(target=dispatcher.close, args=(None,), name="rowcall-close", daemon=True).start()

"""The engine without its conveniences: requests go in with a callback, to the current version's pool."""

import os
import threading
import weakref
from collections.abc import Iterable
from time import monotonic

import numpy as np

from rowcall.engine.deadlines import Deadlines
from rowcall.engine.options import Options
from rowcall.engine.pools.cache_scope import Shelves
from rowcall.engine.pools.cached_pool import Cached
from rowcall.engine.pools.inplace_pool import Lender
from rowcall.engine.pools.pool import Pool
from rowcall.engine.pools.remote_swap import Following
from rowcall.engine.pools.worker_pool import Workers
from rowcall.engine.request import Done, Request
from rowcall.engine.stats import Counters, Stats
from rowcall.engine.version import Version
from rowcall.errors import (
    DeadlineExceeded,
    EngineClosed,
    InvalidInput,
    ModelChanged,
    ModelError,
    Overloaded,
    RowcallError,
)
from rowcall.models import Model
from rowcall.models.loading import open_model
from rowcall.models.model import CONFIG
from rowcall.tensors import Tensors, loose_row_count

# Seconds. Handing a batch to a thread and back costs about as much as running one this short, and an event
# loop that runs it is held up for no longer.
BRIEF = 0.0005
_LONGEST_CONFIG = 4096  # it is hashed into the key of every row

_everyone: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class Dispatcher:
    def __init__(self, model: object, options: Options, *, owned: bool = False) -> None:
        self.options = options
        self.counters = Counters()
        self._deadlines = Deadlines()
        self._lock = threading.Lock()  # guards changes of `pool`, `_pools` and `closed`
        self._swapping = threading.RLock()
        self.closed: str | None = None
        self._shelves = options.cache and Shelves(options.cache, patient=options.waits_for_disk)
        try:
            self.pool = self._start(model, None, owned)
        except BaseException:
            self._close_cache(None)
            raise
        self._pools = [self.pool]  # the current one, and those that still drain
        _everyone.add(self)

    def offer(
        self,
        inputs: object,
        outputs: Iterable[str] | None,
        done: Done,
        timeout: float | None = None,
        *,
        copy: bool = False,
        spare: float = 0.0,
        config: str = "",
        fingerprint: str | None = None,
    ) -> Request:
        """Check a request and queue it; `dispatch` then starts it. If this raises, `done` is never called.

        The engine reads the inputs until the request ends, unless it is told to `copy` them. A request
        that will take at most `spare` seconds may be answered on this thread, before this returns. Given a
        `fingerprint`, only that model answers.
        """
        while self.closed is None:
            pool = self.pool
            version = pool.version
            if fingerprint is not None and fingerprint != version.pin:
                raise ModelChanged("the model has been replaced since its metadata was read")
            try:
                checked = version.signature.check(inputs)
            except InvalidInput:
                pool.refused()
                raise
            if copy:
                checked = {name: array.copy() for name, array in checked.items()}
            names = version.all_outputs if outputs is None else version.signature.select(outputs)
            request = version.request(
                checked | _config(version.model, checked, config) if config else checked, names, done
            )
            if timeout == 0 and self.options.mode != "inplace":
                raise DeadlineExceeded("the timeout had passed when the request came")
            if (
                (not request.rows and version.answer_if_empty(request))
                or (spare and pool.run_here(request, spare))
                or self._queue(pool, request, timeout)
            ):
                self.counters.accepted(request.rows)
                return request
            # A swap retired that pool meanwhile. The new version checks the request for itself.
        raise EngineClosed(self.closed)

    def offer_joined(self, inputs: Tensors, outputs: Iterable[str] | None, done: Done) -> bool:
        """Queue the rows of several callers as one request, if the model allows it and all is well.

        It is not counted. If this returns False or the request fails, offer each caller's rows alone.
        """
        pool = self.pool
        try:
            version = pool.version
            names = version.all_outputs if outputs is None else version.signature.select(outputs)
            request = version.request(version.signature.check(inputs), names, done)
            if request.group is None or request.rows > (self.options.max_queue or request.rows):
                return False
            return pool.run_here(request, BRIEF) or pool.offer(request, None)
        except RowcallError:
            return False

    def dispatch(self) -> None:
        self.pool.dispatch()

    def swap(self, model: object, *, owned: bool = False) -> None:
        with self._swapping:
            if self.closed is not None:
                raise EngineClosed(self.closed)
            new = self._start(model, self.pool.version, owned)
            with self._lock:
                old = new
                if self.closed is None:
                    old, self.pool = self.pool, new
                    self._pools = [*(pool for pool in self._pools if not pool.drained.is_set()), new]
                    old.version.hand_over(new.version)
            old.retire()
            if old is new:
                raise EngineClosed("the engine was closed during the swap")

    def close(self, timeout: float | None) -> None:
        with self._lock:
            self.closed = self.closed or "the engine is closed"
            pools = self._pools
        for pool in pools:
            pool.retire()
        if threading.current_thread().name == "rowcall-worker":  # from a callback, it would wait for itself
            threading.Thread(target=self.close, args=(timeout,), daemon=True).start()
            return
        deadline = None if timeout is None else monotonic() + timeout
        for pool in pools:
            if not pool.drained.wait(None if deadline is None else deadline - monotonic()):
                pool.abandon()
                self._pools = [other for other in self._pools if other is not pool]
        self._deadlines.close()
        self._close_cache(timeout)

    @property
    def ready(self) -> bool:
        """Whether some replica can answer: not while every worker process is hanging or being replaced."""
        return any(replica.ready for replica in self.pool.version.replicas)

    def stats(self) -> Stats:
        return self.counters.snapshot(self._shelves.store.dropped if self._shelves else 0)

    def flush(self) -> None:
        if self._shelves:
            self._shelves.store.flush()

    def _close_cache(self, timeout: float | None) -> None:
        if self._shelves:
            self._shelves.store.close(timeout)

    def _renew(self, pool: Pool) -> Pool:
        with self._swapping:
            if self.closed is not None:
                raise EngineClosed(self.closed)
            if self.pool is pool:  # the first of its callers does it for all
                self.swap(pool.version.model._reopened(), owned=True)
            return self.pool

    def _queue(self, pool: Pool, request: Request, timeout: float | None) -> bool:
        if timeout is None or self.options.mode == "inplace":
            queued = pool.offer(request, timeout)
            if timeout is not None and queued and request.open:  # it waits for another caller's rows
                self._deadlines.watch(request, timeout)
            return queued
        forget = self._deadlines.watch(request, timeout)
        try:
            queued = pool.offer(request, timeout)
        except Overloaded:
            if forget():
                raise
            return True  # it timed out first, and has ended
        return queued or not forget()

    def _start(self, source: object, serving: Version | None, owned: bool = False) -> Pool:
        model = open_model(source, workers=self.options.workers)
        owned = owned or isinstance(source, str | os.PathLike)
        version = Version(model, self.options, self.counters, owned=owned)
        try:
            if model._untried and serving and serving.sample:
                _try_out(version, serving.sample)
            shelf = self._shelves and self._shelves.shelf_for(model, serving.model if serving else None)
        except BaseException:
            for replica in version.replicas:
                replica.abandon()
            raise
        pool: Pool = (Lender if self.options.mode == "inplace" else Workers)(version, self.options)
        pool = Cached(pool, shelf, self.options) if shelf else pool
        return Following(pool, self._renew) if model._moves and self.options.follows else pool


def _config(model: Model, inputs: Tensors, text: str) -> Tensors:
    if not model.takes_config:
        raise InvalidInput(f"expected no config, since this model takes none, got {text[:40]!r}")
    if len(text) > _LONGEST_CONFIG:
        raise InvalidInput(f"expected a config of at most {_LONGEST_CONFIG:,} characters, got {len(text):,}")
    rows = loose_row_count(inputs)
    return {CONFIG: np.broadcast_to(np.array(text, dtype=object), rows)} if rows else {}


def _try_out(version: Version, sample: Tensors) -> None:
    """Warm a model that ran no made-up row on a real one. If it cannot run that either, it is broken."""
    try:
        sample = version.signature.check(sample)
    except InvalidInput:
        return
    try:
        version.replicas[0].run(sample)
    except RowcallError as error:  # its message may quote a caller's values, and this one is logged
        raise ModelError(f"{version.model!r} fails on rows that the current model answered") from error


def _forget_threads() -> None:
    for dispatcher in _everyone:
        dispatcher.closed = "an engine's threads do not survive a fork: make the engine in the child process"
        dispatcher._shelves = None
        dispatcher._lock, dispatcher._pools, dispatcher._deadlines = threading.Lock(), [], Deadlines()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)

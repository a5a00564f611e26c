"""The engine's core: a request comes with a callback, and goes to the current version's pool."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from time import sleep

from rowcall import host
from rowcall.cache.settings import cache_of
from rowcall.engine.deadlines import Deadlines
from rowcall.engine.options import Policy
from rowcall.engine.pools.cache_scope import CacheScope, CacheScopes
from rowcall.engine.pools.cached_pool import CachedPool
from rowcall.engine.pools.inplace_pool import InplacePool
from rowcall.engine.pools.pool import Pool
from rowcall.engine.pools.worker_pool import WorkerPool
from rowcall.engine.relay import Relay
from rowcall.engine.request import Done, Request
from rowcall.engine.stats import Counters, Stats
from rowcall.engine.version import Version
from rowcall.errors import DeadlineExceeded, EngineClosed, InvalidInput, ModelChanged, RowcallError
from rowcall.loading import Owned, is_owned, open_model
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.replaceable import Replaceable, reloaded
from rowcall.optimizers.explain import explaining
from rowcall.tensors import Rows, Tensors
from rowcall.tensors.methods import EXPLAIN, method_for
from rowcall.tensors.signature import column_names

_LONGEST_CONFIG = 4096  # it is hashed into the key of every row


class Dispatcher:
    """A model that is given by name, or as `Owned`, is closed when it is no longer used."""

    def __init__(
        self, model: object, config: ModelConfig, policy: Policy, counters: Counters | None = None
    ) -> None:
        self.config, self._policy = config, policy
        self.counters = counters or Counters()
        self._deadlines = Deadlines()
        self._lock = threading.Lock()  # guards changes of `pool` and `closed`, and additions to `_pools`
        self._swapping = threading.RLock()
        self._asking_upstream = threading.Lock()
        self.closed: str | None = None
        cache = cache_of(config)
        self._scopes = cache and CacheScopes(cache, waits_for_disk=policy.waits_for_disk)
        try:
            self.pool = self._start(model, None)
        except BaseException:
            self._close_cache(None)
            raise
        self._pools: dict[Future[None], Pool] = {}  # the current ones, and those that still drain
        self._track(self.pool)
        host.call_after_fork(self._forget_threads)

    def pool_for(self, inputs: object) -> Pool:
        """The pool of the current version's method that the inputs are for."""
        pool = self.pool
        if pool.others and type(inputs) is not Rows:
            return pool.others.get(method_for(pool.version.choices, inputs), pool)
        return pool

    def explain_pool(self) -> Pool:
        """The pool of the current version's `explain`. The first call makes it, which may take seconds.

        It has workers of its own, so that no prediction waits for an explanation.
        """
        if found := self.pool.others.get(EXPLAIN):
            return found
        with self._swapping:
            pool = self.pool
            if self.closed is None and EXPLAIN not in pool.others:
                self._add_explain(pool)
            if self.closed is not None:
                raise EngineClosed(self.closed)
            return pool.others[EXPLAIN]

    def offer(
        self,
        inputs: object,
        outputs: Iterable[str] | None,
        done: Done,
        timeout: float | None = None,
        *,
        copy: bool = False,
        inline_budget: float = 0.0,
    ) -> Request:
        """`offer_to` the method of the current version that the inputs are for."""
        while True:
            pool = self.pool_for(inputs)
            request = self.offer_to(pool, inputs, outputs, done, timeout, copy, inline_budget)
            if request is not None:
                return request

    def offer_to(
        self,
        pool: Pool,
        inputs: object,
        outputs: Iterable[str] | None,
        done: Done,
        timeout: float | None = None,
        copy: bool = False,
        inline_budget: float = 0.0,
        config: str = "",
    ) -> Request | None:
        """Check a request and queue it; `dispatch` then starts it. Returns None if a swap retired the pool.

        `done` is called only for a request that is returned. The engine reads the inputs until the request
        ends, unless it is told to `copy` them. A request that takes at most `inline_budget` seconds may
        be answered on this thread, before this returns. `Rows` must have been checked for this pool.
        """
        if self.closed is not None:
            raise EngineClosed(self.closed)
        if type(inputs) is Rows:
            checked = inputs
        else:
            try:
                tensors = _check(inputs, pool)
            except InvalidInput:
                if self._policy.follows_remote:
                    self.on_invalid_input()
                raise
            checked = pool.version.measure({n: a.copy() for n, a in tensors.items()} if copy else tensors)
        version = pool.version
        names = version.all_outputs if outputs is None else version.signature.select(outputs)
        if config:
            _check_config(version.model, config)
        request = version.request(checked, names, done, config)
        request.regrouped = self._policy.regroups_rows and version.independence.independent
        if timeout == 0 and self.config.mode != "inplace":
            raise DeadlineExceeded("the timeout had passed when the request came")
        if (
            (not request.rows and version.answer_if_empty(request))
            or (inline_budget and pool.run_inline(request, inline_budget))
            or self._queue(pool, request, timeout)
        ):
            self.counters.accepted(request.rows)
            return request
        return None

    def offer_joined(
        self,
        pool: Pool,
        inputs: Tensors,
        outputs: Iterable[str] | None,
        done: Done,
        timeout: float | None,
        inline_budget: float,
    ) -> Request | None:
        """Queue the rows of several callers as one request, if the model allows it and all is well.

        It is not counted. If this returns None or the request fails, offer each caller's rows alone.
        """
        try:
            version = pool.version
            names = version.all_outputs if outputs is None else version.signature.select(outputs)
            request = version.request(version.measure(version.signature.check(inputs)), names, done)
            if request.group is None or request.rows > (self.config.max_queue or request.rows):
                return None
            request.regrouped = True
            taken = pool.run_inline(request, inline_budget) or self._queue(pool, request, timeout)
            return request if taken else None
        except RowcallError:
            return None

    def dispatch(self) -> None:
        """Wake the current version's workers. A pool that a swap has retired has woken its own."""
        pool = self.pool
        pool.dispatch()
        for other in pool.others.values():
            other.dispatch()

    def swap(self, model: object) -> None:
        with self._swapping:
            if self.closed is not None:
                raise EngineClosed(self.closed)
            new = self._start(model, self.pool.version)
            with self._lock:
                old = new
                if self.closed is None:
                    old, self.pool = self.pool, new
                    self._track(new)
                    old.version.hand_over(new.version)
            for pool in old.with_others():
                pool.retire()
            if old is new:
                raise EngineClosed("the engine was closed during the swap")

    def follow(self, replaced: Model) -> Pool:
        """Swap in what has replaced a remote model, unless that is done. This may be slow.

        A request that finds its model replaced fails with `ModelChanged`. Its caller then calls this, and
        starts over on the pool that is returned, as after any swap.
        """
        with self._swapping:
            if self.closed is not None:
                raise EngineClosed(self.closed)
            if self.pool.version.model is replaced:
                self.swap(Owned(reloaded(replaced)))
            return self.pool

    def on_invalid_input(self) -> None:
        """The caller may be using a new signature, so ask in the background if a remote model has changed."""
        version = self.pool.version
        if version.upstream and self._asking_upstream.acquire(blocking=False):
            threading.Thread(target=self._ask, args=(version.upstream, version.model), daemon=True).start()

    def close(self, timeout: float | None) -> None:
        with self._lock:
            self.closed = self.closed or "the engine is closed"
            pools = self._pools.copy().values()
        for pool in pools:
            pool.retire()
        if any(pool.is_worker_thread() for pool in pools):  # from a callback, it would wait for itself
            threading.Thread(target=self.close, args=(timeout,), daemon=True).start()
            return
        wait([pool.drained for pool in pools], timeout)
        for pool in pools:
            if not pool.drained.done():
                pool.abandon()
                self._pools.pop(pool.drained, None)
        self._deadlines.close()
        self._close_cache(timeout)

    @property
    def ready(self) -> bool:
        """Whether some replica can answer: not while every worker process is hanging or being replaced."""
        return any(replica.ready for replica in self.pool.version.replicas)

    @property
    def is_busy(self) -> bool:
        return any(pool.unfinished() for pool in self._pools.copy().values())

    def stats(self) -> Stats:
        return self.counters.snapshot(self._scopes.store.dropped if self._scopes else 0)

    def flush(self) -> None:
        if self._scopes:
            self._scopes.store.flush()

    def _track(self, pool: Pool) -> None:
        """Hold a version's pools until they have drained, and no longer: they keep its model in memory."""
        pools = self._pools
        for each in pool.with_others():
            pools[each.drained] = each
            each.drained.add_done_callback(lambda drained: pools.pop(drained, None))

    def _forget_threads(self) -> None:
        self.closed = "an engine's threads do not survive a fork: make the engine in the child process"
        self._scopes, self._pools, self._deadlines = None, {}, Deadlines()
        self._lock, self._swapping = threading.Lock(), threading.RLock()

    def _close_cache(self, timeout: float | None) -> None:
        if self._scopes:
            self._scopes.store.close(timeout)

    def _ask(self, upstream: Replaceable, model: Model) -> None:
        with suppress(RowcallError):
            try:
                upstream.check_unchanged()
            except ModelChanged:
                self.follow(model)
        sleep(1)  # bad requests must not turn into as many calls
        self._asking_upstream.release()

    def _queue(self, pool: Pool, request: Request, timeout: float | None) -> bool:
        relay = pool.version.upstream and self._policy.follows_remote and Relay(request, timeout, self.follow)
        if timeout is None or self.config.mode == "inplace":
            queued = relay.offer(pool) if relay else pool.offer(request, timeout)
            if timeout is not None and queued and request.open:  # it waits for another caller's rows
                self._deadlines.watch(request, timeout)
            return queued
        forget = self._deadlines.watch(request, timeout)
        try:
            queued = relay.offer(pool) if relay else pool.offer(request, timeout)
        except Exception:
            if forget():
                raise
            return True  # it timed out first, and has ended
        return queued or not forget()

    def _start(self, source: object, serving: Version | None) -> Pool:
        model = open_model(source, ModelConfig(workers=self.config.workers))
        version = Version(
            model,
            self.config,
            self.counters,
            owned=is_owned(source),
            takes_categorical=self._policy.takes_categorical,
        )
        try:
            if serving:
                version.take_over(serving)
            previous = serving.model if serving else None
            scope = self._scopes.scope_for(model, previous) if self._scopes else None
        except BaseException:
            for replica in version.replicas:
                replica.abandon()
            raise
        pool = self._pool_of(version, scope)
        self._scope, self._unexplainable = scope, ""
        pool.others = {
            method: self._pool_of(other, scope and scope.for_method(method, other.model))
            for method, other in version.others.items()
        }
        return pool

    def _add_explain(self, pool: Pool) -> None:
        if self._unexplainable:
            raise InvalidInput(self._unexplainable)
        try:
            model = explaining(pool.version.model)
        except InvalidInput as error:
            self._unexplainable = str(error)
            raise
        version = Version(model, self.config, self.counters, owned=False, method=EXPLAIN)
        with self._lock:
            new = self._pool_of(
                version, self._scope.for_method(EXPLAIN, model) if self._scope and not self.closed else None
            )
            if self.closed is None:
                pool.others = {**pool.others, EXPLAIN: new}
                self._track(new)
                return
        new.retire()

    def _pool_of(self, version: Version, scope: CacheScope | None) -> Pool:
        pool: Pool
        if self.config.mode == "inplace":
            pool = InplacePool(version, self.config)
        else:
            pool = WorkerPool(version, self.config, policy=self._policy)
        return CachedPool(pool, scope, self.config, self._policy) if scope else pool


def _check(inputs: object, pool: Pool) -> Tensors:
    signature = pool.version.signature
    if pool.version.has_categories and type(inputs) not in (dict, list) and column_names(inputs):
        from rowcall.data.columns.categories import frame_columns  # which imports pyarrow

        inputs = frame_columns(inputs, signature)
    return signature.check(inputs)


def _check_config(model: Model, text: str) -> None:
    if not model.takes_config:
        raise InvalidInput(f"expected no config, since this model takes none, got {text[:40]!r}")
    if len(text) > _LONGEST_CONFIG:
        raise InvalidInput(f"expected a config of at most {_LONGEST_CONFIG:,} characters, got {len(text):,}")

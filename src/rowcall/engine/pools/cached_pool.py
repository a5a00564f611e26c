"""A pool with a cache in front. Only rows that are neither cached nor in flight reach the model."""

import logging
import random
import threading
import time
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial

from rowcall.cache.entries import Entry, assemble, entries_of, keys_of
from rowcall.checks.monitor import RowsCoupled
from rowcall.engine.batching.backlog import Capacity
from rowcall.engine.options import Policy
from rowcall.engine.pools.cache_scope import CacheScope
from rowcall.engine.pools.pool import Pool
from rowcall.engine.request import Request
from rowcall.errors import InvalidInput, ModelError, Overloaded
from rowcall.models.config import ModelConfig
from rowcall.tensors import Rows, Tensors, size_in_bytes, take_rows

log = logging.getLogger("rowcall")

_MOST_INLINE_ROWS, _MOST_INLINE_BYTES = 1024, 1 << 20  # about a millisecond of lookups, or of hashing
_PIECE = 16_384  # rows


@dataclass(eq=False, slots=True)
class _Lookup:
    """A caller's request while some of its entries are missing."""

    request: Request
    timeout: float | None
    by_row: bool = False
    keys: list[bytes] = field(default_factory=list)
    entries: list[Entry | None] = field(default_factory=list)
    flights: set["_Flight"] = field(default_factory=set)  # those that it still waits for
    computed_entries: list[dict[bytes, Entry]] = field(default_factory=list)
    computed: int = 0  # rows that were run on its behalf
    charged: bool = False  # it holds rows that it did not queue, so it counts against the limit here
    audited: bool = False
    retry_alone: bool = False  # a shared flight failed, so it retries in a flight of its own


@dataclass(eq=False, slots=True)
class _Flight:
    """One request to the model. It goes on while anyone waits for it, even if its owner has left."""

    owner: _Lookup
    keys: list[bytes]
    waiters: set[_Lookup]
    request: Request | None = None  # until it ends


class CachedPool(Pool):
    """The inner pool owns the version. It retires after the last lookup, since any may yet need the model."""

    def __init__(self, inner: Pool, scope: CacheScope, config: ModelConfig, policy: Policy) -> None:
        super().__init__(inner.version)
        self._inner, self.drained = inner, inner.drained
        self._scope, self._on_event_loop = scope, policy.on_event_loop
        self._inplace = config.mode == "inplace"
        self._capacity = Capacity(config.max_queue)
        self._lookups: set[_Lookup] = set()
        self._in_flight: dict[bytes, _Flight] = {}
        self._flights_ended = 0
        self._seconds = 0.0
        self._rows = self._requests = 0
        self._monitor = inner.version.independence
        if not self._monitor.verdict.declared and (found := scope.revocation()):
            self._monitor.revoke(f"{found[0]}, as the cache remembers", failed_audit=found[1])
        self._recorded = self._monitor.revoked, self._monitor.failed_audit

    def offer(self, request: Request, timeout: float | None, *, accepted: bool = False) -> bool:
        if not self._enter(lookup := _Lookup(request, timeout)):
            return False
        try:
            if self._needs_worker(request):
                self._bypass(lookup, accepted=accepted, check_only=True)
            else:
                self._look_up(lookup, accepted=accepted)
        except BaseException:
            self._leave(lookup)
            raise
        if not request.open:  # it may have timed out before it could be withdrawn
            self._leave(lookup)
        return True

    @property
    def waiting_rows(self) -> int:
        return self._inner.waiting_rows

    def dispatch(self) -> None:
        self._inner.dispatch()

    def is_worker_thread(self) -> bool:
        return self._inner.is_worker_thread()

    def retire(self) -> None:
        with self._lock:
            self._retired = True
            idle = not self._lookups
        if idle:
            self._inner.retire()
        else:
            self._inner.stop_waiting()
            self._inner.dispatch()  # a server's pool may have no thread, and callers now wake the new pool

    def unfinished(self) -> list[Request]:
        with self._lock:
            return [lookup.request for lookup in self._lookups]

    def _needs_worker(self, request: Request) -> bool:
        """Whether a worker must see the request before it is looked up."""
        if request.whole is not None:  # a piece of a request that has been there
            return False
        return (
            request.needs_probe  # the verdict decides what a key stands for
            or self.version.upstream is not None  # a remote model may have been replaced
            or (
                self._on_event_loop
                and (request.rows > _MOST_INLINE_ROWS or request.size > _MOST_INLINE_BYTES)
            )
            or self._monitor.is_new_request(request.inputs, request.rows)
        )

    def _look_up(self, lookup: _Lookup, *, accepted: bool) -> None:
        request, started = lookup.request, time.thread_time()
        verdict = self._monitor.verdict
        lookup.by_row = verdict.independent
        if request.regrouped and not lookup.by_row:
            request.fail(self._monitor.error())
            return
        if not self._monitor.cacheable or not request.rows:
            self._bypass(lookup, accepted=accepted)
            return
        if self._on_event_loop and lookup.by_row and request.rows > _PIECE:
            self._look_up_in_pieces(lookup)
            return
        rows = request.rows if lookup.by_row else None
        lookup.keys = keys_of(
            self._scope.model_id(verdict), request.inputs, rows, request.config, self._scope.signature.inputs
        )
        flights_ended = self._flights_ended
        lookup.entries = self._scope.get(lookup.keys)
        self._warn_if_not_worth_it(time.thread_time() - started, request.rows)
        if (check := self.version.model.traits.check_hits) and any(lookup.entries):
            hits = slice(None) if all(lookup.entries) else list(map(bool, lookup.entries))
            try:
                check(take_rows(request.inputs, hits))
            except InvalidInput as error:
                request.fail(error)
                return
        if all(lookup.entries):
            self._answer(lookup)
        else:
            self._fetch(lookup, flights_ended, accepted=accepted)

    def _look_up_in_pieces(self, lookup: _Lookup) -> None:
        """Each step of a lookup is one call that holds the GIL, which would stop the event loop for long."""
        request, flight = lookup.request, _Flight(lookup, [], {lookup})
        whole = self._flight_request(flight, request.checked, request.outputs, whole=False)
        if self._join(lookup, flight):
            for start in range(0, request.rows, _PIECE):
                piece = _Lookup(whole.part(start, min(start + _PIECE, request.rows)), None)
                if whole.open and self._enter(piece):
                    self._resume(piece)

    def _enter(self, lookup: _Lookup) -> bool:
        """A retired pool takes only the pieces of a request that it still has."""
        with self._lock:
            if self._retired and not (lookup.request.whole and self._lookups):
                return False
            self._lookups.add(lookup)
        lookup.request.withdraw = lambda _: self._leave(lookup)
        return True

    def _fetch(self, lookup: _Lookup, flights_ended: int | None, *, accepted: bool) -> None:
        """Join the flights that carry missing rows, and start one for the rest."""
        request, own = lookup.request, None
        pairs = enumerate(zip(lookup.keys, lookup.entries, strict=True))
        missing = {key: row for row, (key, entry) in pairs if entry is None}
        with self._lock:
            if lookup not in self._lookups:
                return
            if flights_ended != self._flights_ended and (late := self._scope.store.recent(list(missing))):
                lookup.computed_entries.append(late)  # their flight ended after the lookup
                missing = {key: row for key, row in missing.items() if key not in late}
            in_flight = {} if lookup.retry_alone else self._in_flight
            flights = {in_flight[key] for key in missing.keys() & in_flight.keys()}
            rest = {key: row for key, row in missing.items() if key not in in_flight}
            everything = len(rest) == len(lookup.keys)
            if not everything and not lookup.charged:
                self._capacity.reserve(request, accepted)
                lookup.charged = True
            if rest:
                own = _Flight(lookup, list(rest), set())
                inputs = request.checked if everything else request.checked.take(list(rest.values()))
                inner = self._flight_request(own, inputs, self.version.all_outputs, whole=not lookup.by_row)
                inner.regrouped = lookup.by_row
                in_flight.update(dict.fromkeys(rest, own))
                flights.add(own)
            for flight in flights:
                flight.waiters.add(lookup)
            lookup.flights |= flights
        if own is not None:
            self._send(own, inner, accepted)
        elif not flights:
            self._resume(lookup)

    def _bypass(self, lookup: _Lookup, *, accepted: bool, check_only: bool = False) -> None:
        """Send the whole request past the cache."""
        request, flight = lookup.request, _Flight(lookup, [], {lookup})
        inner = self._flight_request(flight, request.checked, request.outputs, whole=check_only)
        inner.check_only, inner.regrouped = check_only, request.regrouped
        if self._join(lookup, flight):
            self._send(flight, inner, accepted)

    def _audit(self, lookup: _Lookup) -> None:
        """Have one of its hits computed again. The lookup goes on when that has been compared."""
        request, flight = lookup.request, _Flight(lookup, [], {lookup})
        row = random.randrange(len(lookup.keys))
        inputs = request.checked.take([row]) if lookup.by_row else request.checked
        inner = self._flight_request(flight, inputs, self.version.all_outputs, whole=True)
        inner.check_only, lookup.audited = True, True
        inner.cached = assemble([lookup.entries[row]], self.version.signature.outputs, inner.outputs)  # type: ignore[list-item]
        if self._join(lookup, flight):
            self._send(flight, inner, accepted=True)

    def _join(self, lookup: _Lookup, flight: _Flight) -> bool:
        """Make the lookup wait for the flight, unless it has ended."""
        with self._lock:
            if lookup in self._lookups:
                lookup.flights.add(flight)
            return lookup in self._lookups

    def _flight_request(
        self, flight: _Flight, inputs: Rows, outputs: tuple[str, ...], *, whole: bool
    ) -> Request:
        done = partial(self._on_computed, flight)
        inner = flight.request = self.version.request(inputs, outputs, done, flight.owner.request.config)
        if whole:
            inner.group = None
        return inner

    def _send(self, flight: _Flight, inner: Request, accepted: bool) -> None:
        try:
            self._inner.offer(inner, flight.owner.timeout, accepted=accepted)
        except Overloaded as error:
            with self._lock:
                flight.waiters.discard(flight.owner)  # the owner gets the exception instead
            inner.fail(error)
            raise
        if accepted or self._retired:  # after a swap, the caller wakes only the new pool
            self._inner.dispatch()

    def _on_computed(self, flight: _Flight, inner: Request) -> None:
        owner, error, entries = flight.owner, inner.error, {}
        if (reason := self._monitor.revoked) and (reason, self._monitor.failed_audit) != self._recorded:
            self._recorded = reason, self._monitor.failed_audit
            self._scope.record_revocation(*self._recorded)
        if error is None and flight.keys:
            try:
                rows = inner.rows if owner.by_row else None
                units = entries_of(inner.result, rows, self.version.signature.outputs)
                entries = dict(zip(flight.keys, units, strict=True))
                self._scope.put(entries, size_in_bytes(inner.result))  # before anyone has the answer
            except Exception as failure:  # if it went further, nothing would end those who wait
                error = failure
        with self._lock:
            self._flights_ended += 1
            for key in flight.keys:
                if self._in_flight.get(key) is flight:
                    del self._in_flight[key]
            waiters, flight.waiters, ready = flight.waiters, set(), []
            flight.request = None
            owner.computed += inner.rows if error is None and flight.keys else 0
            for lookup in waiters:
                lookup.retry_alone |= error is not None
                lookup.request.batch = lookup.request.batch or inner.batch
                lookup.computed_entries.append(entries)
                lookup.flights.discard(flight)
                ready += [] if lookup.flights else [lookup]
        if (isinstance(error, RowsCoupled) and self._is_outdated(owner)) or inner.cached is not None:
            pass  # each lookup goes on below, under the verdict as it is now
        elif owner in waiters and error is not None:
            owner.request.fail(error)
        elif owner in waiters and not inner.check_only and len(flight.keys) in (0, len(owner.keys)):
            # The flight carried the whole request: past the cache, or as misses only.
            self._finish(owner, {name: inner.result[name] for name in owner.request.outputs})
        for lookup in ready:
            if not lookup.request.open:
                continue
            if self._inplace and error is not None:  # this thread's own caller must not wait for a retry
                threading.Thread(target=self._resume, args=(lookup,), daemon=True).start()
            else:
                self._resume(lookup)

    def _resume(self, lookup: _Lookup) -> None:
        """Go on with a lookup that waits for nothing. Rows whose flight failed get one of its own."""
        try:
            if self._is_outdated(lookup):
                lookup.keys, lookup.computed_entries, lookup.computed = [], [], 0
            if not lookup.keys:
                self._look_up(lookup, accepted=True)
                return
            while lookup.computed_entries:
                lookup.entries = list(map(lookup.computed_entries.pop().get, lookup.keys, lookup.entries))
            if all(lookup.entries):
                self._answer(lookup)
            else:
                self._fetch(lookup, None, accepted=True)
        except Exception as error:  # there is no caller on this thread to raise it to
            lookup.request.fail(ModelError(f"the cache could not answer: {type(error).__name__}: {error}"))

    def _is_outdated(self, lookup: _Lookup) -> bool:
        """Whether its keys were made under a verdict that no longer holds."""
        return lookup.by_row != self._monitor.independent or not self._monitor.cacheable

    def _answer(self, lookup: _Lookup) -> None:
        request = lookup.request
        if not lookup.audited and self._monitor.wants_audit(max(0, len(lookup.keys) - lookup.computed)):
            self._audit(lookup)
            return
        if self.version.sample is None:
            self.version.keep_sample(request)
        outputs = assemble(lookup.entries, self.version.signature.outputs, request.outputs)  # type: ignore[arg-type]
        if outputs is None:  # rows from different requests differ in shape: only the model can join them
            self._bypass(lookup, accepted=True)
        else:
            self.version.counters.hit(request.rows - lookup.computed)
            self._finish(lookup, outputs)

    def _finish(self, lookup: _Lookup, outputs: Tensors) -> None:
        lookup.request.finish(outputs)
        self._leave(lookup)

    def _leave(self, lookup: _Lookup) -> None:
        with self._lock:
            if lookup not in self._lookups:
                return
            self._lookups.remove(lookup)
            lookup.request.withdraw = None
            if lookup.charged:
                self._capacity.release(lookup.request.rows, lookup.request.size)
            unwanted: list[Request | None] = []
            for flight in lookup.flights:
                if lookup in flight.waiters:
                    flight.waiters.remove(lookup)
                    unwanted += [] if flight.waiters else [flight.request]
            lookup.flights.clear()
            last = self._retired and not self._lookups
        for request in filter(None, unwanted):
            request.fail(CancelledError())
        if last:
            self._inner.retire()

    def _warn_if_not_worth_it(self, seconds: float, rows: int) -> None:
        """Warn once if a lookup costs more than the model. The sums are rough, so they take no lock."""
        self._seconds += seconds
        self._rows += rows
        self._requests += 1
        enough = self._requests >= 50 or (self._requests >= 4 and self._rows >= 4000)
        if enough and self.version.row_seconds < self._seconds / self._rows and self._scope.first_warning():
            log.warning(
                "%r is cheaper than its cache: a row takes %.2g µs to compute and %.2g µs to look up. It "
                "would be faster without one.",
                *(self.version.model, 1e6 * self.version.row_seconds, 1e6 * self._seconds / self._rows),
            )

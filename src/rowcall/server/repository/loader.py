"""Brings a version's model into memory, checks its files, and frees the one that is unused longest."""

import asyncio
import gc
import logging
import math
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic

from rowcall import host
from rowcall.backends.copies import copy_of
from rowcall.errors import ModelError, RowcallError, Unavailable, with_flags
from rowcall.loading import files_read
from rowcall.models.description import Description
from rowcall.models.model import Model, set_verdict
from rowcall.models.names import python_name
from rowcall.server.endpoint import Endpoint
from rowcall.server.repository.model_options import ModelOptions, needs_new_engine
from rowcall.server.repository.source import Source, file_of
from rowcall.server.repository.stamps import Stamp, digest_of, refuse_mix, stamp_around, stamp_of
from rowcall.server.repository.triton_model import ConfiguredModel
from rowcall.server.rollout.rollouts import Rollouts
from rowcall.server.rollout.settings import RolloutSettings
from rowcall.server.slot import Slot

log = logging.getLogger("rowcall")

CLOSE_TIMEOUT = 5.0  # seconds for a model that is no longer served to finish, and for its cache to be written
FIRST_RETRY, _LAST_RETRY = 2.0, 600.0  # seconds after a load has failed
_LOADS_AT_ONCE = 4
_GLANCE = 0.005  # seconds


@dataclass(frozen=True)
class Loaded:
    """A model that does not answer yet. It has a new endpoint, or is to be swapped into the present one."""

    source: Source
    model: Model
    endpoint: Endpoint | None
    stamp: Stamp
    digest: str

    def discard(self) -> None:
        self.endpoint.engine.close(CLOSE_TIMEOUT) if self.endpoint else self.model.close()


class Loader:
    """Several threads use it, and each holds the lock of the slot that it works on."""

    def __init__(self, options: ModelOptions, rollouts: Rollouts, max_loaded: int | None) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None  # once requests come
        self.limit = max_loaded or math.inf
        self._options, self._rollouts = options, rollouts
        self._resident: set[Slot] = set()  # the slots that are in memory or on their way there
        self._retiring: set[Endpoint] = set()
        self._early = weakref.WeakSet[Endpoint]()  # from before the server froze the collector's objects
        # Local loads and remote ones each have their own turns, since a source may hang.
        self._turns = [threading.Semaphore(_LOADS_AT_ONCE) for _ in range(2)]
        self._lock, self._closed = threading.Lock(), threading.Event()

    @property
    def has_room(self) -> bool:
        return len(self._resident) < self.limit

    def load(self, slot: Slot, source: Source, *, on_request: bool = False) -> RowcallError | None:
        """A failure becomes the slot's reason."""
        with slot.lock:
            stamp = stamp_for(slot, source)
            try:
                if slot.is_listed and not slot.reason:  # a load that is likely to fail frees no other model
                    self._make_room(slot, source)
                self.put_in(slot, self.prepare(slot, source, stamp, on_request=on_request))
            except RowcallError as error:
                self.note_failure(slot, source, stamp, error)
                return error
        return None

    def load_on_demand(self, slot: Slot) -> None:
        if slot.copy and not self._closed.is_set():
            with self._turns[False], slot.lock:
                if slot.endpoint or self._restore(slot):
                    return
        with self._turns[bool(slot.source and slot.source.is_remote)], slot.lock:
            if slot.endpoint:
                return
            if slot.source is None or self._closed.is_set():
                raise Unavailable("it is no longer served")
            said = slot.reason
            if (error := self.load(slot, slot.source)) and slot.reason != said:
                log.error("%s did not load: %s", slot, slot.reason)
        self._rollouts.refresh(slot.name)
        if error:
            raise error

    def prepare(
        self,
        slot: Slot,
        source: Source,
        stamp: Stamp,
        *,
        on_request: bool = False,
        edited: Mapping[str, RolloutSettings] | None = None,
    ) -> Loaded:
        """Whoever sends a request to load has said that the files are complete."""
        endpoint, digest = None, ""
        with _as_rowcall_error(source):
            with ExitStack() as undo:
                with files_read() as inner:
                    model = self._open(source)
                if not python_name(source.location):  # code may give the very object that is being served
                    undo.callback(model.close)
                if slot.description and not slot.endpoint and slot.source == source:
                    _keep_verdicts(slot.description, model)
                groups = _file_groups(source, model, inner)
                own = {path: state for group in groups for path, state in group.items()}
                if self._rollouts.path and not source.named:
                    digest = digest_of(stamp_of(chain(*inner)) if source.is_remote else own)
                    self._rollouts.check_files(slot.name, slot.version, digest, edited)
                if stamp_of(source.labels) != source.labels:
                    raise ModelError(f"{min(source.labels)} has changed since config.pbtxt was read")
                groups[0] |= source.labels
                if not on_request:
                    _check_whole(slot.served, stamp, groups)
                    if slot.endpoint and slot.source == source and python_name(source.location):
                        _check_read_again(slot.served, file_of(source.location), own, inner)
                undo.pop_all()
            if slot.endpoint is None or slot.source is None or needs_new_engine(slot.source, source):
                endpoint = self._endpoint(slot, source, model, after_edit=edited is not None)
        before = {path: stamp.get(path) or now for path, now in (own | source.labels).items()}
        return Loaded(source, model, endpoint, before, digest)

    def put_in(self, slot: Slot, loaded: Loaded) -> None:
        with slot.lock, _as_rowcall_error(loaded.source):
            self._make_room(slot, loaded.source)
            if slot.endpoint and not loaded.endpoint:
                slot.endpoint.engine.swap(loaded.model)
            # It may have been evicted while an edit's other models loaded.
            endpoint = loaded.endpoint or slot.endpoint or self._endpoint(slot, loaded.source, loaded.model)
            slot.source, slot.reason, slot.digest = loaded.source, "", loaded.digest
            slot.stamp = slot.served = loaded.stamp
            copy = copy_of(model.wrapped if isinstance(model := loaded.model, ConfiguredModel) else model)
            slot.copy = (loaded.source, copy) if copy else None
            slot.used, slot.retry_at, slot.failures = monotonic(), math.inf, 0
            if (old := slot.hold(endpoint)) and old is not endpoint:
                self._retire([old])

    def note_failure(self, slot: Slot, source: Source, stamp: Stamp, error: RowcallError) -> None:
        slot.source, slot.reason, slot.stamp = source, source.spelled(with_flags(error)), stamp
        if source.is_remote or self.limit < math.inf:  # the cause may pass, with no change that shows
            slot.retry_at = monotonic() + min(FIRST_RETRY * 2 ** min(slot.failures, 20), _LAST_RETRY)
            slot.failures += 1
        if slot.endpoint is None:
            with self._lock:
                self._resident.discard(slot)

    def drop(self, slot: Slot) -> None:
        with slot.lock:
            slot.source, slot.copy, slot.retry_at = None, None, math.inf
            if slot.endpoint:
                log.info("unloaded %s", slot)
                self._release(slot)

    def evict(self, slot: Slot) -> None:
        with slot.lock:
            if slot.endpoint and not slot.callers:
                self._release(slot)

    def close(self, slots: list[Slot]) -> None:
        self._closed.set()
        for endpoint in (*(slot.endpoint for slot in slots), *self._retiring):
            if endpoint:
                endpoint.engine.close(CLOSE_TIMEOUT)

    def _restore(self, slot: Slot) -> bool:
        """Load a freed remote version from its copy. Only the watcher asks its source what has changed."""
        if slot.copy and slot.description and slot.copy[1].is_whole:
            source, copy = slot.copy
            source = replace(source, location=str(copy.path), store=copy)
            self._make_room(slot, source)
            with suppress(RowcallError), _as_rowcall_error(source):  # the load from its source reports it
                _keep_verdicts(slot.description, model := self._open(source))
                slot.hold(self._endpoint(slot, source, model))
                slot.used = monotonic()
                return True
            with self._lock:  # loads that hold every remote turn may be waiting for its place
                self._resident.discard(slot)
        slot.copy = None
        return False

    def _open(self, source: Source) -> Model:
        model = self._options.open(source)
        if (tensors := source.tensors) and (tensors.reshapes or tensors.labels or len(model.methods) > 1):
            return ConfiguredModel(model, tensors)
        return model

    def _endpoint(self, slot: Slot, source: Source, model: Model, *, after_edit: bool = False) -> Endpoint:
        config = self._options.engine_config(source, model, after_edit=after_edit)
        endpoint = Endpoint(slot.name, slot.version, model, config, slot.counters)
        endpoint.stats, endpoint.observers = slot.stats, slot.observers
        if self.loop is None:
            self._early.add(endpoint)
        return endpoint

    def _make_room(self, slot: Slot, source: Source) -> None:
        """Python code is not counted and stays: an import would give the same object again, closed."""
        while not python_name(source.location) and not self._closed.is_set():
            with self._lock:
                if slot in self._resident or self.has_room:
                    self._resident.add(slot)
                    return
                idle = [each for each in self._resident if each.endpoint and not each.callers]
                victim = next((s for s in sorted(idle, key=_worth) if s.lock.acquire(blocking=False)), None)
                if victim:
                    self._resident.remove(victim)
                    self._resident.add(slot)
            if victim is None:  # all are loading, or have callers who have yet to get in
                self._closed.wait(_GLANCE)
                continue
            try:
                closing = self._release(victim)
            finally:
                victim.lock.release()
            closing.join(CLOSE_TIMEOUT)

    def _release(self, slot: Slot) -> threading.Thread:
        with self._lock:
            self._resident.discard(slot)
        return self._retire(list(filter(None, [slot.hold(None)])))

    def _retire(self, endpoints: list[Endpoint]) -> threading.Thread:
        """Close an endpoint once it is idle. It comes in a list, so that no caller keeps it in memory."""

        def close() -> None:
            if endpoints and self._await_idle(endpoints[0]):
                model = weakref.ref(endpoints[0].engine.current().model)
                is_frozen = endpoints[0] in self._early
                endpoints[0].engine.close(None)
                self._retiring.discard(endpoints.pop())
                if model() and not self._closed.wait(_GLANCE) and model():  # a cycle may hold it
                    if is_frozen and self.limit < math.inf:
                        gc.unfreeze()
                    gc.collect()
                host.release_memory()

        self._retiring.update(endpoints)
        thread = threading.Thread(target=close, name="rowcall-retire", daemon=True)
        thread.start()
        return thread

    def _await_idle(self, endpoint: Endpoint) -> bool:
        """Only the event loop can tell that no request is on its way in. False if the server has stopped."""
        answers = SimpleQueue[bool]()
        while self.loop and not self._closed.is_set():
            with suppress(Empty, RuntimeError):
                self.loop.call_soon_threadsafe(lambda: answers.put(endpoint.is_busy))
                if not answers.get(timeout=1):
                    break
            self._closed.wait(_GLANCE)
        return not self._closed.is_set()


def stamp_for(slot: Slot, source: Source) -> Stamp:
    return stamp_around(file_of(source.location)) | stamp_of([*slot.served, *source.labels])


def _worth(slot: Slot) -> tuple[bool, bool, float]:
    """The slot of least worth is evicted. Busy slots go later, and those in trouble go last."""
    endpoint = slot.endpoint
    return bool(slot.reason) or not slot.is_listed, endpoint is not None and endpoint.is_busy, slot.used


def _keep_verdicts(before: Description, model: Model) -> None:
    """Real rows may have shown that a model is coupled. It must not be batched again after an eviction."""
    for old in before.methods:
        method = model.methods.get(old.name)
        if method and method.fingerprint == old.fingerprint and old.verdict.coupled:
            set_verdict(method, old.verdict)


def _file_groups(source: Source, model: Model, inner: list[tuple[Path, ...]]) -> list[Stamp]:
    """The files that change together. Python code is one group, and all the models that it loaded another."""
    file = file_of(source.location)
    main = [file] if file else []
    if not python_name(source.location):
        return [stamp_of(model.traits.files or main)]
    groups = [stamp_of(files) for files in (main, chain(*inner))]
    return [*groups, stamp_of(stamp_of(model.traits.files).keys() - set().union(*groups))]


def _check_whole(served: Stamp, before: Stamp, groups: list[Stamp]) -> None:
    """`groups` are the files of a model that has just loaded, and `before` is their state before it did."""
    for group in groups:
        for path, state in stamp_of(group).items():
            if before.get(path, state) != state:
                raise ModelError(f"{path} changed while it was loaded")
        refuse_mix(served, group)


def _check_read_again(served: Stamp, code: Path | None, own: Stamp, inner: list[tuple[Path, ...]]) -> None:
    """Python imports a module once, so a model that is loaded by an import stays as it was."""
    changed = {path for path, state in stamp_of(served).items() if state != served[path]}
    read = own if code else stamp_of(chain(*inner))
    if changed and changed.isdisjoint(read):
        raise ModelError(
            f"{min(changed)} has changed, but the module that loads it is imported only once: "
            "restart the server, or load it in a Model class's __init__"
        )


@contextmanager
def _as_rowcall_error(source: Source) -> Iterator[None]:
    try:
        yield
    except RowcallError as error:
        error.parts = tuple(source.spelled(part) if type(part) is str else part for part in error.parts)
        raise
    except (Exception, SystemExit) as cause:  # a user's code may do anything as it loads
        raise ModelError(source.spelled(f"cannot load {source.location}: {cause!r}")) from cause

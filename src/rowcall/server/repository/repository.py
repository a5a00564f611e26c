"""The served models: which versions there are, and replacing and dropping them while requests come."""

import logging
import math
import threading
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from time import monotonic, thread_time

from rowcall.backends.builtin import runs_code
from rowcall.errors import InvalidInput, ModelError, Option, RowcallError, Unavailable, with_flags
from rowcall.models.config import ModelConfig
from rowcall.models.description import Description
from rowcall.models.names import python_name
from rowcall.server.errors import HttpError
from rowcall.server.observers import Observer
from rowcall.server.repository.catalog import Catalog
from rowcall.server.repository.loader import Loaded, Loader, stamp_for
from rowcall.server.repository.model_options import ModelOptions
from rowcall.server.repository.source import Key, Source, as_utf8
from rowcall.server.repository.stamps import Stamp, stamp_of, state_of
from rowcall.server.rollout.decisions_file import path_beside
from rowcall.server.rollout.rollouts import Rollouts
from rowcall.server.rollout.settings import NO_SETTINGS
from rowcall.server.slot import Slot
from rowcall.tensors import listed

log = logging.getLogger("rowcall")

NO_WORKER = "its worker processes are hanging or being replaced"

POLL_INTERVAL = 0.5  # seconds
SPARE_SECONDS = 600.0  # for which a remote version stays in memory with no role and no call
_IDLE_SHARE = 0.005  # of a core, for polls that find no change


class Repository:
    """One thread at a time changes it. A reader needs no lock, and may iterate over any dict but `direct`."""

    def __init__(
        self,
        catalog: Catalog,
        config: ModelConfig,
        max_run: float | None = None,
        *,
        max_loaded: int | None = None,
        decisions: Path | None = None,
    ) -> None:
        """`max_run` is for each model in worker processes that has none of its own."""
        self.slots: dict[Key, Slot] = {}
        self.versions: dict[str, dict[str, Slot]] = {}  # the same by name, from the oldest to the newest
        self.defaults: dict[str, Slot] = {}
        #: By name, and by name and version: the models with no rollout, whose requests need no more routing.
        self.direct: dict[str | Key, Slot] = {}
        #: By model, or by the address of a source of several: why it is not being followed.
        self.troubles: dict[str, str] = {}
        self.refused_edit = ""  # why rowcall.toml, as it is now, does not apply
        path = catalog.config_file and (decisions or path_beside(catalog.config_file))
        self.rollouts = Rollouts(path, self._follow_rollout)
        self._catalog, self._options = catalog, ModelOptions(config, max_run, several=catalog.several)
        self.loader = Loader(self._options, self.rollouts, max_loaded)
        self._observers: list[Observer] = []
        self._unloaded: set[str] = set()
        self._awaited: set[Key] | None = None  # the versions that must load before the server is ready
        self._has_listed = False  # whether every source has answered, and its versions have their slots
        self._notices: set[str] = set()
        self._changing = threading.Lock()
        self._closed = threading.Event()

    def start(self, *, watch: bool, strict_readiness: bool = False) -> None:
        """A model that the operator named must load. One found in a folder may fail, unless all do."""
        sources = self._scan()
        for source in sources.values():
            self._options.config_of(source)  # a bad option stops the start, for a folder's versions too
        self.rollouts.configure(self._catalog.rollouts)
        slots = {key: self._slot(key) for key in sources}
        for key, source in sources.items():
            slots[key].source = source
            is_checked = (strict_readiness and not source.is_remote) or (
                source.named and self.loader.has_room
            )
            if (is_checked or self._is_eager(source)) and (error := self.loader.load(slots[key], source)):
                if source.named:
                    raise error
                log.error("%s: %s", slots[key], slots[key].reason)
        self._publish(slots)
        for name, rollout in self.rollouts.by_name.items():
            # With a limit, one model is enough to check the options and to import its library.
            is_first = not any(slot.description for slot in self.defaults.values())
            is_due = self.loader.has_room and (rollout.is_active or self.loader.limit == math.inf)
            if strict_readiness or is_due or is_first:
                self._try_default(name)
        if not any(slot.available and not slot.description for slot in self.defaults.values()):
            self._options.refuse_unused()
        self._check_rollouts(self._catalog, {(slot.name, slot.version) for slot in self.available()})
        self._has_listed = all(lister.has_listed for lister in self._catalog.listers)
        if strict_readiness:
            self._awaited = {key for key, slot in slots.items() if slot.reason}
        if not watch and not self.defaults:
            hint = "a folder needs files such as NAME.onnx or NAME/1/model.onnx"
            raise ModelError(f"no model to serve: {next(iter(self.troubles.values()), hint)}")
        if watch:
            threading.Thread(target=self._watch, name="rowcall-watch", daemon=True).start()
        if self.rollouts.path:
            threading.Thread(target=self._follow_replicas, name="rowcall-replicas", daemon=True).start()

    @property
    def any_ready(self) -> bool:
        if self._awaited is not None:
            failed = (key in self.slots and not self.slots[key].description for key in self._awaited)
            if any(failed) or not self._has_listed:
                return False
            self._awaited = None
        return any(slot.ready for slot in self.slots.values())

    def available(self, name: str | None = None) -> list[Slot]:
        slots = self.slots if name is None else self.versions.get(name, {})
        return [slot for slot in slots.values() if slot.available]

    def observe(self, observer: Observer) -> None:
        """Add an observer to every version, and to those to come."""
        with self._changing:
            self._observers.append(observer)
            for slot in self.slots.values():
                slot.observers.append(observer)

    def load(self, name: str) -> None:
        """Load each of its versions again, and drop those that are gone. This may be slow."""
        with self._changing:
            for lister in self._catalog.listers:
                if lister.name in (name, None):
                    lister.refresh()
                    lister.refresh()  # a change counts once two listings agree
            sources = self._sources_of(name)
            self._refuse_code(name)
            self._unloaded.discard(name)
            for key, source in sources.items():
                self._reload(key, source, on_request=True)
            self._try_default(name)
            if reasons := [slot.reason for key in sources if (slot := self.slots[key]).reason]:
                raise ModelError(reasons[0])
            self._drop([k for k in self._keys_of(name) if k not in sources and not self._is_pinned(k)])
            self._list_skipped()

    def unload(self, name: str) -> None:
        with self._changing:
            self._refuse_code(name)
            keys = [key for key in self._keys_of(name) if not self.slots[key].skipped]
            self._drop(keys or list(self._sources_of(name)), "unloaded")
            self._unloaded.add(name)

    def close(self) -> None:
        self._closed.set()
        self.rollouts.close()
        self.loader.close(list(self.slots.values()))

    def _slot(self, key: Key, reason: str = "", *, skipped: bool = False) -> Slot:
        """The one that is served, unless there is a `reason` for a new one that is not."""
        if not reason and (slot := self.slots.get(key)) and not slot.skipped:
            return slot
        slot = Slot(*key, self.loader.load_on_demand)
        slot.reason, slot.skipped = reason, skipped
        slot.observers += self._observers
        return slot

    def _keys_of(self, name: str) -> list[Key]:
        return [(name, version) for version in self.versions.get(name, ())]

    def _is_eager(self, source: Source) -> bool:
        """Other versions load when they are called, or get a role beside a default that has loaded."""
        is_unlimited = self.loader.limit == math.inf and not source.is_remote
        return is_unlimited or python_name(source.location) is not None

    def _try_default(self, name: str) -> None:
        while (slot := self.defaults.get(name)) and not slot.description and not self._closed.is_set():
            with suppress(Unavailable):
                slot.load().result()

    def _refuse_code(self, name: str) -> None:
        for source in self._catalog.sources().values():
            if source.name == name and runs_code(source.location):
                raise InvalidInput(
                    f"model {name!r} is Python code or a pickle, which no request may load or unload: use ",
                    Option("watch", True),
                )

    def _sources_of(self, name: str) -> dict[Key, Source]:
        if sources := {key: source for key, source in self._scan().items() if key[0] == name}:
            return sources
        for key, reason in self._catalog.skipped.items():
            if key[0] == name:
                raise InvalidInput(f"model {name!r} is not served: {reason}")
        raise HttpError(404, f"unknown model {name!r}: it is not among those that the server was given")

    def _scan(self) -> dict[Key, Source]:
        """Read the sources again, and say once what is not served."""
        sources = self._catalog.sources()
        notices = [f"{n}, version {v} is not served: {why}" for (n, v), why in self._catalog.skipped.items()]
        self.troubles = self._catalog.troubles
        down = {lister.name for lister in self._catalog.listers if lister.is_down}
        for key, slot in self.slots.items():
            slot.is_listed = key in sources and not (sources[key].is_remote and down & {key[0], None})
            if key not in sources and self._is_pinned(key):
                notices.append(f"{slot} is the default and goes on serving, but its files are gone")
        for notice in (notices := [*self._catalog.notices, *notices]):
            if notice not in self._notices:
                log.warning("%s", notice)
        self._notices = set(notices)
        self._list_skipped()
        return sources

    def _list_skipped(self) -> None:
        """A version that still answers is listed as it is, until it is dropped."""
        skipped = self._catalog.skipped
        changes: dict[Key, Slot | None] = {
            key: None for key, slot in self.slots.items() if slot.skipped and key not in skipped
        }
        for key, why in skipped.items():
            if not ((slot := self.slots.get(key)) and (slot.available or slot.reason == why)):
                changes[key] = self._slot(key, why, skipped=True)
        self._publish(changes)

    def _reload(self, key: Key, source: Source, *, on_request: bool = False) -> RowcallError | None:
        slot, error = self._slot(key), None
        is_wanted = (on_request and not source.is_remote) or key in (self._awaited or ())
        with slot.lock:  # a caller may be loading it, and a loaded version without a stamp is not watched
            if not ((before := slot.description) or is_wanted or self._is_eager(source)):
                slot.source, slot.reason, slot.stamp, slot.retry_at = source, "", None, math.inf
            elif error := self.loader.load(slot, source, on_request=on_request):
                kept = "; the old one goes on serving" if slot.endpoint else ""
                log.error("%s did not load%s: %s", slot, kept, slot.reason)
            else:
                log.info("loaded %s", slot)
                if before and _input_names(before) != (names := _input_names(slot.describe())):
                    log.warning("%s now takes other inputs: %s", slot, listed(sorted(names)))
        self._publish({key: slot})
        return error

    def _drop(self, keys: Collection[Key], reason: str = "") -> None:
        """With a `reason`, the versions stay in the index, as unavailable."""
        slots = [self.slots[key] for key in keys if key in self.slots]
        self._publish({key: self._slot(key, reason) if reason else None for key in keys})
        for slot in slots:
            self.loader.drop(slot)

    def _publish(self, changes: Mapping[Key, Slot | None]) -> None:
        if not changes:
            return
        self.slots = {key: slot for key, slot in {**self.slots, **changes}.items() if slot}
        versions = {name: dict(self.versions.get(name, {})) for name, _ in changes}
        for (name, version), slot in changes.items():
            versions[name].update({version: slot}) if slot else versions[name].pop(version, None)
        versions = {name: {v: each[v] for v in sorted(each, key=int)} for name, each in versions.items()}
        self.versions = {name: each for name, each in (self.versions | versions).items() if each}
        self.rollouts.follow(versions)

    def _follow_rollout(self, name: str, before: Collection[str]) -> None:
        """From any thread, one at a time. `before` are the versions that the model had."""
        rollout, direct = self.rollouts.by_name.get(name), dict[str | Key, Slot]()
        default = rollout.default if rollout else None
        if rollout and default and default.description and not rollout.is_active:
            direct = {name: default, **{(name, version): slot for version, slot in rollout.versions.items()}}
        self.direct.update(direct)
        for key in set[str | Key]([name, *((name, version) for version in before)]) - direct.keys():
            self.direct.pop(key, None)
        if default is None:
            self.defaults = {each: slot for each, slot in self.defaults.items() if each != name}
        elif default is not self.defaults.get(name):
            self.defaults = self.defaults | {name: default}

    def _is_pinned(self, key: Key) -> bool:
        """A rollout's default goes on serving when its files are gone, if no other may take its place."""
        rollout = self.rollouts.by_name.get(key[0])
        if rollout is None or not rollout.is_active or rollout.plan.default != key[1]:
            return False
        others, settings = [version for version in rollout.versions if version != key[1]], rollout.settings
        return settings.default_version is not None or not self.rollouts.default_with(
            key[0], settings, others
        )

    def _check_rollouts(self, catalog: Catalog, keys: set[Key]) -> None:
        """With the versions `keys`, each rollout needs a default. Its shadow or its canary may come later."""
        for name, settings in catalog.rollouts.items():
            if settings == NO_SETTINGS or name in self._unloaded:
                continue
            place = f"{catalog.config_file}, [models.{name}]"
            versions = sorted((version for own, version in keys if own == name), key=int)
            if not self.rollouts.default_with(name, settings, versions):
                wanted = self.rollouts.wanted_default(name, settings)
                raise InvalidInput(
                    f"{place}: expected {wanted} to have loaded and not to be held; "
                    f"{catalog.troubles[name] + '; ' if name in catalog.troubles else ''}"
                    f"the versions that have loaded are {listed(versions)}"
                )
            for version in {settings.shadow, settings.canary and settings.canary.version} - {None}:
                if str(version) not in versions:
                    log.warning("%s: version %s is not tried until it has loaded", place, version)
        if any(settings.promote or settings.canary for settings in catalog.rollouts.values()):
            self.rollouts.check_writable()

    def _follow_replicas(self) -> None:
        """On a thread of its own, so that a rollback waits for no other model's load."""
        while not self._closed.wait(POLL_INTERVAL):
            self.rollouts.sync()

    def _watch(self) -> None:
        """Follow the sources and rowcall.toml."""
        seen: dict[Key, tuple[Source, Stamp]] = {}
        config_files = [self._catalog.config_file] if self._catalog.config_file else []
        applied: object = None  # the file may have changed while the models loaded
        looks: list[object] = [None, None, None]
        last, next_look, costs = Stamp(), 0.0, deque([0.0], maxlen=5)
        while not self._closed.wait(POLL_INTERVAL):
            if monotonic() < next_look:
                continue
            with self._changing, suppress(OSError):  # a folder that cannot be read now may be later
                began, before, last = thread_time(), last, stamp_of(config_files)
                count = len(self.available())  # an edit may name a version that comes after it
                self._free_spares()
                looks = [*looks[1:], (last, count, self._catalog.state())]
                if looks[0] == looks[1] == looks[2] and not seen and not self._has_changed_slot():
                    costs.append(thread_time() - began)  # a garbage collection or a stall may fall into some
                    next_look = monotonic() + min(costs) / _IDLE_SHARE
                    continue
                # A file that did not change between two polls is probably no longer being written.
                if config_files and last == before and applied not in (last, (last, count)):
                    applied = last if self._apply_edit() else (last, count)
                seen = self._follow_files(seen)

    def _free_spares(self) -> None:
        """Otherwise each version that an alias has passed over would stay in memory."""
        for rollout in self.rollouts.by_name.values():
            for version, slot in rollout.versions.items():
                is_remote = slot.endpoint and slot.source and slot.source.is_remote and slot.is_listed
                if (
                    is_remote
                    and version not in rollout.plan.in_use
                    and monotonic() > slot.used + SPARE_SECONDS
                ):
                    self.loader.evict(slot)

    def _has_changed_slot(self) -> bool:
        stamps = (each for slot in self.slots.values() for each in (slot.stamp or {}).items())
        return any(state_of(path) != state for path, state in stamps) or any(
            map(_is_due, self.slots.values())
        )

    def _follow_files(self, before: dict[Key, tuple[Source, Stamp]]) -> dict[Key, tuple[Source, Stamp]]:
        """Returns the versions that have changed, and are loaded if the next poll finds them the same."""
        has_listed = all(lister.has_listed for lister in self._catalog.listers)
        sources, seen = self._scan(), {}
        for key, source in sources.items():
            slot = self._slot(key)
            settled = slot.source == source and not slot.reason
            if key[0] in self._unloaded or (settled and slot.stamp is None):
                continue
            now = source, stamp_of(slot.stamp or ()) if settled else stamp_for(slot, source)
            if now != (slot.source, slot.stamp):
                self._reload(key, source) if before.get(key) == now else seen.update({key: now})
            elif _is_due(slot):
                self._reload(key, source) if slot.can_answer else slot.load()
        if self._catalog.rollouts != self.rollouts.settings:  # an alias has moved
            self.rollouts.configure(self._catalog.rollouts)
        for name in {name for name, _ in before} if self.loader.limit == math.inf else ():
            self._try_default(name)
        self._has_listed = has_listed and not seen
        for key in [key for key, slot in self.slots.items() if key not in sources and not slot.skipped]:
            if not self.slots[key].available or (not self._is_pinned(key) and self._has_heir(key, sources)):
                self._drop([key])
        self._list_skipped()
        return seen

    def _has_heir(self, gone: Key, sources: Collection[Key]) -> bool:
        """A version that is gone is dropped only once another can answer for its name."""
        old = self.slots[gone]
        is_in_use = old.endpoint or (old.source and old.source.named)  # named: its alias has moved on
        for slot in reversed(self.available(gone[0])):
            if (slot.name, slot.version) in sources:
                if is_in_use and not slot.description:
                    slot.load().exception()
                if slot.available:
                    return True
        return not is_in_use

    def _apply_edit(self) -> bool:
        """Load all that the edit of rowcall.toml changes, and only then put it in. False if it is refused."""
        old = self._catalog
        try:
            new = old.edited()
            names = {n for n in (*old.tables, *new.tables) if old.tables.get(n) != new.tables.get(n)}
            sources = {key: source for key, source in new.sources().items() if key[0] in names}
            slots = {key: self._slot(key) for key in sources if key[0] not in self._unloaded}
            loaded = self._load_all(new, sources, slots, names)
        except RowcallError as error:
            log.error("the edit of %s changes nothing: %s", old.config_file, error)
            self.refused_edit = as_utf8(with_flags(error))
            return False
        self._catalog, self.refused_edit = new, ""
        self.rollouts.configure(new.rollouts)
        for key, each in loaded.items():
            try:
                self.loader.put_in(slots[key], each)
                log.info("loaded %s", slots[key])
            except RowcallError as error:
                log.error("%s did not load; the old one goes on serving: %s", slots[key], error)
                self.loader.note_failure(slots[key], each.source, stamp_for(slots[key], each.source), error)
        for key in slots.keys() - loaded.keys():
            self._reload(key, sources[key])
        self._publish({key: slots[key] for key in loaded})
        self._drop([key for key in self.slots if key[0] in names and key not in sources])
        return True

    def _load_all(
        self, catalog: Catalog, sources: dict[Key, Source], slots: dict[Key, Slot], names: set[str]
    ) -> dict[Key, Loaded]:
        """It fails unless each edited table gets a model, as does each version that has one now."""
        loaded, errors = dict[Key, Loaded](), dict[Key, RowcallError]()
        with ExitStack() as undo:
            for key in sorted(slots, key=lambda key: -int(key[1])):
                (name, version), slot, source = key, slots[key], sources[key]
                left = sorted((v for n, v in slots if n == name and (n, v) not in errors), key=int)
                default = self.rollouts.default_with(name, catalog.rollouts.get(name, NO_SETTINGS), left)
                if not (slot.endpoint or version == default or self._is_eager(source)):
                    continue
                try:
                    stamp = stamp_for(slot, source)
                    loaded[key] = self.loader.prepare(slot, source, stamp, edited=catalog.rollouts)
                    undo.callback(loaded[key].discard)
                except RowcallError as error:
                    if slot.endpoint:
                        raise
                    errors[key] = error
            usable = slots.keys() - errors.keys()
            for name in sorted(
                (names & catalog.tables.keys()) - self._unloaded - {name for name, _ in usable}
            ):
                own = (error for key, error in errors.items() if key[0] == name)
                raise next(own, ModelError(f"the source of {name!r} holds no model to serve"))
            kept = {(slot.name, slot.version) for slot in self.available() if slot.name not in names}
            self._check_rollouts(catalog, kept | usable)
            undo.pop_all()
        return loaded


def _input_names(description: Description) -> set[str]:
    return {spec.name for spec in description.natural.signature.inputs}


def _is_due(slot: Slot) -> bool:
    """A remote version that failed is tried again: its download may have been cut off."""
    return slot.retry_at <= monotonic() and slot.source is not None and slot.source.is_remote

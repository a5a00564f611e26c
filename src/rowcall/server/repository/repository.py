"""The served models: loading, replacing and unloading them while requests come."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from rowcall.backends.builtin import runs_code
from rowcall.errors import InvalidInput, ModelError, Option, RowcallError, with_flags
from rowcall.loading import files_read
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.names import python_name
from rowcall.server.endpoint import Endpoint
from rowcall.server.errors import HttpError
from rowcall.server.observers import Observer
from rowcall.server.repository.catalog import Catalog
from rowcall.server.repository.model_options import ModelOptions, needs_new_engine
from rowcall.server.repository.source import Key, Source, as_utf8, file_of
from rowcall.server.repository.stamps import Stamp, digest_of, refuse_mix, stamp_around, stamp_of
from rowcall.server.repository.triton_model import ConfiguredModel
from rowcall.server.rollout.rollouts import Rollouts
from rowcall.server.rollout.settings import NO_SETTINGS
from rowcall.tensors import listed

log = logging.getLogger("rowcall")

NO_WORKER = "its worker processes are hanging or being replaced"

POLL_INTERVAL = 0.5  # seconds
CLOSE_TIMEOUT = 5.0  # seconds for a model that is no longer served to finish, and for its cache to be written
_HANDOVER = 30.0  # seconds that a replaced engine stays open, for large requests that are still being decoded


@dataclass(frozen=True)
class Entry:
    """One version of a model. If a reload fails, it keeps its `endpoint` and gets a `reason`."""

    source: Source | None = None
    endpoint: Endpoint | None = None
    reason: str = ""
    stamp: Stamp | None = None  # the state of its files just before the last load
    skipped: bool = False  # it lies in a served folder, but is not to be loaded
    served: Stamp = field(default_factory=dict)  # the state of the files that `endpoint` has its model from
    digest: str = ""  # of those files, if the version may be part of a rollout

    @property
    def ready(self) -> bool:
        return self.endpoint is not None and self.endpoint.engine.ready


@dataclass(frozen=True)
class _Loaded:
    """A model that does not answer yet. It has a new endpoint, or is to be swapped into the present one."""

    source: Source
    model: Model
    endpoint: Endpoint | None
    stamp: Stamp
    digest: str

    def discard(self) -> None:
        self.endpoint.engine.close(CLOSE_TIMEOUT) if self.endpoint else self.model.close()


class Repository:
    """One thread at a time changes it. Its public dicts are replaced whole: reading needs no lock."""

    def __init__(self, catalog: Catalog, config: ModelConfig, max_run: float | None = None) -> None:
        """`max_run` is for each model in worker processes that has none of its own."""
        self.entries: dict[Key, Entry] = {}
        self.latest: dict[str, Endpoint] = {}  # each name's default version, among those that have loaded
        #: By name, and by name and version: the models with no rollout, whose requests need no more routing.
        self.direct: dict[str | Key, Endpoint] = {}
        self.rollouts = Rollouts(catalog.config_file, self._follow_rollouts)
        self._catalog, self._options = catalog, ModelOptions(config, max_run, several=catalog.several)
        self._observers: list[Observer] = []
        self._unloaded: set[str] = set()
        self._retiring: set[Endpoint] = set()
        self._notices: list[str] = []
        self._changing = threading.Lock()
        self._closed = threading.Event()

    def start(self, *, watch: bool) -> None:
        """A model that the operator named must load. One found in a folder may fail, unless all do."""
        sources = self._scan()
        for source in sources.values():
            self._options.config_of(source)  # a bad option stops the start, for a folder's versions too
        self.rollouts.configure(self._catalog.rollouts)
        for key, source in sources.items():
            if (error := self._load(key, source)) and source.named:
                raise error
            if error:
                log.error("%s: %s", _describe(key), error)
        self._options.refuse_unused()
        self._check_rollouts(self._catalog, {(each.name, each.version) for each in self.endpoints()})
        self.rollouts.check_saved()
        if watch:
            threading.Thread(target=self._watch, name="rowcall-watch", daemon=True).start()
        elif not self.latest:
            raise ModelError("no model to serve: a folder needs files such as NAME.onnx or NAME/1/model.onnx")

    @property
    def any_ready(self) -> bool:
        return any(entry.ready for entry in self.entries.values())

    def endpoints(self, name: str | None = None) -> list[Endpoint]:
        return [e.endpoint for key, e in self.entries.items() if e.endpoint and name in (None, key[0])]

    def observe(self, observer: Observer) -> None:
        """Add an observer to every endpoint, and to those to come."""
        with self._changing:
            self._observers.append(observer)
            for endpoint in self.endpoints():
                endpoint.observers.append(observer)

    def load(self, name: str) -> None:
        """Load each of its versions again, and drop those that are gone. This may be slow."""
        with self._changing:
            sources = self._sources_of(name)
            self._refuse_code(name)
            self._unloaded.discard(name)
            results = [self._reload(key, source, on_request=True) for key, source in sources.items()]
            if errors := [error for error in results if error]:
                raise ModelError(as_utf8(with_flags(errors[0])))
            for key in [key for key in self.entries if key[0] == name and key not in sources]:
                if not self._is_pinned(key):
                    self._drop(key, None)
            self._list_skipped()

    def unload(self, name: str) -> None:
        with self._changing:
            self._refuse_code(name)
            keys = [key for key, entry in self.entries.items() if key[0] == name and not entry.skipped]
            for key in keys or list(self._sources_of(name)):
                self._drop(key, Entry(reason="unloaded"))
            self._unloaded.add(name)

    def close(self) -> None:
        self._closed.set()
        self.rollouts.close()
        for endpoint in (*self.endpoints(), *self._retiring):
            endpoint.engine.close(CLOSE_TIMEOUT)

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
        """Read the folders again, and say once what is not served."""
        sources = self._catalog.sources()
        skipped = [f"{_describe(key)} is not served: {why}" for key, why in self._catalog.skipped.items()]
        gone = [key for key in self.entries if key not in sources and self._is_pinned(key)]
        kept = [
            f"{_describe(key)} is the default and goes on serving, but its files are gone" for key in gone
        ]
        notices, said = [*self._catalog.notices, *skipped, *kept], self._notices
        for notice in (notice for notice in notices if notice not in said):
            log.warning("%s", notice)
        self._notices = notices
        self._list_skipped()
        return sources

    def _list_skipped(self) -> None:
        """A version that still answers is listed as it is, until it is dropped."""
        skipped = {key: Entry(reason=why, skipped=True) for key, why in self._catalog.skipped.items()}
        changes: dict[Key, Entry | None] = {key: None for key, e in self.entries.items() if e.skipped}
        self._publish(changes | {k: e for k, e in skipped.items() if not self.entries.get(k, e).endpoint})

    def _load(self, key: Key, source: Source, *, on_request: bool = False) -> RowcallError | None:
        stamp = self._stamp_around(key, source)
        try:
            self._put_in(key, self._loaded(key, source, stamp, self._catalog, on_request=on_request))
        except RowcallError as error:
            entry, reason = self.entries.get(key, Entry()), as_utf8(with_flags(error))
            self._publish({key: replace(entry, source=source, reason=reason, stamp=stamp, skipped=False)})
            return error
        return None

    def _stamp_around(self, key: Key, source: Source) -> Stamp:
        return stamp_around(file_of(source.location)) | stamp_of(self.entries.get(key, Entry()).served)

    def _reload(self, key: Key, source: Source, *, on_request: bool = False) -> RowcallError | None:
        if error := self._load(key, source, on_request=on_request):
            kept = "; the old one goes on serving" if self.entries[key].endpoint else ""
            log.error("%s did not load%s: %s", _describe(key), kept, error)
        else:
            log.info("loaded %s", _describe(key))
        return error

    def _loaded(
        self, key: Key, source: Source, stamp: Stamp, catalog: Catalog, *, on_request: bool = False
    ) -> _Loaded:
        """Whoever sends a request to load has said that the files are complete."""
        entry, endpoint, digest = self.entries.get(key, Entry()), None, ""
        with _as_rowcall_error(source):
            with ExitStack() as undo:
                with files_read() as inner:
                    model = self._open(source)
                if not python_name(source.location):  # code may give the very object that is being served
                    undo.callback(model.close)
                groups = _file_groups(source, model, inner)
                own = {path: state for group in groups for path, state in group.items()}
                if catalog.config_file and not source.named:
                    digest = digest_of(own)
                    self.rollouts.check_files(*key, digest, catalog.rollouts)
                if entry.endpoint and not on_request:
                    _check_whole(entry.served, stamp, groups)
                    if entry.source == source and python_name(source.location):
                        _check_read_again(entry.served, file_of(source.location), own, inner)
                undo.pop_all()
            if entry.endpoint is None or entry.source is None or needs_new_engine(entry.source, source):
                config = self._options.engine_config(source, model, after_edit=catalog is not self._catalog)
                endpoint = Endpoint(*key, model, config)
                endpoint.observers += self._observers
        before = {path: stamp.get(path) or now for path, now in own.items()}
        return _Loaded(source, model, endpoint, before, digest)

    def _open(self, source: Source) -> Model:
        model = self._options.open(source)
        if (tensors := source.tensors) and (tensors.reshapes or tensors.labels or len(model.methods) > 1):
            return ConfiguredModel(model, tensors)
        return model

    def _put_in(self, key: Key, loaded: _Loaded) -> None:
        old = self.entries.get(key, Entry()).endpoint
        if old and loaded.endpoint is None:
            with _as_rowcall_error(loaded.source):
                old.engine.swap(loaded.model)
        entry = Entry(loaded.source, loaded.endpoint or old, "", loaded.stamp)
        self._publish({key: replace(entry, served=loaded.stamp, digest=loaded.digest)})
        if old and loaded.endpoint:
            self._retire(old, _HANDOVER)

    def _drop(self, key: Key, replacement: Entry | None) -> None:
        endpoint = self.entries.get(key, Entry()).endpoint
        self._publish({key: replacement})
        if endpoint:
            log.info("unloaded %s", _describe(key))
            self._retire(endpoint, POLL_INTERVAL)

    def _retire(self, endpoint: Endpoint, delay: float) -> None:
        """Close it later: requests that were routed to it a moment ago have not reached its engine yet."""

        def close() -> None:
            if not self._closed.wait(delay):
                endpoint.engine.close(None)
                self._retiring.discard(endpoint)

        self._retiring.add(endpoint)
        threading.Thread(target=close, name="rowcall-retire", daemon=True).start()

    def _publish(self, changes: dict[Key, Entry | None]) -> None:
        entries = {key: entry for key, entry in (self.entries | changes).items() if entry is not None}
        versions: dict[str, dict[str, Endpoint]] = {}
        for (name, version), entry in sorted(entries.items(), key=lambda item: int(item[0][1])):
            if entry.endpoint:
                versions.setdefault(name, {})[version] = entry.endpoint
        self.entries = entries
        self.rollouts.follow(versions, {key: entry.digest for key, entry in entries.items()})

    def _follow_rollouts(self) -> None:
        """From any thread, one at a time."""
        latest, direct = {}, dict[str | Key, Endpoint]()
        for name, rollout in self.rollouts.by_name.items():
            if rollout.default:
                latest[name] = rollout.default
            if rollout.default and not rollout.is_active:
                direct[name] = rollout.default
                direct.update(((name, version), each) for version, each in rollout.versions.items())
        self.latest, self.direct = latest, direct

    def _is_pinned(self, key: Key) -> bool:
        """Such a version goes on serving when its files are gone, since no other may take its place."""
        rollout = self.rollouts.by_name.get(key[0])
        if rollout is None or not rollout.is_active or rollout.plan.default != key[1]:
            return False
        others, settings = [version for version in rollout.versions if version != key[1]], rollout.settings
        return settings.default_version is not None or not self.rollouts.has_default(
            key[0], {key[0]: settings}, others
        )

    def _check_rollouts(self, catalog: Catalog, keys: set[Key]) -> None:
        """With the versions `keys`, each rollout needs a default. Its shadow or its canary may come later."""
        for name, settings in catalog.rollouts.items():
            if settings == NO_SETTINGS or name in self._unloaded:
                continue
            place = f"{catalog.config_file}, [models.{name}]"
            versions = sorted((version for own, version in keys if own == name), key=int)
            if not self.rollouts.has_default(name, catalog.rollouts, versions):
                wanted = self.rollouts.wanted_default(name, catalog.rollouts)
                raise InvalidInput(
                    f"{place}: expected {wanted} to have loaded and not to be held; "
                    f"the versions that have loaded are {listed(versions)}"
                )
            for version in {settings.shadow, settings.canary and settings.canary.version} - {None}:
                if str(version) not in versions:
                    log.warning("%s: version %s is not tried until it has loaded", place, version)

    def _watch(self) -> None:
        seen: dict[Key, tuple[Source, Stamp]] = {}
        config_files = [self._catalog.config_file] if self._catalog.config_file else []
        applied: Stamp = {}  # the file may have changed while the models loaded
        last: Stamp = {}
        refused_with: int | None = None  # how many versions had loaded when the last edit was refused
        while not self._closed.wait(POLL_INTERVAL):
            with self._changing, suppress(OSError):  # a folder that cannot be read now may be later
                # A file that did not change between two polls is probably no longer being written.
                before, last = last, stamp_of(config_files)
                count = len(self.endpoints())  # an edit may name a version that comes after it
                if last == before and (last != applied or refused_with not in (None, count)):
                    applied = last
                    refused_with = None if self._apply_edit() else count
                seen = self._follow_files(seen)

    def _follow_files(self, before: dict[Key, tuple[Source, Stamp]]) -> dict[Key, tuple[Source, Stamp]]:
        sources, seen = self._scan(), {}
        for key, source in sources.items():
            entry = self.entries.get(key, Entry())
            if not (file_of(source.location) or entry.served) or key[0] in self._unloaded:
                continue
            settled = entry.source == source and not entry.reason
            seen[key] = source, stamp_of(entry.stamp or ()) if settled else self._stamp_around(key, source)
            if before.get(key) == seen[key] != (entry.source, entry.stamp):
                self._reload(key, source)
        # A version that is gone is dropped only once another can answer for its name.
        for key in [key for key, entry in self.entries.items() if key not in sources and not entry.skipped]:
            others = (s for s in self.endpoints(key[0]) if (s.name, s.version) in sources)
            if (any(others) and not self._is_pinned(key)) or not self.entries[key].endpoint:
                self._drop(key, None)
        self._list_skipped()
        return seen

    def _apply_edit(self) -> bool:
        """Load all that the edit of rowcall.toml changes, and only then put it in. False if it is refused."""
        old = self._catalog
        try:
            new = old.edited()
            names = {n for n in (*old.tables, *new.tables) if old.tables.get(n) != new.tables.get(n)}
            sources = {key: source for key, source in new.sources().items() if key[0] in names}
            loaded = self._load_all(
                new, {k: s for k, s in sources.items() if k[0] not in self._unloaded}, names
            )
        except RowcallError as error:
            log.error("the edit of %s changes nothing: %s", old.config_file, error)
            return False
        self._catalog = new
        self.rollouts.configure(new.rollouts)
        for key, each in loaded.items():
            try:
                self._put_in(key, each)
                log.info("loaded %s", _describe(key))
            except RowcallError as error:
                log.error("%s did not load; the old one goes on serving: %s", _describe(key), error)
                reason, stamp = as_utf8(with_flags(error)), self._stamp_around(key, each.source)
                self._publish(
                    {key: replace(self.entries[key], source=each.source, reason=reason, stamp=stamp)}
                )
        for key in [key for key in self.entries if key[0] in names and key not in sources]:
            self._drop(key, None)
        return True

    def _load_all(self, catalog: Catalog, sources: dict[Key, Source], names: set[str]) -> dict[Key, _Loaded]:
        """It fails unless each edited table gets a model, as does each version that has one now."""
        loaded, errors = {}, {}
        with ExitStack() as undo:
            for key, source in sources.items():
                try:
                    loaded[key] = self._loaded(key, source, self._stamp_around(key, source), catalog)
                    undo.callback(loaded[key].discard)
                except RowcallError as error:
                    if self.entries.get(key, Entry()).endpoint:
                        raise
                    errors[key[0]] = error
            for name in sorted(
                (names & catalog.tables.keys()) - self._unloaded - {name for name, _ in loaded}
            ):
                raise errors.get(name) or ModelError(f"the source of {name!r} holds no model to serve")
            kept = {(each.name, each.version) for each in self.endpoints() if each.name not in names}
            self._check_rollouts(catalog, kept | loaded.keys())
            undo.pop_all()
        return loaded


def _file_groups(source: Source, model: Model, inner: list[tuple[Path, ...]]) -> list[Stamp]:
    """The files that change together. Python code is one group, and so is each model that it loaded."""
    file = file_of(source.location)
    main = [file] if file else []
    if not python_name(source.location):
        return [stamp_of(model.traits.files or main)]
    groups = [stamp_of(files) for files in (main, *inner)]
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
    read = own if code else stamp_of(path for files in inner for path in files)
    if changed and changed.isdisjoint(read):
        raise ModelError(
            f"{min(changed)} has changed, but the module that loads it is imported only once: "
            "restart the server, or load it in a Model class's __init__"
        )


@contextmanager
def _as_rowcall_error(source: Source) -> Iterator[None]:
    try:
        yield
    except RowcallError:
        raise
    except (Exception, SystemExit) as cause:  # a user's code may do anything as it loads
        raise ModelError(f"cannot load {source.location}: {cause!r}") from cause


def _describe(key: Key) -> str:
    return f"{key[0]}, version {key[1]}"

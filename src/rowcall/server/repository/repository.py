"""The served models: loading, replacing and unloading them while requests come."""

import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rowcall.engine.dispatcher import Dispatcher
from rowcall.engine.options import SERVING
from rowcall.errors import InvalidInput, ModelError, RowcallError
from rowcall.models.config import ModelConfig
from rowcall.models.loading import Owned, open_model
from rowcall.models.model import Model
from rowcall.models.registry import runs_code
from rowcall.server.endpoint import Served
from rowcall.server.http.exchange import Refusal
from rowcall.server.repository.catalog import Catalog, Key, file_of
from rowcall.tensors import listed

log = logging.getLogger("rowcall")

NO_WORKER = "its worker processes are hanging or being replaced"

_POLL = 0.5  # seconds
_FAREWELL = 5.0  # seconds for a model that is no longer served to finish, and for its cache to be written

Stamp = dict[Path, tuple[int, ...] | None]


@dataclass(frozen=True)
class Entry:
    """A model that failed to load anew keeps its `served`, with a `reason`."""

    source: str
    served: Served | None = None
    reason: str = ""
    stamp: Stamp | None = None  # its files as they were before it was last tried

    @property
    def answers(self) -> bool:
        return self.served is not None and self.served.dispatcher.ready


class Repository:
    """One thread at a time changes it. `entries` and `latest` are replaced whole: reading needs no lock."""

    def __init__(self, catalog: Catalog, config: ModelConfig) -> None:
        self.entries: dict[Key, Entry] = {}
        self.latest: dict[str, Served] = {}  # each name's highest version that is ready
        self._catalog, self._config = catalog, config
        self._unloaded: set[str] = set()
        self._changing = threading.Lock()
        self._closed = threading.Event()

    def start(self, *, watch: bool) -> None:
        """A model that was named by itself must load. One in a folder may fail, unless all do."""
        for key, source in self._catalog.sources().items():
            if (error := self._load(key, source)) and key in self._catalog.named:
                raise error
            if error:
                log.error("%s: %s", _title(key), error)
        if watch:
            threading.Thread(target=self._watch, name="rowcall-watch", daemon=True).start()
        elif not self.latest:
            raise ModelError("no model to serve: a folder needs NAME.onnx files or NAME/1/model.onnx")

    def find(self, name: str, version: str | None = None) -> Served:
        entries = self.entries
        served = self.latest.get(name) if not version else entries.get((name, version), Entry("")).served
        if served is not None:
            return served
        mine = {key[1]: entry for key, entry in entries.items() if key[0] == name}
        if not mine:
            raise Refusal(404, f"unknown model {name!r}: this server has {listed(self.latest)}")
        if version and version not in mine:
            raise Refusal(404, f"unknown version {version!r} of model {name!r}: it has {listed(mine)}")
        raise Refusal(503, f"model {name!r} is not ready: {mine[version or max(mine, key=int)].reason}")

    def find_ready(self, name: str, version: str | None = None) -> Served:
        """`find`, for one who asks about readiness. A request would wait for a worker instead."""
        served = self.find(name, version)
        if not served.dispatcher.ready:
            raise Refusal(503, f"model {name!r} is not ready: {NO_WORKER}")
        return served

    @property
    def any_ready(self) -> bool:
        return any(entry.answers for entry in self.entries.values())

    def ready(self, name: str | None = None) -> list[Served]:
        return [e.served for key, e in self.entries.items() if e.served and name in (None, key[0])]

    def load(self, name: str) -> None:
        """Load each of its versions anew, and drop those that are gone. It may take long."""
        with self._changing:
            sources = self._sources_of(name)
            self._refuse_code(name)
            self._unloaded.discard(name)
            if errors := [error for key, source in sources.items() if (error := self._reload(key, source))]:
                raise ModelError(str(errors[0]))
            for key in [key for key in self.entries if key[0] == name and key not in sources]:
                self._drop(key, None)

    def unload(self, name: str) -> None:
        with self._changing:
            self._refuse_code(name)
            keys = [key for key in self.entries if key[0] == name] or list(self._sources_of(name))
            self._unloaded.add(name)
            for key in keys:
                self._drop(key, Entry("", reason="unloaded"))

    def close(self) -> None:
        self._closed.set()
        for served in self.ready():
            served.dispatcher.close(_FAREWELL)

    def _refuse_code(self, name: str) -> None:
        for key, source in self._catalog.named.items():
            if key[0] == name and runs_code(source):
                raise InvalidInput(
                    f"model {name!r} is Python code or a pickle, which no request may load or unload: "
                    "use --watch"
                )

    def _sources_of(self, name: str) -> dict[Key, str]:
        sources = {key: source for key, source in self._catalog.sources().items() if key[0] == name}
        if not sources:
            raise Refusal(404, f"unknown model {name!r}: it is not among those that the server was given")
        return sources

    def _load(self, key: Key, source: str) -> RowcallError | None:
        entry = self.entries.get(key, Entry(source))
        file = file_of(source)
        # Any neighbour may be its weights, until it has loaded and can tell.
        stamp = _stamp([file, *_neighbours(file)] if file else [])
        try:
            model = self._open(source)
            if entry.served:
                entry.served.dispatcher.swap(Owned(model))
            served = entry.served or Served(
                *key, Dispatcher(Owned(model), self._config_for(key, model), SERVING)
            )
        except (Exception, SystemExit) as cause:  # a user's code may do anything as it loads
            error = (
                cause if isinstance(cause, RowcallError) else ModelError(f"cannot load {source}: {cause!r}")
            )
            self._publish(key, Entry(source, entry.served, str(error), stamp))
            return error
        own = [path.absolute() for path in model.traits.files] or list(stamp)[:1]
        self._publish(key, Entry(source, served, "", {path: stamp.get(path) or _stat(path) for path in own}))
        return None

    def _reload(self, key: Key, source: str) -> RowcallError | None:
        if error := self._load(key, source):
            kept = "; the old one goes on serving" if self.entries[key].served else ""
            log.error("%s did not load%s: %s", _title(key), kept, error)
        else:
            log.info("loaded %s", _title(key))
        return error

    def _open(self, source: str) -> Model:
        return open_model(source, self._config)

    def _config_for(self, key: Key, model: Model) -> ModelConfig:
        """Models without a fingerprint must not share a namespace."""
        namespace = self._config.cache_namespace
        if namespace and self._catalog.several and model.fingerprint is None:
            return replace(self._config, cache_namespace=f"{namespace}/{key[0]}")
        return self._config

    def _drop(self, key: Key, left: Entry | None) -> None:
        served = self.entries.get(key, Entry("")).served
        self._publish(key, left)
        if served:
            log.info("unloaded %s", _title(key))
            # Requests that were routed to it a moment ago have yet to reach its engine.
            closer = threading.Timer(_POLL, served.dispatcher.close, [None])
            closer.daemon = True
            closer.start()

    def _publish(self, key: Key, entry: Entry | None) -> None:
        entries = {k: e for k, e in (self.entries | {key: entry}).items() if e is not None}
        by_version = sorted(entries.items(), key=lambda item: int(item[0][1]))
        self.entries, self.latest = entries, {k[0]: e.served for k, e in by_version if e.served}

    def _watch(self) -> None:
        seen: dict[Key, Stamp] = {}
        while not self._closed.wait(_POLL):
            with self._changing, suppress(OSError):  # a folder that cannot be read now may be later
                sources, before, seen = self._catalog.sources(), seen, {}
                for key, source in sources.items():
                    entry, file = self.entries.get(key), file_of(source)
                    if file is None or key[0] in self._unloaded:
                        continue
                    settled = entry is not None and entry.stamp is not None and not entry.reason
                    seen[key] = _stamp(
                        list(entry.stamp or ()) if entry and settled else [file, *_neighbours(file)]
                    )
                    # A file that is the same at two looks is probably no longer being written.
                    if seen[key] == before.get(key) and (entry is None or seen[key] != entry.stamp):
                        self._reload(key, source)
                # A version that is gone is dropped only once another can answer for its name.
                for key in [key for key in self.entries if key not in sources]:
                    others = (s for s in self.ready(key[0]) if (s.name, s.version) in sources)
                    if any(others) or not self.entries[key].served:
                        self._drop(key, None)


def _title(key: Key) -> str:
    return f"{key[0]}, version {key[1]}"


def _neighbours(file: Path) -> list[Path]:
    """Those that may hold weights: not a log or a cache, which change all the time."""
    with suppress(OSError):
        return [
            path for path in file.parent.iterdir() if path.is_file() and path.suffix not in (".log", ".mdb")
        ]
    return []


def _stamp(paths: list[Path]) -> Stamp:
    return {path.absolute(): _stat(path) for path in paths}


def _stat(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None

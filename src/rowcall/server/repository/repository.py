"""The served models: loading, replacing and unloading them while requests come."""

import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rowcall.errors import InvalidInput, ModelError, Option, RowcallError, with_flags
from rowcall.models.config import ModelConfig
from rowcall.models.loading import open_model
from rowcall.models.model import Model
from rowcall.models.registry import runs_code
from rowcall.server.endpoint import Endpoint
from rowcall.server.errors import HttpError
from rowcall.server.repository.catalog import Catalog, Key, file_of

log = logging.getLogger("rowcall")

NO_WORKER = "its worker processes are hanging or being replaced"

POLL_INTERVAL = 0.5  # seconds
CLOSE_TIMEOUT = 5.0  # seconds for a model that is no longer served to finish, and for its cache to be written

Stamp = dict[Path, tuple[int, ...] | None]


@dataclass(frozen=True)
class Entry:
    """One version of a model. If a reload fails, it keeps its `endpoint` and gets a `reason`."""

    source: str
    endpoint: Endpoint | None = None
    reason: str = ""
    stamp: Stamp | None = None  # the state of its files just before the last load

    @property
    def ready(self) -> bool:
        return self.endpoint is not None and self.endpoint.engine.ready


class Repository:
    """One thread at a time changes it. `entries` and `latest` are replaced whole: reading needs no lock."""

    def __init__(self, catalog: Catalog, config: ModelConfig) -> None:
        self.entries: dict[Key, Entry] = {}
        self.latest: dict[str, Endpoint] = {}  # each name's highest version that has loaded
        self._catalog, self._config = catalog, config
        self._unloaded: set[str] = set()
        self._changing = threading.Lock()
        self._closed = threading.Event()

    def start(self, *, watch: bool) -> None:
        """A model that the operator named must load. One found in a folder may fail, unless all do."""
        for key, source in self._catalog.sources().items():
            if (error := self._load(key, source)) and key in self._catalog.named:
                raise error
            if error:
                log.error("%s: %s", _describe(key), error)
        if watch:
            threading.Thread(target=self._watch, name="rowcall-watch", daemon=True).start()
        elif not self.latest:
            raise ModelError("no model to serve: a folder needs NAME.onnx files or NAME/1/model.onnx")

    @property
    def any_ready(self) -> bool:
        return any(entry.ready for entry in self.entries.values())

    def endpoints(self, name: str | None = None) -> list[Endpoint]:
        return [e.endpoint for key, e in self.entries.items() if e.endpoint and name in (None, key[0])]

    def load(self, name: str) -> None:
        """Load each of its versions again, and drop those that are gone. This may be slow."""
        with self._changing:
            sources = self._sources_of(name)
            self._refuse_code(name)
            self._unloaded.discard(name)
            if errors := [error for key, source in sources.items() if (error := self._reload(key, source))]:
                raise ModelError(errors[0])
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
        for endpoint in self.endpoints():
            endpoint.engine.close(CLOSE_TIMEOUT)

    def _refuse_code(self, name: str) -> None:
        for key, source in self._catalog.named.items():
            if key[0] == name and runs_code(source):
                raise InvalidInput(
                    f"model {name!r} is Python code or a pickle, which no request may load or unload: use ",
                    Option("watch", True),
                )

    def _sources_of(self, name: str) -> dict[Key, str]:
        sources = {key: source for key, source in self._catalog.sources().items() if key[0] == name}
        if not sources:
            raise HttpError(404, f"unknown model {name!r}: it is not among those that the server was given")
        return sources

    def _load(self, key: Key, source: str) -> RowcallError | None:
        entry = self.entries.get(key, Entry(source))
        file = file_of(source)
        # Until the model has loaded and lists its files, any file beside it may hold its weights.
        stamp = _stamp([file, *_neighbours(file)] if file else [])
        try:
            model = self._open(source)
            if entry.endpoint:
                entry.endpoint.engine.swap(model)
            endpoint = entry.endpoint or Endpoint(*key, model, self._config_for(key, model))
        except (Exception, SystemExit) as cause:  # a user's code may do anything as it loads
            error = (
                cause if isinstance(cause, RowcallError) else ModelError(f"cannot load {source}: {cause!r}")
            )
            self._publish(key, Entry(source, entry.endpoint, with_flags(error), stamp))
            return error
        own = [path.absolute() for path in model.traits.files] or list(stamp)[:1]
        self._publish(
            key, Entry(source, endpoint, "", {path: stamp.get(path) or _stat(path) for path in own})
        )
        return None

    def _reload(self, key: Key, source: str) -> RowcallError | None:
        if error := self._load(key, source):
            kept = "; the old one goes on serving" if self.entries[key].endpoint else ""
            log.error("%s did not load%s: %s", _describe(key), kept, error)
        else:
            log.info("loaded %s", _describe(key))
        return error

    def _open(self, source: str) -> Model:
        return open_model(source, self._config)

    def _config_for(self, key: Key, model: Model) -> ModelConfig:
        """Models without a fingerprint must not share a namespace."""
        namespace = self._config.cache_namespace
        if namespace and self._catalog.several and model.fingerprint is None:
            return replace(self._config, cache_namespace=f"{namespace}/{key[0]}")
        return self._config

    def _drop(self, key: Key, replacement: Entry | None) -> None:
        endpoint = self.entries.get(key, Entry("")).endpoint
        self._publish(key, replacement)
        if endpoint:
            log.info("unloaded %s", _describe(key))
            # Close it later: requests that were routed to it a moment ago have not reached its engine yet.
            closer = threading.Timer(POLL_INTERVAL, endpoint.engine.close, [None])
            closer.daemon = True
            closer.start()

    def _publish(self, key: Key, entry: Entry | None) -> None:
        entries = {k: e for k, e in (self.entries | {key: entry}).items() if e is not None}
        by_version = sorted(entries.items(), key=lambda item: int(item[0][1]))
        self.entries, self.latest = entries, {k[0]: e.endpoint for k, e in by_version if e.endpoint}

    def _watch(self) -> None:
        seen: dict[Key, Stamp] = {}
        while not self._closed.wait(POLL_INTERVAL):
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
                    # A file that did not change between two polls is probably no longer being written.
                    if seen[key] == before.get(key) and (entry is None or seen[key] != entry.stamp):
                        self._reload(key, source)
                # A version that is gone is dropped only once another can answer for its name.
                for key in [key for key in self.entries if key not in sources]:
                    others = (s for s in self.endpoints(key[0]) if (s.name, s.version) in sources)
                    if any(others) or not self.entries[key].endpoint:
                        self._drop(key, None)


def _describe(key: Key) -> str:
    return f"{key[0]}, version {key[1]}"


def _neighbours(file: Path) -> list[Path]:
    """The files beside it that may hold weights. Logs and caches are left out: they change all the time."""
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

"""The file that keeps the rollouts' decisions through a restart, and through which replicas agree."""

import codecs
import logging
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache, reduce
from pathlib import Path

import msgspec

from rowcall.errors import InvalidInput
from rowcall.file_modes import keep_access
from rowcall.server.rollout.policy import Decisions

log = logging.getLogger("rowcall")

FORMAT = 1

Change = Callable[[Decisions], Decisions]
#: By model and default_version. While an edit or a moved alias spreads, replicas differ on the second.
_Entries = dict[tuple[str, int | None], Decisions]


class _Head(msgspec.Struct):
    format: int


class _Document(_Head):
    models: dict[str, Decisions]


class SharedDecisions:
    """One replica's view of the file. Its caller takes `locked` to write, and then a lock of its own."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._stored = _entries(read(path)) if path else {}
        self._owed = defaultdict[str, list[Change]](list)  # changes that hold here, but are not written
        self._ended: set[tuple[str, int | None]] = set()  # by an edit
        self._holder: int | None = None  # the thread that has the lock
        self._unreadable = self._unwritable = ""

    @property
    def is_behind(self) -> bool:
        return bool(self._owed or self._ended)

    def of(self, name: str) -> list[Decisions]:
        return [each for key, each in self._stored.items() if key[0] == name and key not in self._ended]

    def owe(self, name: str, change: Change) -> None:
        """It is made again on whatever another replica writes first."""
        self._owed[name].append(change)

    def replace(self, name: str, decisions: Decisions, again: Change) -> None:
        """After an edit. The decisions for any other default_version end."""
        key = name, decisions.default_version
        self._ended = (self._ended | {each for each in self._stored if each[0] == name}) - {key}
        if (decisions or None) != self._stored.get(key):
            self.owe(name, again)

    def news(self, own: Mapping[str, Decisions]) -> dict[str, Decisions]:
        """What other replicas have decided for these models. An entry that has gone undoes nothing."""
        try:
            stored = _entries(read(self._path)) if self._path else {}
        except InvalidInput as error:
            if self._unreadable != str(error):
                log.error("%s", error)
            self._unreadable = str(error)
            return {}
        before, self._stored, self._unreadable = self._stored, stored, ""
        return {
            name: reduce(lambda made, change: change(made), self._owed.get(name, ()), theirs)
            for (name, pin), theirs in stored.items()
            if theirs != before.get((name, pin)) and name in own and own[name].default_version == pin
        }

    def save(self, own: Mapping[str, Decisions], new: Mapping[str, Decisions] | None = None) -> bool:
        """Write what is owed of `own`, and the `new` decisions. Call `news` first, under the same lock."""
        if self._path is None or self._holder != threading.get_ident() or self._unreadable:
            return False
        changed = _entries({name: own[name] for name in self._owed} | dict(new or {}))
        kept = {key: each for key, each in self._stored.items() if key not in self._ended}
        stored = {key: each for key, each in (kept | changed).items() if each}
        models: dict[str, Decisions] = {}
        for (name, pin), each in stored.items():
            models[f"{name}/{pin}" if name in models else name] = each
        try:
            write(self._path, models)
        except OSError as error:
            self._complain(error)
            return False
        self._stored, self._ended, self._unwritable = stored, set(), ""
        self._owed.clear()
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Where the lock cannot be made, `save` fails."""
        with ExitStack() as stack:
            if path := self._path:
                try:
                    guard = stack.enter_context(path.with_name(f".{path.name}.lock").open("ab"))
                    if sys.platform != "win32":
                        import fcntl

                        fcntl.flock(guard, fcntl.LOCK_EX)
                        stack.callback(fcntl.flock, guard, fcntl.LOCK_UN)  # a forked child holds it too
                    self._holder = threading.get_ident()
                    stack.callback(setattr, self, "_holder", None)
                except OSError as error:
                    self._complain(error)
            yield

    def _complain(self, error: OSError) -> None:
        if self._unwritable != (reason := error.strerror or repr(error)):
            log.error("cannot write %s, which keeps the rollouts' decisions: %s", self._path, reason)
        self._unwritable = reason


def _entries(models: Mapping[str, Decisions]) -> _Entries:
    return {(name.partition("/")[0], each.default_version): each for name, each in models.items()}


def path_beside(config_file: Path) -> Path:
    return config_file.absolute().with_suffix(".rollout.json")


def read(path: Path) -> Mapping[str, Decisions]:
    """A file that cannot be read is an error: without it, a version that was rolled back could answer."""
    try:
        return _decoded(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InvalidInput(
            f"cannot read the rollout's decisions in {path}: {error}. "
            "Delete that file to start again from each default_version"
        ) from None


@lru_cache(maxsize=1)  # it is read at each poll, since a network's file system may show an old stamp
def _decoded(text: bytes) -> Mapping[str, Decisions]:
    if (found := msgspec.json.decode(text, type=_Head).format) != FORMAT:
        raise ValueError(f"expected format {FORMAT}, got {found}")
    return msgspec.json.decode(text, type=_Document).models


def write(path: Path, models: Mapping[str, Decisions]) -> None:
    """A crash leaves the old file or the new one. With no decision there is no file."""
    if not models:
        path.unlink(missing_ok=True)
        return
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            keep_access(path, draft)
            file.write(msgspec.json.format(msgspec.json.encode(_Document(FORMAT, dict(models)))) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

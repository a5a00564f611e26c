"""What every place that lists versions gives, and how one on another machine is polled."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from time import monotonic

from rowcall.errors import RowcallError, with_flags, without_passwords
from rowcall.server.repository.source import Source

log = logging.getLogger("rowcall")

REMOTE_POLL = 10.0  # seconds
_LONGEST_PAUSE = 120.0  # seconds between polls of a source that is down


@dataclass(frozen=True)
class Place:
    """What the operator wrote."""

    name: str | None  # with one, all that it holds are versions of that model
    location: str
    allow_code: bool = False
    poll_interval: float = REMOTE_POLL


@dataclass(frozen=True)
class Found:
    """A version that is served from `source`, or else is not served for `reason`."""

    version: str
    source: Source
    reason: str = ""


class Lister(ABC):
    aliases: Mapping[str, int] | None = None  # None where there is no such thing
    ignored_keys: Mapping[str, frozenset[str]] = {}  # of each model's config.pbtxt
    is_down, has_listed, trouble = False, True, ""

    def __init__(self, place: Place) -> None:
        self.place, self.name, self.shown = place, place.name, place.location

    @abstractmethod
    def read(self, served: Collection[str]) -> list[Found]:
        """A half-written file at one of the `served` locations still counts as a model."""

    @abstractmethod
    def state(self) -> object:
        """It is quick, and changes whenever `read` would give something else."""

    def refresh(self) -> None:  # noqa: B027
        """Have `read` give what is there now."""


class RemoteLister(Lister):
    """It keeps its last listing, so only the first `read` waits, and an outage changes nothing."""

    has_listed = False
    _pollers: threading.Semaphore
    _due: SimpleQueue["RemoteLister"]

    def __init_subclass__(cls) -> None:
        """Each kind has its own threads, so a registry that hangs holds up no bucket."""
        cls._pollers, cls._due = threading.Semaphore(8), SimpleQueue[RemoteLister]()

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._lock, self._asked, self._changes = threading.Lock(), threading.Event(), 0
        self._due_at, self._failures = 0.0, 0

    @abstractmethod
    def _list(self) -> tuple[bool, str]:
        """Returns whether anything has changed, and what is unfinished."""

    def state(self) -> object:
        if monotonic() >= self._due_at:
            self._due_at = float("inf")
            self._due.put(self)
        if not self._due.empty() and self._pollers.acquire(blocking=False):
            threading.Thread(target=self._poll_all, name="rowcall-poll", daemon=True).start()
        return self._changes

    def wait_for_first(self) -> None:
        while not self._asked.wait(0.01):
            self.state()

    def poll(self) -> None:
        self.refresh()

    def refresh(self) -> None:
        with self._lock:
            try:
                changed, trouble = self._list()
                self._failures, self.has_listed = 0, True
            except Exception as error:  # each client has errors of its own
                cause = with_flags(error) if isinstance(error, RowcallError) else str(error)
                cause = without_passwords(cause.replace(self.place.location, self.shown))
                changed, trouble = False, f"cannot list {self.shown}: {cause}"[:1000]
                self._failures += 1
            # The message of an outage may differ each time.
            if trouble != self.trouble and self._failures < 2:
                log.warning("%s", trouble) if trouble else log.info("%s is up to date", self.shown)
                changed, self.trouble = True, trouble
            self.is_down, interval = self._failures > 0, self.place.poll_interval
            pause = min(interval * 2 ** min(self._failures, 4), max(interval, _LONGEST_PAUSE))
            self._due_at, self._changes = monotonic() + pause, self._changes + changed
        self._asked.set()

    def _poll_all(self) -> None:
        with suppress(Empty):
            while True:
                self._due.get_nowait().poll()
        self._pollers.release()

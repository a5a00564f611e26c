"""Following a request: its id, and its entry, which becomes a line in the access log or a span."""

import json
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from time import monotonic
from typing import Any
from urllib.parse import quote_from_bytes

log = logging.getLogger("rowcall")

MAX_TEXT = 200  # characters of an id, a path or a name
MAX_WAITING = 4 << 20  # characters that wait for the log's reader, after which lines are dropped

_PRINTABLE = bytes(range(0x20, 0x7F))
_WRITE_INTERVAL = 0.1
_CLOSE_TIMEOUT = 2.0


def safe_text(raw: bytes) -> str:
    """What a client sent, cut short, with all but printable ASCII as %XX. A header can hold it."""
    return quote_from_bytes(raw.strip()[:MAX_TEXT], _PRINTABLE)[:MAX_TEXT].rstrip()


class LogWriter:
    """A text stream whose `write` never waits: a thread passes the text on to a file descriptor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lines = deque[str]()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._waiting = self._dropped = 0
        self._thread = threading.Thread(target=self._run, name="rowcall-log", daemon=True)
        self._thread.start()

    def write(self, line: str) -> None:
        with self._lock:
            if self._waiting > MAX_WAITING:
                self._dropped += 1
            else:
                self._waiting += len(line)
                self._lines.append(line)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_CLOSE_TIMEOUT)

    def _run(self) -> None:
        closed = False
        while self._lines or not closed:
            closed = self._closed.wait(_WRITE_INTERVAL)
            text = "".join([self._lines.popleft() for _ in range(len(self._lines))])
            data = memoryview(text.encode(errors="backslashreplace"))
            with suppress(OSError):  # a closed pipe or a full disk costs no answer
                while data:
                    data = data[os.write(self._descriptor, data) :]
            with self._lock:
                self._waiting -= len(text)
                dropped, self._dropped = self._dropped, 0
            if dropped:
                log.warning("%d lines of the log were dropped, since it was read too slowly", dropped)


@dataclass(frozen=True)
class AccessLog:
    writer: LogWriter | None
    as_json: bool = False
    trace: Callable[["Entry", int], None] | None = None

    def begin(
        self, peer: Any, method: str, target: bytes, request_id: str, headers: Mapping[bytes, bytes]
    ) -> "Entry":
        """`peer` is the socket's other end. The target's query is left out, since it may hold values."""
        path = safe_text(target.partition(b"?")[0])
        return Entry(self, monotonic(), peer[0] if peer else "", method, path, request_id, headers)


@dataclass(slots=True)
class Entry:
    """A request that is in progress."""

    log: AccessLog
    began: float
    client: str
    method: str
    path: str
    id: str
    headers: Mapping[bytes, bytes]
    model: str = ""
    version: str = ""
    batch_rows: int | None = None
    queue_seconds: float | None = None

    def ran(self, batch: tuple[int, float] | None, submitted: float) -> None:
        """`batch` is a `Request`'s."""
        if batch:
            self.batch_rows, self.queue_seconds = batch[0], max(batch[1] - submitted, 0.0)

    def end(self, status: int) -> None:
        if self.log.trace:
            self.log.trace(self, status)
        if self.log.writer is None:
            return
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        ms = round(1000 * (monotonic() - self.began), 2)
        named = {"model": self.model, "version": self.version, "id": self.id}
        if self.log.as_json:
            fields = {"time": time, "level": "info", "message": "request", "client": self.client}
            fields |= {"method": self.method, "path": self.path}
            line = json.dumps({**fields, "status": status, "ms": ms, **named})
        else:
            line = f"{time} {self.client or '-'} {self.method or '-'} {self.path or '-'} {status} {ms}ms"
            line += "".join([f" {key}={json.dumps(value)}" for key, value in named.items() if value])
        self.log.writer.write(line + "\n")

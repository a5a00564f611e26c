"""Chooses requests on the event loop, and writes them on a thread of its own."""

import logging
import secrets
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate, count
from pathlib import Path
from random import Random

import numpy as np
import pyarrow as pa

from rowcall.errors import InvalidInput, Option
from rowcall.server.access_log import safe_text
from rowcall.server.capture.folder import CaptureFolder
from rowcall.server.capture.table import Captured, Origin, to_table
from rowcall.server.errors import origin_of
from rowcall.server.observers import Answered
from rowcall.tensors import Tensors, misaligned, row_shapes, size_in_bytes, take_rows

log = logging.getLogger("rowcall")

MAX_WAITING = 64 << 20  # bytes of requests that wait for the thread, after which more are dropped
FILE_BYTES = 16 << 20  # bytes of tables, after which they are written
FIRST_INTERVAL, LAST_INTERVAL = 1.0, 60.0  # seconds between writes. It doubles, so the first come soon
_TICK = 0.2
_CLOSE_TIMEOUT = 10.0
_OVERHEAD = 1024  # bytes of a waiting request's objects
_SMALL = 1 << 20  # bytes that are quick to copy

_Key = tuple[str, str]  # a model's name and version


class Capture:
    def __init__(self, folder: Path, *, share: float, max_bytes: int) -> None:
        if not 0 < share <= 1:
            raise InvalidInput(Option("capture_share"), f": expected above 0 and at most 1, got {share:g}")
        self._folder, self.share = CaptureFolder(folder, max_bytes), share
        #: Rows on disk, and chosen rows that never got there.
        self.written, self.dropped = Counter[_Key](), Counter[_Key]()
        #: Why the last write lost rows, if it did.
        self.trouble = ""
        self._random, self._prefix, self._numbers = Random().random, secrets.token_hex(6), count(1)
        self._waiting, self._waiting_bytes = deque[tuple[Captured, int]](), 0
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._tables: dict[tuple[Origin, pa.Schema], list[pa.Table]] = defaultdict(list)
        self._table_bytes = 0
        pa.array([0])  # the first call may import pandas, which would hold up requests
        self._thread = threading.Thread(target=self._run, name="rowcall-capture", daemon=True)
        self._thread.start()

    def observe(self, answered: Answered) -> None:
        """Each request is chosen by itself, with all its rows."""
        chosen = [n for n, rows in enumerate(answered.rows) if rows and self._random() < self.share]
        if not chosen:
            return
        handle, (inputs, outputs, rows) = answered.handle, _rows_of(answered, chosen)
        kept = _kept_of(answered, chosen, sum(rows))
        size = size_in_bytes(inputs) + size_in_bytes(outputs) + size_in_bytes(kept) + _OVERHEAD * len(chosen)
        with self._lock:
            if self._waiting_bytes + size > MAX_WAITING:
                self.dropped[handle.name, handle.version] += sum(rows)
                return
            self._waiting_bytes += size
        origin = Origin(handle.name, handle.version, handle.fingerprint, handle.signature, handle.method_name)
        ids = [self._id_of(answered, n) for n in chosen]
        self._waiting.append(
            (Captured(origin, time.time() - answered.seconds, ids, rows, inputs, outputs, kept), size)
        )

    def close(self) -> None:
        """Write what is left. A disk that hangs does not keep the server from stopping."""
        self._closed.set()
        self._thread.join(_CLOSE_TIMEOUT)

    def _id_of(self, answered: Answered, n: int) -> str:
        if header := answered.calls[n].request_id:
            return header
        own = answered.ids[n]
        return safe_text(own.encode(errors="replace")) if own else f"{self._prefix}-{next(self._numbers)}"

    def _run(self) -> None:
        closed, interval, due = False, FIRST_INTERVAL, 0.0
        while not closed:
            closed = self._closed.wait(_TICK)
            if not self._tables:
                due = time.monotonic() + interval
            self._convert()
            if self._tables and (closed or self._table_bytes >= FILE_BYTES or time.monotonic() >= due):
                self._write()
                interval = min(2 * interval, LAST_INTERVAL)

    def _convert(self) -> None:
        alike, taken = defaultdict(list), 0
        for _ in range(len(self._waiting)):
            part, size = self._waiting.popleft()
            alike[
                part.origin, (*part.outputs, *part.kept), row_shapes(part.inputs), row_shapes(part.outputs)
            ].append(part)
            taken += size
        for parts in alike.values():
            self._add_table(parts)
        with self._lock:
            self._waiting_bytes -= taken

    def _add_table(self, parts: list[Captured]) -> None:
        try:
            table = to_table(parts)
        except Exception as error:
            if half := len(parts) // 2:  # one request that Parquet cannot hold costs no other
                self._add_table(parts[:half])
                self._add_table(parts[half:])
            else:
                self._drop(parts[0].origin, sum(parts[0].rows), f"a request failed with {origin_of(error)}")
        else:
            self._tables[parts[0].origin, table.schema].append(table)
            self._table_bytes += table.nbytes + _OVERHEAD * table.num_columns

    def _write(self) -> None:
        self._table_bytes = 0
        while self._tables:
            (origin, schema), tables = self._tables.popitem()
            rows, written, trouble = sum(map(len, tables)), 0, "the folder has reached its size limit"
            try:
                table = pa.concat_tables(tables)
                table = table.take(np.argsort(table.column(schema.names[0]).to_numpy(), kind="stable"))
                written = self._folder.write(self._folder.place_of(origin), table)
            except Exception as error:
                trouble = (
                    f"a file could not be written: {getattr(error, 'strerror', None) or origin_of(error)}"
                )
            self.written[origin.name, origin.version] += written
            if written < rows:
                self._drop(origin, rows - written, trouble)
            else:
                self.trouble = ""

    def _drop(self, origin: Origin, rows: int, trouble: str) -> None:
        if trouble != self.trouble:
            log.warning("the capture in %s drops rows, since %s", self._folder.root, trouble)
        self.trouble = trouble
        with self._lock:
            self.dropped[origin.name, origin.version] += rows


def _rows_of(answered: Answered, chosen: list[int]) -> tuple[Tensors, Tensors, list[int]]:
    """The inputs and outputs of the chosen requests, and how many rows each request has."""
    handle, inputs, outputs, rows = answered.handle, answered.inputs, answered.outputs, answered.rows
    if len(rows) > 1:
        places = _places(rows, chosen)
        return take_rows(inputs, places), take_rows(outputs, places), [rows[n] for n in chosen]
    if handle.signature.takes_whole or misaligned(inputs, rows[0]):
        return _detached(inputs, whole=True), _detached(outputs, whole=True), [1]
    if handle.row_axis.gives_whole or misaligned(outputs, rows[0]):  # no part of the answer is one row's
        return _detached(inputs), _detached(outputs, whole=True) if rows[0] == 1 else {}, list(rows)
    return _detached(inputs), _detached(outputs), list(rows)


def _kept_of(answered: Answered, chosen: list[int], count: int) -> Tensors:
    """An input has its column already. A field that the request lacks is None."""
    names, kept = [name for name in answered.handle.keep if name not in answered.inputs], answered.kept or {}
    if kept and len(answered.rows) > 1:
        kept = take_rows(kept, _places(answered.rows, chosen))
    return {name: kept[name] if name in kept else np.full(count, None) for name in names}


def _places(rows: Sequence[int], chosen: list[int]) -> list[int]:
    ends = list(accumulate(rows))
    return [place for n in chosen for place in range(ends[n] - rows[n], ends[n])]


def _detached(tensors: Tensors, *, whole: bool = False) -> Tensors:
    """A small view would keep its whole batch in memory. With `whole`, each tensor becomes one row."""
    own = {name: array.copy() if array.nbytes <= _SMALL else array for name, array in tensors.items()}
    return {name: array[None] for name, array in own.items()} if whole else own

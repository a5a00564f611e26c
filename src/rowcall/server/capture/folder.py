"""The capture's files, within their limit on disk."""

import os
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from time import monotonic
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from rowcall.errors import InvalidInput, Option
from rowcall.file_modes import PRIVATE_FOLDER, mode_for_rows
from rowcall.server.capture.table import Origin
from rowcall.tensors.methods import DEFAULT

_BLOCK = 4096  # a file takes whole blocks
_SCAN_INTERVAL = 10.0  # seconds, after which others may have added or removed files


class CaptureFolder:
    """Nothing in it is ever deleted or changed, so a job can read it while the server writes."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self.root, self._max_bytes = root, max_bytes
        try:
            root.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInput(
                Option("capture"), f": cannot make the folder {root}: {error.strerror}"
            ) from None
        if not os.access(root, os.W_OK | os.X_OK):
            raise InvalidInput(Option("capture"), f": cannot write in the folder {root}")
        self._used, self._scanned_at = 0, -_SCAN_INTERVAL

    def place_of(self, origin: Origin) -> Path:
        name = quote(origin.name, safe="", errors="surrogateescape")
        name = f"%2E{name[1:]}" if name.startswith(".") else name
        return self.root / (name if origin.method == DEFAULT else f"{name}+{origin.method}") / origin.version

    def write(self, place: Path, table: pa.Table) -> int:
        """Write one file with as many of the first requests as there is room for. Returns its rows."""
        room = self._room()
        while table.num_rows and room >= _BLOCK:
            pq.write_table(table, sink := pa.BufferOutputStream(), compression="zstd")
            if (size := _on_disk(sink.tell())) <= room:
                self.root.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)  # it may have been moved away
                _write_whole(place, sink.getvalue(), mode_for_rows(self.root))
                self._used += size
                return int(table.num_rows)
            times = table.column(0).to_numpy()  # in order, and the same for a request's rows
            table = table.slice(0, times.searchsorted(times[int(0.9 * len(times) * room / size)]))
        return 0

    def _room(self) -> int:
        if monotonic() - self._scanned_at >= _SCAN_INTERVAL:
            self._used, self._scanned_at = 0, monotonic()
            for path in self.root.glob("*/*/*.parquet*"):
                with suppress(OSError):
                    self._used += _on_disk(path.stat().st_size)
        return self._max_bytes - self._used


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _write_whole(place: Path, data: pa.Buffer, mode: int) -> None:
    """A reader passes over the file until it is whole, since its name starts with a dot."""
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}-{secrets.token_hex(4)}.parquet"
    place.mkdir(parents=True, exist_ok=True)
    unfinished = place / f".{name}.tmp"
    try:
        with open(unfinished, "wb", opener=partial(os.open, mode=mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.rename(place / name)
    finally:
        unfinished.unlink(missing_ok=True)

"""NumPy's .npy and .npz files, read a run of rows at a time. Pickles in them are never loaded."""

import io
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from tokenize import TokenError
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from rowcall.data.batch import Batch, rows_per_batch
from rowcall.data.columns.arrow_types import ARRAY_COLUMN, array_columns
from rowcall.data.files import File
from rowcall.data.part import Part
from rowcall.errors import InvalidInput, Option
from rowcall.tensors import Array


class _StoredArray:
    """One array in a stream."""

    def __init__(self, name: str, stream: IO[bytes], size: int) -> None:
        self.name, self._stream = name, stream
        version = npy.read_magic(stream)
        header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        try:
            shape, self._by_column, self._dtype = header(_in_ascii(stream) if version == (3, 0) else stream)
        except (SyntaxError, TokenError, TypeError) as error:
            raise ValueError(f"the header of {name!r} is damaged: {error}") from None
        declared, held = math.prod(shape) * self._dtype.itemsize, size - stream.tell()
        if self._dtype.hasobject:
            raise ValueError(f"{name!r} holds pickled objects: save it as numbers or as strings")
        if min(shape, default=0) < 0 or declared > held:
            raise ValueError(f"it ends before the {(*shape, 1)[0]} rows that its header declares")
        #: Bytes after the array, as when `np.save` was called twice on one open file.
        self.unread = held - declared
        self.rows, self._row_shape = shape[0] if shape else 1, shape[1:]
        self.row_bytes = math.prod(self._row_shape) * self._dtype.itemsize
        self.columns = array_columns(name, np.empty((0, *self._row_shape), self._dtype))

    def runs(self, step: int) -> Iterator[Array]:
        counts = [(start, min(step, self.rows - start)) for start in range(0, self.rows, step)]
        if not self._by_column:
            for _, count in counts:
                yield self._array(self._stream.read(count * self.row_bytes), (count, *self._row_shape))
            return
        # In Fortran order a run of rows is scattered over the file, and a zip member cannot seek cheaply.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(self._stream, copy)
            size = self._dtype.itemsize
            for start, count in counts:
                strips = []
                for column in range(self.row_bytes // size):
                    copy.seek((column * self.rows + start) * size)
                    strips.append(copy.read(count * size))
                yield self._array(b"".join(strips), (*self._row_shape[::-1], count)).T

    def _array(self, data: bytes, shape: tuple[int, ...]) -> Array:
        if len(data) != math.prod(shape) * self._dtype.itemsize:
            raise ValueError(f"it ends before the {self.rows} rows that its header declares")
        return np.frombuffer(data, self._dtype).reshape(shape)


def _in_ascii(stream: IO[bytes]) -> IO[bytes]:
    """A header of version 3, which is UTF-8, as one of version 2. NumPy has no public reader for it."""
    text = stream.read(min(int.from_bytes(stream.read(4), "little"), 1 << 16)).decode()
    escaped = text.encode("ascii", "backslashreplace")
    return io.BytesIO(len(escaped).to_bytes(4, "little") + escaped)


@contextmanager
def _arrays(file: File) -> Iterator[list[_StoredArray]]:
    with ExitStack() as stack:
        raw = stack.enter_context(file.open())
        if file.format.name == "npy":
            yield [_StoredArray(ARRAY_COLUMN, raw, file.size)]
            return
        try:
            archive = stack.enter_context(zipfile.ZipFile(raw))
            members = ((m, stack.enter_context(archive.open(m))) for m in archive.infolist())
            yield [_StoredArray(m.filename.removesuffix(".npy"), data, m.file_size) for m, data in members]
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise ValueError(error) from None


class NumpyReader:
    def __init__(self, part: Part) -> None:
        self._file = part.file
        with _arrays(part.file) as arrays:
            self.schema = pa.schema((name, c.type) for array in arrays for name, c in array.columns.items())

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        file = self._file
        with _arrays(file) as arrays:
            arrays = [array for array in arrays if not array.columns.keys().isdisjoint(names)]
            if len({array.rows for array in arrays}) > 1:
                lengths = ", ".join(f"{array.rows} in {array.name!r}" for array in arrays)
                raise InvalidInput(
                    f"{file.name}: expected the same number of rows in every array, got {lengths}. "
                    "Choose among them with ",
                    Option("inputs"),
                    ", ",
                    Option("label"),
                    " and, for `predict`, ",
                    Option("keep"),
                )
            if unread := sum(array.unread for array in arrays):
                raise InvalidInput(
                    f"{file.name} has {unread:,} bytes after the rows that its header declares, as when "
                    "np.save is called twice on one open file. Save all the rows as one array"
                )
            step, read = rows_per_batch(sum(array.row_bytes for array in arrays)), 0
            for runs in zip(*(array.runs(step) for array in arrays), strict=True):
                columns = {}
                for array, run in zip(arrays, runs, strict=True):
                    columns.update(array_columns(array.name, run))
                first, read = read + 1, read + len(runs[0])
                rows = pa.record_batch(columns).select(names)
                yield Batch(rows, file.name, first, done=read / arrays[0].rows)

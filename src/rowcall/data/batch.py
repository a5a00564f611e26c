"""Consecutive rows, with their file and row numbers for messages."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowcall.data.columns.arrow_types import is_bytes, is_text, without_views
from rowcall.tensors import Array

BATCH_BYTES = 4 << 20
# Rows are limited too, because a small input may have a large output.
MAX_ROWS = 65_536
_SHORT = 16  # bytes. A dictionary of strings no longer than this counts as its codes alone.


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one source. `Batch(record_batch)` wraps Arrow data from anywhere else."""

    columns: pa.RecordBatch
    source: str = "the data"
    #: The number of the first row, or of each row. They count from 1, in a text file as an editor would.
    numbers: int | Array = 1
    #: Rows that could not be read, by position. Their columns hold what could be, or null.
    problems: Mapping[int, str] = field(default_factory=dict)
    #: The fraction of the source that has been read once this batch has.
    done: float = 1.0
    #: The name of its data set, where several are mixed.
    dataset: str | None = None
    #: Where each row is a whole file: their names, by row number.
    files: Mapping[int, str] | None = None
    #: The numbers of the rows without any value. They keep their places, and are never bad rows.
    blank: frozenset[int] = frozenset()
    #: Columns that these rows have, and that the data set's first file or first rows do not.
    left_out: tuple[str, ...] = ()

    def __len__(self) -> int:
        return int(self.columns.num_rows)

    def number(self, row: int) -> int:
        """The number in its source of the row at this position."""
        return self.numbers + int(row) if isinstance(self.numbers, int) else int(self.numbers[row])

    def numbers_of(self, rows: Array) -> Array:
        return rows + self.numbers if isinstance(self.numbers, int) else self.numbers[rows]

    def where(self, row: int) -> str:
        return self.files[self.number(row)] if self.files else f"{self.source}, row {self.number(row)}"

    def slice(self, start: int, stop: int) -> "Batch":
        return replace(
            self,
            columns=self.columns[start:stop],
            numbers=self.numbers + start if isinstance(self.numbers, int) else self.numbers[start:stop],
            problems={row - start: text for row, text in self.problems.items() if start <= row < stop},
        )

    def without_blank_rows(self) -> "Batch":
        numbers = self.numbers_of(np.arange(len(self)))
        kept = np.flatnonzero(~np.isin(numbers, list(self.blank)))
        problems = {int(kept.searchsorted(row)): text for row, text in self.problems.items()}
        return replace(self, columns=self.columns.take(kept), numbers=numbers[kept], problems=problems)

    def split(self, since: float) -> Iterator["Batch"]:
        """The same rows in batches of bounded size. `since` is the fraction done before them."""
        rows = len(self)
        # Readers aim at BATCH_BYTES and miss by a little, which is not worth a second, tiny batch.
        pieces = max(_decoded_bytes(self.columns) // BATCH_BYTES, -(-rows // MAX_ROWS), 1)
        step = max(-(-rows // pieces), 1)
        return (self.piece(start, start + step, since) for start in range(0, rows, step))

    def piece(self, start: int, stop: int, since: float) -> "Batch":
        """A slice with its own `done`. `since` is the fraction done before this whole batch."""
        stop = min(stop, len(self))
        return replace(self.slice(start, stop), done=self.done - (self.done - since) * (1 - stop / len(self)))


def size_of(values: pa.Array | pa.RecordBatch | pa.Table) -> int:
    try:
        return int(values.nbytes)
    except pa.ArrowTypeError:  # pyarrow 22 and older cannot measure views, which Polars gives for text
        return int(values.get_total_buffer_size())


def _decoded_bytes(columns: pa.RecordBatch) -> int:
    """The size with dictionaries decoded, which may exceed the 2 GiB that one string array can hold."""
    size = size_of(columns)
    for place, kind in enumerate(columns.schema.types):
        if pa.types.is_dictionary(kind) and (is_text(kind.value_type) or is_bytes(kind.value_type)):
            column = columns.column(place)
            lengths = pc.binary_length(without_views(column.dictionary))
            longest = pc.max(lengths).as_py() or 0
            if longest > _SHORT:
                size += pc.sum(lengths.take(column.indices)).as_py() or 0
            size -= size_of(column.dictionary)
    return size


def rows_per_batch(row_bytes: float) -> int:
    return max(1, min(int(BATCH_BYTES / max(row_bytes, 1)), MAX_ROWS))

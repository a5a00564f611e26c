"""Plain text with one row on each line."""

import codecs
import io
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain

import pyarrow as pa

from rowcall.data.batch import BATCH_BYTES, Batch
from rowcall.data.files import File
from rowcall.data.formats.csv_sniff import LONGEST_ROW
from rowcall.data.formats.parse_numbers import content_of, text_field
from rowcall.data.part import Part
from rowcall.errors import InvalidInput

_COLUMN = "text"


class LinesReader:
    def __init__(self, part: Part) -> None:
        self._file = part.file
        with closing(self._lines(part.file, 1 << 16)) as runs:
            sample = next((lines[:200] for lines, _ in runs if any(map(str.strip, lines))), [])
        # A line such as "None" or "5%" is text here, where in a table it hints at a column of numbers.
        field = text_field(_COLUMN, sample)
        is_numeric = content_of(field) in ("numbers", "lists")
        self.schema = pa.schema([field if is_numeric else pa.field(_COLUMN, pa.string())])

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        first = 1
        for lines, done in self._lines(self._file, BATCH_BYTES):
            blank = frozenset(number for number, line in enumerate(lines, first) if not line.strip())
            yield Batch(
                pa.record_batch([lines], schema=self.schema), self._file.name, first, done=done, blank=blank
            )
            first += len(lines)

    @staticmethod
    def _lines(file: File, size: int) -> Generator[tuple[list[str], float], None, None]:
        """Runs of whole lines without their ends, with the fraction of the file read."""
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")(), translate=True)
        rest = ""
        for chunk, done in chain(file.chunks(size), [(b"", 1.0)]):
            *lines, rest = (rest + decoder.decode(chunk, final=not chunk)).split("\n")
            if len(rest) > LONGEST_ROW:
                raise InvalidInput(f"{file.name}: expected lines of at most {LONGEST_ROW >> 20} MiB")
            yield [*lines, rest] if rest and not chunk else lines, done

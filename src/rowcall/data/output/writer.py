"""The output file of `predict`, which appears only when it is complete."""

import os
import posixpath
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
from pyarrow import fs

from rowcall.data.batch import BATCH_BYTES, Batch
from rowcall.data.files import File, check_utf8, locate, without_query
from rowcall.data.formats import COMPRESSIONS, Format, format_of, or_list, output_suffixes
from rowcall.data.output.nested import NestingWriter
from rowcall.data.output.results import OutputGroups, ResultTable, as_answered
from rowcall.data.output.to_text import without_formulas
from rowcall.errors import InvalidInput, ModelError, Option, RowcallError
from rowcall.file_modes import PRIVATE_FILE, keep_access
from rowcall.tensors import TensorSpec

# Rows are gathered to this size before they are written, which makes a row group of a useful size.
_GATHER_BYTES = 4 * BATCH_BYTES
_GATHER_BATCHES = 1024
_MOST_WAITING = 16


def output_format(path: str, name: str) -> tuple[Format, str | None]:
    """The format and the compression that `path` asks for, if they can be written."""
    format, codec = format_of(path)
    if format is None or format.writer is None or (codec and not format.is_text) or codec in ("xz", "zip"):
        raise InvalidInput(
            f"{name}: expected an output that ends in {output_suffixes()}; "
            f"{output_suffixes(text_only=True)} may add {or_list(list(COMPRESSIONS))}. A folder ends in /"
        )
    return format, codec


def names_a_folder(to: str | os.PathLike[str], resume: bool) -> bool:
    """It ends in a slash. A `Path` cannot, so a name with no format's suffix may also be a folder."""
    if (name := without_query(os.fspath(to))).endswith(("/", os.sep)):
        return True
    if name and format_of(name)[0] is None:
        return resume or os.path.isdir(os.path.expanduser(name))
    if resume:
        raise InvalidInput(
            Option("resume"),
            ": expected a folder of parts to write, as in ",
            Option("to", f"{name or 'out'}/"),
        )
    return False


class OutputWriter:
    """A context manager: leaving it normally puts the file in place, and an exception leaves no trace.

    `kept` is the schema of the columns that pass through, and `inputs` the files that must not be replaced.
    With `errors`, the file has a column for what was wrong with each bad row. `escaped` counts the cells
    that `escape_formulas` changed. With `is_part`, other files must get the same schema. A new file gets the
    readers of the file `access_of`.
    """

    def __init__(
        self,
        to: str | os.PathLike[str],
        kept: pa.Schema,
        outputs: Sequence[TensorSpec],
        *,
        inputs: Iterable[File],
        errors: bool = False,
        escape_formulas: bool = True,
        is_part: bool = False,
        access_of: str | None = None,
    ) -> None:
        self._name = os.fspath(to)
        self._filesystem, self._path = locate(self._name)
        self._format, self._codec = output_format(self._path, self._name)
        if isinstance(self._filesystem, fs.LocalFileSystem):
            self._path = check_utf8(os.path.realpath(self._path).replace(os.sep, "/"))
        self._check_destination(inputs)
        self._access_of = access_of
        folder, name = posixpath.split(self._path)
        # Hidden, so that what a killed job leaves behind is not taken for data.
        self._temporary = posixpath.join(folder, f".{name[:100]}.{secrets.token_hex(4)}.part")
        nests = not self._format.is_text and any(s.is_json and not s.column.is_arrow for s in outputs)
        self._nests_at_end = nests and not is_part
        self._new_results = partial(
            ResultTable, kept, errors=errors, flat=self._format.is_flat, nested=nests and is_part
        )
        self._outputs = outputs
        self._results: ResultTable | None = None
        #: The batches before the first answer, which shows whether the declared shapes are true.
        self._waiting: list[tuple[Batch, Mapping[int, str]]] = []
        self._escapes = escape_formulas and self._format.is_flat
        self._header: list[str] = []
        self.escaped = 0
        self._gathered: list[pa.Table] = []
        self._gathered_bytes = 0
        self._schema: pa.Schema | None = None
        self._encoder: Any = None
        self._open = ExitStack()

    def __enter__(self) -> Self:
        old = next(filter(os.path.exists, [self._path, self._access_of or ""]), "")
        replaces = old and isinstance(self._filesystem, fs.LocalFileSystem)
        try:
            if replaces:  # nobody may open the new file who could not open the old one
                Path(self._temporary).touch(PRIVATE_FILE)
            stream = self._filesystem.open_output_stream(self._temporary, compression=self._codec)
            if replaces:
                keep_access(old, self._temporary)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            raise InvalidInput(f"cannot write {self._name} in its folder: {reason}") from None
        self._stream = self._open.enter_context(stream)
        return self

    def write(self, batch: Batch, answers: OutputGroups, errors: Mapping[int, str] | None = None) -> None:
        """Add a batch's rows. `answers` holds each group's `rows` with its outputs, in any order."""
        if self._results is None and not answers and len(self._waiting) < _MOST_WAITING:
            self._waiting.append((batch, errors or {}))
            return
        self._gather(self._result_table(answers).rows(batch, answers, errors or {}))
        if self._gathered_bytes >= _GATHER_BYTES or len(self._gathered) >= _GATHER_BATCHES:
            self._flush()

    def _result_table(self, answers: OutputGroups = ()) -> ResultTable:
        if self._results is None:
            self._results = self._new_results([as_answered(spec, answers) for spec in self._outputs])
            for batch, errors in self._waiting:
                self._gather(self._results.rows(batch, [], errors))
            self._waiting = []
        return self._results

    def _gather(self, rows: pa.RecordBatch) -> None:
        self._gathered.append(pa.Table.from_batches([rows]))
        # A slice keeps all of its buffer alive, so that is what counts.
        self._gathered_bytes += rows.get_total_buffer_size()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self._flush()
                if self._nests_at_end:
                    self._encoder.finish()
                self._open.close()
                self._filesystem.move(self._temporary, self._path)
        except (OSError, pa.ArrowException) as error:
            raise RowcallError(f"cannot write {self._name}: {error}") from None
        finally:
            with suppress(OSError, pa.ArrowException):
                self._open.close()
            with suppress(OSError):
                self._filesystem.delete_file(self._temporary)

    def _check_destination(self, inputs: Iterable[File]) -> None:
        existing = self._filesystem.get_file_info(self._path).type
        if existing == fs.FileType.NotFound:
            return
        if existing != fs.FileType.File:
            raise InvalidInput(
                f"{self._name}: expected the name of a file to write, got a folder or a device"
            )
        local = isinstance(self._filesystem, fs.LocalFileSystem)
        for file in inputs:
            if file.filesystem.type_name == self._filesystem.type_name and (
                os.path.samefile(file.path, self._path) if local else file.path == self._path
            ):
                raise InvalidInput(
                    f"the output {self._name} would replace the input {file.name}: change ", Option("to")
                )

    def _flush(self) -> None:
        empty = pa.Table.from_batches(
            [], self._result_table().schema if self._schema is None else self._schema
        )
        try:
            table = pa.concat_tables([empty, *self._gathered], promote_options="default")
            if self._schema is not None and table.schema != self._schema:
                raise pa.ArrowInvalid("the first rows did not show its shape")
        except pa.ArrowException as error:
            raise ModelError(
                f"an output changed its type or rank while writing {self._name}: {error}"
            ) from None
        self._schema, self._gathered, self._gathered_bytes = table.schema, [], 0
        try:
            self._encode(table)
        except OSError as error:
            raise RowcallError(f"cannot write {self._name}: {error}") from None
        except pa.ArrowException as error:
            raise InvalidInput(
                f"cannot write {self._name}: {error}. Choose columns with ", Option("keep")
            ) from None

    def _encode(self, table: pa.Table) -> None:
        if self._escapes:
            columns = [self._escape(column.combine_chunks()) for column in table.columns]
            table = pa.table(columns, self._header or self._escape(pa.array(table.column_names)).to_pylist())
            self._header = table.column_names
        if self._encoder is None:
            assert self._format.writer
            make = partial(self._format.load(self._format.writer), self._stream, file_name=self._name)
            encoder = NestingWriter(make, table.schema) if self._nests_at_end else make(table.schema)
            self._encoder = self._open.enter_context(closing(encoder))
        if table.num_rows:
            self._encoder.write_table(table)

    def _escape(self, column: pa.Array) -> pa.Array:
        column, count = without_formulas(column)
        self.escaped += count
        return column

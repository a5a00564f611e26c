"""Data that a Python caller hands over: tables, lazy frames, data sets, queries and iterators.

Each kind is a row of `_KINDS`. Only what is in memory already is held whole.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from rowcall.data.batch import BATCH_BYTES, Batch, rows_per_batch, size_of
from rowcall.data.columns.names import name_list
from rowcall.data.formats.pandas_frames import table_of, with_index_marked
from rowcall.data.formats.parse_numbers import widen_field
from rowcall.data.part import check_distinct
from rowcall.errors import BadData, InvalidInput
from rowcall.models.registry import instance

NAME = "the data"
# An iterator has no schema. Its first rows, up to either limit, give the columns and their types.
_SAMPLE_ROWS, _SAMPLE_BYTES = 10_000, 4 * BATCH_BYTES
# Asked of a library that must be told a number of rows, however wide they are.
_CHUNK_ROWS = 4096
_SINGLE = {str, int, float, bool, type(None)}

Chunk: TypeAlias = pa.RecordBatch | pa.Table
Read = Callable[[list[str]], Iterable[Chunk]]


@dataclass(frozen=True)
class Stream:
    schema: pa.Schema
    #: Gives the rows in order, with at least these columns.
    read: Read
    #: The number of rows, where it costs nothing to know.
    rows: int | None = None
    #: Whether a second pass would give nothing, or run a query again.
    once: bool = False

    def batches(self, names: list[str]) -> Generator[Batch, None, None]:
        """Read on the caller's thread, as a database cursor may demand."""
        read, total = 0, self.rows or np.inf
        known = set(self.schema.names)
        for chunk in self.read(names):
            left_out = tuple(name for name in chunk.column_names if name not in known)
            for rows in _record_batches(chunk.select(names)):
                before, read = read, read + rows.num_rows
                batch = Batch(rows, NAME, before + 1, done=read / total, left_out=left_out)
                yield from batch.split(before / total)


def are_paths(data: object) -> bool:
    items = data if isinstance(data, list | tuple) else [data]
    return bool(items) and all(isinstance(item, str | os.PathLike) for item in items)


def are_records(data: object) -> bool:
    """Whether it is a list of dicts that are rows. A dict of arrays has no single value in it."""
    first = data[0] if isinstance(data, list | tuple) and data else None
    return isinstance(first, Mapping) and any(
        value is None or np.isscalar(value) or not isinstance(value, Iterable) for value in first.values()
    )


def stream_of(data: object) -> Stream:
    if isinstance(data, Stream):
        return data
    for recognises, open_stream in _KINDS:
        if recognises(data):
            stream = open_stream(data)
            check_distinct(stream.schema.names, NAME)
            return stream
    raise InvalidInput(
        "data: expected a path, a list of paths, a table, a data frame, a data set, an array, a dict of "
        f"arrays, or an iterator of batches or records, got {type(data).__name__}"
    )


def rereadable(data: object) -> object:
    """The data, for several passes. What can be read only once is copied to a temporary folder."""
    if are_paths(data):
        return data
    if not (stream := stream_of(data)).once:
        return stream
    folder, rows = tempfile.mkdtemp(prefix="rowcall-"), 0
    paths: list[str] = []

    def read(names: list[str]) -> Iterator[Chunk]:
        for path in paths:
            with pa.OSFile(path) as file:
                yield from pa.ipc.open_stream(file)

    weakref.finalize(read, shutil.rmtree, folder, ignore_errors=True)
    # A file for each batch, since those of an iterator may differ in their types.
    for batch in stream.batches(stream.schema.names):
        paths.append(os.path.join(folder, f"{len(paths)}.arrows"))
        with pa.ipc.new_stream(paths[-1], batch.columns.schema) as writer:
            writer.write_batch(batch.columns)
        rows += len(batch)
    return Stream(stream.schema, read, rows)


def first_rows(batches: Iterator[Batch]) -> list[Batch]:
    head, rows, size = [], 0, 0
    while rows < _SAMPLE_ROWS and size < _SAMPLE_BYTES and (batch := next(batches, None)) is not None:
        head.append(batch)
        rows, size = rows + len(batch), size + size_of(batch.columns)
    return head


def _record_batches(chunk: Chunk) -> Iterator[pa.RecordBatch]:
    return (rows for rows in (chunk.to_batches() if isinstance(chunk, pa.Table) else [chunk]) if len(rows))


def _in_memory(data: object) -> Stream:
    table = table_of(data)
    return Stream(with_index_marked(table.schema), lambda names: [table], table.num_rows)


def _lazy_frame(frame: Any) -> Stream:
    import polars

    def read(names: list[str]) -> Iterator[Chunk]:
        # By position, since Polars takes some names for patterns.
        chosen = frame.select(polars.nth([schema.get_field_index(name) for name in names]))
        return map(table_of, chosen.collect_batches(chunk_size=_CHUNK_ROWS))

    schema = table_of(polars.DataFrame(schema=frame.collect_schema())).schema
    return Stream(schema, read)


def _arrow_dataset(dataset: Any) -> Stream:
    from pyarrow.dataset import ParquetFragmentScanOptions

    def read(names: list[str]) -> Iterable[Chunk]:
        # With its defaults, the scanner holds several files whole.
        options: dict[str, Any] = {"batch_readahead": 0, "fragment_readahead": 0, "use_threads": False}
        if getattr(getattr(dataset, "format", None), "default_extname", "") == "parquet":
            options["fragment_scan_options"] = ParquetFragmentScanOptions(
                pre_buffer=False, use_buffered_stream=True, buffer_size=65536
            )
        batches: Iterable[Chunk] = dataset.to_batches(columns=names, batch_size=_CHUNK_ROWS, **options)
        return batches

    return Stream(with_index_marked(dataset.schema), read)


def _hub_dataset(dataset: Any) -> Stream:
    """Its own iterator applies `shuffle`, `select` and `filter`, which its Arrow table does not show."""
    if dataset.format["type"] == "custom":  # `with_transform` computes the rows, and a format replaces it
        return _iterator(dataset)
    tables = dataset.with_format("arrow", columns=dataset.format["columns"])
    schema = tables[:0].schema.remove_metadata()
    return Stream(schema, lambda names: tables.select_columns(names).iter(_CHUNK_ROWS), len(dataset))


def _hub_splits(splits: Any) -> Stream:
    raise InvalidInput(f"data: expected one split, got {name_list(list(map(str, splits)))}: choose one")


def _relation(relation: Any) -> Stream:
    """An open result blocks its connection, so none is left open between the plan and the rows."""

    def read(names: list[str]) -> Iterator[Chunk]:
        yield from _from_reader(pa.RecordBatchReader.from_stream(relation))

    # `limit` renames a column whose name is taken, and the rows do not.
    return Stream(pa.table(relation.limit(0)).rename_columns(relation.columns).schema, read, once=True)


def _arrow_stream(data: object) -> Stream:
    try:
        reader = data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)
    except pa.ArrowException as error:
        raise InvalidInput(f"data: {error}") from None
    return Stream(with_index_marked(reader.schema), lambda names: _from_reader(reader), once=True)


def _from_reader(reader: pa.RecordBatchReader) -> Iterator[Chunk]:
    with closing(reader):
        try:
            yield from reader
        except (pa.ArrowException, OSError) as error:
            raise BadData(f"{NAME} cannot be read: {error}") from None


def _iterator(items: Iterable[object]) -> Stream:
    """Records, or anything in memory. For a list, every row counts towards the types."""
    chunks, head = _chunks(iter(items)), list[pa.Table]()
    is_list = isinstance(items, list | tuple)
    fields: dict[str, pa.Field] = {}
    rows = size = 0
    for chunk in chunks:
        head.append(chunk)
        for field in with_index_marked(chunk.schema):
            known = fields.get(field.name)
            is_first = known is None or known.type == pa.null()
            fields[field.name] = field if is_first else widen_field(known, field.type)
        rows, size = rows + len(chunk), size + size_of(chunk)
        if not is_list and (rows >= _SAMPLE_ROWS or size >= _SAMPLE_BYTES):
            break

    def read(names: list[str]) -> Iterator[Chunk]:
        for chunk in head if is_list else chain((head.pop(0) for _ in range(len(head))), chunks):
            for name in set(names).difference(chunk.column_names):
                chunk = chunk.append_column(name, pa.nulls(len(chunk), fields[name].type))
            yield chunk

    return Stream(pa.schema(fields.values()), read, rows if is_list else None, once=not is_list)


def _chunks(items: Iterator[Any]) -> Iterator[pa.Table]:
    count = 64
    for item in items:
        if isinstance(item, Mapping):
            table = _table_of_records(list(map(_record, chain([item], islice(items, count - 1)))))
            # As Python objects, values take several times their size in Arrow.
            count = min(4 * count, rows_per_batch(8 * size_of(table) / max(len(table), 1)))
        elif _is_in_memory(item):
            table = table_of(_copied(item))
        else:
            raise InvalidInput(
                "data: expected each item to be a dict for one row, or a table, a data frame or an array for "
                f"several, got {type(item).__name__}"
            )
        check_distinct(table.column_names, NAME)
        yield table


def _record(item: object) -> dict[Any, Any]:
    if not isinstance(item, Mapping):
        raise InvalidInput(f"data: expected a dict for each row, as for the first, got {type(item).__name__}")
    return {key: value if type(value) in _SINGLE else _plain(value) for key, value in item.items()}


def _plain(value: Any) -> Any:
    """Arrow takes an array of one axis, but neither a matrix nor a tensor."""
    if isinstance(value, np.generic) or getattr(value, "ndim", None) is None:
        return value
    return _copied(value) if isinstance(value, np.ndarray) and value.ndim == 1 else value.tolist()


def _copied(value: Any) -> Any:
    """A generator may fill one array again and again, while its earlier rows still wait for the model."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _table_of_records(records: list[dict[Any, Any]]) -> pa.Table:
    if not (keys := dict.fromkeys(chain.from_iterable(records))):
        raise BadData(f"{NAME}: expected a value in each record, got empty dicts")
    return table_of({key: [record.get(key) for record in records] for key in keys})


def _any_of(module: str, *names: str) -> Callable[[object], object]:
    return lambda data: any(instance(module, name)(data) for name in names)


def _is_in_memory(data: object) -> object:
    return isinstance(data, np.ndarray | Mapping | pa.Table | pa.RecordBatch) or any(
        _any_of(module, "DataFrame", "Series")(data) for module in ("pandas", "polars")
    )


# The first row that recognises the data opens it.
_KINDS: list[tuple[Callable[[Any], object], Callable[[Any], Stream]]] = [
    (_any_of("datasets", "DatasetDict", "IterableDatasetDict"), _hub_splits),
    (_is_in_memory, _in_memory),
    (instance("polars", "LazyFrame"), _lazy_frame),
    (instance("pyarrow.dataset", "Dataset"), _arrow_dataset),
    (instance("pyarrow.dataset", "Scanner"), lambda scanner: _arrow_stream(scanner.to_reader())),
    (instance("datasets", "Dataset"), _hub_dataset),
    (instance("datasets", "IterableDataset"), lambda d: _iterator(d.with_format("arrow").iter(_CHUNK_ROWS))),
    (instance("duckdb", "DuckDBPyRelation"), _relation),
    (lambda data: hasattr(data, "__arrow_c_stream__"), _arrow_stream),
    (lambda data: isinstance(data, Iterable) and not isinstance(data, str | bytes), _iterator),
]

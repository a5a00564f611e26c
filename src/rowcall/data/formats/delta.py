"""Delta Lake tables. `deltalake` reads the log, and the files that it lists are read as Parquet."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import fs

from rowcall.data.batch import Batch
from rowcall.data.files import File, locate
from rowcall.data.formats import FORMATS
from rowcall.data.formats.parquet_arrow import ParquetReader
from rowcall.data.part import Part
from rowcall.errors import BadData, InvalidInput, needs_extra, without_passwords
from rowcall.tensors import listed

# The reader features that are applied here, or that concern only the log.
_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
}
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_EXPORT = "Export the table to Parquet, or read it with another library and pass the result in Python"


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaFile(File):
    """A data file, with what the log says about it."""

    #: The table's columns, and the same under the names that its files use.
    schema: pa.Schema
    stored: pa.Schema
    #: Its values in the columns by which the table is partitioned.
    constants: Mapping[str, object]
    #: A bit for each of its first rows, which is set if the row has been deleted.
    deleted: bytes


def table_files(filesystem: fs.FileSystem, path: str, location: str) -> list[File]:
    """The files of the latest version, oldest first."""
    with needs_extra("delta", "A Delta table"):
        import deltalake
        from deltalake.exceptions import DeltaError

    try:
        table = deltalake.DeltaTable(path if isinstance(filesystem, fs.LocalFileSystem) else location)
        mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
        unknown = sorted(set(table.protocol().reader_features or ()) - _FEATURES)
        if unknown or mode not in ("none", "name"):
            feature = f"the feature {listed(unknown)}" if unknown else f"column mapping by {mode}"
            raise InvalidInput(f"{location}: the Delta table uses {feature}, which is not applied. {_EXPORT}")
        logged = pa.struct(pa.schema(table.schema().to_arrow()))
        actions = pa.table(table.get_add_actions())
        actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
        wanted = {"path", "size_bytes", "partition", "deletion_vector"}.intersection(actions.column_names)
        entries = actions.select(list(wanted)).to_pylist()
        deleted = _deleted_rows(table) if any(entry.get("deletion_vector") for entry in entries) else {}
    except InvalidInput:
        raise
    except (DeltaError, pa.ArrowException, OSError, ValueError) as error:
        raise BadData(f"{location} cannot be read as a Delta table: {error}") from None
    if not entries:
        raise InvalidInput(f"{location}: the Delta table has no rows")
    schema, stored = (pa.schema(list(_named(logged, physical))) for physical in (False, mode == "name"))
    # Rows may be deleted with no change to their file, so a file is as new as the table's version.
    commit = filesystem.get_file_info(f"{path}/_delta_log/{table.version():020}.json")
    files: list[File] = []
    for entry in entries:
        uri = re.sub("^file:/(?!/)", "file:///", entry["path"])  # Spark writes one slash
        own, is_outside = unquote(uri), "://" in uri  # as in a shallow clone
        bits = deleted.get(own if is_outside else f"{unquote(table.table_uri).rstrip('/')}/{own}", b"")
        if int.from_bytes(bits).bit_count() != (entry.get("deletion_vector") or {}).get("cardinality", 0):
            raise BadData(f"{location}: the deleted rows of {own} cannot be told. {_EXPORT}")
        files.append(
            DeltaFile(
                *(locate(uri) if is_outside else (filesystem, f"{path}/{own}")),
                name=without_passwords(own if is_outside else f"{location.rstrip('/')}/{own}"),
                size=entry["size_bytes"],
                format=FORMATS["delta"],
                partition={},
                modified=commit.mtime_ns,
                schema=schema,
                stored=stored,
                constants=entry.get("partition") or {},
                deleted=bits,
            )
        )
    return files


def _deleted_rows(table: Any) -> dict[str, bytes]:
    deleted = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            deleted[unquote(uri)] = np.packbits(~kept.values.to_numpy(zero_copy_only=False)).tobytes()
    return deleted


def _named(kind: pa.DataType, physical: bool) -> pa.DataType:
    """The type without the log's metadata. With `physical`, its fields have the names that files use."""
    if pa.types.is_struct(kind):
        names = (f.metadata[_PHYSICAL_NAME].decode() if physical else f.name for f in kind)
        return pa.struct([(name, _named(f.type, physical)) for name, f in zip(names, kind, strict=True)])
    if pa.types.is_map(kind):
        return pa.map_(_named(kind.key_type, physical), _named(kind.item_type, physical))
    return pa.list_(_named(kind.value_type, physical)) if pa.types.is_list(kind) else kind


class DeltaReader:
    def __init__(self, part: Part) -> None:
        assert isinstance(part.file, DeltaFile)
        self._part, self._file, self.schema = part, part.file, part.file.schema

    def batches(self, names: Sequence[str]) -> Iterator[Batch]:
        file, parquet = self._file, ParquetReader(self._part)
        # Delta's names do not depend on letter case. A column that was added later is in no older file.
        present = {name.lower(): name for name in parquet.schema.names}
        stored = {name: file.stored.field(self.schema.get_field_index(name)) for name in names}
        own = {name: present.get(stored[name].name.lower()) for name in names if name not in file.constants}
        deleted = np.flatnonzero(np.unpackbits(np.frombuffer(file.deleted, np.uint8))) + 1
        for batch in parquet.batches([its for its in own.values() if its] or parquet.schema.names[:1]):
            columns = [
                batch.columns[its].cast(stored[name].type).view(self.schema.field(name).type)
                if (its := own.get(name))
                else pa.repeat(pa.scalar(file.constants.get(name), self.schema.field(name).type), len(batch))
                for name in names
            ]
            batch = replace(batch, columns=pa.record_batch(columns, list(names)))
            if len(deleted):
                numbers = batch.numbers_of(np.arange(len(batch)))
                kept = ~np.isin(numbers, deleted[slice(*deleted.searchsorted([numbers[0], numbers[-1] + 1]))])
                batch = replace(batch, columns=batch.columns.filter(kept), numbers=numbers[kept])
            yield batch

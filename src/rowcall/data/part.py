"""A piece of a data set that can be read independently."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from rowcall.data.batch import Batch
from rowcall.data.columns.names import ColumnNames, name_list
from rowcall.data.files import File
from rowcall.data.formats import PartReader
from rowcall.data.formats.csv_sniff import CsvDialect
from rowcall.data.path_column import PathColumn
from rowcall.errors import BadData, InvalidInput, Option


@dataclass(frozen=True)
class Part:
    """A file, or some row groups of a Parquet file. It can be pickled and read in another process."""

    file: File
    dialect: CsvDialect
    #: The data set's columns, whose names the batches take.
    columns: tuple[str, ...] = ()
    #: The columns that a file may lack, as a capture's files do when a new version has other outputs.
    optional: frozenset[str] = frozenset()
    row_groups: range | None = None
    #: A schemaless file's schema, kept because finding it takes a pass over the file.
    schema: pa.Schema | None = None
    paths: PathColumn | None = None
    #: False to resume a job of an earlier release, which skipped blank rows and counted its parts so.
    keeps_blank_rows: bool = True

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        """The part's rows. `done` is the fraction of the file."""
        if self.paths is None or self.paths.contents not in columns:
            return self._unchanged_batches(columns)
        batches = self._unchanged_batches(self.paths.stored(columns))
        return self.paths.read(
            batches, columns, self.file, from_start=not (self.row_groups and self.row_groups.start)
        )

    def _unchanged_batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        try:
            yield from self._stored_batches(columns)
        except BadData:
            self.file.check_unchanged()  # if the file changed, that is the error to report
            raise
        with self.file.naming_errors():
            self.file.check_unchanged()

    def _stored_batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        file = self.file
        with file.naming_errors():
            reader = self.open()
            if not (present := reader.schema.names):
                return
            own, left_out = self._match(present, columns)
            since = None
            # Read at least one column to get the row count, even if all come from folder names.
            for batch in reader.batches(list(own.values()) or present[:1]):
                file.check_unchanged()
                if batch.blank and not self.keeps_blank_rows:
                    batch = batch.without_blank_rows()
                rows = batch.columns.rename_columns(list(own)) if own else batch.columns
                for name in (name for name in columns if name not in own):
                    value = file.partition.get(name)
                    rows = rows.append_column(name, pa.repeat(value, len(batch)))
                yield from replace(batch, columns=rows.select(columns), left_out=left_out).split(
                    batch.done * (self.row_groups is not None) if since is None else since
                )
                since = batch.done

    def open(self) -> PartReader:
        with self.file.naming_errors():
            reader: PartReader = self.file.format.load(self.file.format.reader)(self)
        check_distinct(reader.schema.names, self.file.name)
        return reader

    def _match(self, present: list[str], columns: Sequence[str]) -> tuple[dict[str, str], tuple[str, ...]]:
        """This file's name for each of the data set's `columns` that it holds, and its extra columns."""
        # A column that matches one name exactly is never a loose match for another name.
        exact, known = set(present), set(self.columns)
        others = ColumnNames([name for name in present if name not in known])
        loose = others.match([name for name in self.columns if name not in exact])
        own = {name: loose.get(name, name) for name in columns if name in exact or name in loose}
        missing = [name for name in columns if name not in own and name not in self.file.partition]
        missing = [name for name in missing if name not in self.optional]
        # JSON leaves out a key that has no value, and may do so on every line of a file.
        if missing and not self.file.format.is_schemaless:
            raise InvalidInput(
                f"{self.file.name} lacks {name_list(missing)}, which the first file has; its columns are "
                f"{name_list(present)}. Leave the file out, or choose other columns with ",
                Option("inputs"),
                " and, for `predict`, ",
                Option("keep"),
            )
        first = ColumnNames(self.columns)
        names = [*present, *self.file.partition]
        return own, tuple(name for name in names if name not in known and first.find(name) is None)


def check_distinct(names: Sequence[str], source: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise BadData(f"{source}: more than one column is called {name_list(repeated)}; rename all but one")

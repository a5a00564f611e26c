"""Parquet's old INT96 timestamps, which hold more than any one of Arrow's units does.

Microseconds reach every year, and nanoseconds only 1677 to 2262. pyarrow checks neither when it converts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from rowcall.data.columns.arrow_types import leaves
from rowcall.tensors import Array

_LAST_MICROSECOND = (2**63 - 1) // 1000 - 1  # that nanoseconds reach


class Int96(NamedTuple):
    unit: str = "us"
    #: The columns with a date that the unit cannot hold.
    overflowing: frozenset[str] = frozenset()


def choose_unit(raw: pa.NativeFile, footer: pq.FileMetaData) -> Int96:
    """Microseconds, unless a value has finer digits. Finding that out takes a pass over these columns."""
    places = [i for i in range(footer.num_columns) if footer.schema.column(i).physical_type == "INT96"]
    # Spark has only microseconds, and writes most of these files.
    if not places or b"org.apache.spark.version" in (footer.metadata or {}):
        return Int96()
    files = [pq.ParquetFile(raw, metadata=footer, coerce_int96_timestamp_unit=u) for u in ("us", "ns")]
    names = list(dict.fromkeys(files[0].reader.column_paths[i][0] for i in places))
    fine, far = False, set()
    for coarse, exact in zip(*(file.iter_batches(columns=names) for file in files), strict=True):
        for name in names:
            for micros, nanos in _ticks(coarse[name], exact[name]):
                fine |= bool((micros * 1000 != nanos).any())  # both sides overflow alike
                if (abs(micros) > _LAST_MICROSECOND).any():
                    far.add(name)
    return Int96("ns", frozenset(far)) if fine else Int96()


def _ticks(coarse: pa.Array, exact: pa.Array) -> Iterator[list[Array]]:
    for (_, micros), (_, nanos) in zip(leaves((), coarse), leaves((), exact), strict=True):
        if micros.type != nanos.type:
            yield [column.drop_null().cast(pa.int64()).to_numpy() for column in (micros, nanos)]

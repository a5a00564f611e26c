"""A CSV request. Its header and its rows without values follow the rules for a job's files."""

from contextlib import suppress
from typing import Any

from rowcall.errors import InvalidInput
from rowcall.tensors.methods import Signatures
from rowcall.wire.codec import Body
from rowcall.wire.records.mlflow import MlflowCodec, from_frame

_SAMPLE_BYTES = 1 << 14


class CsvCodec(MlflowCodec):
    def _records(self, body: Body, signatures: Signatures) -> tuple[str, list[Any]]:
        import pyarrow as pa
        from pyarrow import csv

        text = bytes(body).lstrip(b"\r\n")
        text += b"" if text.endswith((b"\r", b"\n")) else b"\n"
        self.check_count(text.count(b",") + text.count(b"\n"))
        # An empty line is a missing value if there is one column, and otherwise no row.
        one_column = b"," not in text.partition(b"\n")[0]
        strings = [spec.name for each in signatures.values() for spec in each.inputs if spec.is_string]
        try:
            table = csv.read_csv(
                pa.BufferReader(text),
                csv.ReadOptions(use_threads=False, block_size=min(len(text) + 1, 2**31 - 1)),
                csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=not one_column),
                csv.ConvertOptions(column_types=dict.fromkeys(strings, pa.string())),
            )
            columns = [
                column.to_pylist() if name in strings else list(map(_number, column.to_pylist()))
                for name, column in zip(table.column_names, table.columns, strict=True)
            ]
        except (pa.ArrowException, UnicodeDecodeError) as error:
            raise InvalidInput(f"expected UTF-8 CSV with a header: {error}") from None
        if {spec.name for each in signatures.values() for spec in each.inputs}.isdisjoint(table.column_names):
            _check_header(table.column_names, text)
        return from_frame(table.column_names, list(zip(*columns, strict=True)), signatures)


def _check_header(names: list[str], text: bytes) -> None:
    from rowcall.data.formats.csv_sniff import is_data, split_rows

    below = split_rows(text[:_SAMPLE_BYTES].decode(errors="replace"), ",", quotes=True)[1:9]
    if is_data([names, *below], 0):
        raise InvalidInput("expected column names in the first line of the CSV body, got data: add a header")


def _number(value: object) -> object:
    """One bad cell makes its whole column text. Turning the others back lets the error name that cell."""
    with suppress(ValueError):
        return (float(value) if value else None) if type(value) is str else value
    return value

"""A CSV request, which the reader of a job's files reads by the same rules."""

import codecs
import re
from contextlib import suppress
from typing import Any

from rowcall.errors import InvalidInput
from rowcall.tensors import TensorSpec
from rowcall.tensors.json_values import object_array, parsed
from rowcall.tensors.spec import names_for
from rowcall.wire.codec import Body, ModelInfo
from rowcall.wire.records.mlflow import MlflowCodec, from_frame

_SAMPLE_BYTES = 1 << 14
# A reader's hint at a job's options, which a request does not have.
_HINT = re.compile(r"(\. Give|, or give) \w+=.*| \(\w+=\)")


class CsvCodec(MlflowCodec):
    def _records(self, body: Body, model: ModelInfo) -> tuple[str, list[Any], str]:
        import pyarrow as pa  # all of these are slow to import
        from pyarrow import fs

        from rowcall.data.files import File
        from rowcall.data.formats import FORMATS
        from rowcall.data.formats.csv import CsvReader
        from rowcall.data.formats.csv_sniff import CsvDialect, is_data, split_rows
        from rowcall.data.part import Part

        text = bytes(body).removeprefix(codecs.BOM_UTF8).lstrip(b"\r\n")
        self.check_count(text.count(b",") + text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n"))
        if text and b"\n" not in text and b"\r" not in text:
            raise InvalidInput("expected a header and rows, got one line. With curl, use --data-binary")
        file = File(fs.LocalFileSystem(), "", "the body", len(text), FORMATS["csv"], {}, contents=text)
        rows: list[Any] = []
        inputs = [spec for each in reversed([*model.choices.values()]) for spec in each.inputs]
        try:
            reader = CsvReader(Part(file, CsvDialect(delimiter=",", header_row=1)))
            if not (names := reader.schema.names):
                raise InvalidInput("expected CSV with a header, got an empty body")
            specs = dict(zip(names_for(inputs, names), inputs, strict=True))
            head = split_rows(text[:_SAMPLE_BYTES].decode(errors="replace"), ",", quotes=True)
            if specs.keys().isdisjoint(names) and is_data(head[:9], 0):
                raise InvalidInput("expected column names in the first line, got data: add a header")
            for batch in reader.batches(names):
                for row, problem in sorted(batch.problems.items()):
                    raise InvalidInput(f"record {len(rows) + row}: {problem}")
                columns = [
                    column.to_pylist()
                    if field.name in model.keep and field.name not in specs
                    else _values(column, field, specs.get(field.name))
                    for field, column in zip(reader.schema, batch.columns.columns, strict=True)
                ]
                rows += zip(*columns, strict=True)
        except InvalidInput as error:
            raise InvalidInput(_HINT.sub("", str(error))) from None
        except (pa.ArrowException, UnicodeError):
            raise InvalidInput("expected CSV in UTF-8") from None
        return *from_frame(names, rows, model), ""


def _values(column: Any, field: Any, spec: TensorSpec | None) -> list[Any]:
    """A column that has no input's name may be part of a matrix."""
    from rowcall.data.columns.missing import fill_missing
    from rowcall.data.formats.parse_numbers import is_missing, mark_of, parse_cell, parse_column

    def number(cell: str | None) -> object:
        with suppress(InvalidInput):  # a bad cell stays text, and the signature's check names it
            return None if cell is None or is_missing(cell) else parse_cell(cell, mark)
        return cell

    if spec and spec.is_json:
        return [
            cell and parsed(object_array([cell]), f"column {field.name!r}")[0] for cell in column.tolist()
        ]
    mark = mark_of(field)
    column = fill_missing(column, field, spec) if spec and spec.is_string else column
    values = column if spec and spec.is_string else parse_column(column, mark)
    return list(map(number, column.to_pylist()) if values is None else values.to_pylist())

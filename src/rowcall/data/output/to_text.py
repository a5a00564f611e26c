"""Arrow columns as text, for CSV and JSON Lines."""

import base64
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowcall.data.columns.arrow_types import decoded, is_bytes, is_list, is_number, is_text

# A spreadsheet computes a cell that starts like this, quoted or not, unless it is only a signed number.
_FORMULA = r"^(\s*[-=+@]|[\t\r])"
_SIGNED = r"^\s*[-+]([0-9.,]*([eE][-+]?[0-9]+)?|[iI]nf(inity)?)\s*$"


class JsonText(pa.ExtensionType):  # type: ignore[misc]
    """An output of the type `json`, as text. `sample` is the spec's."""

    def __init__(self, sample: bytes) -> None:
        self.sample = sample
        super().__init__(pa.string(), "rowcall.json")

    def __arrow_ext_serialize__(self) -> bytes:
        return self.sample

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "JsonText":
        return cls(serialized)


def as_text(column: pa.Array) -> pa.Array:
    """Lists and structs as JSON, bytes as base64, durations as ISO 8601, the rest as Arrow prints it."""
    if column.type == pa.uuid():
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if _is_of_pandas(column.type):
        return pa.array(column.to_pandas().astype(object).map(str, na_action="ignore"), pa.string())
    if isinstance(column.type, pa.BaseExtensionType):
        return as_text(column.storage)
    if pa.types.is_dictionary(column.type):
        return as_text(decoded(column))
    if is_list(column.type) or pa.types.is_struct(column.type) or pa.types.is_map(column.type):
        return pc.if_else(column.is_valid(), as_json(column), None)
    if is_bytes(column.type) or pa.types.is_fixed_size_binary(column.type):
        return pa.array([None if v is None else base64.b64encode(v) for v in column.to_pylist()], pa.string())
    if pa.types.is_duration(column.type):  # which Arrow prints without its unit
        per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[column.type.unit]
        counts = column.cast(pa.int64()).to_pylist()
        spans = [None if n is None else f"{'-' * (n < 0)}PT{Decimal(abs(n)) / per_second:f}S" for n in counts]
        return pa.array(spans, pa.string())
    text = column.cast(pa.string())
    # For a year past 32767, Arrow writes a remark in place of the date.
    if pa.types.is_temporal(column.type) and pc.any(pc.starts_with(text, "<")).as_py():
        raise pa.ArrowInvalid(f"a value of type {column.type} is too far off to be written as text")
    return text


def _is_of_pandas(kind: pa.DataType) -> bool:
    """A period or an interval, which reads best as pandas shows it: the month 2020-01 is stored as 600."""
    return getattr(kind, "extension_name", "") in ("pandas.period", "pandas.interval")


def as_json(column: pa.Array) -> pa.Array:
    """Each value as JSON text. A float keeps its shortest spelling, which it would lose as a Python float."""
    kind = column.type
    if isinstance(kind, JsonText):
        return column.storage.fill_null("null")
    if isinstance(kind, pa.BaseExtensionType) and kind != pa.uuid() and not _is_of_pandas(kind):
        return as_json(column.storage)
    if pa.types.is_dictionary(kind):
        return as_json(decoded(column))
    if pa.types.is_map(kind):
        return as_json(column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if is_list(kind):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        offsets = pa.array(np.concatenate([[0], lengths.cumsum()]), pa.int32())
        items = pc.binary_join(pa.ListArray.from_arrays(offsets, as_json(column.flatten())), ",")
        text = pc.binary_join_element_wise("[", items, "]", "")
    elif pa.types.is_struct(kind):
        parts = ["{", pa.repeat("", len(column))]
        for index, (field, child) in enumerate(zip(kind, column.flatten(), strict=True)):
            parts += ["," * (index > 0) + json.dumps(field.name, ensure_ascii=False) + ":", as_json(child)]
        text = pc.binary_join_element_wise(*parts, "}", "")
    elif is_number(kind):
        text = column.cast(pa.string())
        if pa.types.is_floating(kind) and not pc.all(pc.is_finite(column.cast(pa.float64()))).as_py():
            # JSON has no spelling for these. Python's is the usual one, and null would mean a failed row.
            text = pc.replace_substring(pc.replace_substring(text, "nan", "NaN"), "inf", "Infinity")
    else:
        text = pa.array(
            map(json.encoder.encode_basestring, as_text(column).fill_null("").to_pylist()), "string"
        )
    return pc.if_else(column.is_valid(), text, "null")


def as_cells(column: pa.Array) -> pa.Array:
    """A column for a CSV file."""
    return column if is_number(column.type) else as_text(column)


def without_formulas(column: pa.Array) -> tuple[pa.Array, int]:
    """`as_cells`, with an apostrophe before any text that a spreadsheet would run, and how many got one."""
    text, kind = as_cells(column), getattr(column.type, "storage_type", column.type)
    if not (is_text(kind) or is_bytes(kind) or pa.types.is_fixed_size_binary(kind)):
        return text, 0
    risky = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _SIGNED))
    return pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text), risky.true_count

"""Missing values and categories, for a model that says what it was trained on."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from rowcall.data.columns.arrow_types import decoded, is_list, is_number, is_text
from rowcall.data.columns.to_numpy import with_nan
from rowcall.data.formats.parse_numbers import is_untyped, mark_of, parse_column
from rowcall.tensors import TensorSpec
from rowcall.tensors.column import MISSING_NUMBER_WORDS, MISSING_WORDS, Column
from rowcall.tensors.times import arrow_times_as_text


def taking_nan(spec: TensorSpec) -> TensorSpec:
    """A float input that takes NaN for a missing value. Any other input as it is."""
    if spec.dtype.kind != "f" or spec.column.takes_missing:
        return spec
    return spec.with_column(replace(spec.column, takes_missing=True))


def fill_missing(column: pa.Array, field: pa.Field, spec: TensorSpec) -> pa.Array:
    """The column with NaN, or a null among strings, for each missing value that the input takes."""
    hints = spec.column
    if hints.time:
        column = arrow_times_as_text(decoded(column))
    if not hints.takes_missing and not hints.known_strings:
        return column
    column = decoded(column)
    if is_list(column.type):
        if not (values := column.flatten()).null_count:
            return column
        ends = pc.cumulative_sum(pc.list_value_length(column).fill_null(0).cast(pa.int64()))
        offsets = pa.concat_arrays([pa.array([0]), ends])
        return pa.LargeListArray.from_arrays(
            offsets, fill_missing(values, field, spec), mask=column.is_null()
        )
    return _strings(column, is_untyped(field), hints) if spec.is_string else _numbers(column, field)


def _numbers(column: pa.Array, field: pa.Field) -> pa.Array:
    if is_text(column.type):
        text = column.cast(pa.string())
        # Most columns mark a missing value by an empty cell alone, and need no search for words.
        if (column := parse_column(text, mark_of(field))) is None:
            text = text.fill_null("")
            words = pc.utf8_lower(pc.utf8_trim_whitespace(text))
            return pc.if_else(_among(words, MISSING_NUMBER_WORDS), "nan", text)
    kind = column.type
    if not column.null_count or not (is_number(kind) or kind == pa.null()):
        return column
    if pa.types.is_decimal(kind) or (pa.types.is_integer(kind) and _has_huge_integer(column)):
        # As text, an integer that a float would round is still a bad row of its own.
        return column.cast(pa.string()).fill_null("nan")
    if kind in (pa.bool_(), pa.null()):
        return column.cast(pa.float64()).fill_null(float("nan"))
    return pa.Array.from_buffers(pa.float64(), len(column), [None, pa.py_buffer(with_nan(column))])


def _has_huge_integer(column: pa.Array) -> bool:
    return any(abs(extreme or 0) >= 2**53 for extreme in pc.min_max(column).as_py().values())


def _strings(column: pa.Array, untyped: bool, hints: Column) -> pa.Array:
    if not (is_text(column.type) or pa.types.is_integer(column.type) or column.type == pa.null()):
        return column
    column = column.cast(pa.large_string())
    if not untyped:
        return column
    if hints.time:
        column = pc.replace_substring_regex(pc.utf8_trim_whitespace(column), "^NaT$", "")
    if "" in hints.known_strings:  # pandas writes it as an empty cell
        column = column.fill_null("")
    # A known category is never changed, even "NA". An encoder may silently ignore an unknown one, so
    # " male", with a space after the delimiter, is trimmed to "male".
    known, trimmed = _among(column, hints.known_strings), pc.utf8_trim_whitespace(column)
    column = pc.if_else(pc.and_not(_among(trimmed, hints.known_strings), known), trimmed, column)
    if hints.takes_missing:
        missing = pc.and_not(_among(trimmed, MISSING_WORDS - hints.known_strings), known)
        column = pc.if_else(missing, pa.scalar(None, column.type), column)
    return column


def _among(text: pa.Array, values: set[str] | frozenset[str]) -> pa.Array:
    return pc.is_in(text, pa.array(list(values), text.type))

"""Arrow's types, and NumPy arrays and other objects in memory as Arrow columns."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowcall.tensors import Array
from rowcall.tensors.casting import is_missing
from rowcall.tensors.categorical import Categorical

#: The name of the one column of a bare array or an .npy file.
ARRAY_COLUMN = "data"

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
_TEXTS = {pa.string().id, pa.large_string().id, pa.string_view().id}
# A value is of the first sort that fits, since a bool is also a number, and a datetime a date.
_SORTS = (bool, np.bool_), Number, datetime, date, time, timedelta, str, bytes


def values_type(kind: pa.DataType) -> pa.DataType:
    """The type without dictionary encoding."""
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def is_text(kind: pa.DataType) -> bool:
    return kind.id in _TEXTS


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_number(kind: pa.DataType) -> bool:
    is_fraction = pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    return bool(is_fraction or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def element(kind: pa.DataType) -> tuple[pa.DataType, tuple[int | None, ...]]:
    """The type of a column's innermost values, and the shape of one row as far as the type tells it."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return kind.value_type, tuple(kind.shape[i] for i in kind.permutation or range(len(kind.shape)))
    if isinstance(kind, pa.BaseExtensionType):
        return element(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return element(kind.value_type)
    if is_list(kind):
        inner, shape = element(kind.value_type)
        return inner, (getattr(kind, "list_size", None), *shape)
    return kind, ()


def leaves(path: tuple[str, ...], column: pa.Array) -> Iterator[tuple[tuple[str, ...], pa.Array]]:
    """The innermost values of a nested column, each with the names of the fields that lead to it."""
    kind = column.type
    if pa.types.is_map(kind):
        yield from leaves(path, column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    elif is_list(kind):
        yield from leaves(path, pc.list_flatten(column))
    elif pa.types.is_struct(kind):
        for field, child in zip(kind, column.flatten(), strict=True):
            yield from leaves((*path, field.name), child)
    else:
        yield path, column


def _type_without_views(kind: pa.DataType) -> pa.DataType:
    """Arrow cannot take rows from views, which is how Polars hands text over."""
    if kind in (pa.string_view(), pa.binary_view()):
        return pa.large_string() if is_text(kind) else pa.large_binary()
    if is_list(kind) and (inner := _type_without_views(kind.value_type)) != kind.value_type:
        return pa.large_list(inner)
    return kind


def without_views(column: pa.Array) -> pa.Array:
    return column if (kind := _type_without_views(column.type)) == column.type else column.cast(kind)


def decoded(column: pa.Array) -> pa.Array:
    """A dictionary's values, row by row. Any other column as it is."""
    if not pa.types.is_dictionary(column.type):
        return column
    return without_views(column.dictionary).take(column.indices)


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """A type that holds the values of both: text, if no other does."""
    if one == other:
        return one
    inner = element(one)[0], element(other)[0]
    if any(map(pa.types.is_decimal, inner)) and any(map(pa.types.is_floating, inner)):
        return pa.string()  # Arrow would choose the float, and round the decimals
    try:
        kinds = (element(kind)[0] if pa.types.is_dictionary(kind) else kind for kind in (one, other))
        schemas = [pa.schema([("column", kind)]) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()


def check_fits(kind: pa.DataType, target: pa.DataType) -> None:
    """Refuse the casts that Arrow makes without a word, such as "007" to 7 or a struct to fewer fields."""
    # From floats to integers it checks each value. pandas makes floats of a chunk that has a missing one.
    checked = pa.types.is_integer(target) and pa.types.is_floating(kind)
    if not (checked or is_text(target) or common_type(target, kind) == target):
        raise pa.ArrowInvalid("the first rows did not show that type")


def from_numpy(array: Array) -> pa.Array:
    """Rows along axis 0 as a column, of nested lists if they have more axes. Numbers are not copied."""
    if isinstance(array, Categorical):
        return from_numpy(array.dictionary).take(array.codes)
    flat = array.reshape(-1)
    if flat.dtype.kind in "UST":
        # Arrow's own conversion of these types cuts a string at its first zero byte.
        column = pa.array(flat.tolist(), pa.binary() if flat.dtype.kind == "S" else pa.string())
    else:
        column = pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))
    for axis in range(array.ndim - 1, 0, -1):
        kind = pa.list_(column.type, array.shape[axis])
        column = pa.Array.from_buffers(kind, math.prod(array.shape[:axis]), [None], children=[column])
    return column


def array_columns(name: str, array: Array) -> dict[str, pa.Array]:
    """A structured array's fields as columns, and any other array as one."""
    if array.dtype.names:
        return {field: from_numpy(array[field]) for field in array.dtype.names}
    return {name: from_numpy(array)}


def column_of_values(values: Sequence[Any], kind: pa.DataType | None) -> pa.Array:
    """Python's values as a column. If they have no one type, or not `kind`, it is their JSON text."""
    if not arrow_would_change(values):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.array(values, kind)
    return pa.array([None if value is None else value_as_text(value) for value in values], pa.string())


def with_nulls(values: Sequence[Any]) -> list[Any]:
    """None in the place of NaN, and of pandas' NA and NaT."""
    return [None if is_missing(value) or _is_nat(value) else value for value in values]


def _is_nat(value: Any) -> bool:
    return type(value).__name__ in ("NaTType", "datetime64", "timedelta64") and bool(value != value)


def arrow_would_change(values: Sequence[Any], from_pandas: bool = False) -> bool:
    """Arrow makes values fit the type of others without a word: true becomes 1.0, and noon only its date.

    `from_pandas` is Arrow's option, with which NaN is a null at any depth.
    """
    types = set(map(type, values))
    if from_pandas and len(types) > 1:
        types = set(map(type, values := with_nulls(values)))
    sorts = {next((sort for sort in _SORTS if issubclass(each, sort)), None) for each in types} - {None}
    if len(sorts) > 1:
        return True
    if datetime in sorts:
        moments = [value for value in values if isinstance(value, datetime)]
        has_nanoseconds = any(getattr(moment, "nanosecond", 0) for moment in moments)  # as in pandas
        return has_nanoseconds or len({moment.tzinfo is None for moment in moments}) > 1
    if sorts & {time, timedelta}:
        return any(getattr(value, "tzinfo", None) or getattr(value, "nanoseconds", 0) for value in values)
    if dict in types:
        fields = defaultdict(list)
        for key, item in chain.from_iterable(value.items() for value in values if type(value) is dict):
            fields[key].append(item)
        return any(arrow_would_change(items, from_pandas) for items in fields.values())
    if types & {list, tuple}:
        items = list(chain.from_iterable(value for value in values if type(value) in (list, tuple)))
        return arrow_would_change(items, from_pandas)
    return False


def value_as_text(value: object) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bool | int | float | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)

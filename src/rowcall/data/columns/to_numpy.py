"""Arrow columns as NumPy arrays, with the rows that cannot be converted set aside."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowcall.data.batch import MAX_ROWS
from rowcall.data.columns.arrow_types import (
    decoded,
    element,
    is_bytes,
    is_list,
    is_number,
    is_text,
    without_views,
)
from rowcall.data.formats.parse_numbers import Mark, parse_cell, parse_column
from rowcall.errors import InvalidInput
from rowcall.tensors import Array, cast

DType = np.dtype[Any]
Shape = tuple[int, ...]

_MOST_AXES = 32
_POSITIONS = np.arange(MAX_ROWS)
_POSITIONS.flags.writeable = False


def positions(count: int) -> Array:
    """`np.arange(count)`, read-only. Every column of every batch needs it, so it is made once."""
    return _POSITIONS[:count] if count <= len(_POSITIONS) else np.arange(count)


def dense(column: pa.Array, dtype: DType, mark: Mark, takes_none: bool = False) -> Array:
    """The whole column as one array of `dtype`, sharing its memory if it can. Raises if any row is bad.

    With `takes_none`, a missing string is None and not a fault.
    """
    kind, rows = column.type, len(column)
    if dtype.kind == "U" and is_text(kind) and (takes_none or not column.null_count):
        return objects_of(column)
    if column.null_count:
        raise InvalidInput("expected a value, got none")
    if isinstance(kind, pa.FixedShapeTensorType):
        stored = dense(column.storage, dtype, mark).reshape(rows, *kind.shape)
        return stored.transpose(0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape))))
    if isinstance(kind, pa.Bool8Type):  # any byte but zero is true
        return dense(column.storage.cast(pa.bool_()), dtype, mark)
    if isinstance(kind, pa.BaseExtensionType):
        return dense(column.storage, dtype, mark)
    if pa.types.is_dictionary(kind):
        return dense(decoded(column), dtype, mark, takes_none)
    if is_list(kind):
        shortest, longest = pc.min_max(pc.list_value_length(column)).as_py().values()
        if shortest != longest:
            raise InvalidInput(f"expected lists of one length, got {shortest} to {longest} values")
        # Unlike `values`, `flatten` respects a slice, and it copies nothing when no row is null.
        values = dense(column.flatten(), dtype, mark, takes_none)
        if values.ndim > _MOST_AXES:
            raise InvalidInput(f"expected lists nested at most {_MOST_AXES} deep, got deeper")
        return values.reshape(rows, longest or 0, *values.shape[1:])
    if not rows:
        return np.empty(0, object if dtype.kind in "US" else dtype)
    if dtype.kind in "US":
        # A code such as 7 is the same whether a CSV file holds it as text or a Parquet file as an integer.
        return _cast(objects_of(column.cast(pa.string()) if pa.types.is_integer(kind) else column), dtype)
    if is_text(kind) or pa.types.is_decimal(kind):
        text = column.cast(pa.string())
        if (numbers := parse_column(text, mark)) is None:
            return _parse_cells(text, dtype, mark)
        column = numbers
    elif not is_number(kind):
        raise InvalidInput(f"expected a number, got a value of type {kind}")
    return _cast(numbers_of(column), dtype)


def by_shape(
    column: pa.Array, dtype: DType, mark: Mark, takes_none: bool = False
) -> tuple[list[tuple[Array, Array]], dict[int, InvalidInput]]:
    """For each shape of row, the positions of those rows and their values; and the errors of the rest."""
    column = without_views(column)
    convert = partial(dense, dtype=dtype, mark=mark, takes_none=takes_none)
    problems: dict[int, InvalidInput] = {}
    shapes: dict[Shape, list[tuple[Array, Array]]] = {}
    for rows, values in _pieces(column, positions(len(column)), convert, problems):
        shapes.setdefault(values.shape[1:], []).append((rows, values))
    merged = []
    for pieces in shapes.values():
        rows, values = pieces[0]
        if len(pieces) > 1:
            rows, values = (np.concatenate(arrays) for arrays in zip(*pieces, strict=True))
            order = rows.argsort()
            rows, values = rows[order], values[order]
        merged.append((rows, values))
    return merged, problems


def _pieces(
    column: pa.Array, rows: Array, convert: Callable[[pa.Array], Array], problems: dict[int, InvalidInput]
) -> Iterator[tuple[Array, Array]]:
    """Divide the rows until each piece converts or is all bad: by bucket if they differ, else in half."""
    try:
        yield rows, convert(column)
        return
    except InvalidInput as error:
        alike = is_text(column.type) and pc.count_distinct(column, "all").as_py() == 1
        if len(rows) == 1 or alike or column.null_count == len(rows):
            problems.update(dict.fromkeys(rows.tolist(), InvalidInput(error)))
            return
    buckets = _bucket_numbers(column)
    if len(distinct := np.unique(buckets)) > 1:
        for bucket in distinct:
            chosen = np.flatnonzero(buckets == bucket)
            yield from _pieces(column.take(chosen), rows[chosen], convert, problems)
    else:
        for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
            yield from _pieces(column[half], rows[half], convert, problems)


def _bucket_numbers(column: pa.Array) -> Array:
    """A bucket for each row, which separates common faults, such as many NA cells, in one step."""
    if is_list(column.type):
        return numbers_of(pc.list_value_length(column).fill_null(-1))
    if is_text(column.type) and not column.null_count:
        return numbers_of(
            pc.match_substring_regex(column, r"^\s*[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?\s*$")
        )
    return numbers_of(column.is_null())


def numbers_of(column: pa.Array) -> Array:
    """A view of a column without nulls. Arrow's `to_numpy` would import pandas wherever it is installed."""
    if column.type == pa.bool_():
        return numbers_of(column.cast(pa.uint8())).view(bool)
    dtype = natural_dtype(column.type)
    array = np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)
    # The memory may be the caller's own table, which a model must not be able to change.
    array.flags.writeable = False
    return array


def with_nan(column: pa.Array) -> Array:
    """A column of integers or floats as doubles, with NaN for each null."""
    bits = np.unpackbits(
        np.frombuffer(column.buffers()[0], np.uint8)[column.offset // 8 :],
        count=column.offset % 8 + len(column),
        bitorder="little",
    )
    with np.errstate(invalid="ignore"):  # any bits may lie under a null
        values = numbers_of(column).astype(np.float64)
    values[np.flatnonzero(bits[column.offset % 8 :] == 0)] = np.nan
    return values


def objects_of(column: pa.Array) -> Array:
    return np.fromiter(column.to_pylist(), object, len(column))


def _parse_cells(text: pa.Array, dtype: DType, mark: Mark) -> Array:
    values = [parse_cell(cell, mark) for cell in text.to_pylist()]
    # In one array with other numbers, such an integer might be rounded before the cast could object.
    for huge in (value for value in values if isinstance(value, int) and abs(value) >= 2**53):
        _cast(huge, dtype)
    return _cast(values, dtype)


def _cast(values: object, dtype: DType) -> Array:
    try:
        return cast(values, dtype, "")
    except InvalidInput as error:
        raise InvalidInput(str(error).removeprefix(": ")) from None


def natural_dtype(kind: pa.DataType) -> DType:
    """The NumPy type for the innermost values of a column."""
    kind = element(kind)[0]
    if kind == pa.bool_():
        return np.dtype(bool)
    if is_number(kind) and not pa.types.is_decimal(kind):
        letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.byte_width}")
    return np.dtype(float if is_number(kind) else bytes if is_bytes(kind) else str)


def fitted(shape: Shape, target: tuple[int | None, ...] | None) -> Shape | None:
    """The shape that a row of `shape` takes as a row of `target`, or None if it cannot.

    Values may be flattened or unflattened, and axes of one come and go. A row with several axes is never
    cut along other ones: that would turn a 28x28x3 image into a 3x28x28 one that is noise.
    """
    if target is None:
        return shape
    for axes in (shape, tuple(n for n in shape if n != 1)):
        for places in (range(len(target)), [i for i, n in enumerate(target) if n != 1]):
            sizes = dict(zip(places, axes, strict=False))
            if len(places) == len(axes) and all(target[i] in (None, n) for i, n in sizes.items()):
                return tuple(sizes.get(i, 1) for i in range(len(target)))
    if sum(n != 1 for n in shape) > 1 and sum(n != 1 for n in target) > 1:
        return None
    size, fixed = math.prod(shape), math.prod(n for n in target if n is not None)
    if size == fixed or (target.count(None) == 1 and fixed and size % fixed == 0):
        return tuple(size // max(fixed, 1) if n is None else n for n in target)
    return None

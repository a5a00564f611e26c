"""Conversion between element types that loses nothing but float rounding, or refuses."""

import reprlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from rowcall.errors import InvalidInput
from rowcall.tensors.json_values import json_rows

_EXACT_IN_A_DOUBLE = 2**53
_MAX_AXES = 64  # NumPy's limit


def cast(value: object, dtype: np.dtype[Any], what: str, *, takes_none: bool = False) -> NDArray[Any]:
    """`value` as an array of `dtype`, or of objects for `str`, `bytes` and `json`. `what` names it.

    With `takes_none`, a string may be missing.
    """
    if dtype.hasobject:
        return json_rows(value, what)
    if type(value) is np.ndarray and value.dtype == dtype and dtype.kind not in "US":
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InvalidInput(f"{what}: expected {dtype.name} values, got masked ones")
    try:
        if dtype.kind in "US":
            # Straight to objects: NumPy's own string types drop trailing zero bytes.
            boxed = np.asarray(value, dtype=object)
            return _strings(boxed, str if dtype.kind == "U" else bytes, what, takes_none and boxed.ndim > 0)
        if isinstance(value, list | tuple) and (text := _first_string(value)) is not None:
            _refuse(what, dtype.name, text)  # NumPy would make every value as long as the longest string
        array = np.asarray(value)
        # NumPy's guess for Python numbers may pass through floats, as it does for [2**63, 1].
        guessed = array.dtype.kind == "f" and isinstance(value, list | tuple)
        if (array.dtype.kind == "O" and array.size) or (
            guessed and (np.abs(array, dtype=float) >= _EXACT_IN_A_DOUBLE).any()
        ):
            array = _unboxed(np.asarray(value, dtype=object), dtype, what)
    except InvalidInput:
        raise
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"{what}: expected an array of {dtype.name}: {error}") from None
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf" and array.size:
        odd = (v for v in array.flat if not isinstance(v, float | int) or abs(v) >= 2**63)
        _refuse(what, dtype.name, next(odd, array.flat[0]))
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if array.size and not _is_plainly_safe(array, dtype) and (lost := _lost(array, converted)).any():
            _refuse(what, dtype.name, array[lost].flat[0])
    return converted


def are_plain_strings(items: list[Any]) -> bool:
    """Whether every column of strings takes them as they are: they are ASCII, and none is empty."""
    if len(items) == 1:
        return type(item := items[0]) is str and item != "" and item.isascii()
    return set(map(type, items)) == {str} and all(items) and "".join(items).isascii()


def is_missing(value: object) -> bool:
    """Whether it is None, NaN or pandas' NA."""
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    return bool(value is None or is_nan or type(value).__name__ == "NAType")


def with_missing_filled(value: object, dtype: np.dtype[Any]) -> object:
    """`value` with each missing element as a tensor of `dtype` holds it: NaN, or None among strings."""
    if (boxed := _as_objects(value)) is None:
        return value
    items, usual = boxed.ravel().tolist(), str if dtype.kind == "U" else (float, int)
    others = np.flatnonzero(~np.fromiter(map(isinstance, items, repeat(usual)), bool, len(items))).tolist()
    boxed.flat[[n for n in others if is_missing(items[n])]] = None if dtype.kind == "U" else np.nan
    return boxed


def with_integers_as_text(value: object) -> object:
    if (boxed := _as_objects(value)) is None:
        return value
    boxed.flat[:] = [str(int(v)) if isinstance(v, int | np.integer | np.bool_) else v for v in boxed.flat]
    return boxed


def _as_objects(value: Any) -> NDArray[Any] | None:
    """A copy made of Python objects, with None for a masked value. None if `cast` must refuse the value."""
    try:
        if not isinstance(value, list | tuple) and np.asarray(value).dtype.kind in "mM":
            return None  # as objects, times in nanoseconds would be integers
        boxed = np.array(value, dtype=object)
    except ValueError:
        return None
    if isinstance(value, np.ma.MaskedArray):
        boxed[np.ma.getmaskarray(value)] = None
    return boxed


def _first_string(values: Sequence[Any]) -> str | bytes | None:
    for _ in range(_MAX_AXES):
        kinds = set(map(type, values))
        if str in kinds or bytes in kinds:
            return next(value for value in values if isinstance(value, str | bytes))
        if list not in kinds and tuple not in kinds:
            break
        values = list(chain.from_iterable([value for value in values if type(value) in (list, tuple)]))
    return None


def _unboxed(boxed: NDArray[Any], dtype: np.dtype[Any], what: str) -> NDArray[Any]:
    """An array of Python objects as a plain one, with every integer intact."""
    integers = [int(v) for v in boxed.flat if isinstance(v, int | np.integer)]
    if dtype.kind in "iu" and len(integers) == boxed.size:
        limits = np.iinfo(dtype)
        if all(limits.min <= v <= limits.max for v in integers):
            return boxed.astype(dtype)
    if (array := np.array(boxed.tolist())).size != boxed.size:  # each cell is a list
        _refuse(what, dtype.name, boxed.flat[0])
    array = array.reshape(boxed.shape)
    if array.dtype.kind == "f":
        for integer in integers:
            if float(integer) != integer:
                _refuse(what, dtype.name, integer)
    return array


def _is_plainly_safe(array: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Most arrays are settled by their type or their extremes. NaN fails both comparisons."""
    # NumPy also calls it safe to make floats of 64-bit integers.
    if np.can_cast(array.dtype, dtype) and array.itemsize < 8:
        return True
    if dtype.kind == "f":
        high = min(float(np.finfo(dtype).max), _EXACT_IN_A_DOUBLE - 1)
        return bool(-high <= array.min().item() and array.max().item() <= high)
    if dtype.kind in "iu" and array.dtype.kind != "f":
        limits = np.iinfo(dtype)
        return bool(limits.min <= array.min().item() and array.max().item() <= limits.max)
    return False


def _lost(array: NDArray[Any], converted: NDArray[Any]) -> NDArray[np.bool_]:
    """Where `converted` differs from `array` by more than float rounding."""
    lost: NDArray[np.bool_]
    if converted.dtype.kind == "f":
        lost = np.isinf(converted) & np.isfinite(array)
        if array.dtype.kind in "iu" and array.itemsize == 8:
            # Integers this large are identifiers, not measurements: rounding makes two of them one.
            huge = np.abs(array.astype(np.float64)) >= _EXACT_IN_A_DOUBLE
            lost = lost | (huge & (converted.astype(array.dtype) != array))
    else:
        lost = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
        if array.dtype.kind == "f":
            # From here up a float cannot tell neighbouring integers apart, so digits may be gone already.
            lost = lost | (np.abs(array) >= 2.0 ** (np.finfo(array.dtype).nmant + 1))
    return np.asarray(lost)


def _strings(array: NDArray[Any], kind: type, what: str, takes_none: bool) -> NDArray[Any]:
    items = array.ravel().tolist()
    if set(map(type, items)) <= ({kind, type(None)} if takes_none else {kind}):
        with suppress(UnicodeError):  # a lone surrogate, which the loop below finds and names
            if kind is str:
                "".join(filter(None, items) if takes_none else items).encode()
            return array
    converted = np.empty(len(items), dtype=object)
    for index, item in enumerate(items):
        if item is None and takes_none:
            continue
        if not isinstance(item, str | bytes):
            _refuse(what, kind.__name__, item)
        try:
            encoded = item.encode() if isinstance(item, str) else bytes(item)
            converted[index] = encoded if kind is bytes else encoded.decode()
        except UnicodeError:
            _refuse(what, "valid UTF-8", item)
    return converted.reshape(array.shape)


def _refuse(what: str, expected: str, value: object) -> NoReturn:
    if isinstance(value, np.generic):
        kind, value = value.dtype.type.__name__.rstrip("_"), value.item()
    else:
        kind = type(value).__name__
    raise InvalidInput(f"{what}: expected {expected}, got the {kind} value {reprlib.repr(value)}")

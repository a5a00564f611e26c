"""The type `json`: an object array with one value a row, made of lists, dicts, strings, numbers and None."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rowcall.errors import InvalidInput
from rowcall.tensors.categorical import Categorical

Path = tuple[str, ...]  # the keys that lead to a value

#: In a spec, the metadata tells it from a plain `object`, by which a user may mean strings.
JSON = np.dtype(object, metadata={"type": "json"})
MAX_DEPTH = 32

_STRINGS = {str, bytes}
_encode = msgspec.json.Encoder().encode


def json_rows(value: Any, what: str) -> NDArray[Any]:
    """A checked copy in Python's own types. NaN, which JSON lacks, becomes None."""
    rows = value.to_pylist() if hasattr(value, "to_pylist") else value
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable) or hasattr(rows, "columns"):
        raise InvalidInput(f"{what}: expected a list with a JSON value for each row, got {_described(value)}")
    try:
        return object_array([_plain(row, MAX_DEPTH) for row in rows])
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"{what}: expected JSON values: {error}") from None


def object_array(items: Sequence[Any]) -> NDArray[Any]:
    """One axis, even where the items are lists of one length."""
    return np.fromiter(items, object, len(items))


def is_nested(array: NDArray[Any]) -> bool:
    if not array.dtype.hasobject or isinstance(array, Categorical):
        return False
    return not {list, dict}.isdisjoint(map(type, array.flat))


def copied(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that shares no list or dict with the array."""
    return json_rows(array, "a copy") if is_nested(array) else array.copy()


def text_lengths(array: NDArray[Any]) -> list[int]:
    """For each element of an object array: a string's length, 0 for None, or the length of its JSON text."""
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    if kinds <= _STRINGS:
        return list(map(len, items))
    if all(issubclass(kind, str | bytes | None) for kind in kinds):
        return [len(item or "") for item in items]
    return list(map(len, map(_encode, items)))


def length_array(array: NDArray[Any]) -> NDArray[Any]:
    """`text_lengths` as a flat array. A `Categorical` has only its dictionary measured."""
    if isinstance(array, Categorical):
        return length_array(array.dictionary).take(array.codes)
    return np.array(text_lengths(array), int)


def json_texts(array: NDArray[Any]) -> list[bytes]:
    return list(map(_encode, array.tolist()))


def parsed(texts: NDArray[Any], what: str) -> NDArray[Any]:
    if not texts.ndim or texts.size != len(texts) or (texts.size and not texts.dtype.hasobject):
        came = f"{texts.dtype.name.replace('object', 'strings')} of shape {list(texts.shape)}"
        raise InvalidInput(f"{what}: expected one JSON text for each row, got {came}")
    try:
        return object_array(list(map(msgspec.json.decode, texts.ravel().tolist())))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f"{what}: expected JSON text: {error}") from None


def split_floats(value: Any) -> tuple[Any, dict[Path, list[float]]]:
    """The value with a mark in the place of each float, and the floats by the keys that lead to them."""
    floats: dict[Path, list[float]] = defaultdict(list)

    def outline(part: Any, path: Path) -> Any:
        if type(part) is float:
            floats[path].append(part)
            return float
        if type(part) is dict:
            return {key: outline(item, (*path, key)) for key, item in part.items()}
        return [outline(item, path) for item in part] if type(part) is list else part

    return outline(value, ()), floats


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype.kind in "mM":  # `tolist` might make a number of it
            raise ValueError(f"got {_described(value)}; give a time as text")
        value = value.tolist()
    if isinstance(value, float):
        if math.isinf(value):
            raise ValueError("JSON has no infinity")
        return float(value) if value == value else None
    if isinstance(value, str):
        return value if type(value) is str and value.isascii() else value.encode().decode()
    if value is None or type(value) is bool:
        return value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise ValueError(f"the integer {reprlib.repr(value)} does not fit in 64 bits")
        return int(value)
    if not depth:
        raise ValueError(f"they may be nested at most {MAX_DEPTH} deep")
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise ValueError(f"a key must be a string, got {_described(odd[0])}")
        return {_plain(key, 0): _plain(item, depth - 1) for key, item in value.items()}
    if hasattr(value, "tolist"):  # a PyTorch tensor
        return _plain(value.tolist(), depth - 1)
    raise ValueError(f"got {_described(value)}")


def _described(value: object) -> str:
    return f"the {type(value).__name__} {reprlib.repr(value)}"

"""Reads the part of Universal Binary JSON that XGBoost writes. Its own reader trusts every length."""

import struct
from typing import Any

import numpy as np

_NUMBERS = {
    marker: struct.Struct(f">{code}") for marker, code in zip(b"iUIulmLMdD", "bBhHiIqQfd", strict=True)
}
_TYPES = {marker: np.dtype(number.format) for marker, number in _NUMBERS.items()}
_CONSTANTS = dict(zip(b"TFZ", (True, False, None), strict=True))
_LENGTH = struct.Struct(">cQ")  # XGBoost takes only the marker L
_STRING, _ARRAY, _TYPED, _COUNTED, _OBJECT, _END = b"S[$#{}"


def loads(data: bytes) -> Any:
    """Strings come as text, and arrays of one type as NumPy's. Bad bytes raise `ValueError`."""
    try:
        return _value(data, 0)[0]
    except (LookupError, struct.error):
        raise ValueError("it is cut short or damaged") from None


def _value(data: bytes, at: int) -> tuple[Any, int]:
    """The value that starts at this byte, and where the next one starts."""
    marker, at = data[at], at + 1
    if marker == _STRING:
        size, at = _length(data, at)
        return data[at : at + size].decode(errors="replace"), at + size
    if marker == _OBJECT:
        members = {}
        while data[at] != _END:
            size, at = _length(data, at)
            members[data[at : at + size].decode(errors="replace")], at = _value(data, at + size)
        return members, at + 1
    if marker != _ARRAY:
        number = _NUMBERS.get(marker)
        return (number.unpack_from(data, at)[0], at + number.size) if number else (_CONSTANTS[marker], at)
    dtype, at = (_TYPES[data[at + 1]], at + 2) if data[at] == _TYPED else (None, at)
    if data[at] != _COUNTED:
        raise ValueError(f"the array at byte {at:,} has no length")
    count, at = _length(data, at + 1, dtype.itemsize if dtype is not None else 1)
    if dtype is not None:
        return np.frombuffer(data, dtype, count, at), at + count * dtype.itemsize
    items = []
    for _ in range(count):
        item, at = _value(data, at)
        items.append(item)
    return items, at


def _length(data: bytes, at: int, item_size: int = 1) -> tuple[int, int]:
    marker, count = _LENGTH.unpack_from(data, at)
    if marker != b"L" or count * item_size > len(data) - (at := at + _LENGTH.size):
        raise IndexError
    return count, at

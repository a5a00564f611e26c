"""A tensor as raw bytes: little-endian, row-major, each string after its 32-bit length."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Array, shape_text

_LENGTH = struct.Struct("<I")
_MAX_EMPTY_ROWS, _MAX_EMPTY_SIZE = 1 << 20, 1 << 24


def value_count(shape: Sequence[int]) -> int:
    """The number of values in a shape.

    The body's size limits a shape, unless an axis is 0. The other axes still cost memory later, so they are
    limited here.
    """
    if count := math.prod(shape):
        return count
    if (
        math.prod(shape[: shape.index(0)]) > _MAX_EMPTY_ROWS
        or math.prod(filter(None, shape)) > _MAX_EMPTY_SIZE
    ):
        raise InvalidInput(f"expected values in a tensor as large as {shape_text(shape)}, got an axis of 0")
    return 0


def decode(
    body: bytes | memoryview, start: int, size: int, dtype: np.dtype[Any], shape: Sequence[int]
) -> Array:
    """The tensor in `size` bytes of `body`. Numbers share its memory if they are aligned."""
    count = value_count(shape)
    if dtype.hasobject:
        strings = split_strings(bytes(body[start : start + size]), count)
        return np.fromiter(strings, object, count).reshape(shape)
    if count * dtype.itemsize != size:
        raise InvalidInput(
            f"expected {count * dtype.itemsize:,} bytes for {dtype} shape {shape_text(shape)}, got {size:,}"
        )
    array: Array = np.ndarray(shape, dtype, body, start)
    if dtype.kind == "b" and count and (largest := array.view(np.uint8).max()) > 1:
        raise InvalidInput(f"expected bool bytes of 0 or 1, got {largest}")
    return array if array.flags.aligned else array.copy()


def encode(array: Array) -> bytes:
    return join_strings(array.ravel().tolist()) if array.dtype.hasobject else array.tobytes()


def join_strings(strings: list[str | bytes | None]) -> bytes:
    """The protocol has no null, so a missing string is an empty one."""
    items = [item.encode() if isinstance(item, str) else item or b"" for item in strings]
    return b"".join([_LENGTH.pack(len(item)) + item for item in items])


def split_strings(data: bytes, count: int) -> list[bytes]:
    if count * _LENGTH.size > len(data):
        raise InvalidInput(
            f"expected {count:,} strings, each after its 4-byte length, got {len(data):,} bytes"
        )
    strings, stop = [], 0
    for index in range(count):
        start = stop + _LENGTH.size
        stop = start + int.from_bytes(data[stop:start], "little")
        if stop > len(data):
            raise InvalidInput(f"expected string {index} to end within {len(data):,} bytes, got {stop:,}")
        strings.append(data[start:stop])
    if stop < len(data):
        raise InvalidInput(f"expected {stop:,} bytes for {count:,} strings, got {len(data):,}")
    return strings

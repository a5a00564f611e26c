"""A tensor's values as a JSON array.

Large ones are converted a slice at a time: memory stays near the tensor's own size, and other threads get
the GIL in between.
"""

import json
import math
import reprlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Array, cast, shape_text
from rowcall.wire.json_text import NonFinite, punctuation
from rowcall.wire.oip.binary_tensors import value_count

MAX_REPLY_VALUES = 1 << 26  # about a gigabyte of text
_SLICE_BYTES = 1 << 18
_SLICE_VALUES = 1 << 14
_NOT_NESTING = bytes(set(range(256)) - set(b"[],"))
_FORMATS = {np.dtype(code): code for code in "?bBhHiIqQefd"}  # struct and NumPy use the same letters
_INTEGERS = msgspec.json.Decoder(list[int])
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "b": msgspec.json.Decoder(list[bool]),
    "i": _INTEGERS,
    "u": _INTEGERS,
    "f": msgspec.json.Decoder(list[float | NonFinite]),
}
_encode = msgspec.json.Encoder().encode


def decode(data: bytes, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    """`data` is valid JSON: a flat array, or one nested like `shape`."""
    count = value_count(shape)
    if data[:1] != b"[":
        data = b"[%b]" % data
    if dtype.hasobject:
        return _strings(data, shape, count)
    if data.find(b"[", 1) >= 0:
        _check_nesting(data, shape, count)
        data = b"[%b]" % data.translate(None, b"[]") if count else b"[]"
    if len(data) <= _SLICE_BYTES:
        packed: bytes | bytearray = _packed(data, dtype)
    else:
        _check_count(data.count(b",") + 1, shape, count)
        packed = bytearray()
        for piece in _slices(data):
            packed += _packed(piece, dtype)
    if len(packed) != count * dtype.itemsize:
        _check_count(len(packed) // dtype.itemsize, shape, count)
    return np.ndarray(shape, dtype, packed)


def encode(array: Array) -> bytes:
    """A flat array. NaN and the infinities are bare tokens, as Triton writes them."""
    flat = array.ravel()
    if len(flat) > _SLICE_VALUES:
        check_reply_size(len(flat))
        pieces = (encode(flat[i : i + _SLICE_VALUES])[1:-1] for i in range(0, len(flat), _SLICE_VALUES))
        return b"[%b]" % b",".join(pieces)
    values = flat.tolist()
    if flat.dtype.hasobject:
        try:
            return _encode([value.decode() if isinstance(value, bytes) else value or "" for value in values])
        except UnicodeDecodeError:
            raise InvalidInput("it holds bytes that are not UTF-8, so ask for it as binary data") from None
    text = _encode(values)  # `find` is much faster than `in`, which first tries to read bytes as a number
    return json.dumps(values, separators=(",", ":")).encode() if text.find(b"null") >= 0 else text


def check_reply_size(values: int) -> None:
    if values > MAX_REPLY_VALUES:
        raise InvalidInput(
            f"expected at most {MAX_REPLY_VALUES:,} values to return as JSON, got {values:,}: send fewer rows"
        )


def _packed(data: bytes, dtype: np.dtype[Any]) -> bytes:
    try:
        values = _DECODERS[dtype.kind].decode(data)
        return struct.pack(f"<{len(values)}{_FORMATS[dtype]}", *values)
    except (msgspec.DecodeError, struct.error, OverflowError):
        pass
    # Values of another type follow the engine's casting rule: 1.0 is a valid uint8, but 1.5 and 256 are not.
    values = []
    try:
        for value in msgspec.json.decode(data):
            if isinstance(value, dict) and "" not in value:
                raise InvalidInput(f"expected {dtype}, got an object")
            if isinstance(value, dict):
                value = float(msgspec.convert(value, NonFinite))
            elif value is None:
                raise InvalidInput(f"expected {dtype}, got null (a missing float is written NaN)")
            elif isinstance(value, bool) and dtype.kind != "b":
                raise InvalidInput(f"expected {dtype}, got a boolean")
            elif isinstance(value, str):
                raise InvalidInput(f"expected {dtype}, got the string {reprlib.repr(value)}")
            values.append(value)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"expected an array of {dtype}: {error}") from None
    return cast(values, dtype, "data").tobytes()


def _slices(data: bytes) -> Iterator[bytes]:
    start = 1
    while (stop := data.find(b",", start + _SLICE_BYTES)) >= 0:
        yield b"[%b]" % data[start:stop]
        start = stop + 1
    yield b"[" + data[start:]


def _strings(data: bytes, shape: Sequence[int], count: int) -> Array:
    nesting = punctuation(data)
    if nesting.find(b"[", 1) >= 0:
        _check_nesting(nesting if count else data, shape, count)
        if not count:
            return np.empty(shape, object)
    elif count > 1 or b"," in nesting:
        _check_count(nesting.count(b",") + 1, shape, count)
    try:
        values = np.array(msgspec.json.decode(data), dtype=object)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"expected an array of strings: {error}") from None
    _check_count(values.size, shape, count)
    return cast(values, np.dtype(str), "data").reshape(shape)


def _check_count(found: int, shape: Sequence[int], count: int) -> None:
    if found != count:
        raise InvalidInput(f"expected {count:,} values for shape {shape_text(shape)}, got {found:,}")


def _check_nesting(data: bytes, shape: Sequence[int], count: int) -> None:
    """Ragged or transposed arrays may hold the right number of values, and would shift the rows."""
    if not count:
        if not data.translate(None, b"[], \t\r\n"):
            return
    else:
        nesting = data.translate(None, _NOT_NESTING)
        _check_count(nesting.count(b",") + 1, shape, count)
        inner = len(nesting) - len(nesting.lstrip(b"[")) - 1
        # The innermost arrays may hold several axes, or the outermost may.
        split = max(0, len(shape) - inner)
        for axes in ([*shape[:inner], math.prod(shape[inner:])], [math.prod(shape[:split]), *shape[split:]]):
            expected = b""
            for length in reversed(axes):
                expected = b"[%b]" % ((expected + b",") * length)[:-1]
            if nesting == expected:
                return
    raise InvalidInput(
        f"expected data that is flat or nested like its shape {shape_text(shape)}, got other nesting"
    )

"""The template of a small request of tensors, for the protocols that send those."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from rowcall.tensors import Array, Signature, Tensors
from rowcall.tensors.spec import from_json_text
from rowcall.wire.codec import DecodedRequest
from rowcall.wire.declared import TensorHeader
from rowcall.wire.oip import binary_tensors
from rowcall.wire.template import RequestTemplate

_MAX_NUMBERS, _MAX_STRINGS = 1 << 16, 1 << 8  # in a tensor


class TensorTemplate(RequestTemplate):
    """A request's values are one piece for each tensor: the bytes of its numbers, or its strings."""

    def __init__(self, tensors: Sequence[TensorHeader], request: DecodedRequest) -> None:
        """Raises `ValueError` unless the tensors are small, and have the same number of rows."""
        (self.rows,) = {shape[0] if shape else 0 for _, _, shape in tensors}
        self.request = request
        self._tensors = [(name, dtype, tuple(shape[1:])) for name, dtype, shape in tensors]
        self._counts = [math.prod(shape) for _, _, shape in tensors]
        if len({name for name, _, _ in tensors}) < len(tensors):
            raise ValueError
        #: The bytes of each tensor, or None for strings.
        self.sizes: list[int | None] = []
        #: Each makes a tensor's piece from its values, and raises if their number, type or range is wrong.
        self.packers: list[Callable[..., Any]] = []
        for (_, dtype, shape), count in zip(tensors, self._counts, strict=True):
            if not 0 < len(shape) <= 8 or min(shape) < 1:
                raise ValueError
            if count > (_MAX_STRINGS if dtype.hasobject else _MAX_NUMBERS):
                raise ValueError
            self.sizes.append(None if dtype.hasobject else dtype.itemsize * count)
            self.packers.append(_packer(dtype, count))

    def from_raw(self, parts: list[bytes]) -> list[Any]:
        """The pieces of binary tensors. Raises `ValueError` if one has the wrong size."""
        if list(map(len, parts)) == self.sizes:
            return parts
        pieces: list[Any] = []
        for part, size, count in zip(parts, self.sizes, self._counts, strict=True):
            if size not in (None, len(part)):
                raise ValueError
            pieces.append(part if size else binary_tensors.split_strings(part, count))
        return pieces

    def join(self, values: Sequence[Sequence[Any]], signature: Signature) -> Tensors:
        rows, inputs = len(values) * self.rows, {}
        for (name, dtype, row_shape), pieces in zip(self._tensors, zip(*values, strict=True), strict=True):
            if dtype.hasobject:
                inputs[name] = np.fromiter(chain.from_iterable(pieces), object).reshape(rows, *row_shape)
                continue
            data = b"".join(pieces)
            if dtype.kind == "b" and max(data) > 1:
                raise ValueError
            inputs[name] = np.ndarray((rows, *row_shape), dtype, data)
        return from_json_text(inputs, signature.inputs) if None in self.sizes else inputs


def rounded_timeout(microseconds: int | None) -> int | None:
    """Down to its first digit, so that requests with nearly the same timeout share a template."""
    return microseconds - microseconds % 10 ** (len(str(microseconds)) - 1) if microseconds else None


def split_evenly(array: Array, count: int) -> list[bytes]:
    """A tensor as `count` binary tensors, which have the same number of rows."""
    if array.dtype.hasobject:
        return [binary_tensors.join_strings(strings) for strings in array.reshape(count, -1).tolist()]
    data = array.tobytes()
    if count == 1:
        return [data]
    size = len(data) // count
    return [data[start : start + size] for start in range(0, len(data), size)]


def _packer(dtype: np.dtype[Any], count: int) -> Callable[..., Any]:
    if dtype.hasobject:
        return partial(_checked, tuple, (str, bytes), count)
    if dtype.kind == "b":  # `struct` would take any value for a bool
        return partial(_checked, bytes, (bool,), count)
    return struct.Struct(f"={count}{dtype.char.replace('l', 'q').replace('L', 'Q')}").pack


def _checked(convert: Callable[[Any], Any], kinds: tuple[type, ...], count: int, *values: object) -> Any:
    for value in values:
        if type(value) not in kinds:
            raise ValueError
    if len(values) != count:
        raise ValueError
    return convert(values)

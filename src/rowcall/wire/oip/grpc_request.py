"""A `ModelInferRequest`, taken apart without parsing its values.

Protobuf's parser holds the GIL, copies every value, and can make forty bytes of each one that it reads. So
of a large request it gets only what the request declares, and typed values once they have been counted. A
small request is parsed whole, unless it differs from an earlier one only in its values.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Any, ClassVar

import msgspec
import numpy as np

from rowcall.errors import InvalidInput
from rowcall.memo import Memo
from rowcall.wire.codec import Body
from rowcall.wire.oip.grpc_messages import field_head, not_protobuf, parse
from rowcall.wire.template import MAX_TEMPLATE_BYTES

SMALL_MESSAGE = 1 << 16  # bytes; up to here, a message is parsed whole
_MAX_FIELDS, _MAX_DECLARED = 1 << 14, 1 << 20  # a request's fields and bytes, apart from its values
_NAMES, _INPUTS, _RAW = (1, 2, 3), 5, 7  # the numbers of a request's fields
_CONTENTS = 5  # and of an input's
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # wire types
_PACKED_SIZES = {"fp32_contents": 4, "fp64_contents": 8}


class RepeatedRequest(msgspec.Struct, gc=False):
    """A `frame` that came before, and then the `values` of its one raw tensor."""

    frame: bytes
    values: bytes
    model_name: str
    model_version: str
    id: ClassVar[str] = ""

    def parsed(self) -> Any:
        return parse("ModelInferRequest", self.frame + self.values)


class SmallRequests:
    """Clients repeat the bytes before a lone tensor's values. The last such frame of each length is kept."""

    def __init__(self) -> None:
        self._last = Memo[int, tuple[bytes, str, str]](256)  # by the length of the whole message

    def read(self, data: bytes) -> Any:
        """A `RepeatedRequest`, or else the parsed message."""
        if (last := self._last.get(len(data))) and data.startswith(last[0]):
            frame, name, version = last
            return RepeatedRequest(frame, data[len(frame) :], name, version)
        request = parse("ModelInferRequest", data)
        if not (request.id or request.parameters) and len(raw := request.raw_input_contents) == 1:
            values = raw.pop()  # cutting the bytes' end off might cut a later field that only looks like them
            frame = request.SerializeToString() + field_head(_RAW, len(values))
            raw.append(values)
            if data == frame + values and len(frame) <= MAX_TEMPLATE_BYTES:
                self._last.add(len(data), (frame, request.model_name, request.model_version))
        return request


class LargeRequest:
    """Making one only finds the model's name, which is quick. `expand` is given for compressed data."""

    def __init__(
        self, data: Body, expand: Callable[[], bytes] | None = None, max_strings: float = math.inf
    ) -> None:
        self.data, self._expand, self.max_strings = data, expand, max_strings
        names = []
        try:
            start = zlib.decompressobj(32 + 15).decompress(data[:SMALL_MESSAGE], 4096) if expand else data
        except zlib.error as error:
            raise InvalidInput(f"expected a compressed message: {error}") from None
        with suppress(*[InvalidInput] * (expand is not None)):  # then it is cut short
            for number, _, whole, _ in islice(_fields(memoryview(start)), 64):
                if number in _NAMES and len(whole) <= 4096:
                    names.append(whole)
        head = parse("ModelInferRequest", b"".join(names))
        self.model_name, self.model_version, self.id = head.model_name, head.model_version, head.id

    def split(self) -> tuple[Any, list[memoryview], list[list[memoryview]]]:
        """The request without values, its raw contents, and the pieces of each input's typed contents."""
        seen = count(1)

        def fields(data: memoryview) -> Iterator[tuple[int, int, memoryview, memoryview]]:
            for field in _fields(data):
                if next(seen) > _MAX_FIELDS:
                    raise InvalidInput(f"expected a request of at most {_MAX_FIELDS:,} fields, got more")
                yield field

        declared: list[Body] = []
        raw, typed = [], []
        for number, kind, whole, value in fields(memoryview(self._expand() if self._expand else self.data)):
            if (number, kind) == (_RAW, _SIZED):
                raw.append(value)
            elif (number, kind) == (_INPUTS, _SIZED):
                parts = list(fields(value))
                typed.append([part[3] for part in parts if part[:2] == (_CONTENTS, _SIZED)])
                rest = [part[2] for part in parts if part[:2] != (_CONTENTS, _SIZED)]
                declared += [field_head(_INPUTS, sum(map(len, rest))), *rest]
            else:
                declared.append(whole)
        if (size := sum(map(len, declared))) > _MAX_DECLARED:
            raise InvalidInput(f"expected at most {_MAX_DECLARED:,} bytes beside the values, got {size:,}")
        request = parse("ModelInferRequest", b"".join(declared))
        if (request.model_name, request.model_version) != (self.model_name, self.model_version):
            raise InvalidInput("expected model_name and model_version once, at the start of a large request")
        return request, raw, typed


def fill_contents(contents: Any, pieces: list[memoryview], field: str, expected: int) -> None:
    """Parse the pieces into an `InferTensorContents`, if they hold only `field`, and not too much of it."""
    known, found = contents.DESCRIPTOR.fields_by_name.get(field), 0
    for piece in pieces:
        for number, kind, _, value in _fields(piece):
            if known is None or number != known.number:
                raise InvalidInput(f"expected values in {field}, got some in another field")
            if kind != _SIZED or field == "bytes_contents" or not value:
                found += bool(value) or field == "bytes_contents"
            elif field in _PACKED_SIZES:
                found += len(value) // _PACKED_SIZES[field]
            else:  # each varint ends in a byte without the top bit
                found += int(np.count_nonzero(np.frombuffer(value, np.int8) >= 0))
            if found > expected:
                raise InvalidInput(f"expected {expected:,} values in {field}, got more")
    contents.MergeFrom(parse("InferTensorContents", pieces[0] if len(pieces) == 1 else b"".join(pieces)))


def _fields(data: memoryview) -> Iterator[tuple[int, int, memoryview, memoryview]]:
    """Each field's number and wire type, its bytes, and those of its value."""
    stop = 0
    while stop < len(data):
        start = stop
        tag, value = _varint(data, start)
        kind = tag & 7
        if kind == _VARINT:
            stop = _varint(data, value)[1]
        elif kind == _SIZED:
            size, value = _varint(data, value)
            stop = value + size
        else:
            stop = value + _FIXED_SIZES.get(kind, len(data) + 1)
        if stop > len(data):
            raise not_protobuf(data)
        yield tag >> 3, kind, data[start:stop], data[value:stop]


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise not_protobuf(data)

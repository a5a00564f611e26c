"""The Open Inference Protocol over HTTP as a codec, with a quick way for small requests of numbers."""

import math
import struct
from collections.abc import Sequence
from itertools import repeat

import msgspec
import numpy as np

from rowcall.tensors import Signature, Tensors
from rowcall.wire.oip.datatypes import DATATYPES, dtype_named
from rowcall.wire.oip.http_body import Answer, Body, Response, decode_request, encode_response
from rowcall.wire.query import MOST_LAYOUTS, SLOW_BYTES, Layout, Plain, Query, Reply, shares

_LONGEST_KEY = 4096


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class _Size(_Strict):
    binary_data_size: int


class _Input(_Strict):
    name: str
    shape: list[int]
    datatype: str
    parameters: _Size | None = None
    data: list[int | float] | None = None


class _Encoding(_Strict):
    binary_data: bool


class _Output(_Strict):
    name: str
    parameters: _Encoding | None = None


class _Parameters(_Strict):
    binary_data_output: bool = False


class _Request(_Strict):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None
    id: str | None = None
    model_name: str | None = None  # KServe's client repeats it here


_decode = msgspec.json.Decoder(_Request).decode
_decode_values = msgspec.json.Decoder(list[int | float]).decode
_encode = msgspec.json.Encoder().encode


class _Layout(Layout):
    def __init__(self, request: _Request) -> None:
        declared = [(tensor.name, dtype_named(tensor.datatype), tensor.shape) for tensor in request.inputs]
        binary = request.parameters is not None and request.parameters.binary_data_output
        outputs = {
            o.name: o.parameters.binary_data if o.parameters else binary for o in request.outputs or ()
        }
        super().__init__(declared, Query({}, outputs or None, binary))
        sizes = [tensor.parameters.binary_data_size for tensor in request.inputs if tensor.parameters]
        if sizes not in ([], self.sizes):
            raise ValueError
        self.binary = bool(sizes)
        self._last: tuple[object, bytes] = None, b""  # the JSON of the last reply that held no value or id
        codes = (
            (math.prod(shape), dtype.char.replace("l", "q").replace("L", "Q")) for _, dtype, shape in declared
        )
        self.packers = [struct.Struct(f"={count}{code}").pack for count, code in codes]

    def replies(
        self, model: str, version: str, ids: Sequence[str | None], outputs: Tensors
    ) -> list[Reply] | None:
        query, count, rows = self.query, len(ids), self.rows
        form = model, version, [(name, array.dtype, array.shape[1:]) for name, array in outputs.items()]
        if form == self._last[0] and ids.count(None) == count:
            columns = [shares(array.tobytes(), count) for array in outputs.values()]
            return list(zip(repeat(self._last[1]), zip(*columns, strict=True)))
        answers, numbers, blobs = [], [], []
        for name, array in outputs.items():
            answer = Answer(name, DATATYPES[array.dtype], (rows, *array.shape[1:]))
            answers.append(answer)
            binary = query.wants_binary(name)
            if array.dtype.hasobject or not array.size or not (binary or np.isfinite(array).all()):
                return None
            if binary:
                blobs.append(shares(array.tobytes(), count))
                answer.parameters = {"binary_data_size": array.nbytes // count}
            else:
                numbers.append((answer, array.reshape(count, -1).tolist()))
        response = Response(model, version, answers)
        text = b""
        responses: list[Reply] = []
        for index, own_blobs in enumerate(zip(*blobs, strict=True) if blobs else [()] * count):
            if numbers or not text or response.id != ids[index]:
                for answer, values in numbers:
                    answer.data = values[index]
                response.id = ids[index]
                text = _encode(response)
            responses.append((text, own_blobs))
        if not numbers and response.id is None:
            self._last = form, text
        return responses


class HttpCodec:
    decode, encode = staticmethod(decode_request), staticmethod(encode_response)

    def __init__(self) -> None:
        self._known: dict[bytes, _Layout] = {}
        self._by_text: dict[bytes, _Layout] = {}  # a client of binary tensors repeats its JSON to the byte
        self._by_frame: dict[bytes, _Layout] = {}  # and one of a JSON tensor, all around its values

    def slow_size(self, body: Body, json_size: int | None) -> int:
        if len(body) <= SLOW_BYTES:
            return 0
        return len(body) * (
            json_size is None or json_size > SLOW_BYTES or b"BYTES" in bytes(body[:json_size])
        )

    def plain(self, body: Body, json_size: int | None, signature: Signature) -> Plain | None:
        if type(body) is not bytes:
            return None
        text = body[:json_size]
        if json_size and (known := self._by_text.get(text)) and len(body) - json_size == known.size:
            return known, body[json_size:], None
        try:
            frame = values = b""
            if json_size is None:
                frame, values = _framed(body)
                if known := self._by_frame.get(frame):
                    return known, known.packers[0](*_decode_values(values)), None
            request = _decode(text)
            own_id, request.id = request.id, None
            data = []
            for tensor in request.inputs:
                if tensor.data is not None:
                    data.append(tensor.data)
                    tensor.data = None
            key = _encode(request)
            layout = self._known.get(key) or self._learn(key, request)
            if layout.binary:
                if data or json_size is None or len(body) - json_size != layout.size:
                    return None
                if own_id is None and len(text) <= _LONGEST_KEY:
                    _remember(self._by_text, text, layout)
                return layout, body[json_size:], own_id
            if len(data) != len(layout.packers) or json_size not in (None, len(body)):
                return None
            # Packing refuses a wrong count, a fraction for an integer, and a value out of range.
            if len(data) == 1:
                if frame and own_id is None and _holds_all_else(frame, values, data[0]):
                    _remember(self._by_frame, frame, layout)
                return layout, layout.packers[0](*data[0]), own_id
            return layout, b"".join([pack(*v) for pack, v in zip(layout.packers, data, strict=True)]), own_id
        except (ValueError, msgspec.DecodeError, struct.error, OverflowError):
            return None

    def _learn(self, key: bytes, request: _Request) -> _Layout:
        if len(key) > _LONGEST_KEY:
            raise ValueError
        return _remember(self._known, key, _Layout(request))


def _framed(text: bytes) -> tuple[bytes, bytes]:
    """The text with its first "data" array emptied, and that array. Empty if there is none to remember."""
    start = text.find(b'"data":') + 7
    stop = text.find(b"]", start) + 1
    if start < 7 or not stop or len(text) - (stop - start) > _LONGEST_KEY:
        return b"", b""
    return b"%b[]%b" % (text[:start], text[stop:]), text[start:stop]


def _holds_all_else(frame: bytes, values: bytes, data: list[int | float]) -> bool:
    """With a key written twice, what was taken out may be more than an array, or not the one that counts."""
    return bool(data) and _decode_values(values) == data and _decode(frame).inputs[0].data == []


def _remember(known: dict[bytes, _Layout], key: bytes, layout: _Layout) -> _Layout:
    if len(known) >= MOST_LAYOUTS:
        known.clear()
    known[key] = layout
    return layout

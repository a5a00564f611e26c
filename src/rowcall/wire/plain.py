"""Small requests of plain numbers, decoded and answered many at a time.

Most of the cost of a one-row request is making arrays of it. Requests that declare the same tensors share
a `Layout`, which is checked once and makes one set of arrays for them all. Whatever is unusual or wrong in
any way is left to `inference`, which alone reports errors.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from rowcall.tensors import Tensors
from rowcall.wire.datatypes import DATATYPES, DTYPES
from rowcall.wire.inference import Answer, Query, Response

_REMEMBERED = 256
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
_encode = msgspec.json.Encoder().encode


class Layout:
    """All that a request says but its values and its id."""

    def __init__(self, request: _Request) -> None:
        """Raises `ValueError` unless the tensors are numbers, with rows, and all in one encoding."""
        tensors = request.inputs
        (self.rows,) = {rows for tensor in tensors for rows in tensor.shape[:1] or [0]}
        (self.binary,) = {tensor.parameters is not None for tensor in tensors}
        fields: list[tuple[str, np.dtype[Any], tuple[int, ...]]] = []
        self.packers = []
        for tensor in tensors:
            dtype, count = DTYPES.get(tensor.datatype, np.dtype(object)), math.prod(tensor.shape)
            if dtype.kind not in "iuf" or self.rows < 1 or min(tensor.shape) < 1 or count > 1 << 16:
                raise ValueError
            if tensor.parameters and tensor.parameters.binary_data_size != count * dtype.itemsize:
                raise ValueError
            fields.append((str(len(fields)), dtype, tuple(tensor.shape)))
            self.packers.append(
                struct.Struct(f"={count}{dtype.char.replace('l', 'q').replace('L', 'Q')}").pack
            )
        self._names = [tensor.name for tensor in tensors]
        if len(set(self._names)) < len(tensors) or max(len(tensor.shape) for tensor in tensors) > 8:
            raise ValueError
        self._record = np.dtype(fields)
        self._dtype, self._shape = fields[0][1], (-1, *fields[0][2][1:])
        self.size = self._record.itemsize
        binary = request.parameters is not None and request.parameters.binary_data_output
        outputs = {
            o.name: o.parameters.binary_data if o.parameters else binary for o in request.outputs or ()
        }
        self.query = Query({}, outputs or None, binary)

    def tensors(self, values: Sequence[bytes]) -> Tensors:
        """The rows of several requests, in order."""
        data = b"".join(values)
        if len(self._names) == 1:
            return {self._names[0]: np.frombuffer(data, self._dtype).reshape(self._shape)}
        records = np.frombuffer(data, self._record)
        fields = (records[str(index)].copy() for index in range(len(self._names)))
        return {name: f.reshape(-1, *f.shape[2:]) for name, f in zip(self._names, fields, strict=True)}

    def responses(
        self, model: str, version: str, ids: Sequence[str | None], outputs: Tensors
    ) -> list[tuple[bytes, Sequence[bytes]]] | None:
        """What `encode_response` gives for each request's share of the outputs, if those are plain."""
        query, count, rows = self.query, len(ids), self.rows
        answers, numbers, blobs = [], [], []
        for name, array in outputs.items():
            answer = Answer(name, DATATYPES[array.dtype], (rows, *array.shape[1:]))
            answers.append(answer)
            binary = query.wants_binary(name)
            if array.dtype.hasobject or not array.size or not (binary or np.isfinite(array).all()):
                return None
            if binary:
                data, size = array.tobytes(), array.nbytes // count
                blobs.append([data[start : start + size] for start in range(0, len(data), size)])
                answer.parameters = {"binary_data_size": size}
            else:
                numbers.append((answer, array.reshape(count, -1).tolist()))
        response = Response(model, version, answers)
        text = b""
        responses: list[tuple[bytes, Sequence[bytes]]] = []
        for index, own_blobs in enumerate(zip(*blobs, strict=True) if blobs else [()] * count):
            if numbers or not text or response.id != ids[index]:
                for answer, values in numbers:
                    answer.data = values[index]
                response.id = ids[index]
                text = _encode(response)
            responses.append((text, own_blobs))
        return responses


class Layouts:
    def __init__(self) -> None:
        self._known: dict[bytes, Layout] = {}

    def decode(self, body: bytes, json_size: int | None) -> tuple[Layout, bytes, str | None] | None:
        """A plain request's layout, the bytes of its values, and its id. None for any other request."""
        try:
            request = _decode(body[:json_size])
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
                return layout, body[json_size:], own_id
            if len(data) != len(layout.packers) or json_size not in (None, len(body)):
                return None
            # Packing refuses a wrong count, a fraction for an integer, and a value out of range.
            if len(data) == 1:
                return layout, layout.packers[0](*data[0]), own_id
            return layout, b"".join([pack(*v) for pack, v in zip(layout.packers, data, strict=True)]), own_id
        except (ValueError, msgspec.DecodeError, struct.error, OverflowError):
            return None

    def _learn(self, key: bytes, request: _Request) -> Layout:
        if len(key) > _LONGEST_KEY:
            raise ValueError
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        layout = self._known[key] = Layout(request)
        return layout

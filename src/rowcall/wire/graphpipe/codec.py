"""GraphPipe's messages, for a server and for a client."""

import struct
from collections.abc import Iterable, Sequence
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, listed, shape_text
from rowcall.tensors.methods import DEFAULT, Signatures, method_named
from rowcall.tensors.spec import from_json_text, to_json_text
from rowcall.wire.codec import SLOW_BYTES, Body, DecodedRequest, JsonCodec, ModelInfo, Reply
from rowcall.wire.declared import SMALL_BODY, check_declared
from rowcall.wire.graphpipe.flatbuffers import FlatReader, FlatTable, FlatVector, build
from rowcall.wire.oip import binary_tensors
from rowcall.wire.template import MAX_TEMPLATE_BYTES, Match, TemplateCache
from rowcall.wire.tensor_template import TensorTemplate, split_evenly

_TYPES: list[np.dtype[Any] | None] = [None, *map(np.dtype, "u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8 O".split())]  # noqa: SIM905
_INFER, _METADATA = 1, 2
_STRING = 12
_MAX_TENSORS = 1024

METADATA_REQUEST = build(FlatTable([_METADATA, FlatTable([])]))[0]


class _Tensor(NamedTuple):
    table: int
    dtype: np.dtype[Any]
    shape: list[int]
    start: int
    size: int


def type_number(dtype: np.dtype[Any]) -> int:
    """GraphPipe has no bool type, so a bool is sent as uint8."""
    return _STRING if dtype.kind in "OUS" else 1 if dtype.kind == "b" else _TYPES.index(dtype, 1)


def is_text(body: Body) -> bool:
    """A message starts with the offset of its root, a small number whose last byte is 0. No text has that."""
    return len(body) < 4 or body[3] != 0


def is_metadata_request(body: Body) -> bool:
    reader = FlatReader(body)
    return reader.byte(reader.root(), 0) == _METADATA


class _Template(TensorTemplate):
    """`frames` are the bytes around a request's values. A body with the same frames has the same template."""

    def __init__(self, body: bytes, model: ModelInfo) -> None:
        reader = FlatReader(body)
        reader.reads = []
        request, tensors = _request_without_values(reader, model.choices)
        super().__init__([(name, t.dtype, t.shape) for name, t in tensors.items()], request)
        self.signature, self.spans = model.signature, [(t.start, t.start + t.size) for t in tensors.values()]
        overlap = any(a < stop and start < b for a, b in reader.reads for start, stop in self.spans)
        if overlap or request.config or self.sizes != [t.size for t in tensors.values()]:
            raise ValueError
        if (
            request.method != DEFAULT
            or len(body) - sum(t.size for t in tensors.values()) > MAX_TEMPLATE_BYTES
        ):
            raise ValueError
        self.frames = [(start, body[start:stop]) for start, stop in _gaps(self.spans, len(body))]
        self._reply: tuple[object, list[bytes]] = None, []

    def replies(self, model: ModelInfo, ids: Sequence[str | None], outputs: Tensors) -> list[Reply] | None:
        if any(array.dtype.hasobject or not array.size for array in outputs.values()):
            return None
        form = [(array.dtype, array.shape[1:]) for array in outputs.values()]
        if self._reply[0] != form:
            message, spans = _response(array[: self.rows] for array in outputs.values())
            self._reply = form, [message[start:stop] for start, stop in _gaps(spans, len(message))]
        frames = self._reply[1]
        columns: list[Iterable[bytes]] = [repeat(frames[0])]
        for array, frame in zip(outputs.values(), frames[1:], strict=True):
            columns += [split_evenly(array, len(ids)), repeat(frame)]
        return list(zip(repeat(b""), zip(*columns, strict=False)))


class GraphPipeCodec(JsonCodec):
    def match(
        self, body: Body, json_size: int | None, model: ModelInfo, templates: TemplateCache
    ) -> Match | None:
        if type(body) is not bytes:
            return None
        key = "graphpipe", len(body)
        template = templates.get(key)
        # A request may leave out its input names, so a template holds only for one signature.
        if template is not None and template.signature is model.signature:
            for start, frame in template.frames:
                if not body.startswith(frame, start):
                    break
            else:
                return template, [body[start:stop] for start, stop in template.spans], None
        try:
            templates.add(key, _Template(body, model))
        except ValueError:
            return None
        return self.match(body, json_size, model, templates)

    def slow_size(self, body: Body, json_size: int | None) -> int:
        return len(body) if len(body) > SLOW_BYTES else 0

    def decode(self, body: Body, json_size: int | None, model: ModelInfo) -> DecodedRequest:
        reader = FlatReader(body)
        request, tensors = _request_without_values(reader, model.choices)
        signature = model.choices[request.method]
        if len(body) > SMALL_BODY:
            declared = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
            check_declared(signature, declared, self.max_objects)
        for name, tensor in tensors.items():
            try:
                request.inputs[name] = _values(reader, tensor)
            except ValueError as error:
                raise InvalidInput(f"input {name!r}: {error}") from None
        request.inputs = from_json_text(request.inputs, signature.inputs)
        return request

    def encode(self, model: ModelInfo, request: DecodedRequest, outputs: Tensors) -> Reply:
        return b"", [_response(to_json_text(outputs, model.signature.outputs).values())[0]]

    def encode_error(self, status: int, message: str) -> tuple[int, Reply]:
        """GraphPipe's client reads an error's message only from a reply with status 200."""
        if status in (401, 405):  # these are for any HTTP client, which may never have heard of GraphPipe
            return super().encode_error(status, message)
        return 200, (b"", [encode_error(status, message)])


def encode_error(code: int, message: str) -> bytes:
    return build(FlatTable([None, [FlatTable([code, message])]]))[0]


def encode_metadata(name: str, version: str, server: str, description: str, signature: Signature) -> bytes:
    def described(spec: TensorSpec) -> FlatTable:
        shape = [-1] if spec.shape is None else [-1 if n is None else n for n in spec.shape]
        return FlatTable([spec.name, "", _longs(shape), type_number(spec.dtype)])

    sides = ([described(spec) for spec in specs] for specs in (signature.inputs, signature.outputs))
    return build(FlatTable([name, version, server, description, *sides]))[0]


def encode_request(inputs: Tensors, outputs: Sequence[str]) -> bytes:
    message = FlatTable([None, list(inputs), [_table(array) for array in inputs.values()], outputs])
    return build(FlatTable([_INFER, message]))[0]


def decode_response(body: bytes) -> tuple[list[Array], list[tuple[int, str]]]:
    """The outputs in the order asked for, and each error's code and message."""
    reader = FlatReader(body)
    tables, errors = (reader.children(reader.root(), slot, _MAX_TENSORS) for slot in range(2))
    arrays = [_values(reader, _tensor(reader, table)) for table in tables]
    return arrays, [(reader.long(table, 0), reader.text(reader.child(table, 1))) for table in errors]


def decode_metadata(body: bytes) -> tuple[Signature, str]:
    """The signature and the description."""
    reader = FlatReader(body)

    def spec(table: int) -> TensorSpec:
        dtype = _dtype(reader.byte(table, 3))
        shape = reader.longs(table, 2, 32)
        return TensorSpec(reader.text(reader.child(table, 0)), bytes if dtype.hasobject else dtype, shape)

    root = reader.root()
    inputs, outputs = (map(spec, reader.children(root, slot, _MAX_TENSORS)) for slot in (4, 5))
    return Signature(inputs, outputs), reader.text(reader.child(root, 3))


def _request_without_values(
    reader: FlatReader, signatures: Signatures
) -> tuple[DecodedRequest, dict[str, _Tensor]]:
    root = reader.root()
    if (kind := reader.byte(root, 0)) != _INFER or (message := reader.child(root, 1)) is None:
        raise InvalidInput(f"expected a GraphPipe InferRequest or MetadataRequest, got type {kind}")
    names, outputs = (
        [reader.text(p) for p in reader.children(message, slot, _MAX_TENSORS)] for slot in (1, 3)
    )
    tables = reader.children(message, 2, _MAX_TENSORS)
    strings = (reader.byte(table, 0) == _STRING for table in tables)
    method = method_named(signatures, dict(zip(names if any(names) else [None], strings, strict=False)))
    names = names if any(names) else [spec.name for spec in signatures[method].inputs]
    if len(set(names)) != len(tables) or len(names) != len(tables):
        raise InvalidInput(f"expected one tensor for each of {listed(names)}, got {len(tables)}")
    if len(set(outputs)) < len(outputs):
        raise InvalidInput(f"expected each output to be named once, got {listed(outputs)}")
    tensors = {}
    for name, table in zip(names, tables, strict=True):
        try:
            tensors[name] = _tensor(reader, table)
        except InvalidInput as error:
            raise InvalidInput(f"input {name!r}: {error}") from None
    wanted = dict.fromkeys(outputs, True) if any(outputs) else None
    config = reader.text(reader.child(message, 0))
    return DecodedRequest({}, wanted, True, config=config, method=method), tensors


def _dtype(number: int) -> np.dtype[Any]:
    if number >= len(_TYPES) or (dtype := _TYPES[number]) is None:
        raise InvalidInput(f"expected a type from 1 to {len(_TYPES) - 1}, got {number}")
    return dtype


def _tensor(reader: FlatReader, table: int) -> _Tensor:
    shape = reader.longs(table, 1, 32)
    if min(shape, default=0) < 0:
        raise InvalidInput(f"expected a shape of lengths from 0 up, got {shape}")
    return _Tensor(table, _dtype(reader.byte(table, 0)), shape, *reader.span(table, 2))


def _values(reader: FlatReader, tensor: _Tensor) -> Array:
    if not tensor.dtype.hasobject:
        return binary_tensors.decode(reader.body, tensor.start, tensor.size, tensor.dtype, tensor.shape)
    count, found = binary_tensors.value_count(tensor.shape), reader.span(tensor.table, 3, 4)[1]
    if found != count:
        raise InvalidInput(f"expected {count:,} strings for shape {shape_text(tensor.shape)}, got {found:,}")
    strings = map(reader.string, reader.children(tensor.table, 3, count))
    return np.fromiter(strings, object, count).reshape(tensor.shape)


def _longs(values: Sequence[int]) -> FlatVector:
    return FlatVector(struct.pack(f"<{len(values)}q", *values), 8)


def _table(array: Array) -> FlatTable:
    if array.dtype.hasobject:  # the protocol has no null
        values: list[Any] = [None, [string or "" for string in array.ravel().tolist()]]
    else:
        values = [FlatVector(array.tobytes())]
    return FlatTable([type_number(array.dtype), _longs(array.shape), *values])


def _response(arrays: Iterable[Array]) -> tuple[bytes, list[tuple[int, int]]]:
    return build(FlatTable([[_table(array) for array in arrays]]))


def _gaps(spans: Sequence[tuple[int, int]], size: int) -> list[tuple[int, int]]:
    return [(before[1], after[0]) for before, after in pairwise([(0, 0), *sorted(spans), (size, size)])]

"""Inference as gRPC messages, for a server and for a client."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Array, Tensors, cast, shape_text
from rowcall.wire.codec import SLOW_BYTES, DecodedRequest, ModelInfo, Reply
from rowcall.wire.oip import binary_tensors
from rowcall.wire.oip.classification import top_classes
from rowcall.wire.oip.datatypes import DATATYPES, dtype_named
from rowcall.wire.oip.grpc_messages import MESSAGES
from rowcall.wire.template import MAX_TEMPLATE_BYTES, Match, RequestTemplate, TemplateCache, split_evenly

_Request, _Response = MESSAGES["ModelInferRequest"], MESSAGES["ModelInferResponse"]
_FINAL = _Response(parameters={"triton_final_response": {"bool_param": True}}).SerializeToString()
_FIELDS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


class _Template(RequestTemplate):
    def replies(self, model: ModelInfo, ids: Sequence[str | None], outputs: Tensors) -> list[Reply] | None:
        if any(array.dtype.hasobject or not array.size for array in outputs.values()):
            return None
        tensors = [_header(name, array[: self.rows]) for name, array in outputs.items()]
        # Two serialized messages, joined, parse as one message with the fields of both.
        common = _Response(
            model_name=model.name, model_version=model.version, outputs=tensors
        ).SerializeToString()
        raw = zip(*(split_evenly(array.tobytes(), len(ids)) for array in outputs.values()), strict=True)
        return [
            (b"", (common, _Response(id=request_id, raw_output_contents=contents).SerializeToString()))
            for request_id, contents in zip(ids, raw, strict=True)
        ]


class GrpcCodec:
    """Each `body` is a parsed `ModelInferRequest`."""

    def match(
        self, body: Any, json_size: int | None, model: ModelInfo, templates: TemplateCache
    ) -> Match | None:
        raw = body.raw_input_contents[:]
        if not raw or body.parameters:
            return None
        # Slicing protobuf's containers takes half as long as iterating over them.
        inputs = body.inputs[:]
        parts = tuple([part.SerializeToString() for part in inputs + body.outputs[:]])
        key = "grpc", (len(inputs), parts)  # an input and an output can have the same bytes
        template = templates.get(key)
        if template is None:
            try:
                request = self.decode(body, None, model)
                headers = [(name, array.dtype, array.shape) for name, array in request.inputs.items()]
                template = _Template(headers, DecodedRequest({}, request.outputs, True))
            except ValueError:
                return None
            if request.top or template.size > 1 << 16 or sum(map(len, parts)) > MAX_TEMPLATE_BYTES:
                return None
            templates.add(key, template)
        return (template, b"".join(raw), body.id) if list(map(len, raw)) == template.sizes else None

    def slow_size(self, body: Any, json_size: int | None) -> int:
        if body.raw_input_contents and all(tensor.datatype != "BYTES" for tensor in body.inputs):
            return 0
        size: int = body.ByteSize()
        return size if size > SLOW_BYTES else 0

    def decode(self, body: Any, json_size: int | None, model: ModelInfo) -> DecodedRequest:
        request = DecodedRequest(
            _tensors(body.inputs, body.raw_input_contents, "input"), binary=True, id=body.id
        )
        request.timeout = _count_parameter(body.parameters, "timeout") / 1e6 or None
        request.outputs = {output.name: True for output in body.outputs} or None
        request.top = {
            o.name: count for o in body.outputs if (count := _count_parameter(o.parameters, "classification"))
        }
        if any("shared_memory_region" in tensor.parameters for tensor in (*body.inputs, *body.outputs)):
            raise InvalidInput("this server does not have the shared memory extension")
        return request

    def encode(self, model: ModelInfo, request: DecodedRequest, outputs: Tensors) -> Reply:
        if request.top:
            outputs = top_classes(outputs, request.top, model.classes)
        # Always raw: Triton's client cannot read typed contents.
        response = _Response(model_name=model.name, model_version=model.version, id=request.id)
        _fill(response.outputs, response.raw_output_contents, outputs)
        return b"", [response.SerializeToString()]


def encode_stream_reply(response: bytes) -> bytes:
    """A `ModelStreamInferResponse` around a serialized `ModelInferResponse`, without parsing that again."""
    head, size = bytearray(b"\x12"), len(response) + len(_FINAL)  # the tag of field 2, `infer_response`
    while size > 0x7F:  # the field's length, as a varint
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return b"".join([head, response, _FINAL])


def encode_stream_error(request_id: str, message: str) -> bytes:
    error: bytes = MESSAGES["ModelStreamInferResponse"](error_message=message).SerializeToString()
    return error + encode_stream_reply(_Response(id=request_id).SerializeToString())


def encode_request(model: str, version: str, inputs: Tensors, outputs: Sequence[str]) -> Any:
    request = _Request(model_name=model, model_version=version, outputs=[{"name": name} for name in outputs])
    _fill(request.inputs, request.raw_input_contents, inputs)
    return request


def decode_response(response: Any) -> Tensors:
    return _tensors(response.outputs, response.raw_output_contents, "output")


def _header(name: str, array: Array) -> dict[str, Any]:
    return {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}


def _fill(tensors: Any, raw: Any, arrays: Tensors) -> None:
    for name, array in arrays.items():
        tensors.add(**_header(name, array))
        raw.append(binary_tensors.encode(array))


def _count_parameter(parameters: Any, name: str) -> int:
    if name not in parameters:
        return 0
    kind = parameters[name].WhichOneof("parameter_choice")
    if kind not in ("int64_param", "uint64_param") or (value := int(getattr(parameters[name], kind))) < 0:
        raise InvalidInput(f"the parameter {name}: expected a whole number from 0 up")
    return value


def _tensors(tensors: Sequence[Any], raw: Sequence[bytes], side: str) -> Tensors:
    if raw and len(raw) != len(tensors):
        raise InvalidInput(f"expected raw contents for each of {len(tensors)} {side}s, got {len(raw)}")
    arrays = {}
    for index, tensor in enumerate(tensors):
        try:
            if tensor.name in arrays:
                raise InvalidInput("expected it once, got it twice")
            arrays[tensor.name] = _array(tensor, raw[index] if raw else None)
        except ValueError as error:  # ours, or NumPy's about a shape that no array can have
            raise InvalidInput(f"{side} {tensor.name!r}: {str(error).removeprefix('data: ')}") from None
    return arrays


def _array(tensor: Any, raw: bytes | None) -> Array:
    dtype, shape = dtype_named(tensor.datatype), tensor.shape[:33]
    if len(shape) > 32 or min(shape, default=0) < 0:
        raise InvalidInput(f"expected a shape of at most 32 lengths from 0 up, got {shape}")
    filled = [field.name for field, _ in tensor.contents.ListFields()]
    if raw is not None:
        if filled:
            raise InvalidInput("expected either raw or typed contents, got both")
        return binary_tensors.decode(raw, 0, len(raw), dtype, shape)
    field = _FIELDS.get(tensor.datatype, "raw contents")
    values, count = getattr(tensor.contents, field, ()), binary_tensors.value_count(shape)
    if set(filled) - {field} or len(values) != count:
        came = f"{len(values):,} there" if set(filled) <= {field} else " and ".join(filled)
        raise InvalidInput(f"expected {count:,} values in {field} for {shape_text(shape)}, got {came}")
    if dtype.hasobject:
        return np.fromiter(values, object, len(values)).reshape(shape)
    wide = np.dtype(f"{dtype.kind}8") if dtype.kind in "iu" else dtype
    return cast(np.fromiter(values, wide, len(values)), dtype, "data").reshape(shape)

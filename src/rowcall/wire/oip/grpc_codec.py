"""Inference as gRPC messages, for a server and for a client."""

import math
import struct
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Array, Signature, Tensors, cast, listed, shape_text
from rowcall.tensors.methods import DEFAULT
from rowcall.tensors.spec import from_json_text, to_json_text
from rowcall.wire.codec import Body, DecodedRequest, ModelInfo, Reply
from rowcall.wire.declared import SMALL_BODY, check_declared, method_of
from rowcall.wire.oip import binary_tensors
from rowcall.wire.oip.datatypes import DATATYPES, dtype_named
from rowcall.wire.oip.grpc_messages import MESSAGES, field_head
from rowcall.wire.oip.grpc_request import LargeRequest, RepeatedRequest, fill_contents
from rowcall.wire.oip.http_body import ContentType, RequestParameters
from rowcall.wire.template import MAX_TEMPLATE_BYTES, Match, TemplateCache
from rowcall.wire.tensor_template import TensorTemplate, rounded_timeout, split_evenly

_Request, _Response = MESSAGES["ModelInferRequest"], MESSAGES["ModelInferResponse"]
_FINAL = _Response(parameters={"triton_final_response": {"bool_param": True}}).SerializeToString()
_ID, _RAW_OUTPUT, _INFER_RESPONSE = 3, 6, 2  # the numbers of the fields that are written by hand
_STEP = 1 << 16  # typed values that are converted at once, so that other threads get their turn
_CONTENTS = get_args(ContentType)
_FIELDS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


class _Template(TensorTemplate):
    def replies(self, model: ModelInfo, ids: Sequence[str | None], outputs: Tensors) -> list[Reply] | None:
        if 0 in [array.size for array in outputs.values()]:
            return None
        outputs = to_json_text(outputs, model.signature.outputs)
        tensors = [_header(name, array[: self.rows]) for name, array in outputs.items()]
        # Two serialized messages, joined, parse as one message with the fields of both.
        common = _Response(
            model_name=model.name, model_version=model.version, outputs=tensors
        ).SerializeToString()
        replies = [common + _id_field(request_id) if request_id else common for request_id in ids]
        for array in outputs.values():
            values = split_evenly(array, len(ids))
            heads = {size: field_head(_RAW_OUTPUT, size) for size in set(map(len, values))}
            replies = [reply + heads[len(own)] + own for reply, own in zip(replies, values, strict=True)]
        return [(b"", (reply,)) for reply in replies]


class GrpcCodec:
    """Each `body` is a parsed `ModelInferRequest`, a `RepeatedRequest` or a `LargeRequest`."""

    explains = False

    def match(
        self, body: Any, json_size: int | None, model: ModelInfo, templates: TemplateCache
    ) -> Match | None:
        if type(body) is RepeatedRequest:
            template = templates.get(("grpc frame", body.frame))
            if template and len(body.values) == template.sizes[0]:
                return template, [body.values], ""
            body = body.parsed()
        elif type(body) is LargeRequest:
            return None
        raw, frame, request_id = body.raw_input_contents[:], b"", body.id
        if len(raw) == 1:  # fields are written in order, so the values come last
            if request_id:
                body.id = ""
            frame = body.SerializeToString().removesuffix(raw[0])
            if request_id:
                body.id = request_id
            if (template := templates.get(("grpc frame", frame))) and len(raw[0]) == template.sizes[0]:
                return template, raw, request_id
        try:
            template = self._template(body, model, templates)
            pieces = template.from_raw(raw) if raw else _from_typed(body.inputs, template)
        except (ValueError, struct.error):
            return None
        if 0 < len(frame) <= MAX_TEMPLATE_BYTES and template.sizes[0]:
            templates.add(("grpc frame", frame), template)
        return template, pieces, request_id

    def _template(self, body: Any, model: ModelInfo, templates: TemplateCache) -> _Template:
        if body.parameters:
            _check_parameters(body.parameters)
        # Slicing protobuf's containers takes half as long as iterating over them.
        inputs, outputs = body.inputs[:], [output.SerializeToString() for output in body.outputs[:]]
        if body.raw_input_contents:
            parts = [tensor.SerializeToString() for tensor in inputs]
        else:
            parts = [
                (t.name, t.datatype, str(t.parameters) if t.parameters else "", *t.shape) for t in inputs
            ]
        timeout = rounded_timeout(_count_parameter(body.parameters, "timeout"))
        key = "grpc", timeout, len(inputs), *parts, *outputs  # an input and an output can have the same bytes
        template: _Template | None = templates.get(key)
        if template is None:
            request = self.decode(body, None, model)
            if request.top or request.method != DEFAULT or len(str(key)) > 4 * MAX_TEMPLATE_BYTES:
                raise ValueError
            headers = [(name, array.dtype, array.shape) for name, array in request.inputs.items()]
            empty = DecodedRequest({}, request.outputs, True, timeout=timeout / 1e6 if timeout else None)
            template = templates.add(key, _Template(headers, empty))
        return template

    def slow_size(self, body: Any, json_size: int | None) -> int:
        return len(body.data) if type(body) is LargeRequest else 0

    def decode(self, body: Any, json_size: int | None, model: ModelInfo) -> DecodedRequest:
        if type(body) is RepeatedRequest:
            body = body.parsed()
        if is_large := type(body) is LargeRequest:
            max_strings, (body, raw, typed) = body.max_strings, body.split()
        else:
            max_strings, raw, typed = math.inf, body.raw_input_contents, []
        signature = model.choices[method := method_of(model.choices, body.inputs)]
        if is_large or body.ByteSize() > SMALL_BODY:
            _check_inputs(body.inputs, signature, max_strings)
        inputs = from_json_text(_tensors(body.inputs, raw, "input", typed), signature.inputs)
        request = DecodedRequest(inputs, binary=True, id=body.id, method=method)
        _check_parameters(body.parameters)
        for tensor in body.inputs:
            _check_content_type(tensor.parameters)
        request.timeout = _count_parameter(body.parameters, "timeout") / 1e6 or None
        request.outputs = {output.name: True for output in body.outputs} or None
        request.top = {
            o.name: count for o in body.outputs if (count := _count_parameter(o.parameters, "classification"))
        }
        if any("shared_memory_region" in tensor.parameters for tensor in (*body.inputs, *body.outputs)):
            raise InvalidInput("this server does not have the shared memory extension")
        return request

    def encode(self, model: ModelInfo, request: DecodedRequest, outputs: Tensors) -> Reply:
        outputs = to_json_text(outputs, model.signature.outputs)
        # Always raw: Triton's client cannot read typed contents. The values are not copied into a message.
        tensors = [_header(name, array) for name, array in outputs.items()]
        response = _Response(
            model_name=model.name, model_version=model.version, id=request.id, outputs=tensors
        )
        parts = [response.SerializeToString()]
        for values in map(binary_tensors.encode, outputs.values()):
            parts += [field_head(_RAW_OUTPUT, len(values)), values]
        return b"", parts


def encode_stream_reply(response: Sequence[bytes]) -> list[bytes]:
    """A `ModelStreamInferResponse` around the parts of a `ModelInferResponse`, without parsing that again."""
    return [field_head(_INFER_RESPONSE, sum(map(len, response)) + len(_FINAL)), *response, _FINAL]


def encode_stream_error(request_id: str, message: str) -> list[bytes]:
    error: bytes = MESSAGES["ModelStreamInferResponse"](error_message=message).SerializeToString()
    return [error, *encode_stream_reply([_id_field(request_id)])]


def encode_request(model: str, version: str, inputs: Tensors, outputs: Sequence[str]) -> Any:
    request = _Request(model_name=model, model_version=version, outputs=[{"name": name} for name in outputs])
    for name, array in inputs.items():
        request.inputs.add(**_header(name, array))
        request.raw_input_contents.append(binary_tensors.encode(array))
    return request


def decode_response(response: Any) -> Tensors:
    return _tensors(response.outputs, response.raw_output_contents, "output")


def _from_typed(tensors: Sequence[Any], template: _Template) -> list[Any]:
    pieces = []
    for tensor, pack in zip(tensors, template.packers, strict=True):
        ((field, values),) = tensor.contents.ListFields()
        if field.name != _FIELDS.get(tensor.datatype):
            raise ValueError
        pieces.append(pack(*values[:]))
    return pieces


def _header(name: str, array: Array) -> dict[str, Any]:
    return {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}


def _id_field(request_id: str) -> bytes:
    text = request_id.encode()
    return field_head(_ID, len(text)) + text


def _check_parameters(parameters: Any) -> None:
    for name in parameters:
        if name not in RequestParameters.__struct_fields__:
            raise InvalidInput(f"unknown parameter {name!r:.80}: a request cannot set it")
    _check_content_type(parameters)


def _check_content_type(parameters: Any) -> None:
    if "content_type" in parameters and (kind := parameters["content_type"].string_param) not in _CONTENTS:
        raise InvalidInput(f"the parameter content_type: expected {listed(_CONTENTS)}, got {kind!r:.40}")


def _count_parameter(parameters: Any, name: str) -> int:
    if name not in parameters:
        return 0
    kind = parameters[name].WhichOneof("parameter_choice")
    if kind not in ("int64_param", "uint64_param") or (value := int(getattr(parameters[name], kind))) < 0:
        raise InvalidInput(f"the parameter {name}: expected a whole number from 0 up")
    return value


def _check_inputs(inputs: Sequence[Any], signature: Signature, max_strings: float) -> None:
    declared = []
    for tensor in inputs:
        try:
            declared.append((tensor.name, *_declared(tensor)))
        except InvalidInput as error:
            raise InvalidInput(f"input {tensor.name!r}: {error}") from None
    check_declared(signature, declared, max_strings)


def _declared(tensor: Any) -> tuple[np.dtype[Any], list[int]]:
    dtype, shape = dtype_named(tensor.datatype), tensor.shape[:33]
    if len(shape) > 32 or min(shape, default=0) < 0:
        raise InvalidInput(f"expected a shape of at most 32 lengths from 0 up, got {shape}")
    return dtype, shape


def _tensors(
    tensors: Sequence[Any], raw: Sequence[Body], side: str, typed: Sequence[list[memoryview]] = ()
) -> Tensors:
    """`typed` has the contents that were left out of the tensors of a large request."""
    if raw and len(raw) != len(tensors):
        raise InvalidInput(f"expected raw contents for each of {len(tensors)} {side}s, got {len(raw)}")
    arrays = {}
    for index, tensor in enumerate(tensors):
        try:
            if tensor.name in arrays:
                raise InvalidInput("expected it once, got it twice")
            arrays[tensor.name] = _array(tensor, raw[index] if raw else None, typed[index] if typed else [])
        except ValueError as error:  # ours, or NumPy's about a shape that no array can have
            raise InvalidInput(f"{side} {tensor.name!r}: {str(error).removeprefix('data: ')}") from None
    return arrays


def _array(tensor: Any, raw: Body | None, unparsed: list[memoryview]) -> Array:
    dtype, shape = _declared(tensor)
    if raw is not None:
        if any(unparsed) or tensor.contents.ListFields():
            raise InvalidInput("expected either raw or typed contents, got both")
        return binary_tensors.decode(raw, 0, len(raw), dtype, shape)
    field, count = _FIELDS.get(tensor.datatype, "raw contents"), binary_tensors.value_count(shape)
    if unparsed:
        fill_contents(tensor.contents, unparsed, field, count)
    filled = [each.name for each, _ in tensor.contents.ListFields()]
    values = getattr(tensor.contents, field, ())
    if set(filled) - {field} or len(values) != count:
        came = f"{len(values):,} there" if set(filled) <= {field} else " and ".join(filled)
        raise InvalidInput(f"expected {count:,} values in {field} for {shape_text(shape)}, got {came}")
    array = np.empty(count, f"{dtype.kind}8" if dtype.kind in "iu" else dtype)
    for start in range(0, count, _STEP):
        array[start : start + _STEP] = values[start : start + _STEP]
    return (array if dtype.hasobject else cast(array, dtype, "data")).reshape(shape)

"""The body of an Open Inference Protocol request and of its response, JSON with optional binary tensors."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Signature, Tensors, listed
from rowcall.tensors.methods import method_named, method_that
from rowcall.tensors.spec import from_json_text, to_json_text
from rowcall.wire import json_text
from rowcall.wire.codec import Body, DecodedRequest, ModelInfo, Reply
from rowcall.wire.declared import SMALL_BODY, check_declared, method_of
from rowcall.wire.oip import binary_tensors, json_tensors
from rowcall.wire.oip.datatypes import DATATYPES, DTYPES, dtype_named

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_ABSENT = msgspec.Raw(b"null")
#: Those of MLServer's that leave the values as they are. "base64" is one that does not.
ContentType = Literal["np", "pd", "str", "datetime"]


class TensorParameters(msgspec.Struct, gc=False):
    binary_data_size: Count | None = None
    binary_data: bool | None = None
    classification: Count | None = None
    content_type: ContentType | None = None
    shared_memory_region: str | None = None  # refused, because ignoring it would give a wrong answer


class InputTensor(msgspec.Struct, gc=False):
    name: str
    shape: Annotated[list[Count], msgspec.Meta(max_length=32)]
    datatype: str
    parameters: TensorParameters | None = None
    # A plain default would have to be written into the JSON schema, which msgspec cannot do for a `Raw`.
    data: msgspec.Raw = msgspec.field(default_factory=_ABSENT.copy)


class RequestedOutput(msgspec.Struct, gc=False):
    name: str
    parameters: TensorParameters | None = None


class RequestParameters(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """Any other is refused, since its sender expects it to change the answer."""

    binary_data_output: bool | None = None
    timeout: Count | None = None
    # Other servers' clients send these, and they change no answer.
    content_type: ContentType | None = None
    headers: Any = None
    priority: Any = None
    sequence_id: Any = None
    sequence_start: Any = None
    sequence_end: Any = None
    triton_enable_empty_final_response: Any = None


class InferRequest(msgspec.Struct, gc=False):
    inputs: list[InputTensor]
    outputs: list[RequestedOutput] | None = None
    parameters: RequestParameters | None = None
    id: str | None = None


class _Named(msgspec.Struct):
    name: str = ""


class _Names(msgspec.Struct):
    inputs: list[_Named]


class OutputTensor(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: dict[str, int] | None = None
    data: Any = None


class InferResponse(msgspec.Struct, omit_defaults=True, gc=False):
    model_name: str
    model_version: str
    outputs: list[OutputTensor]
    id: str | None = None


class _RemoteResponse(msgspec.Struct):
    outputs: list[InputTensor]


_DECODER = msgspec.json.Decoder(InferRequest)


def decode_request(
    body: Body, json_size: int | None, model: ModelInfo, max_objects: float = math.inf
) -> DecodedRequest:
    """`json_size` is the Inference-Header-Content-Length."""
    if json_size == 0:
        is_tensor = method_that(model.choices, partial(_is_row_of_numbers, len(body)))
        signature = model.choices[method := is_tensor or method_named(model.choices, {None: True})]
        inputs = from_json_text(_raw_input(body, signature), signature.inputs)
        return DecodedRequest(inputs, binary=True, method=method)
    message = _json_part(_DECODER, body, json_size)
    signature = model.choices[method := method_of(model.choices, message.inputs)]
    if len(body) > SMALL_BODY and all(tensor.datatype in DTYPES for tensor in message.inputs):
        declared = [(tensor.name, DTYPES[tensor.datatype], tensor.shape) for tensor in message.inputs]
        check_declared(signature, declared, max_objects)
    inputs = from_json_text(_tensors(message.inputs, body, json_size, "input"), signature.inputs)
    request = DecodedRequest(inputs, id=message.id, method=method)
    if parameters := message.parameters:
        request.binary = parameters.binary_data_output is True
        request.timeout = parameters.timeout / 1e6 if parameters.timeout else None
    if message.outputs:
        request.outputs, request.top = {}, {}
        for output in message.outputs:
            own = _supported(output.parameters or TensorParameters())
            request.outputs[output.name] = request.binary if own.binary_data is None else own.binary_data
            if own.classification:
                request.top[output.name] = own.classification
    return request


def encode_request(inputs: Tensors, outputs: Sequence[str], *, binary: bool) -> Reply:
    tensors, blobs = _encode_tensors(inputs, lambda _: binary)
    wanted = [
        {"name": name, "parameters": {"binary_data": True}} if binary else {"name": name} for name in outputs
    ]
    return json_text.encode({"inputs": tensors, "outputs": wanted}), blobs


def decode_response(body: bytes, json_size: int | None) -> Tensors:
    return _tensors(
        _json_part(msgspec.json.Decoder(_RemoteResponse), body, json_size).outputs, body, json_size, "output"
    )


def _json_part(decoder: msgspec.json.Decoder[T], body: Body, json_size: int | None) -> T:
    if json_size is not None and json_size > len(body):
        raise InvalidInput(
            f"Inference-Header-Content-Length: expected at most the body's {len(body):,}, got {json_size:,}"
        )
    text = bytes(body[:json_size])
    try:
        return json_text.decode(decoder, text)
    except msgspec.ValidationError as error:
        raise InvalidInput(_with_name(str(error), text)) from None


def _tensors(tensors: list[InputTensor], body: Body, json_size: int | None, side: str) -> Tensors:
    arrays, offset = {}, len(body) if json_size is None else json_size
    for tensor in tensors:
        try:
            if tensor.name in arrays:
                raise InvalidInput("expected it once, got it twice")
            dtype = dtype_named(tensor.datatype)
            size = _supported(tensor.parameters).binary_data_size if tensor.parameters else None
            if (size is None) == (tensor.data == _ABSENT):
                came = "neither" if size is None else "both"
                raise InvalidInput(f"expected either data or the parameter binary_data_size, got {came}")
            if size is None:
                arrays[tensor.name] = json_tensors.decode(bytes(tensor.data), dtype, tensor.shape)
            elif size > len(body) - offset:
                raise InvalidInput(f"expected {size:,} bytes of binary data, got {len(body) - offset:,}")
            else:
                arrays[tensor.name] = binary_tensors.decode(body, offset, size, dtype, tensor.shape)
                offset += size
        except ValueError as error:  # ours, or NumPy's about a shape that no array can have
            raise InvalidInput(f"{side} {tensor.name!r}: {str(error).removeprefix('data: ')}") from None
    if offset < len(body):
        raise InvalidInput(
            f"expected the body to end after {listed(arrays)}, got {len(body) - offset:,} more bytes"
        )
    return arrays


def encode_response(model: ModelInfo, request: DecodedRequest, outputs: Tensors) -> Reply:
    tensors, blobs = _encode_tensors(to_json_text(outputs, model.signature.outputs), request.wants_binary)
    return json_text.encode(InferResponse(model.name, model.version, tensors, request.id)), blobs


def _encode_tensors(
    arrays: Tensors, is_binary: Callable[[str], bool]
) -> tuple[list[OutputTensor], list[bytes]]:
    tensors, blobs = [], []
    for name, array in arrays.items():
        tensor = OutputTensor(name, DATATYPES[array.dtype], array.shape)
        if is_binary(name):
            blobs.append(binary_tensors.encode(array))
            tensor.parameters = {"binary_data_size": len(blobs[-1])}
        else:
            try:
                tensor.data = msgspec.Raw(json_tensors.encode(array))
            except InvalidInput as error:
                raise InvalidInput(f"output {name!r}: {error}") from None
        tensors.append(tensor)
    return tensors, blobs


def _supported(parameters: TensorParameters) -> TensorParameters:
    if parameters.shared_memory_region:
        raise InvalidInput("this server does not have the shared memory extension")
    return parameters


def _with_name(problem: str, text: bytes) -> str:
    """msgspec's message, with the name of the input that it gives by index."""
    if place := re.search(r"\$\.inputs\[(\d+)\]", problem):
        with suppress(msgspec.DecodeError, InvalidInput, IndexError):  # a second "inputs" may be shorter
            if name := json_text.decode(msgspec.json.Decoder(_Names), text).inputs[int(place[1])].name:
                return f"input {name!r}: {problem}"
    return f"not an inference request: {problem}"


def _is_row_of_numbers(size: int, signature: Signature) -> bool:
    """A body with no JSON has no name and no type, so only its size tells a tensor from a file."""
    if len(signature.inputs) != 1 or (spec := signature.inputs[0]).is_string or not spec.shape:
        return False
    fixed, free = spec.dtype.itemsize * math.prod(n or 1 for n in spec.shape), spec.shape[1:].count(None)
    return size == fixed or (free == 1 and size % fixed == 0)


def _raw_input(body: Body, signature: Signature) -> Tensors:
    """The whole body as one row of the model's only input."""
    spec = signature.inputs[0] if len(signature.inputs) == 1 else None
    if spec is None or not spec.shape or spec.shape[1:].count(None) > 1:
        raise InvalidInput(
            "a body with no JSON needs a model of one input with at most one free axis besides the rows, "
            f"got {listed(map(str, signature.inputs))}"
        )
    if spec.is_string or spec.is_json:
        return {spec.name: np.array(bytes(body), dtype=object, ndmin=len(spec.shape))}
    axes = [spec.shape[0] or 1, *spec.shape[1:]]
    free = len(body) // max(1, spec.dtype.itemsize * math.prod(n for n in axes if n is not None))
    try:
        shape = [free if n is None else n for n in axes]
        return {spec.name: binary_tensors.decode(body, 0, len(body), spec.dtype, shape)}
    except InvalidInput as error:
        raise InvalidInput(f"input {spec.name!r}: {error}") from None

"""The body of an Open Inference Protocol request and of its response, JSON with optional binary tensors."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Signature, Tensors, listed
from rowcall.wire import json_text
from rowcall.wire.oip import binary_tensors, json_tensors
from rowcall.wire.oip.datatypes import DATATYPES, dtype_named
from rowcall.wire.query import Query, Reply

Body = bytes | memoryview
T = TypeVar("T")

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_ABSENT = msgspec.Raw(b"null")


class _TensorParameters(msgspec.Struct, gc=False):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    classification: _Size | None = None
    shared_memory_region: str | None = None  # refused: passing over it would answer another question


class _Input(msgspec.Struct, gc=False):
    name: str
    shape: Annotated[list[_Size], msgspec.Meta(max_length=32)]
    datatype: str
    parameters: _TensorParameters | None = None
    data: msgspec.Raw = _ABSENT


class _Output(msgspec.Struct, gc=False):
    name: str
    parameters: _TensorParameters | None = None


class _Parameters(msgspec.Struct, gc=False):
    binary_data_output: bool | None = None
    timeout: _Size | None = None


class _Request(msgspec.Struct, gc=False):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None
    id: str | None = None


class _Named(msgspec.Struct):
    name: str = ""


class _Names(msgspec.Struct):
    inputs: list[_Named]


class Answer(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: dict[str, int] | None = None
    data: Any = None


class Response(msgspec.Struct, omit_defaults=True, gc=False):
    model_name: str
    model_version: str
    outputs: list[Answer]
    id: str | None = None


class _Reply(msgspec.Struct):
    outputs: list[_Input]


_DECODER = msgspec.json.Decoder(_Request)
_encode = msgspec.json.Encoder().encode


def decode_request(body: Body, json_size: int | None, signature: Signature) -> Query:
    """`json_size` is the Inference-Header-Content-Length. Only a body with no JSON needs the signature."""
    if json_size == 0:
        return Query(_raw_input(body, signature), binary=True)
    request = _json_part(_DECODER, body, json_size)
    query = Query(_tensors(request.inputs, body, json_size, "input"), id=request.id)
    if parameters := request.parameters:
        query.binary = parameters.binary_data_output is True
        query.timeout = parameters.timeout / 1e6 if parameters.timeout else None
    if request.outputs:
        query.outputs, query.top = {}, {}
        for output in request.outputs:
            own = _supported(output.parameters or _TensorParameters())
            query.outputs[output.name] = query.binary if own.binary_data is None else own.binary_data
            if own.classification:
                query.top[output.name] = own.classification
    return query


def encode_request(inputs: Tensors, outputs: Sequence[str], *, binary: bool) -> Reply:
    tensors, blobs = _answers(inputs, lambda _: binary)
    wanted = [
        {"name": name, "parameters": {"binary_data": True}} if binary else {"name": name} for name in outputs
    ]
    return _encode({"inputs": tensors, "outputs": wanted}), blobs


def decode_response(body: bytes, json_size: int | None) -> Tensors:
    return _tensors(
        _json_part(msgspec.json.Decoder(_Reply), body, json_size).outputs, body, json_size, "output"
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


def _tensors(tensors: list[_Input], body: Body, json_size: int | None, side: str) -> Tensors:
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


def encode_response(model: str, version: str, query: Query, outputs: Tensors) -> Reply:
    answers, blobs = _answers(outputs, query.wants_binary)
    return _encode(Response(model, version, answers, query.id)), blobs


def _answers(arrays: Tensors, is_binary: Callable[[str], bool]) -> tuple[list[Answer], list[bytes]]:
    answers, blobs = [], []
    for name, array in arrays.items():
        answer = Answer(name, DATATYPES[array.dtype], array.shape)
        if is_binary(name):
            blobs.append(binary_tensors.encode(array))
            answer.parameters = {"binary_data_size": len(blobs[-1])}
        else:
            try:
                answer.data = msgspec.Raw(json_tensors.encode(array))
            except InvalidInput as error:
                raise InvalidInput(f"output {name!r}: {error}") from None
        answers.append(answer)
    return answers, blobs


def _supported(parameters: _TensorParameters) -> _TensorParameters:
    if parameters.shared_memory_region:
        raise InvalidInput("this server does not have the shared memory extension")
    return parameters


def _with_name(problem: str, text: bytes) -> str:
    if place := re.search(r"\$\.inputs\[(\d+)\]", problem):
        with suppress(msgspec.DecodeError, InvalidInput, IndexError):  # a second "inputs" may be shorter
            if name := json_text.decode(msgspec.json.Decoder(_Names), text).inputs[int(place[1])].name:
                return f"input {name!r}: {problem}"
    return f"not an inference request: {problem}"


def _raw_input(body: Body, signature: Signature) -> Tensors:
    """The whole body as one row of the model's only input."""
    spec = signature.inputs[0] if len(signature.inputs) == 1 else None
    if spec is None or not spec.shape or spec.shape[1:].count(None) > 1:
        raise InvalidInput(
            "a body with no JSON needs a model of one input with at most one free axis besides the rows, "
            f"got {listed(map(str, signature.inputs))}"
        )
    if spec.is_string:
        return {spec.name: np.array(bytes(body), dtype=object, ndmin=len(spec.shape))}
    axes = [spec.shape[0] or 1, *spec.shape[1:]]
    free = len(body) // max(1, spec.dtype.itemsize * math.prod(n for n in axes if n is not None))
    try:
        shape = [free if n is None else n for n in axes]
        return {spec.name: binary_tensors.decode(body, 0, len(body), spec.dtype, shape)}
    except InvalidInput as error:
        raise InvalidInput(f"input {spec.name!r}: {error}") from None

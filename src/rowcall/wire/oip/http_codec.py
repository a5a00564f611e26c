"""The Open Inference Protocol over HTTP as a codec, with templates for small requests."""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, chain, pairwise, repeat
from typing import Any

import msgspec

from rowcall.tensors import Tensors
from rowcall.tensors.spec import to_json_text
from rowcall.wire import json_text
from rowcall.wire.codec import SLOW_BYTES, SLOW_COPY, Body, DecodedRequest, JsonCodec, ModelInfo, Reply
from rowcall.wire.oip.datatypes import DATATYPES, dtype_named
from rowcall.wire.oip.http_body import (
    ContentType,
    Count,
    InferResponse,
    OutputTensor,
    decode_request,
    encode_response,
)
from rowcall.wire.template import MAX_TEMPLATE_BYTES, Match, TemplateCache
from rowcall.wire.tensor_template import TensorTemplate, rounded_timeout, split_evenly


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """A request with any field that is not listed here gets no template."""


class _InputParameters(_Strict):
    binary_data_size: Count | None = None
    content_type: ContentType | None = None


class _Input(_Strict):
    name: str
    shape: list[int]
    datatype: str
    parameters: _InputParameters | None = None
    data: list[Any] | None = None


class _Encoding(_Strict):
    binary_data: bool


class _Output(_Strict):
    name: str
    parameters: _Encoding | None = None


class _Parameters(_Strict):
    binary_data_output: bool = False
    timeout: Count | None = None
    content_type: ContentType | None = None


class _Request(_Strict):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    parameters: _Parameters | None = None
    id: str | None = None
    model_name: str | None = None  # KServe's client repeats it here


_decode = msgspec.json.Decoder(_Request).decode
_decode_values = msgspec.json.Decoder(list[int | float]).decode
_encode = msgspec.json.Encoder().encode
_split_at_id = re.compile(rb'(?<="id":) ?"([ !#-\[\]-~]*)"').split  # an id in ASCII, with no escapes


class _Template(TensorTemplate):
    def __init__(self, request: _Request) -> None:
        headers = [(tensor.name, dtype_named(tensor.datatype), tensor.shape) for tensor in request.inputs]
        parameters = request.parameters or _Parameters()
        binary, timeout = parameters.binary_data_output, parameters.timeout
        outputs = {
            o.name: o.parameters.binary_data if o.parameters else binary for o in request.outputs or ()
        }
        super().__init__(
            headers, DecodedRequest({}, outputs or None, binary, timeout=timeout / 1e6 if timeout else None)
        )
        self._reply: tuple[object, list[bytes]] = None, []  # the last reply's form, and its frames

    def replies(self, model: ModelInfo, ids: Sequence[str | None], outputs: Tensors) -> list[Reply] | None:
        """Replies of one form differ only in their values and ids, so the JSON around those is made once."""
        count, request = len(ids), self.request
        form: tuple[object, ...] = model.name, model.version
        holes, blobs = [], []
        for name, array in outputs.items():
            dtype = array.dtype
            if not array.size:
                return None
            if dtype.hasobject:
                array = to_json_text({name: array}, model.signature.outputs)[name]
            form += name, dtype, array.shape[1:]
            if request.wants_binary(name):
                blobs.append(split_evenly(array, count))
                if dtype.hasobject:
                    holes.append([b"%d" % len(blob) for blob in blobs[-1]])
                continue
            table = array if array.ndim == 2 and self.rows == 1 else array.reshape(count, -1)
            if not dtype.hasobject:
                text = _encode(table.tolist())
                if text.find(b"null") >= 0:  # msgspec's word for NaN and the infinities
                    return None
                holes.append(text[2:-2].split(b"],["))
            elif set(map(type, array.flat)) == {str}:
                holes.append([_encode(strings)[1:-1] for strings in table.tolist()])
            else:
                return None
        if self._reply[0] != form:
            self._reply = form, self._frames(model, outputs)
        frames = self._reply[1]
        if count > 4 and not holes and ids.count(None) == count:  # they all have the same JSON
            return list(zip(repeat(frames[0]), zip(*blobs, strict=True)))
        replies: list[Reply] = []
        for request_id in ids:  # `zip` and `enumerate` would cost a lone request more than this whole loop
            index, text, place = len(replies), frames[0], 0
            own: tuple[bytes, ...] = ()
            for values in holes:
                place += 1  # noqa: SIM113
                text += values[index] + frames[place]
            for values in blobs:
                own += (values[index],)
            if request_id is not None:
                text = b'%b,"id":%b}' % (text[:-1], _encode(request_id))
            replies.append((text, own))
        return replies

    def _frames(self, model: ModelInfo, outputs: Tensors) -> list[bytes]:
        """One reply's JSON, cut where values and their sizes go. JSON holds no zero byte of its own."""
        tensors = []
        for name, array in outputs.items():
            tensors.append(OutputTensor(name, DATATYPES[array.dtype], (self.rows, *array.shape[1:])))
            if self.request.wants_binary(name):
                size: Any = msgspec.Raw(b"\0") if array.dtype.hasobject else array[: self.rows].nbytes
                tensors[-1].parameters = {"binary_data_size": size}
            else:
                tensors[-1].data = msgspec.Raw(b"[\0]")
        return json_text.encode_utf8(InferResponse(model.name, model.version, tensors)).split(b"\0")


class OipCodec(JsonCodec):
    encode = staticmethod(encode_response)

    def decode(self, body: Body, json_size: int | None, model: ModelInfo) -> DecodedRequest:
        return decode_request(body, json_size, model, self.max_objects)

    def slow_size(self, body: Body, json_size: int | None) -> int:
        if len(body) <= SLOW_BYTES:
            return 0
        return len(body) * (
            len(body) > SLOW_COPY
            or json_size is None
            or json_size > SLOW_BYTES
            or b"BYTES" in bytes(body[:json_size])
        )

    def match(
        self, body: Body, json_size: int | None, model: ModelInfo, templates: TemplateCache
    ) -> Match | None:
        """Clients repeat the same bytes around the values of a lone tensor, so most requests need no parsing.

        That frame is the JSON header before binary values, or the JSON with its first "data" array emptied.
        """
        if type(body) is not bytes:
            return None
        try:
            if json_size is not None:
                frame, values = body[:json_size], body[json_size:]
            else:
                stop = body.find(b"]", start := body.find(b'"data":')) + 1
                start = body.rfind(b"[", start, stop)
                frame, values = body[:start] + b"[]" + body[stop:], body[start:stop]
            key: Any = frame
            found, request_id = templates.get(frame), None
            if found is None and len(parts := _split_at_id(frame, 1)) == 3:
                key = "oip id", parts[0], parts[2]
                found, request_id = templates.get(key), parts[1].decode()
            if found is not None:
                template, size = found  # a frame of JSON values has no size
                if json_size is None and not size:
                    return template, [template.packers[0](*_decode_values(values))], request_id
                if json_size is not None and len(values) == size > 0:
                    return template, [values], request_id
            template, pieces, parsed_id = match = _match_by_parsing(body, json_size, templates)
            is_lone = len(pieces) == 1 and template.sizes[0]  # and holds no strings
            if is_lone and len(frame) <= MAX_TEMPLATE_BYTES and request_id == parsed_id:
                _remember_frame(key, template, pieces[0], values, json_size is not None, templates)
            return match
        except (ValueError, TypeError, msgspec.DecodeError, struct.error, OverflowError, RecursionError):
            return None


def _match_by_parsing(
    body: bytes, json_size: int | None, templates: TemplateCache
) -> tuple[_Template, list[Any], str | None]:
    request = _decode(body[:json_size])
    request_id, request.id = request.id, None
    if request.parameters:
        request.parameters.timeout = rounded_timeout(request.parameters.timeout)
    data, sizes = [], []
    for tensor in request.inputs:
        if tensor.data is not None:
            data.append(tensor.data)
        if tensor.parameters and tensor.parameters.binary_data_size is not None:
            sizes.append(tensor.parameters.binary_data_size)
        tensor.data = tensor.parameters = None
    key = "oip", _encode(request)
    start = len(body) if json_size is None else json_size
    if len(key[1]) > MAX_TEMPLATE_BYTES or (data and sizes) or start + sum(sizes) != len(body):
        raise ValueError
    template = templates.get(key) or templates.add(key, _Template(request))
    if sizes:
        spans = pairwise(accumulate(sizes, initial=start))
        return template, template.from_raw([body[a:b] for a, b in spans]), request_id
    pieces, has_booleans = [], body.find(b"true") >= 0 or body.find(b"false") >= 0
    for pack, values, tensor in zip(template.packers, data, request.inputs, strict=True):
        flat = _flattened(values, tensor.shape) if values and type(values[0]) is list else values
        if has_booleans and tensor.datatype != "BOOL" and bool in map(type, flat):
            raise ValueError  # `struct` would take it for a number
        pieces.append(pack(*flat))
    return template, pieces, request_id


def _flattened(values: list[Any], shape: Sequence[int]) -> list[Any]:
    for length in shape[1:]:
        if set(map(list.__len__, values)) != {length}:
            raise ValueError
        values = list(chain.from_iterable(values))
    return values


def _remember_frame(
    key: Any, template: _Template, piece: Any, values: bytes, binary: bool, templates: TemplateCache
) -> None:
    """Only if the parser reads what was cut out of the frame. It may not, as when a key is written twice."""
    frame, other_id = (key, None) if type(key) is bytes else (key[1] + b'"\\n"' + key[2], "\n")
    with suppress(ValueError, msgspec.DecodeError, struct.error, OverflowError):
        request = _decode(frame)
        if binary:
            clean = piece == values
        else:
            packed = template.packers[0](*_decode_values(values))
            clean = piece == packed and _is_empty(request.inputs[0].data)
        if clean and request.id == other_id:
            templates.add(key, (template, len(values) * binary))


def _is_empty(data: object) -> bool:
    return data == [] or (type(data) is list and len(data) == 1 and _is_empty(data[0]))

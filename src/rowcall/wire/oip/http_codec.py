"""The Open Inference Protocol over HTTP as a codec, with templates for small numeric requests."""

import math
import struct
from collections.abc import Sequence
from itertools import repeat

import msgspec

from rowcall.tensors import Tensors
from rowcall.wire import json_text
from rowcall.wire.codec import SLOW_BYTES, SLOW_COPY, Body, DecodedRequest, JsonCodec, ModelInfo, Reply
from rowcall.wire.oip.datatypes import DATATYPES, dtype_named
from rowcall.wire.oip.http_body import InferResponse, OutputTensor, decode_request, encode_response
from rowcall.wire.template import MAX_TEMPLATE_BYTES, Match, RequestTemplate, TemplateCache, split_evenly


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """A request with any field that is not headers here gets no template."""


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


class _Template(RequestTemplate):
    def __init__(self, request: _Request) -> None:
        headers = [(tensor.name, dtype_named(tensor.datatype), tensor.shape) for tensor in request.inputs]
        binary = request.parameters is not None and request.parameters.binary_data_output
        outputs = {
            o.name: o.parameters.binary_data if o.parameters else binary for o in request.outputs or ()
        }
        super().__init__(headers, DecodedRequest({}, outputs or None, binary))
        sizes = [tensor.parameters.binary_data_size for tensor in request.inputs if tensor.parameters]
        if sizes not in ([], self.sizes):
            raise ValueError
        self.binary = bool(sizes)
        self._reply: tuple[object, list[bytes]] = None, []  # the last reply's form, and its frames
        codes = (
            (math.prod(shape), dtype.char.replace("l", "q").replace("L", "Q")) for _, dtype, shape in headers
        )
        self.packers = [struct.Struct(f"={count}{code}").pack for count, code in codes]

    def replies(self, model: ModelInfo, ids: Sequence[str | None], outputs: Tensors) -> list[Reply] | None:
        """Replies of one form differ only in their values and ids, so the JSON around those is made once."""
        count, request = len(ids), self.request
        form: tuple[object, ...] = model.name, model.version
        numbers, blobs = [], []
        for name, array in outputs.items():
            dtype = array.dtype
            if dtype.hasobject or not array.size:
                return None
            form += name, dtype, array.shape[1:]
            if request.wants_binary(name):
                blobs.append(split_evenly(array.tobytes(), count))
            else:
                table = array if array.ndim == 2 and self.rows == 1 else array.reshape(count, -1)
                text = _encode(table.tolist())
                if text.find(b"null") >= 0:  # msgspec's word for NaN and the infinities
                    return None
                numbers.append(text[2:-2].split(b"],["))
        if self._reply[0] != form:
            self._reply = form, self._frames(model, outputs)
        frames = self._reply[1]
        if count > 4 and not numbers and ids.count(None) == count:  # they all have the same JSON
            return list(zip(repeat(frames[0]), zip(*blobs, strict=True)))
        replies: list[Reply] = []
        for request_id in ids:  # `zip` and `enumerate` would cost a lone request more than this whole loop
            index, text, place = len(replies), frames[0], 0
            own: tuple[bytes, ...] = ()
            for values in numbers:
                place += 1  # noqa: SIM113
                text += values[index] + frames[place]
            for values in blobs:
                own += (values[index],)
            if request_id is not None:
                text = b'%b,"id":%b}' % (text[:-1], _encode(request_id))
            replies.append((text, own))
        return replies

    def _frames(self, model: ModelInfo, outputs: Tensors) -> list[bytes]:
        """One reply's JSON, cut where the values go. JSON holds no zero byte of its own."""
        tensors = []
        for name, array in outputs.items():
            tensors.append(OutputTensor(name, DATATYPES[array.dtype], (self.rows, *array.shape[1:])))
            if self.request.wants_binary(name):
                tensors[-1].parameters = {"binary_data_size": array[: self.rows].nbytes}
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
        """Clients repeat the same bytes around their values, so most requests are matched without parsing."""
        if type(body) is not bytes:
            return None
        frame = values = b""
        try:
            if json_size is not None:  # binary tensors, after a JSON header
                template = templates.get(body[:json_size])
                if template and template.binary and len(body) - json_size == template.size:
                    return template, body[json_size:], None
            else:  # the frame is the JSON with its first "data" array emptied
                start = body.find(b'"data":') + 7
                stop = body.find(b"]", start) + 1
                if start >= 7 and stop and len(body) - (stop - start) <= MAX_TEMPLATE_BYTES:
                    frame, values = body[:start] + b"[]" + body[stop:], body[start:stop]
                    if (template := templates.get(frame)) and not template.binary:
                        return template, template.packers[0](*_decode_values(values)), None
            if values.count(b"[") > 1 or body.find(b'"timeout"', 0, json_size) >= 0:
                return None  # nested values and timeouts get no template, so parsing would be wasted
            return _match_by_parsing(body, json_size, frame, values, templates)
        except (ValueError, msgspec.DecodeError, struct.error, OverflowError):
            return None


def _match_by_parsing(
    body: bytes, json_size: int | None, frame: bytes, values: bytes, templates: TemplateCache
) -> Match | None:
    """Also stores the template under the request's header or frame, if the next request may repeat that."""
    text = body[:json_size]
    request = _decode(text)
    request_id, request.id = request.id, None
    data = []
    for tensor in request.inputs:
        if tensor.data is not None:
            data.append(tensor.data)
            tensor.data = None
    key = "oip", _encode(request)
    if len(key[1]) > MAX_TEMPLATE_BYTES:
        return None
    template = templates.get(key) or templates.add(key, _Template(request))
    if template.binary:
        if data or json_size is None or len(body) - json_size != template.size:
            return None
        if request_id is None and len(text) <= MAX_TEMPLATE_BYTES:
            templates.add(text, template)
        return template, body[json_size:], request_id
    if len(data) != len(template.packers) or json_size not in (None, len(body)):
        return None
    # Packing refuses a wrong count, a fraction for an integer, and a value out of range.
    if len(data) == 1:
        if frame and request_id is None and _is_split_cleanly(frame, values, data[0]):
            templates.add(frame, template)
        return template, template.packers[0](*data[0]), request_id
    return template, b"".join([pack(*v) for pack, v in zip(template.packers, data, strict=True)]), request_id


def _is_split_cleanly(frame: bytes, values: bytes, data: list[int | float]) -> bool:
    """If "data" is written twice, the text that was cut out may not be the array that the parser uses."""
    return bool(data) and _decode_values(values) == data and _decode(frame).inputs[0].data == []

"""The codecs: a message is refused as invalid, or means the same to every path and to an outside reader."""

import json
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from rowcall import InvalidInput
from rowcall.server.apis import records
from rowcall.server.apis.csv_body import CsvCodec
from rowcall.wire.codec import DecodedRequest
from rowcall.wire.graphpipe import codec as graphpipe
from rowcall.wire.oip import grpc_codec, http_body
from rowcall.wire.oip.classification import top_classes
from rowcall.wire.oip.datatypes import DTYPES
from rowcall.wire.oip.grpc_messages import MESSAGES
from rowcall.wire.oip.http_codec import OipCodec
from rowcall.wire.records.codec import RecordsCodec
from rowcall.wire.records.mlflow import MlflowCodec
from rowcall.wire.records.tf_serving import TfServingCodec
from rowcall.wire.template import TemplateCache
from tests.serving import model_info

MODEL = model_info((None, None))
TENSORS = [
    *({"x": np.arange(6).reshape(2, 3).astype(d)} for d in DTYPES.values() if not d.hasobject),
    {"x": np.array([[np.nan, -np.inf]], "f4"), "y": np.array([7])},
    {"x": np.array([['a"[', "é"]], object), "y": np.array(1.5)},
    {"x": np.zeros((0, 2), "f4")},
]
# The cache is shared by all inputs and protocols, as in a server. No template may match the wrong request.
TEMPLATES = TemplateCache()
HTTP, GRAPHPIPE, GRPC = OipCodec(), graphpipe.GraphPipeCodec(), grpc_codec.GrpcCodec()
RECORD_CODECS = RecordsCodec(), RecordsCodec(1), TfServingCodec(), MlflowCodec(), CsvCodec()
RECORD_MODELS = MODEL, model_info((None,), str)
KEEPING_MODEL = model_info((None,), str)
KEEPING_MODEL.keep = ("y",)


def contents(tensors):
    return [
        (n, a.dtype, a.shape, a.tolist() if a.dtype.hasobject else a.tobytes()) for n, a in tensors.items()
    ]


def decoded(codec, body, json_size=None):
    """The query, or None if it is refused. It is also answered, with its own inputs as the outputs."""
    codec.slow_size(body, json_size)
    match = codec.match(body, json_size, MODEL, TEMPLATES)
    try:
        query = codec.decode(body, json_size, MODEL)
    except InvalidInput:
        if match is not None:  # then the fast path refuses it a step later
            with pytest.raises(ValueError):
                MODEL.signature.check(match[0].join([match[1]], MODEL.signature))
        return None
    if match is not None:
        template, values, own_id = match
        assert contents(template.join([values], MODEL.signature)) == contents(query.inputs)
        assert (template.request.outputs, template.request.binary, own_id) == (
            query.outputs,
            query.binary,
            query.id,
        )
        assert (query.timeout or 0) / 2 <= (template.request.timeout or 0) <= (query.timeout or 0)
        assert not (query.top or query.config)
    with suppress(InvalidInput):
        MODEL.signature.check(query.inputs)
    if all(name in query.inputs for name in query.outputs or ()):
        outputs = {name: query.inputs[name] for name in query.outputs or query.inputs}
        with suppress(InvalidInput):
            top, query.top = query.top or {}, None
            codec.encode(MODEL, query, top_classes(outputs, top, None))
    return query


def framed(data):
    """A zero byte stands for Inference-Header-Content-Length, which then follows the JSON as it mutates."""
    text, mark, blob = data.partition(b"\0")
    return text + blob, len(text) if mark else None


def http_request(data):
    decoded(HTTP, *framed(data))


def http_requests():
    for tensors in TENSORS:
        yield http_body.encode_request(tensors, ["x"], binary=False)[0]
        text, blobs = http_body.encode_request(tensors, ["x"], binary=True)
        yield b"".join([text, b"\0", *blobs])
    yield bytes(9)
    extras = {"id": "a", "model_name": "m", "parameters": {"timeout": 5, "binary_data_output": True}}
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [[1, 2.5], [3e10, -4]]}
    top = [{"name": "x", "parameters": {"classification": 2}}]
    yield json.dumps({"inputs": [tensor], "outputs": top, **extras}).encode()


def json_tensor(data):
    """A type, a rank and two lengths, then the values. Python's own reader says what they are."""
    if len(data) < 4:
        return
    datatype, shape = list(DTYPES)[data[0] % len(DTYPES)], [n % 4 for n in data[2 : 2 + data[1] % 3]]
    head = json.dumps({"name": "x", "datatype": datatype, "shape": shape})[:-1].encode()
    body = b'{"inputs": [%b, "data": %b}]}' % (head, data[4:])
    if (query := decoded(HTTP, body)) is None:
        return
    for tensor in json.loads(body)["inputs"]:
        got, sent = query.inputs[tensor["name"]].ravel(), np.array(tensor["data"], object).ravel()
        if not got.size:  # empty arrays may be nested in any way
            assert not json.dumps(tensor["data"]).strip("[], ")
        elif got.dtype.kind == "f":
            np.testing.assert_array_equal(got, sent.astype(float).astype(got.dtype))
        else:
            assert got.tolist() == sent.tolist()


def json_tensors():
    texts = [b"[1, 0, 1, 1]", b"[[1.0, 2], [3e0, -4]]", b"[NaN, -Infinity, Infinity, 1e-50]"]
    texts += [
        b"[true, false, true, true]",
        rb'[["a", "\u00e9\"]"], ["NaN", ""]]',
        b"[9007199254740993,1,2,3]",
    ]
    return [bytes([kind, 2, 2, 2]) + text for kind in range(len(DTYPES)) for text in texts]


def graphpipe_request(data):
    with suppress(InvalidInput):
        graphpipe.is_metadata_request(data)
    decoded(GRAPHPIPE, data)


def graphpipe_requests():
    return [graphpipe.METADATA_REQUEST, *(graphpipe.encode_request(tensors, ["x"]) for tensors in TENSORS)]


def grpc_request(data):
    with suppress(DecodeError):
        decoded(GRPC, MESSAGES["ModelInferRequest"].FromString(data))


def grpc_requests():
    for tensors in TENSORS:
        yield grpc_codec.encode_request("m", "", tensors, ["x"]).SerializeToString()
    top = [{"name": "x", "parameters": {"classification": {"int64_param": 1}}}]
    for datatype, field in grpc_codec._FIELDS.items():
        values = {
            field: [b"a", b""] if datatype == "BYTES" else [True, False] if datatype == "BOOL" else [1, 300]
        }
        tensor = {"name": "x", "datatype": datatype, "shape": [1, 2], "contents": values}
        timeout = {"timeout": {"uint64_param": 9}}
        yield MESSAGES["ModelInferRequest"](
            inputs=[tensor], outputs=top, parameters=timeout
        ).SerializeToString()


def records_request(data):
    """The first byte picks the protocol and the model. Plain records mean what Python's own reader says."""
    if not data:
        return
    codec, model = (
        RECORD_CODECS[data[0] % len(RECORD_CODECS)],
        RECORD_MODELS[data[0] // 8 % len(RECORD_MODELS)],
    )
    with suppress(InvalidInput):
        request = codec.decode(data[1:], None, model)
        text, _ = codec.encode(model, request, model.signature.check(request.inputs))
        reply = json.loads(text)
        if codec is RECORD_CODECS[0] and model is RECORD_MODELS[1]:
            assert reply == json.loads(data[1:])


def records_requests():
    for place, value in enumerate([[1.5, float("nan")], "é"]):
        record = {"x": value}
        forms = [
            record,
            [record],
            [record, record | {"y": [1, {"a": None}]}],
            {"instances": [value, {"x": {"b64": "YQ=="}}]},
            {"inputs": {"x": [value]}},
        ]
        forms += [{"dataframe_records": [record]}, {"dataframe_split": {"columns": ["x"], "data": [[value]]}}]
        for body in (
            *(json.dumps(form).encode() for form in forms),
            b"x,y\n1,2\n",
            b"x\na\n",
            b'y,x\n"a,b",c\n',
        ):
            yield from (bytes([8 * place + codec]) + body for codec in range(len(RECORD_CODECS)))


def kept_fields(data):
    """A model that keeps `y` gives it back as it came. The fast path gives the same reply."""
    codec, model, body = RECORD_CODECS[sum(data[:1]) % len(RECORD_CODECS)], KEEPING_MODEL, data[1:]
    with suppress(InvalidInput):
        request = codec.decode(body, None, model)
        reply = codec.encode(model, request, outputs := model.signature.check(request.inputs))
        if codec is RECORD_CODECS[0] and b"NaN" not in body and b"Infinity" not in body:
            sent, got = (np.ravel(json.loads(text.decode("utf-8-sig"))) for text in (body, reply[0]))
            assert [record.get("y") for record in got] == [record.get("y") for record in sent]
        if match := codec.match(body, None, model, TemplateCache()):
            template, values, _ = match
            kept = template.take_kept([values], model)
            assert template.replies(model, [None], kept | outputs) == [reply]


def query_string(data):
    """The options of the records route. A count that is taken is the number that was sent."""
    with suppress(InvalidInput):
        query = records._query(SimpleNamespace(target=b"/?" + data), "top_k", "explain", "reasons")
        for name, text in query.items():
            assert min(records._count(query, name), 10**9) == min(float(text), 10**9) >= 1


def query_strings():
    return [b"top_k=2&reasons=003", b"reasons=%31+&explain=true", b"reasons=" + b"9" * 30]


def reply(data):
    """What a remote model's server may send."""
    for read in (
        lambda: http_body.decode_response(*framed(data)),
        lambda: graphpipe.decode_response(data),
        lambda: graphpipe.decode_metadata(data),
        lambda: grpc_codec.decode_response(MESSAGES["ModelInferResponse"].FromString(data)),
    ):
        with suppress(InvalidInput, DecodeError):
            read()


def replies():
    yield graphpipe.encode_error(400, "no")
    yield graphpipe.encode_metadata("m", "1", "rowcall", "{}", MODEL.signature)
    for tensors in TENSORS:
        for codec, binary in [(HTTP, False), (HTTP, True), (GRAPHPIPE, True), (GRPC, True)]:
            text, blobs = codec.encode(MODEL, DecodedRequest({}, binary=binary), tensors)
            yield b"".join([text, b"\0" if text and blobs else b"", *blobs])

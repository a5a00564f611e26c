import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from rowcall import InvalidInput
from rowcall.wire.oip import binary_tensors
from rowcall.wire.oip.datatypes import DATATYPES, DTYPES
from rowcall.wire.oip.http_body import decode_request, encode_response
from rowcall.wire.oip.http_codec import OipCodec
from rowcall.wire.template import TemplateCache
from tests.serving import model_info

MODEL = model_info((None, None))


def request(blob=None, **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 2]}
    if blob is not None:
        tensor["parameters"] = {"binary_data_size": len(blob)}
    text = json.dumps({"inputs": [tensor | fields]}).encode()
    return (text, None) if blob is None else (text + blob, len(text))


def decode(body, size=None):
    return decode_request(body, size, MODEL)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (request(data=[1, 2, 3]), r"expected 4 values for shape \[2, 2\], got 3"),
        (request(data=[[1], [2, 3, 4]]), "nested like its shape"),
        (request(data=[[1, 2], [3, 4], [5, 6]], shape=[2, 3]), "nested like its shape"),
        (request(data=[1, 2, 3, "4"]), "got the string '4'"),
        (request(data=[1, 2, 3, None]), "got null"),
        (request(data=[1, 2, 3, 1e39]), "1e"),
        (request(data=[1, 2, 3, 256], datatype="UINT8"), "expected uint8, got .* 256"),
        (request(data=[1, 2, 3, 1.5], datatype="INT64"), "1.5"),
        (request(data=[1, 2, 3, float("nan")], datatype="INT64"), "nan"),
        (request(data=["a", "b", "c", float("nan")], datatype="BYTES"), "expected str"),
        (request(data=[1, 2, 3, 4], datatype="FLOAT"), "got 'FLOAT'"),
        (request(data=[1], shape=[-1, 1]), ">= 0"),
        (request(data=[1], shape=[2**40, 2**40]), "values for shape"),
        (request(data=[], shape=[0, 2**61, 2**61]), ""),
        (request(), "got neither"),
        (request(bytes(16), data=[1, 2, 3, 4]), "got both"),
        (request(bytes(15)), "expected 16 bytes .* got 15"),
        (request(b"\0\1\2\0", datatype="BOOL"), "0 or 1"),
        (request(bytes(4), datatype="BYTES", shape=[2**40]), "strings"),
        (request(b"\xff\0\0\0ab", datatype="BYTES", shape=[1]), "to end within"),
    ],
    ids=range(20),
)
def test_a_bad_tensor_is_named(body, message):
    with pytest.raises(InvalidInput, match=f"^input 'x': .*{message}"):
        decode(*body)


@pytest.mark.parametrize(
    ("body", "size", "message"),
    [
        (b"", None, "JSON"),
        (b"[1]", None, "Expected `object`"),
        (b'{"instances": []}', None, "inputs"),
        (b'{"inputs": [], "id": "\xff"}', None, "UTF-8"),
        (b"{}", 3, "Inference-Header-Content-Length"),
        (b'{"inputs": []}xy', 14, "2 more bytes"),
        (b"[" * 100_000, None, "64 deep"),
        (b'{"inputs": [], "a": ' + b"[[]," * 65 + b"1" + b"]" * 65 + b"}", None, "64 deep"),
        (b'{"inputs": [' + b"{}," * 20_000 + b"{}]}", None, "objects"),
        (b'{"inputs": [{}], "inputs": []}', None, "missing required field `name`"),
    ],
    ids=range(10),
)
def test_a_bad_body(body, size, message):
    with pytest.raises(InvalidInput, match=message):
        decode(body, size)


def test_what_clients_really_send():
    for data, shape in [
        ([[1, 2], [3, 4]], [2, 2]),
        ([[1, 2], [3, 4]], [1, 2, 2]),
        ([[1, 2, 3, 4]], [1, 2, 2]),
    ]:
        assert decode(*request(data=data, shape=shape)).inputs["x"].ravel().tolist() == [1, 2, 3, 4]
    assert decode(*request(data=[1.0, 2**62 // 2**20], shape=[2], datatype="INT64")).inputs["x"].tolist() == [
        1,
        2**42,
    ]
    assert decode(*request(data=5, shape=[])).inputs["x"].tolist() == 5
    assert decode(*request(b"", data=None, shape=[0, 2])).inputs["x"].shape == (0, 2)
    texts = [["[" * 99, 'a",'], ["NaN", "\\"]]
    assert decode(*request(data=texts, datatype="BYTES")).inputs["x"].tolist() == texts
    assert decode(np.float32([1, 2, 3]).tobytes(), 0).inputs["x"].tolist() == [[1, 2, 3]]


def arrays(**shapes):
    numbers = [dtype for dtype in DTYPES.values() if not dtype.hasobject]
    return npst.arrays(st.sampled_from(numbers), npst.array_shapes(**shapes))


@settings(max_examples=200)
@given(arrays(min_dims=0, min_side=0, max_side=3), st.sampled_from(["flat", "nested", "binary"]))
def test_a_tensor_survives_both_directions(array, form):
    fields = {"datatype": DATATYPES[array.dtype], "shape": array.shape}
    if form == "binary":
        query = decode(*request(array.tobytes(), **fields))
    else:
        query = decode(*request(data=(array.ravel() if form == "flat" else array).tolist(), **fields))
    assert query.inputs["x"].flags.aligned
    np.testing.assert_array_equal(query.inputs["x"], array, strict=True)
    (output,) = json.loads(encode_response(MODEL, query, query.inputs)[0])["outputs"]
    np.testing.assert_array_equal(np.array(output["data"], array.dtype).reshape(output["shape"]), array)


@st.composite
def bodies(draw):
    """Requests of one or two tensors, often with a few bytes changed."""
    binary, tensors, blobs = draw(st.booleans()), [], b""
    for name in "xy"[: draw(st.integers(1, 2))]:
        array = draw(arrays(max_side=2))
        if draw(st.integers(0, 4)) == 0:
            array = draw(npst.arrays(object, array.shape, elements=st.text('a]"é', max_size=2)))
        blob, data = binary_tensors.encode(array), array if draw(st.booleans()) else array.ravel()
        values = {"parameters": {"binary_data_size": len(blob)}} if binary else {"data": data.tolist()}
        tensors.append({"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape} | values)
        blobs += blob * binary
    outputs = [{"name": "x", "parameters": {"binary_data": draw(st.booleans())}}]
    parameters = {"binary_data_output": True, "timeout": 1234}
    extras = {"id": draw(st.text('7]"é', max_size=2)), "parameters": parameters, "outputs": outputs}
    text = bytearray(
        json.dumps({"inputs": tensors} | {k: v for k, v in extras.items() if draw(st.booleans())}).encode()
    )
    for _ in range(draw(st.integers(0, 2))):
        text[draw(st.integers(0, len(text) - 1))] = draw(st.sampled_from(b'0129-.e[]{}",:x\\\xff'))
    return bytes(text) + blobs[: draw(st.sampled_from([None, None, -1]))], len(text) if binary else None


@settings(max_examples=600)
@given(bodies())
def test_the_joined_path_agrees_with_the_general_one_and_neither_crashes(body):
    codec, templates = OipCodec(), TemplateCache()
    match = codec.match(*body, MODEL, templates)
    assert codec.match(*body, MODEL, templates) == match  # now from what it remembers
    try:
        query = decode(*body)
    except InvalidInput:
        if match is not None:
            with pytest.raises(ValueError):
                match[0].join([match[1]], MODEL.signature)
        return
    if match is not None:
        template, values, own_id = match
        joined = template.join([values, values], MODEL.signature)
        assert (own_id, template.request.outputs, template.request.binary) == (
            query.id,
            query.outputs,
            query.binary,
        )
        for name, array in query.inputs.items():
            np.testing.assert_array_equal(joined[name], np.concatenate([array, array]), strict=True)
        if list(query.outputs or joined) == list(joined) and (
            both := template.replies(MODEL, [None, own_id], joined)
        ):
            assert template.replies(MODEL, [None, own_id], joined) == both
            assert (
                template.replies(MODEL, [None] * 5, template.join([values] * 5, MODEL.signature))
                == both[:1] * 5
            )
            assert (both[1][0], list(both[1][1])) == encode_response(MODEL, query, query.inputs)


@pytest.mark.parametrize(
    "first",
    [
        b'"data":[5,6]',
        b'"data": [ 5, 6 ]',
        b'"data":[5,6],"data":[5,6]',
        b'"data":[5,6],"d\\u0061ta":[5,6]',
        b'"data":null,"datatype":"INT32","data":[5,6]',
    ],
)
@pytest.mark.parametrize("values", [b"[1,2]", b"[1]", b"[1,2,3]", b"[[1,2]]", b"[1,true]", b"[1,1e39]"])
def test_what_one_request_teaches_the_joined_path_does_not_mislead_the_next(first, values):
    form, codec = b'{"inputs":[{"name":"x","shape":[1,2],"datatype":"FP32",%b}]}', OipCodec()
    templates = TemplateCache()
    codec.match(form % first, None, MODEL, templates)
    for fields in (b'"data":' + values, first.replace(b"[5,6]", values, 1)):
        taught, fresh = (
            codec.match(form % fields, None, MODEL, each) for each in (templates, TemplateCache())
        )
        assert (taught is None) == (fresh is None)
        if taught is not None:
            joined = taught[0].join([taught[1]], MODEL.signature)
            np.testing.assert_array_equal(joined["x"], decode(form % fields).inputs["x"], strict=True)

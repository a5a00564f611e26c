import struct
import zlib

import numpy as np
import pytest
from graphpipe import convert
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from rowcall import InvalidInput
from rowcall.wire import compression
from rowcall.wire.graphpipe import codec as graphpipe
from rowcall.wire.graphpipe.flatbuffers import FlatTable, FlatVector, build
from rowcall.wire.oip import grpc_codec, http_body
from rowcall.wire.oip.classification import top_classes
from rowcall.wire.oip.grpc_messages import MESSAGES
from rowcall.wire.template import TemplateCache
from tests.serving import model_info

MODEL = model_info(None)
SHAPES = npst.array_shapes(min_dims=0, min_side=0, max_side=3)
ARRAYS = npst.arrays(st.sampled_from(list("bBhHiIlLefd")), SHAPES) | npst.arrays(
    object, SHAPES, elements=st.binary()
)
TENSORS = st.dictionaries(st.text("xyé/", min_size=1), ARRAYS, min_size=1, max_size=3)


def over_graphpipe(tensors):
    return graphpipe.GraphPipeCodec(), graphpipe.encode_request(tensors, []), bytes


def over_grpc(tensors):
    data = grpc_codec.encode_request("m", "", tensors, []).SerializeToString()
    return grpc_codec.GrpcCodec(), data, MESSAGES["ModelInferRequest"].FromString


def same(a, b):
    return [(x.dtype, x.shape, x.tolist() if x.dtype.hasobject else x.tobytes()) for x in a] == [
        (x.dtype, x.shape, x.tolist() if x.dtype.hasobject else x.tobytes()) for x in b
    ]


@settings(max_examples=150)
@given(TENSORS)
def test_round_trips(tensors):
    readers = {
        over_graphpipe: lambda data: graphpipe.decode_response(data)[0],
        over_grpc: lambda data: grpc_codec.decode_response(
            MESSAGES["ModelInferResponse"].FromString(data)
        ).values(),
    }
    for over, read in readers.items():
        codec, data, parse = over(tensors)
        query = codec.decode(parse(data), None, MODEL)
        assert list(query.inputs) == list(tensors)
        assert same(read(b"".join(codec.encode(MODEL, query, query.inputs)[1])), tensors.values())
    text, blobs = http_body.encode_request(tensors, [], binary=True)
    query = http_body.decode_request(b"".join([text, *blobs]), len(text), MODEL)
    query.binary = True
    text, blobs = http_body.encode_response(MODEL, query, query.inputs)
    assert same(http_body.decode_response(b"".join([text, *blobs]), len(text)).values(), tensors.values())


@settings(max_examples=800)
@given(
    TENSORS | st.just({"x": np.ones((1, 3), "f")}), st.sampled_from([over_graphpipe, over_grpc]), st.data()
)
def test_a_damaged_body_is_refused_or_read_alike_by_both_paths(tensors, over, data):
    codec, body, parse = over(tensors)
    templates = TemplateCache()
    codec.match(parse(body), None, MODEL, templates)  # so that a remembered template could mislead it
    body = bytearray(body)
    for place, byte in data.draw(
        st.lists(st.tuples(st.integers(0, len(body) - 1), st.integers(0, 255)), max_size=3)
    ):
        body[place] = byte
    try:
        message = parse(bytes(body[: data.draw(st.none() | st.integers(0, len(body)))]))
    except Exception as error:
        assert type(error).__name__ == "DecodeError"
        return
    match = codec.match(message, None, MODEL, templates)
    try:
        query = codec.decode(message, None, MODEL)
    except InvalidInput:
        assert match is None
        return
    if match:
        template, values, own_id = match
        assert (list(template.join([values], MODEL.signature)), template.request.outputs) == (
            list(query.inputs),
            query.outputs,
        )
        assert same(template.join([values], MODEL.signature).values(), query.inputs.values())
        quick = b"".join(
            template.replies(MODEL, [own_id] * 2, template.join([values] * 2, MODEL.signature))[1][1]
        )
        read = (
            bytes
            if over is over_graphpipe
            else lambda d: MESSAGES["ModelInferResponse"].FromString(d).SerializeToString()
        )
        assert read(quick) == b"".join(codec.encode(MODEL, query, query.inputs)[1])


def lying(kind, shape, *values):
    tensor = FlatTable([kind, FlatVector(struct.pack(f"<{len(shape)}q", *shape), 8), *values])
    return build(FlatTable([1, FlatTable([None, None, [tensor]])]))[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "offsets within"),
        (b"\xf0\xff\xff\xff" + bytes(20), "offsets within"),
        (lying(10, [2**62, 2**62], FlatVector(bytes(4))), "'x': expected .* bytes"),
        (lying(10, [-1, 1], FlatVector(bytes(4))), "from 0 up"),
        (lying(10, [1] * 99, FlatVector(bytes(4))), "32 axes"),
        (lying(99, [1]), "a type from 1 to 12"),
        (lying(12, [2**40], None, [b"a"]), "strings for shape"),
    ],
    ids=range(7),
)
def test_a_lying_graphpipe_body(body, message):
    with pytest.raises(InvalidInput, match=message):
        graphpipe.GraphPipeCodec().decode(body, None, MODEL)


def test_offsets_that_all_point_at_one_string_are_bounded():
    body = bytearray(lying(12, [1000], None, [b""] * 999 + [b"x" * 10_000]))
    first, target = body.rindex(struct.pack("<I", 1000)) + 4, body.index(b"x" * 10_000) - 4
    for place in range(first, first + 4000, 4):
        struct.pack_into("<I", body, place, target - place)
    with pytest.raises(InvalidInput, match="8 times its size"):
        graphpipe.GraphPipeCodec().decode(bytes(body), None, model_info(None, bytes))


def test_a_large_graphpipe_tensor_is_not_copied():
    x = np.arange(100_000, dtype=np.float32).reshape(10, -1)
    body = bytes(convert.serialize_infer_request(convert.InferReq(None, [x], None, None)))
    decoded = graphpipe.GraphPipeCodec().decode(body, None, MODEL).inputs["x"]
    assert np.array_equal(decoded, x)
    assert np.shares_memory(decoded, np.frombuffer(body, np.uint8))


def test_compressed_bodies():
    data = zlib.compress(bytes(1000))
    assert (
        compression.decompress(data, b"deflate", 1000),
        compression.decompress(data, b"deflate", 999),
    ) == (
        bytes(1000),
        None,
    )
    for broken in (data[:-3], data + b"x", b"nonsense"):
        with pytest.raises(InvalidInput):
            compression.decompress(broken, b"deflate", 1000)


def test_classification_of_integers_and_nan():
    outputs = {"i": np.array([[0, 255, 7]], np.uint8), "f": np.array([[-np.inf, 1, 1]])}
    with pytest.raises(InvalidInput, match="record 1"):
        top_classes({"f": np.array([[0, 1], [np.nan, 1]])}, {"f": 1}, None)
    shown = top_classes(outputs, {"i": 9, "f": 2}, ["a", "b", "c"])
    assert [a.tolist() for a in shown.values()] == [
        [["255:1:b", "7:2:c", "0:0:a"]],
        [["1.000000:1:b", "1.000000:2:c"]],
    ]


def test_an_empty_grpc_input_is_not_mistaken_for_an_empty_output():
    codec, request = grpc_codec.GrpcCodec(), MESSAGES["ModelInferRequest"]
    tensor, raw = {"name": "x", "datatype": "INT8", "shape": [1]}, [b"\7"]
    templates = TemplateCache()
    assert codec.match(request(inputs=[tensor], outputs=[{}], raw_input_contents=raw), None, MODEL, templates)
    assert codec.match(request(inputs=[tensor, {}], raw_input_contents=raw), None, MODEL, templates) is None

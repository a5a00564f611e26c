"""A large or a repeated gRPC request is taken apart by hand. Protobuf's own parser is the reference."""

import gzip

import numpy as np
import pytest

from rowcall import InvalidInput
from rowcall.wire.oip import grpc_request
from rowcall.wire.oip.grpc_codec import GrpcCodec, encode_request
from rowcall.wire.oip.grpc_messages import field_head, parse, serialize
from rowcall.wire.oip.grpc_request import LargeRequest, RepeatedRequest, SmallRequests
from tests.fuzz.messages import contents, grpc_requests
from tests.serving import model_info

MANY = 100_000


def decode(body, dtype="float32", shape=(None, None)):
    return GrpcCodec().decode(body, None, model_info(shape, dtype))


def typed(datatype="FP32", shape=(1, MANY), name="x", **values):
    tensor = {"name": name, "datatype": datatype, "shape": shape, "contents": values}
    return serialize("ModelInferRequest", {"model_name": "m", "inputs": [tensor]})


def test_a_request_that_repeats_a_frame_has_its_own_values_and_its_own_model():
    def message(model, value):
        return encode_request(model, "", {"x": np.full((1, 2), value, "f4")}, []).SerializeToString()

    small = SmallRequests()
    read = [small.read(message(*each)) for each in [("a", 1), ("a", 2), ("b", 3), ("b", 4), ("a", 5)]]
    assert [type(each) is RepeatedRequest for each in read] == [False, True, False, True, False]
    assert [each.model_name for each in read] == [*"aabba"]
    assert [decode(each).inputs["x"][0, 1] for each in read] == [1, 2, 3, 4, 5]
    # Here the last bytes are an id, which only looks like the values.
    with_id = [message("a", 0) + field_head(3, 10) + field_head(7, 8) + text for text in (bytes(8), b"x" * 8)]
    assert [small.read(data).id[2:] for data in with_id] == ["\0" * 8, "x" * 8]


def test_it_is_read_as_protobuf_reads_it():
    compared = 0
    for data in grpc_requests():
        data += serialize("ModelInferRequest", {"model_name": "n", "id": "7"})  # out of order
        try:
            expected = decode(parse("ModelInferRequest", data))
        except InvalidInput:
            continue
        if [array.ndim for array in expected.inputs.values()] == [2]:
            dtype = str if expected.inputs["x"].dtype.hasobject else "float32"
            for large in (LargeRequest(data), LargeRequest(gzip.compress(data), lambda data=data: data)):
                got = decode(large, dtype)
                assert (large.model_name, large.id, contents(got.inputs)) == (
                    "n",
                    "7",
                    contents(expected.inputs),
                )
                assert (got.outputs, got.top, got.timeout) == (
                    expected.outputs,
                    expected.top,
                    expected.timeout,
                )
                compared += 1
    assert compared > 40


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (typed(name="other", fp32_contents=[0] * MANY), "expected the inputs"),
        (typed(shape=[MANY, 1, 2], fp32_contents=[0] * MANY), "expected shape"),
        (typed("BYTES", bytes_contents=[b""] * MANY), "got strings"),
        (typed(shape=[1, 2], fp32_contents=[0] * MANY), "expected 2 values"),
        (typed("INT64", shape=[1, 2], int64_contents=[0] * MANY), "expected 2 values"),
        (typed(bytes_contents=[b""] * MANY), "another field"),
        (b"\x2a\0" * MANY, "16,384 fields"),
        (typed(shape=[1] * (1 << 20)), "beside the values"),
        (typed(fp32_contents=[0] * MANY)[:-1], "protobuf"),
        (b"\x32\0" * 300 + typed(), "at the start"),
    ],
    ids=range(10),
)
def test_what_is_wrong_is_refused_before_its_values_are_parsed(monkeypatch, data, message):
    def parse_if_small(kind, data):
        assert len(data) < 1000
        return parse(kind, data)

    monkeypatch.setattr(grpc_request, "parse", parse_if_small)
    with pytest.raises(InvalidInput, match=message):
        decode(LargeRequest(data))


def test_typed_values_may_be_unpacked_and_in_pieces():
    piece = field_head(5, 5) + b"\x35" + np.float32(1.5).tobytes()
    tensor = parse("ModelInferRequest", typed(shape=[1, 3])).inputs[0].SerializeToString() + piece * 3
    assert decode(LargeRequest(field_head(5, len(tensor)) + tensor)).inputs["x"].tolist() == [[1.5] * 3]

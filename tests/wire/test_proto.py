"""The .proto files, their compiled descriptors, and Triton's own definition of its protocol all agree."""

from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc
from tritonclient.grpc import service_pb2

from rowcall.wire.oip import grpc_codec, grpc_messages
from rowcall.wire.oip.grpc_messages import FILES, SERVICE

FOLDER = Path(grpc_messages.__file__).parent
FILE, TRITON = FILES[0], service_pb2.DESCRIPTOR.pool


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_the_compiled_descriptors_are_up_to_date(tmp_path, file):
    fresh = (tmp_path / file.name).with_suffix(".binpb")
    assert protoc.main(["protoc", f"-I{FOLDER}", f"--descriptor_set_out={fresh}", file.name]) == 0
    committed, compiled = (FileDescriptorSet.FromString(f.read_bytes()) for f in (FOLDER / fresh.name, fresh))
    assert committed == compiled, "run `make proto`"


def fields(message):
    return {
        field.name: (
            *(field.number, field.type, field.is_repeated),
            *(
                getattr(part, "full_name", None)
                for part in (field.message_type, field.enum_type, field.containing_oneof)
            ),
        )
        for field in message.fields
    }


def with_nested(messages):
    for message in messages:
        yield message
        yield from with_nested(message.nested_types)


def test_every_field_is_one_of_tritons():
    ours_alone = []
    for message in with_nested(FILE.message_types_by_name.values()):
        theirs = fields(TRITON.FindMessageTypeByName(message.full_name))
        ours_alone += [
            (message.name, name) for name, field in fields(message).items() if theirs.get(name) != field
        ]
    assert ours_alone == [("ModelMetadataResponse", "rowcall")]


def test_every_method_and_datatype_is_one_of_tritons():
    def described(pool):
        methods = pool.FindServiceByName(SERVICE).methods
        return {
            (m.name, m.input_type.full_name, m.output_type.full_name, m.client_streaming, m.server_streaming)
            for m in methods
        } | {(value.name, value.number) for value in pool.FindEnumTypeByName("inference.DataType").values}

    assert FILE.pool is not TRITON
    assert described(FILE.pool) <= described(TRITON)


@pytest.mark.parametrize("size", [0, 90, 100, 16_350, 16_400, 1 << 21])
def test_a_stream_reply_that_is_framed_by_hand_is_read_by_tritons_client(size):
    response = service_pb2.ModelInferResponse(id="a", raw_output_contents=[bytes(size)])
    framed = b"".join(grpc_codec.encode_stream_reply([response.SerializeToString()]))
    response.parameters["triton_final_response"].bool_param = True
    expected = service_pb2.ModelStreamInferResponse(infer_response=response)
    assert service_pb2.ModelStreamInferResponse.FromString(framed) == expected

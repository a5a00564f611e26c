"""The protocol's gRPC messages, in a descriptor pool of their own.

Generated modules register `inference.*` for the whole process, and Triton's client has claimed those names.
Names never travel in a message, so only the numbers and types here have to match.
"""

import re
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"

# A field is "number name type". `[t]` is repeated, `{t}` a map from strings, and `t?` a member of the oneof.
_MESSAGES = {
    "Empty": "",
    "ModelRequest": "1 name string; 2 version string",
    "Live": "1 live bool",
    "Ready": "1 ready bool",
    "ServerMetadata": "1 name string; 2 version string; 3 extensions [string]",
    "TensorMetadata": "1 name string; 2 datatype string; 3 shape [int64]",
    "ModelMetadata": "1 name string; 2 versions [string]; 3 platform string; 4 inputs [TensorMetadata];"
    "5 outputs [TensorMetadata]; 1000 rowcall string",
    "Parameter": "1 bool_param bool?; 2 int64_param int64?; 3 string_param string?; 4 double_param double?;"
    "5 uint64_param uint64?",
    "Contents": "1 bool_contents [bool]; 2 int_contents [int32]; 3 int64_contents [int64];"
    "4 uint_contents [uint32]; 5 uint64_contents [uint64]; 6 fp32_contents [float];"
    "7 fp64_contents [double]; 8 bytes_contents [bytes]",
    "Tensor": "1 name string; 2 datatype string; 3 shape [int64]; 4 parameters {Parameter};"
    "5 contents Contents",
    "Wanted": "1 name string; 2 parameters {Parameter}",
    "InferRequest": "1 model_name string; 2 model_version string; 3 id string; 4 parameters {Parameter};"
    "5 inputs [Tensor]; 6 outputs [Wanted]; 7 raw_input_contents [bytes]",
    "InferResponse": "1 model_name string; 2 model_version string; 3 id string; 4 parameters {Parameter};"
    "5 outputs [Tensor]; 6 raw_output_contents [bytes]",
    "StreamResponse": "1 error_message string; 2 infer_response bytes",  # a message is framed as bytes are
    "IndexRequest": "1 repository_name string; 2 ready bool",
    "IndexEntry": "1 name string; 2 version string; 3 state string; 4 reason string",
    "Index": "1 models [IndexEntry]",
    "LoadRequest": "1 repository_name string; 2 model_name string; 3 parameters {Empty}",
    "ConfigInput": "1 name string; 2 data_type int32; 4 dims [int64]",
    "ConfigOutput": "1 name string; 2 data_type int32; 3 dims [int64]",
    "Batching": "2 max_queue_delay_microseconds uint64",
    "Config": "1 name string; 2 platform string; 4 max_batch_size int32; 5 input [ConfigInput];"
    "6 output [ConfigOutput]; 11 dynamic_batching Batching; 17 backend string",
    "ConfigResponse": "1 config Config",
    "Duration": "1 count uint64; 2 ns uint64",
    "InferStatistics": "1 success Duration; 2 fail Duration; 3 queue Duration; 4 compute_input Duration;"
    "5 compute_infer Duration; 6 compute_output Duration; 7 cache_hit Duration; 8 cache_miss Duration",
    "BatchStatistics": "1 batch_size uint64; 2 compute_input Duration; 3 compute_infer Duration;"
    "4 compute_output Duration",
    "ModelStatistics": "1 name string; 2 version string; 3 last_inference uint64; 4 inference_count uint64;"
    "5 execution_count uint64; 6 inference_stats InferStatistics; 7 batch_stats [BatchStatistics]",
    "Statistics": "1 model_stats [ModelStatistics]",
}


def _add_field(message: Any, number: str, name: str, kind: str) -> None:
    field = message.field.add(name=name, number=int(number))
    field.label = field.LABEL_REPEATED if kind[0] in "[{" else field.LABEL_OPTIONAL
    bare = re.sub(r"\W", "", kind)
    if kind[0] == "{":
        entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
        _add_field(entry, "1", "key", "string")
        _add_field(entry, "2", "value", bare)
        bare = f"{message.name}.{entry.name}"
    if kind[-1] == "?":
        if not message.oneof_decl:
            message.oneof_decl.add(name="choice")
        field.oneof_index = 0
    if bare[0].isupper():
        field.type, field.type_name = field.TYPE_MESSAGE, f".rowcall.{bare}"
    else:
        field.type = getattr(field, f"TYPE_{bare.upper()}")


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="rowcall.proto", package="rowcall", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field in filter(None, fields.split(";")):
            _add_field(message, *field.split())
    described = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(m) for name, m in described.message_types_by_name.items()}


MESSAGES = _classes()

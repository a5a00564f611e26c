"""The message classes of inference.proto, loaded from the descriptors that `make proto` compiles it to.

They are in a descriptor pool of their own. A generated module would register `inference.*` for the whole
process, and so does Triton's client: the second import would fail.
"""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_COMPILED = descriptor_pb2.FileDescriptorSet.FromString(
    Path(__file__).with_name("inference.binpb").read_bytes()
)

FILE = descriptor_pool.DescriptorPool().AddSerializedFile(_COMPILED.file[0].SerializeToString())
SERVICE = "inference.GRPCInferenceService"
MESSAGES: dict[str, Any] = {
    name: message_factory.GetMessageClass(message) for name, message in FILE.message_types_by_name.items()
}

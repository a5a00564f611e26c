"""The message classes of the .proto files here, loaded from the descriptors that `make proto` compiles.

They are in a descriptor pool of their own. A generated module would register `inference.*` for the whole
process, and so does Triton's client: the second import would fail.
"""

from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from rowcall.errors import InvalidInput

POOL = descriptor_pool.DescriptorPool()


def _load(name: str) -> Any:
    compiled = Path(__file__).with_name(f"{name}.binpb").read_bytes()
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    return POOL.AddSerializedFile(file.SerializeToString())


FILES = [_load(name) for name in ("inference", "health", "reflection")]
SERVICE = "inference.GRPCInferenceService"
MESSAGES: dict[str, Any] = {
    name: message_factory.GetMessageClass(message)
    for file in FILES
    for name, message in file.message_types_by_name.items()
}


def parse(kind: str, data: bytes | memoryview) -> Any:
    try:
        return MESSAGES[kind].FromString(data)
    except DecodeError:
        raise not_protobuf(data) from None


def serialize(kind: str, fields: Any) -> bytes:
    data: bytes = MESSAGES[kind](**fields).SerializeToString()
    return data


def not_protobuf(data: bytes | memoryview) -> InvalidInput:
    return InvalidInput(f"expected a protobuf message, got {len(data):,} bytes that are none")


def field_head(number: int, size: int) -> bytes:
    """What comes before `size` bytes of a string or a message, in a field whose number is under 16."""
    head = bytearray([number << 3 | 2])
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head)

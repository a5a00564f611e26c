"""Server reflection, with which a tool such as grpcurl needs no .proto file."""

from typing import Any

from rowcall.server.grpc.rpc import StreamingRpc
from rowcall.wire.codec import Body
from rowcall.wire.oip.grpc_messages import FILES, POOL, serialize

_SERVICES = [service for file in FILES for service in file.services_by_name.values()]
_METHODS = {method.full_name: service.file for service in _SERVICES for method in service.methods}
_NOT_FOUND = 5


class Reflect(StreamingRpc):
    def on_message(self, message: Body, compressed: bool) -> None:
        request = self.parse("ServerReflectionRequest", message, compressed)
        try:
            fields = _answer(request)
        except KeyError:
            fields = {"error_response": {"error_code": _NOT_FOUND, "error_message": "not found"}}
        fields |= {"valid_host": request.host, "original_request": request}
        self.send([serialize("ServerReflectionResponse", fields)])


def _answer(request: Any) -> dict[str, Any]:
    """No file imports another, and no message has extensions."""
    match request.WhichOneof("message_request"):
        case "list_services":
            return {"list_services_response": {"service": [{"name": s.full_name} for s in _SERVICES]}}
        case "all_extension_numbers_of_type":
            name = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type).full_name
            return {"all_extension_numbers_response": {"base_type_name": name}}
        case "file_by_filename":
            file = POOL.FindFileByName(request.file_by_filename)
        case "file_containing_symbol":
            symbol = request.file_containing_symbol
            file = _METHODS.get(symbol) or POOL.FindFileContainingSymbol(symbol)
        case _:
            raise KeyError
    return {"file_descriptor_response": {"file_descriptor_proto": [file.serialized_pb]}}

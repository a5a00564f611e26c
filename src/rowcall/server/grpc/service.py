"""The gRPC port: its methods, and what is checked at a call's headers."""

from rowcall.errors import Option, RowcallError
from rowcall.server.context import ServerContext
from rowcall.server.errors import HttpError, status_of
from rowcall.server.grpc.health import WatchHealth
from rowcall.server.grpc.http2 import Http2Connection
from rowcall.server.grpc.inference import Infer, StreamInfer
from rowcall.server.grpc.methods import HANDLERS, Unary
from rowcall.server.grpc.reflection import Reflect
from rowcall.server.grpc.rpc import Method, Rpc, id_and_headers, refusal
from rowcall.server.http.connection import Connections
from rowcall.wire.oip.grpc_messages import SERVICE

_MAX_PUBLIC_MESSAGE = 1024  # bytes that a caller without the key may send


def _methods(server: ServerContext) -> dict[bytes, Method]:
    def public(rpc: type[Rpc], name: str = "") -> Method:
        return Method(server, rpc, name, _MAX_PUBLIC_MESSAGE, public=True)

    methods = {
        **{f"{SERVICE}/{name}": Method(server, Unary, name) for name in HANDLERS if name != "HealthCheck"},
        **{f"{SERVICE}/{name}": public(Unary, name) for name in ("ServerLive", "ServerReady")},
        f"{SERVICE}/ModelInfer": Method(server, Infer, max_message=server.limits.max_body),
        f"{SERVICE}/ModelStreamInfer": Method(server, StreamInfer, max_message=server.limits.max_body),
        "grpc.health.v1.Health/Check": public(Unary, "HealthCheck"),
        "grpc.health.v1.Health/Watch": public(WatchHealth),
        # The two versions have the same messages.
        "grpc.reflection.v1.ServerReflection/ServerReflectionInfo": Method(server, Reflect),
        "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": Method(server, Reflect),
    }
    return {f"/{path}".encode(): method for path, method in methods.items()}


class Service:
    def __init__(self, server: ServerContext, connections: Connections) -> None:
        self._access, self._connections, self._methods = server.access, connections, _methods(server)
        self._max_calls, self._max_unread = server.limits.max_connections, server.limits.max_unread
        self._unflushed: list[Http2Connection] = []

    def connection(self) -> Http2Connection:
        return Http2Connection(self._connections, self._open, self._unflushed)

    def _open(self, connection: Http2Connection, stream_id: int, headers: dict[bytes, bytes]) -> Rpc | None:
        if headers[b":method"] != b"POST" or headers.get(b"content-type", b"")[:16] != b"application/grpc":
            _refuse(connection, stream_id, headers, HttpError(415))
            return None
        method = self._methods.get(headers[b":path"])
        try:
            if (
                self._access.api_key
                and not (method and method.public)
                and not self._access.admits(headers.get(b"authorization", b""))
            ):
                raise HttpError(401, "expected the API key, as the metadata authorization: Bearer KEY")
            if method is None:
                raise HttpError(501, f"this server has no method {headers[b':path'][:200].decode('latin-1')}")
            if method.calls >= self._max_calls:
                limit = f"the server has its limit of {self._max_calls:,} calls ("
                raise HttpError(503, limit, Option("max_connections"), ")")
            if connection.unsent() > self._max_unread:
                raise HttpError(503, "too many replies on this connection have not been read")
            rpc = method.rpc(connection, stream_id, method, headers)
        except RowcallError as error:
            _refuse(connection, stream_id, headers, error)
            return None
        method.calls += 1
        return rpc


def _refuse(
    connection: Http2Connection, stream_id: int, headers: dict[bytes, bytes], error: RowcallError
) -> None:
    (request_id, reply), status = id_and_headers(headers), status_of(error)
    # What is not gRPC would take a 200 for a success.
    connection.refuse(
        stream_id, [(b":status", b"415"), *reply[2:]] if status == 415 else refusal(error, reply)
    )
    if entry := connection.log_entry(headers, request_id):
        entry.end(status)

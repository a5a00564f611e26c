"""The Open Inference Protocol over gRPC, on the server's event loop."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rowcall.engine.serving_engine import Request
from rowcall.errors import DeadlineExceeded, InvalidInput, Option, RowcallError
from rowcall.server.context import ServerContext
from rowcall.server.errors import Cancelled, HttpError, message_of, status_of
from rowcall.server.grpc.linger import LingerPolicy
from rowcall.server.grpc.methods import METHODS, Method
from rowcall.server.limits import MAX_PIPELINED
from rowcall.wire.codec import InferenceCodec
from rowcall.wire.oip.grpc_codec import GrpcCodec, encode_stream_error, encode_stream_reply
from rowcall.wire.oip.grpc_messages import MESSAGES, SERVICE

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    412: grpc.StatusCode.FAILED_PRECONDITION,
    503: grpc.StatusCode.UNAVAILABLE,
}


class _Call:
    """One inference. An error is set as the future's result, since asyncio logs an exception nobody reads."""

    codec: InferenceCodec = GrpcCodec()
    json_size: int | None = None
    request: Request | None = None
    steps: Any = None
    data: bytes | None = None

    def __init__(self, timeout: float, fingerprint: str | None) -> None:
        self.timeout: float | None = timeout
        self.fingerprint = fingerprint
        self.outcome: asyncio.Future[bytes | BaseException] = asyncio.get_running_loop().create_future()

    def reply(self, text: bytes, blobs: Sequence[bytes]) -> None:
        self._end(b"".join(blobs))

    def fail(self, error: BaseException) -> None:
        self._end(error)

    def withdraw(self) -> None:
        self.data = b""
        if self.request is not None:
            self.request.fail(Cancelled())

    def _end(self, outcome: bytes | BaseException) -> None:
        self.data, self.request = b"", None
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class Service:
    def __init__(self, server: ServerContext) -> None:
        self._server, self._access, self._limits = server, server.access, server.limits
        self._linger_policy = LingerPolicy()
        self._calls = 0  # ModelInfer calls in progress
        self._readers: set[asyncio.Future[None]] = set()  # one for each open stream

    def end_streams(self) -> None:
        """Each stream answers the requests that it has read, and closes. An open one would delay shutdown."""
        for reader in self._readers:
            reader.cancel()

    async def start(self, host: str, port: int) -> tuple[grpc.aio.Server, int]:
        handlers = [grpc.method_handlers_generic_handler(SERVICE, self._handlers())]
        # Over its own limit on calls, grpcio sends the code for a message that is too large. So that limit is
        # set higher than the one in `_infer`.
        server = grpc.aio.server(
            None, handlers, None, self._limits.for_grpc(), 2 * self._limits.max_connections
        )
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            if self._access.certificate and self._access.private_key:
                pair = self._access.private_key.read_bytes(), self._access.certificate.read_bytes()
                port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                port = server.add_insecure_port(address)
        except RuntimeError:
            raise RowcallError(
                f"cannot listen on {address}. Choose another port with ", Option("grpc_port")
            ) from None
        await server.start()
        return server, port

    def _handlers(self) -> dict[str, Any]:
        handlers = {method.name: self._unary(method) for method in METHODS} | {"ModelInfer": self._infer}
        return {
            **{name: grpc.unary_unary_rpc_method_handler(handler) for name, handler in handlers.items()},
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }

    def _unary(self, method: Method) -> Callable[..., Awaitable[bytes]]:
        async def handler(data: bytes, context: Any) -> bytes:
            try:
                if not method.public:
                    self._admit(context)
                fields = method.handler(self._server, _parsed(f"{method.name}Request", data))
                if asyncio.isfuture(fields):
                    fields = await asyncio.shield(fields)
                return bytes(MESSAGES[f"{method.name}Response"](**fields or {}).SerializeToString())
            except RowcallError as error:
                return await _abort(context, error)

        return handler

    async def _infer(self, data: bytes, context: Any) -> bytes:
        try:
            if self._calls >= (limit := self._limits.max_connections):
                raise HttpError(
                    503, f"the server has its limit of {limit:,} calls (", Option("max_connections"), ")"
                )
            call = self._begin(_parsed("ModelInferRequest", data), context, self._admit(context))
        except RowcallError as error:
            return await _abort(context, error)
        self._calls += 1
        try:
            outcome = await call.outcome
        finally:
            self._calls -= 1
            call.withdraw()  # does nothing to one that has ended
        return outcome if isinstance(outcome, bytes) else await _abort(context, outcome)

    async def _stream(self, messages: AsyncIterator[bytes], context: Any) -> None:
        """Requests run together and are answered in order. One that fails does not end the stream."""
        try:
            fingerprint = self._admit(context)
        except HttpError as error:
            await _abort(context, error)
        strict = dict(context.invocation_metadata()).get("triton_grpc_error") == "true"
        begun: asyncio.Queue[tuple[str, _Call] | None] = asyncio.Queue()
        room = asyncio.Semaphore(MAX_PIPELINED)
        calls: set[_Call] = set()

        async def read() -> None:
            async for data in messages:
                await room.acquire()
                request_id, call = "", _Call(0, None)
                try:
                    message = _parsed("ModelInferRequest", data)
                    request_id, call = message.id, self._begin(message, context, fingerprint)
                except RowcallError as error:
                    call.fail(error)
                calls.add(call)
                begun.put_nowait((request_id, call))

        reader = asyncio.ensure_future(read())
        reader.add_done_callback(lambda _: begun.put_nowait(None))
        self._readers.add(reader)
        try:
            while item := await begun.get():
                outcome = await item[1].outcome
                calls.discard(item[1])
                room.release()
                if isinstance(outcome, bytes):
                    await context.write(encode_stream_reply(outcome))
                elif strict:
                    await _abort(context, outcome)
                else:
                    await context.write(encode_stream_error(item[0], message_of(outcome)))
            if reader.cancelled():
                await _abort(context, HttpError(503, "the server is stopping"))
        finally:
            self._readers.discard(reader)
            reader.cancel()
            for call in calls:
                call.withdraw()

    def _admit(self, context: Any) -> str | None:
        """Check the API key, and return the fingerprint that the caller requires, if any."""
        headers = dict(context.invocation_metadata())
        if not self._access.admits(headers.get("authorization", "").encode()):
            raise HttpError(401, "expected the API key, as the metadata authorization: Bearer KEY")
        fingerprint: str | None = headers.get("rowcall-fingerprint")
        return fingerprint

    def _begin(self, message: Any, context: Any, fingerprint: str | None) -> _Call:
        endpoint = self._server.router.find(message.model_name, message.model_version)
        if (remaining := context.time_remaining()) == 0:
            raise DeadlineExceeded("the deadline had passed when the request came")
        call = _Call(min(remaining or self._limits.timeout, self._limits.timeout), fingerprint)
        endpoint.infer(call, message, self._linger_policy.linger(context.peer()))
        return call


def _parsed(kind: str, data: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(data)
    except DecodeError:
        raise InvalidInput(f"expected a protobuf message, got {len(data):,} bytes that are none") from None


async def _abort(context: Any, error: BaseException) -> bytes:
    code = _CODES.get(status_of(error), grpc.StatusCode.INTERNAL)
    # The message travels as metadata, which clients cap at 8 KiB after escaping.
    await context.abort(
        grpc.StatusCode.DEADLINE_EXCEEDED if isinstance(error, DeadlineExceeded) else code,
        message_of(error).encode()[:2000].decode(errors="ignore"),
    )
    raise AssertionError("abort raises")

"""The Open Inference Protocol over gRPC, on the server's event loop."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rowcall.engine.request import Request
from rowcall.errors import DeadlineExceeded, InvalidInput, RowcallError
from rowcall.server import metadata as documents
from rowcall.server.access import Access
from rowcall.server.grpc.linger import Crowd
from rowcall.server.http.exchange import Refusal, message_of, status_of
from rowcall.server.limits import MAX_PIPELINED, Limits
from rowcall.server.repository.control import change_model
from rowcall.server.repository.repository import Repository
from rowcall.server.request_stats import Cancelled
from rowcall.wire.oip.grpc_codec import GrpcCodec
from rowcall.wire.oip.grpc_messages import MESSAGES, SERVICE
from rowcall.wire.query import Codec

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    412: grpc.StatusCode.FAILED_PRECONDITION,
    503: grpc.StatusCode.UNAVAILABLE,
}
_CONFIG_TYPES = ("BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING").split()  # noqa: SIM905
_FINAL = MESSAGES["InferResponse"](
    parameters={"triton_final_response": {"bool_param": True}}
).SerializeToString()


class _Call:
    """One inference. Its outcome is a result even if it is an error, which nobody may be left to fetch."""

    codec: Codec = GrpcCodec()
    json_size: int | None = None
    request: Request | None = None
    data: bytes | None = None

    def __init__(self, timeout: float, pin: str | None) -> None:
        self.timeout: float | None = timeout
        self.pin = pin
        self.outcome: asyncio.Future[bytes | BaseException] = asyncio.get_running_loop().create_future()

    def reply(self, text: bytes, blobs: Sequence[bytes]) -> None:
        self._end(b"".join(blobs))

    def refuse(self, error: BaseException) -> None:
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
    def __init__(self, repository: Repository, access: Access, limits: Limits) -> None:
        self._repository, self._access, self._limits = repository, access, limits
        self._crowd = Crowd()
        self._calls = 0  # of ModelInfer, under way
        self._readers: set[asyncio.Future[None]] = set()  # of the open streams

    def end_streams(self) -> None:
        """Each answers what it has begun and closes, or it would hold up the server's end."""
        for reader in self._readers:
            reader.cancel()

    async def start(self, host: str, port: int) -> tuple[grpc.aio.Server, int]:
        handlers = [grpc.method_handlers_generic_handler(SERVICE, self._handlers())]
        # grpcio's own refusal reads as a message that is too large, so ours comes first.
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
            raise RowcallError(f"cannot listen on {address}. Choose another port with --grpc-port") from None
        await server.start()
        return server, port

    def _handlers(self) -> dict[str, Any]:
        repository = self._repository
        calls: dict[str, tuple[str, str, Callable[[Any], Any]]] = {
            "ServerLive": ("Empty", "Live", lambda _: {"live": True}),
            "ServerReady": ("Empty", "Ready", lambda _: {"ready": repository.any_ready}),
            "ServerMetadata": ("Empty", "ServerMetadata", lambda _: documents.SERVER),
            "ModelReady": ("ModelRequest", "Ready", self._model_ready),
            "ModelMetadata": ("ModelRequest", "ModelMetadata", self._metadata),
            "ModelConfig": ("ModelRequest", "ConfigResponse", self._config),
            "ModelStatistics": (
                "ModelRequest",
                "Statistics",
                lambda m: documents.statistics(repository, m.name, m.version),
            ),
            "RepositoryIndex": (
                "IndexRequest",
                "Index",
                lambda m: {"models": documents.index(repository, m.ready)},
            ),
            "RepositoryModelLoad": ("LoadRequest", "Empty", lambda m: self._change("load", m)),
            "RepositoryModelUnload": ("LoadRequest", "Empty", lambda m: self._change("unload", m)),
        }
        handlers = {name: self._unary(name, *call) for name, call in calls.items()} | {
            "ModelInfer": self._infer
        }
        return {
            **{name: grpc.unary_unary_rpc_method_handler(handler) for name, handler in handlers.items()},
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }

    def _unary(
        self, name: str, takes: str, gives: str, work: Callable[[Any], Any]
    ) -> Callable[..., Awaitable[bytes]]:
        async def handler(data: bytes, context: Any) -> bytes:
            try:
                if name not in ("ServerLive", "ServerReady"):
                    self._admit(context)
                fields = work(_parsed(takes, data))
                if asyncio.isfuture(fields):
                    fields = await asyncio.shield(fields)
                return bytes(MESSAGES[gives](**fields or {}).SerializeToString())
            except (Refusal, RowcallError) as error:
                return await _abort(context, error)

        return handler

    async def _infer(self, data: bytes, context: Any) -> bytes:
        try:
            if self._calls >= (most := self._limits.max_connections):
                raise Refusal(503, f"the server has its limit of {most:,} calls (--max-connections)")
            call = self._begin(_parsed("InferRequest", data), context, self._admit(context))
        except (Refusal, RowcallError) as error:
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
            pin = self._admit(context)
        except Refusal as error:
            await _abort(context, error)
        strict = dict(context.invocation_metadata()).get("triton_grpc_error") == "true"
        begun: asyncio.Queue[tuple[str, _Call] | None] = asyncio.Queue()
        room = asyncio.Semaphore(MAX_PIPELINED)
        calls: set[_Call] = set()

        async def read() -> None:
            async for data in messages:
                await room.acquire()
                own_id, call = "", _Call(0, None)
                try:
                    message = _parsed("InferRequest", data)
                    own_id, call = message.id, self._begin(message, context, pin)
                except (Refusal, RowcallError) as error:
                    call.refuse(error)
                calls.add(call)
                begun.put_nowait((own_id, call))

        reader = asyncio.ensure_future(read())
        reader.add_done_callback(lambda _: begun.put_nowait(None))
        self._readers.add(reader)
        try:
            while item := await begun.get():
                outcome = await item[1].outcome
                calls.discard(item[1])
                room.release()
                if isinstance(outcome, bytes):
                    reply = MESSAGES["StreamResponse"](infer_response=outcome + _FINAL)
                elif strict:
                    await _abort(context, outcome)
                else:
                    response = MESSAGES["InferResponse"](id=item[0]).SerializeToString() + _FINAL
                    reply = MESSAGES["StreamResponse"](
                        error_message=message_of(outcome), infer_response=response
                    )
                await context.write(reply.SerializeToString())
            if reader.cancelled():
                await _abort(context, Refusal(503, "the server is stopping"))
        finally:
            self._readers.discard(reader)
            reader.cancel()
            for call in calls:
                call.withdraw()

    def _admit(self, context: Any) -> str | None:
        """The fingerprint that the caller insists on, if any."""
        metadata = dict(context.invocation_metadata())
        if not self._access.admits(metadata.get("authorization", "").encode()):
            raise Refusal(401, "expected the API key, as the metadata authorization: Bearer KEY")
        pin: str | None = metadata.get("rowcall-fingerprint")
        return pin

    def _begin(self, message: Any, context: Any, pin: str | None) -> _Call:
        served = self._repository.find(message.model_name, message.model_version)
        if (remaining := context.time_remaining()) == 0:
            raise DeadlineExceeded("the deadline had passed when the request came")
        call = _Call(min(remaining or self._limits.timeout, self._limits.timeout), pin)
        served.infer(call, message, self._crowd.linger(context.peer()))
        return call

    def _model_ready(self, message: Any) -> object:
        with suppress(Refusal):
            return {"ready": bool(self._repository.find_ready(message.name, message.version))}
        return {"ready": False}

    def _metadata(self, message: Any) -> object:
        served = self._repository.find(message.name, message.version)
        facts = json.dumps(documents.facts(served))
        return documents.metadata(self._repository, served) | {"rowcall": facts}

    def _config(self, message: Any) -> object:
        config = documents.config(self._repository.find(message.name, message.version))
        for tensor in (*config["input"], *config["output"]):
            tensor["data_type"] = 1 + _CONFIG_TYPES.index(tensor["data_type"].removeprefix("TYPE_"))
        return {"config": config}

    def _change(self, action: str, message: Any) -> "asyncio.Future[None]":
        return change_model(self._repository, self._access, action, message.model_name, message.parameters)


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

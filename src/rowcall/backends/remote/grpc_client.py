"""The Open Inference Protocol over one gRPC channel."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, unquote

import grpc
from google.protobuf.unknown_fields import UnknownFieldSet

from rowcall.backends.remote.client import PIN, Metadata, Settings, failure, signature_of
from rowcall.errors import InvalidInput, ModelError, RowcallError, Unavailable
from rowcall.tensors import Tensors
from rowcall.wire.oip import grpc_codec
from rowcall.wire.oip.grpc_messages import MESSAGES, SERVICE

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.FAILED_PRECONDITION: 412,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 413,
    grpc.StatusCode.INTERNAL: 500,
    grpc.StatusCode.UNKNOWN: 500,
    grpc.StatusCode.UNAVAILABLE: 503,
}
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # By default the channel would wait up to two minutes before it tried a server again.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class GrpcLink:
    def __init__(self, url: SplitResult, api_key: str | None, timeout: float) -> None:
        name, _, version = url.path.strip("/").partition("/versions/")
        self._model, self._timeout = {"name": unquote(name), "version": version}, timeout
        self._metadata = [("authorization", f"Bearer {api_key}")] if api_key else []
        if url.scheme == "grpcs":
            self._channel = grpc.secure_channel(url.netloc, grpc.ssl_channel_credentials(), _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(url.netloc, _OPTIONS)

    def describe(self) -> Metadata:
        reply = self._call("ModelMetadata", MESSAGES["ModelMetadataRequest"](**self._model))
        tensors = ([(t.name, t.datatype, t.shape) for t in side] for side in (reply.inputs, reply.outputs))
        return Metadata(signature_of(tensors), json.loads(reply.rowcall or "{}"))

    def settings(self) -> Settings:
        request = MESSAGES["ModelConfigRequest"](**self._model)
        with suppress(RowcallError):  # the server may not have this extension
            config = self._call("ModelConfig", request).config
            return Settings(config.max_batch_size, [each.name for each in config.input if _is_optional(each)])
        return Settings()

    def infer(self, inputs: Tensors, outputs: Sequence[str], pin: str | None) -> Tensors:
        request = grpc_codec.encode_request(self._model["name"], self._model["version"], inputs, outputs)
        reply = self._call("ModelInfer", request, pin)
        try:
            return grpc_codec.decode_response(reply)
        except InvalidInput as error:
            raise ModelError(f"its reply is not of the protocol: {error}") from None

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: str, request: Any, pin: str | None = None) -> Any:
        call = self._channel.unary_unary(
            f"/{SERVICE}/{method}", None, MESSAGES[f"{method}Response"].FromString
        )
        metadata = self._metadata + ([(PIN, pin)] if pin else [])
        try:
            return call(request.SerializeToString(), self._timeout, metadata)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise Unavailable(f"no answer within {self._timeout:g} s") from None
            raise failure(_STATUSES.get(error.code(), 0), error.details() or str(error.code())) from None


def _is_optional(tensor: Any) -> bool:
    """Field 8 of Triton's `ModelInput`, which rowcall's own server never sets."""
    return any(field.field_number == 8 and field.data for field in UnknownFieldSet(tensor))

"""The parameter `timeout` of a request that cannot be decoded yet, since its model is not in memory."""

from contextlib import suppress
from typing import Any

import msgspec

from rowcall.wire.codec import SLOW_BYTES
from rowcall.wire.oip.http_codec import OipCodec


class _Parameters(msgspec.Struct):
    timeout: int = 0


class _Request(msgspec.Struct):
    parameters: _Parameters


def timeout_of(codec: object, body: Any, json_size: int | None) -> float | None:
    """In seconds. None for another protocol, and for a body that is wrong or too large to read here."""
    microseconds = 0
    if isinstance(codec, OipCodec) and (json_size or len(body)) <= SLOW_BYTES:
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            microseconds = msgspec.json.decode(body[:json_size], type=_Request).parameters.timeout
    elif "timeout" in getattr(body, "parameters", ()):  # gRPC's message
        microseconds = body.parameters["timeout"].int64_param or body.parameters["timeout"].uint64_param
    return microseconds / 1e6 if 0 < microseconds < 2**62 else None

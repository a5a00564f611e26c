"""Requests whose bodies are compressed."""

import copy
from typing import Any

from rowcall.server.errors import HttpError
from rowcall.server.http.exchange import Exchange
from rowcall.server.limits import Limits
from rowcall.wire import compression
from rowcall.wire.codec import Body, DecodedRequest, ModelInfo

_QUICK = 1 << 16  # bytes that take a fraction of a millisecond to decompress


def undo_encoding(exchange: Exchange, body: Body, limits: Limits) -> Body:
    """A small body is returned decompressed. For a larger one, the exchange gets a codec that does that."""
    coding = exchange.headers[b"content-encoding"].strip().lower()
    if coding in (b"", b"identity"):
        return body
    if coding not in compression.ENCODINGS:
        raise HttpError(415, f"expected a body in gzip, deflate or identity, got {coding.decode('latin-1')}")
    if len(body) <= _QUICK:
        data = compression.decompress(body, coding, min(_QUICK, limits.max_body))
        if data is not None:
            return data
    exchange.codec = _Decompressing(exchange.codec, coding, len(body), limits)
    return body


class _Decompressing:
    """One request's codec. It expands the body as part of decoding, so no expanded body waits in a queue."""

    def __init__(self, codec: Any, coding: bytes, size: int, limits: Limits) -> None:
        self._codec, self._coding, self._limits = copy.copy(codec), coding, limits
        self._codec.max_objects = limits.max_strings(size)
        self.encode, self.encode_error, self.explains = codec.encode, codec.encode_error, codec.explains

    def match(self, *_: object) -> None:
        return None

    def slow_size(self, body: Body, json_size: int | None) -> int:
        return len(body)

    def decode(self, body: Body, json_size: int | None, model: ModelInfo) -> DecodedRequest:
        data = self._limits.expanded(body, self._coding)
        request: DecodedRequest = self._codec.decode(data, json_size, model)
        return request

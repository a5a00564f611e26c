"""Bytes in, whole HTTP requests out, within the limits. It does no I/O; llhttp does the parsing."""

from typing import Protocol

import httptools
import numpy as np

from rowcall.server.exchange import CLOSE, Exchange, Refusal
from rowcall.server.limits import MAX_HEAD, Limits

READ_SIZE = 1 << 16
_ALIGNMENT = 64


class Listener(Protocol):
    def begin(self, method: bytes, target: bytes, headers: dict[bytes, bytes]) -> Exchange: ...
    def invite_body(self) -> None: ...
    def receive(self, exchange: Exchange, body: bytes | memoryview) -> None: ...


class Uploads:
    """What the readers of one event loop share: the buffer for reads, and the room for unfinished bodies."""

    def __init__(self, limits: Limits) -> None:
        self.buffer = memoryview(bytearray(READ_SIZE))
        self.max_body = limits.max_body
        self.room = limits.max_uploading


class Reader:
    """Read into `buffer()`, then call `feed`, which raises `Refusal` when the stream cannot go on."""

    def __init__(self, listener: Listener, uploads: Uploads) -> None:
        self._listener, self._uploads = listener, uploads
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._head_size = 0  # bytes since the last of a body, which is exact whenever it matters
        self._exchange: Exchange | None = None  # set from the end of the head to the end of the body
        self._body: bytes | bytearray = b""
        self._large: memoryview | None = None
        self._received = self._charged = 0

    @property
    def in_head(self) -> bool:
        return bool(self._target)

    @property
    def in_body(self) -> bool:
        return self._exchange is not None

    def buffer(self) -> memoryview:
        # The rest of a large body goes from the socket straight to where the model will read it.
        return self._uploads.buffer if self._large is None else self._large[self._received :]

    def feed(self, count: int) -> None:
        if self._large is None:
            self._head_size += count
            self._parse(self._uploads.buffer[:count])
            if self._head_size > MAX_HEAD:
                raise _head_too_large()
        else:
            self._received += count
            if self._received == len(self._large):
                self._parser = httptools.HttpRequestParser(self)  # the old one still waits for the body
                self.on_message_complete()
        if self._received > self._charged:
            self._uploads.room -= self._received - self._charged
            self._charged = self._received
            if self._uploads.room < 0:
                raise Refusal(503, "the server is receiving too many large requests at once")

    def drop(self) -> None:
        """Let go of the request that is being read."""
        self._uploads.room += self._charged
        self._exchange = self._large = None
        self._body = self._target = b""
        self._received = self._charged = self._head_size = 0

    def _parse(self, data: bytes | memoryview) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None
        except httptools.HttpParserError as error:
            raise Refusal(400, f"expected an HTTP/1.1 request: {error}") from None
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 on every request, and llhttp then skips the body. Declining
            # means reading the same head again without the offer.
            method, target, headers = self._parser.get_method(), self._target, self._headers
            if headers.pop(b"upgrade", None) is None:
                raise Refusal(405, "this server is not a proxy") from None
            self._target, self._headers = b"", {}
            self._parser = httptools.HttpRequestParser(self)
            lines = b"".join(b"%b: %b\r\n" % header for header in headers.items())
            self._parse(
                b"%b %b HTTP/1.1\r\n%b\r\n%b" % (method, target, lines, bytes(data[upgrade.args[0] :]))
            )

    # The parser calls the rest.

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._exchange is None:  # trailers are of no use
            self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        headers, parser = self._headers, self._parser
        if (
            self._head_size > MAX_HEAD
            and len(self._target) + sum(map(len, (*headers, *headers.values()))) > MAX_HEAD
        ):
            raise _head_too_large()
        self._head_size = 0
        if parser.should_upgrade():
            return
        exchange = self._exchange = self._listener.begin(parser.get_method(), self._target, headers)
        self._target, self._headers = b"", {}
        if not parser.should_keep_alive():
            exchange.connection_header = CLOSE
        elif b"connection" in headers and parser.get_http_version() == "1.0":
            exchange.connection_header = b"Connection: keep-alive\r\n"
        size = int(headers.get(b"content-length", b"").strip().lstrip(b"0") or 0)
        self._check_size(size)
        if size > READ_SIZE:
            self._large = _aligned(size, exchange.json_size() or 0)
        if b"expect" in headers and headers[b"expect"].strip().lower() == b"100-continue":
            self._listener.invite_body()

    def on_body(self, piece: bytes) -> None:
        start = self._received
        self._received += len(piece)
        self._head_size = 0
        if self._large is not None:
            self._large[start : self._received] = piece
        elif not start:
            self._body = piece
        else:
            if isinstance(self._body, bytes):
                self._body = bytearray(self._body)
            self._body += piece
        self._check_size(self._received)

    def on_message_complete(self) -> None:
        if (exchange := self._exchange) is not None:
            body = self._large or self._body
            self.drop()
            self._listener.receive(exchange, memoryview(body) if isinstance(body, bytearray) else body)

    def _check_size(self, size: int) -> None:
        if size > self._uploads.max_body:
            limit = self._uploads.max_body
            raise Refusal(
                413, f"expected a body of at most {limit:,} bytes (--max-body), got {size:,} or more"
            )


def _head_too_large() -> Refusal:
    return Refusal(431, f"expected a request line and headers of at most {MAX_HEAD:,} bytes, got more")


def _aligned(size: int, offset: int) -> memoryview:
    """Memory whose byte at `offset` is aligned. Its pages cost nothing until they are written."""
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -(block.__array_interface__["data"][0] + offset) % _ALIGNMENT
    return block.data[start : start + size]

"""The reading half of a connection: bytes in, whole HTTP requests out, within the limits.

It does no I/O, and llhttp does the parsing. `Connection` inherits from it instead of holding one, because
the calls between two objects were a tenth of the cost of a small request.
"""

import asyncio
from abc import ABC, abstractmethod

import httptools
import numpy as np

from rowcall.server.http.exchange import CLOSE, Exchange, Refusal
from rowcall.server.limits import MAX_HEAD, Limits

READ_SIZE = 1 << 16
_ALIGNMENT = 64


class Commons:
    """What the readers of one event loop share."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.buffer = memoryview(bytearray(READ_SIZE))
        self.room = limits.max_uploading  # for more bytes of unfinished bodies
        self.now = 0.0  # up to one tick behind, and far cheaper to read than the real time


class Reader(asyncio.BufferedProtocol, ABC):
    def __init__(self, commons: Commons) -> None:
        self._commons = commons
        self._parser = httptools.HttpRequestParser(self)
        self._last = False  # no further request is read
        self._active = commons.now  # when the client last made progress
        self._target = b""  # set during the head
        self._headers: dict[bytes, bytes] = {}
        self._head_size = 0  # bytes in the reads since a head or body last made progress
        self._head_split = False  # only a head that took several reads can be too large
        self._exchange: Exchange | None = None  # set from the end of the head to the end of the body
        self._body: bytes | bytearray = b""
        self._large: memoryview | None = None
        self._received = self._charged = 0

    @abstractmethod
    def _receive(self, exchange: Exchange, body: bytes | memoryview) -> None: ...

    @abstractmethod
    def _send(self) -> None:
        """Called when an exchange has got its reply."""

    @abstractmethod
    def _invite_body(self) -> None: ...

    @abstractmethod
    def _refuse(self, refusal: Refusal) -> None:
        """The stream cannot go on."""

    @property
    def _mid_request(self) -> bool:
        return bool(self._target) or self._exchange is not None

    def get_buffer(self, sizehint: int) -> memoryview:
        # The rest of a large body goes from the socket straight to where the model will read it.
        return self._commons.buffer if self._large is None else self._large[self._received :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._last:
            return
        commons = self._commons
        if not self._head_size:  # a head has one allowance of time, however slowly it trickles
            self._active = commons.now
        try:
            if self._large is None:
                self._head_size += nbytes
                self._head_split = self._target != b""
                data: bytes | memoryview = commons.buffer[:nbytes]
                while True:
                    # No feed is inside a handler, whose exception would replace a callback's as the context.
                    try:
                        self._parser.feed_data(data)
                        break
                    except httptools.HttpParserUpgrade as offer:
                        data = self._declined() + data[offer.args[0] :]
                    except httptools.HttpParserCallbackError as stop:
                        raise stop.__context__ or stop from None
                    except httptools.HttpParserError as stop:
                        raise self._not_http(stop) from None
                if self._head_size > MAX_HEAD:
                    raise _head_too_large()
            else:
                self._received += nbytes
                if self._received == len(self._large):
                    self._parser = httptools.HttpRequestParser(self)  # the old one still waits for the body
                    self.on_message_complete()
            if self._received:
                commons.room -= self._received - self._charged
                self._charged = self._received
                if commons.room < 0:
                    raise Refusal(503, "the server is receiving too many large requests at once")
        except Refusal as refusal:
            self._refuse(refusal)

    def _drop(self) -> None:
        """Let go of the request that is being read."""
        self._commons.room += self._charged
        self._exchange = self._large = None
        self._body = self._target = b""
        self._received = self._charged = 0

    def _declined(self) -> bytes:
        """The same head without its offer to change protocols, for a new parser to read.

        Java's client offers HTTP/2 on every request, and llhttp then skips the body.
        """
        parser, headers = self._parser, self._headers
        if headers.pop(b"upgrade", None) is None:
            raise Refusal(405, "this server is not a proxy")
        start = b"%b %b HTTP/%b" % (parser.get_method(), self._target, parser.get_http_version().encode())
        self._target, self._headers = b"", {}
        self._parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([start, *map(b": ".join, headers.items()), b"", b""])

    def _not_http(self, cause: Exception) -> Refusal:
        if self._parser.get_method() == b"PRI":
            return Refusal(400, "expected HTTP/1.1, got HTTP/2: gRPC is served on --grpc-port")
        return Refusal(400, f"expected an HTTP/1.1 request: {cause}")

    # The parser calls the rest.

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        # Trailers are of no use. A repeated header is one list, so that no value silently wins.
        if self._exchange is None and self._headers.setdefault(name.lower(), value) != value:
            self._headers[name.lower()] += b", " + value

    def on_headers_complete(self) -> None:
        headers, parser = self._headers, self._parser
        if self._head_split and sum(map(len, (self._target, *headers, *headers.values()))) > MAX_HEAD:
            raise _head_too_large()
        self._head_size = 0
        if parser.should_upgrade():
            return
        exchange = Exchange(self._send, self._commons.now, parser.get_method(), self._target, headers)
        self._exchange, self._target, self._headers = exchange, b"", {}
        if (text := headers.get(b"inference-header-content-length")) is not None:
            if len(text) > 20 or not text.rstrip().isdigit():
                raise Refusal(400, f"Inference-Header-Content-Length: expected a number, got {text[:40]!r}")
            exchange.json_size = int(text)
        if not parser.should_keep_alive():
            exchange.connection_header = CLOSE
        elif b"connection" in headers and parser.get_http_version() == "1.0":
            exchange.connection_header = b"Connection: keep-alive\r\n"
        # A body of under 10,000 bytes needs no preparation, and is held to the limit as it comes.
        if (text := headers.get(b"content-length")) and (len(text) > 4 or b"expect" in headers):
            self._expect(int(text.rstrip()[-20:]), exchange)  # llhttp has seen that it fits 64 bits
        elif (
            not text
            and (coding := headers.get(b"transfer-encoding"))
            and coding.rstrip().lower() != b"chunked"
        ):
            # llhttp takes off the chunks, and would pass on whatever is under them.
            raise Refusal(400, f"Transfer-Encoding: expected chunked, got {coding[:40].decode('latin-1')}")
        if (
            b"expect" in headers
            and headers[b"expect"].rstrip().lower() == b"100-continue"
            and parser.get_http_version() == "1.1"  # an older client would take the 100 for its reply
        ):
            self._invite_body()

    def on_body(self, piece: bytes) -> None:
        start = self._received
        self._received = stop = start + len(piece)
        self._head_size = 0
        if stop > self._commons.limits.max_body:
            raise self._body_too_large("more")
        if self._large is not None:
            self._large[start:stop] = piece
        elif not start:
            self._body = piece
        else:
            if isinstance(self._body, bytes):
                self._body = bytearray(self._body)
            self._body += piece

    def on_message_complete(self) -> None:
        exchange, body = self._exchange, self._large or self._body
        if exchange is not None:
            self._drop()
            self._head_size = 0
            if type(body) is bytearray:
                body = bytes(body) if len(body) <= READ_SIZE else memoryview(body)
            self._receive(exchange, body)  # type: ignore[arg-type]

    def _expect(self, size: int, exchange: Exchange) -> None:
        if size > self._commons.limits.max_body:
            raise self._body_too_large(f"{size:,}")
        if size > READ_SIZE:
            # Placed so that the first tensor is aligned. The pages cost nothing until they are written.
            block = np.empty(size + _ALIGNMENT, np.uint8)
            start = -(block.__array_interface__["data"][0] + (exchange.json_size or 0)) % _ALIGNMENT
            self._large = block.data[start : start + size]

    def _body_too_large(self, came: str) -> Refusal:
        limit = self._commons.limits.max_body
        return Refusal(413, f"expected a body of at most {limit:,} bytes (--max-body), got {came}")


def _head_too_large() -> Refusal:
    return Refusal(431, f"expected a request line and headers of at most {MAX_HEAD:,} bytes, got more")

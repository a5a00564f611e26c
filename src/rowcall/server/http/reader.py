"""The reading half of a connection: bytes in, whole HTTP requests out, within the limits.

It does no I/O, and llhttp does the parsing. `Connection` inherits from it instead of holding one, because
the calls between two objects were a tenth of the cost of a small request.
"""

import asyncio
import logging
from abc import ABC, abstractmethod

import httptools
import numpy as np
from msgspec.structs import replace

from rowcall.errors import Option
from rowcall.memo import Memo
from rowcall.server.access_log import safe_text
from rowcall.server.errors import HttpError, message_of, origin_of
from rowcall.server.http.exchange import CLOSE, Exchange
from rowcall.server.limits import MAX_HEAD, Limits

log = logging.getLogger("rowcall")

READ_SIZE = 1 << 16
_ALIGNMENT = 64
_SMALL_REQUEST = 10_000  # bytes; the heads of such requests are remembered


class SharedReadState:
    """What the readers of one event loop share."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.buffer = memoryview(bytearray(READ_SIZE))
        self.upload_budget = limits.max_uploading  # bytes that unfinished bodies may still take
        self.now = 0.0  # up to one tick behind, and far cheaper to read than the real time
        #: Clients repeat a head byte for byte, so it is parsed once. The key has the body's length too.
        self.known_heads = Memo[tuple[bytes, int], Exchange](256)


class RequestReader(asyncio.BufferedProtocol, ABC):
    def __init__(self, shared: SharedReadState) -> None:
        self._shared = shared
        self._parser = httptools.HttpRequestParser(self)
        self._done_reading = False
        self._last_progress = shared.now
        self._between_requests = True
        self._new_head: tuple[bytes, int] | None = None  # its key, if this read may be one small request
        self._target = b""  # set during the head
        self._headers: dict[bytes, bytes] = {}
        self._head_size = 0  # bytes in the reads since a head or body last made progress
        self._head_split = False  # only a head that took several reads can be too large
        self._exchange: Exchange | None = None  # set from the end of the head to the end of the body
        self._body: bytes | bytearray = b""
        self._large_body: memoryview | None = None
        self._received = self._charged = 0  # bytes of the body, and those taken from the upload budget

    @abstractmethod
    def _receive(self, exchange: Exchange, body: bytes | memoryview) -> None: ...

    @abstractmethod
    def _admit(self, exchange: Exchange) -> None:
        """Raises `HttpError` unless this request may send a large body."""

    @abstractmethod
    def _send(self) -> None:
        """Called when an exchange has got its reply."""

    @abstractmethod
    def _send_continue(self) -> None: ...

    @abstractmethod
    def _refuse(self, error: HttpError) -> None:
        """Reply with the error, and read nothing more from this connection."""

    @property
    def _mid_request(self) -> bool:
        return bool(self._target) or self._exchange is not None

    def get_buffer(self, sizehint: int) -> memoryview:
        # The rest of a large body goes from the socket straight to where the model will read it.
        return self._shared.buffer if self._large_body is None else self._large_body[self._received :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._done_reading:
            return
        shared = self._shared
        if not self._head_size:  # a slow head must not keep resetting the idle timer
            self._last_progress = shared.now
        self._new_head = None
        try:
            if self._between_requests and nbytes < _SMALL_REQUEST:
                head, blank, body = shared.buffer[:nbytes].tobytes().partition(b"\r\n\r\n")
                if blank and (known := shared.known_heads.get(key := (head, len(body)))):
                    self._head_size = 0
                    self._receive(replace(known, on_reply=self._send, began=shared.now), body)
                    return
                self._new_head = key if blank else None
            if self._large_body is None:
                self._head_size += nbytes
                self._head_split = self._target != b""
                data: bytes | memoryview = shared.buffer[:nbytes]
                while True:
                    # Never feed inside an `except`: it would replace a callback's error as `__context__`.
                    try:
                        self._parser.feed_data(data)
                        break
                    except httptools.HttpParserUpgrade as offer:
                        data = self._head_without_upgrade() + data[offer.args[0] :]
                    except httptools.HttpParserCallbackError as stop:
                        raise stop.__context__ or stop from None
                    except httptools.HttpParserError as stop:
                        raise self._not_http(stop) from None
                if self._head_size > MAX_HEAD:
                    raise _head_too_large()
            else:
                self._received += nbytes
                if self._received == len(self._large_body):
                    self._parser = httptools.HttpRequestParser(self)  # the old one still waits for the body
                    self.on_message_complete()
            if self._received:
                shared.upload_budget -= self._received - self._charged
                self._charged = self._received
                if shared.upload_budget < 0:
                    raise HttpError(503, "the server is receiving too many large requests at once")
        except HttpError as error:
            self._refuse(error)
        except Exception as error:  # such as no memory for the body
            log.error("reading a request failed with %s", origin_of(error))
            self._refuse(HttpError(500, message_of(error)))

    def _reset_request(self) -> None:
        """Forget the request that is being read, and return its bytes to the budget."""
        self._shared.upload_budget += self._charged
        self._exchange = self._large_body = None
        self._body = self._target = b""
        self._received = self._charged = 0

    def _head_without_upgrade(self) -> bytes:
        """The same head without its offer to change protocols, for a new parser to read.

        Java's client offers HTTP/2 on every request, and llhttp then skips the body.
        """
        parser, headers = self._parser, self._headers
        if headers.pop(b"upgrade", None) is None:
            raise HttpError(405, "this server is not a proxy")
        start = b"%b %b HTTP/%b" % (parser.get_method(), self._target, parser.get_http_version().encode())
        self._target, self._headers = b"", {}
        self._parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([start, *map(b": ".join, headers.items()), b"", b""])

    def _not_http(self, cause: Exception) -> HttpError:
        if self._parser.get_method() == b"PRI":
            return HttpError(400, "expected HTTP/1.1, got HTTP/2: gRPC is served on ", Option("grpc_port"))
        return HttpError(400, f"expected an HTTP/1.1 request: {cause}")

    # The `on_` methods are the parser's callbacks.

    def on_message_begin(self) -> None:
        self._between_requests = False

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        # Trailers are ignored. The values of a repeated header are joined, so that none is silently lost.
        if self._exchange is None and (first := self._headers.setdefault(name.lower(), value)) is not value:
            self._headers[name.lower()] = first if first == value else first + b", " + value

    def on_headers_complete(self) -> None:
        headers, parser = self._headers, self._parser
        if self._head_split and sum(map(len, (self._target, *headers, *headers.values()))) > MAX_HEAD:
            raise _head_too_large()
        self._head_size = 0
        if parser.should_upgrade():
            return
        exchange = Exchange(
            on_reply=self._send,
            began=self._shared.now,
            method=parser.get_method(),
            target=self._target,
            headers=headers,
        )
        self._exchange, self._target, self._headers = exchange, b"", {}
        if b"x-request-id" in headers and (request_id := safe_text(headers[b"x-request-id"])):
            exchange.request_id = request_id
            exchange.reply_headers = b"X-Request-Id: %b\r\n" % request_id.encode()
        if (text := headers.get(b"inference-header-content-length")) is not None:
            if len(text) > 20 or not (text.isdigit() or text.rstrip().isdigit()):
                raise HttpError(400, f"Inference-Header-Content-Length: expected a number, got {text[:40]!r}")
            exchange.json_size = int(text)
        if not parser.should_keep_alive():
            exchange.connection_header = CLOSE
        elif b"connection" in headers and parser.get_http_version() == "1.0":
            exchange.connection_header = b"Connection: keep-alive\r\n"
        # A body of under 10,000 bytes needs no preparation, and `on_body` checks its size.
        length = headers.get(b"content-length")
        if b"expect" in headers or (len(length) > 4 if length else b"transfer-encoding" in headers):
            self._prepare_for_body(exchange, length)

    def on_body(self, piece: bytes) -> None:
        start = self._received
        self._received = stop = start + len(piece)
        self._head_size = 0
        if stop > self._shared.limits.max_body:
            raise self._body_too_large("more")
        if self._large_body is not None:
            self._large_body[start:stop] = piece
        elif not start:
            self._body = piece
        else:
            if isinstance(self._body, bytes):
                self._body = bytearray(self._body)
            self._body += piece

    def on_message_complete(self) -> None:
        exchange, body = self._exchange, self._large_body or self._body
        if exchange is not None:
            # `_reset_request`, written out because this runs for every request.
            self._shared.upload_budget += self._charged
            self._exchange = self._large_body = None
            self._body = b""
            self._received = self._charged = self._head_size = 0
            self._between_requests = True
            if self._new_head:
                self._remember_head(self._new_head, exchange, len(body))
            if type(body) is bytearray:
                body = bytes(body) if len(body) <= READ_SIZE else memoryview(body)
            self._receive(exchange, body)  # type: ignore[arg-type]

    def _remember_head(self, key: tuple[bytes, int], exchange: Exchange, body_size: int) -> None:
        """Only if the read held this request and nothing else. A request with an id does not come again."""
        self._new_head = None
        if body_size == key[1] and not exchange.request_id:
            self._shared.known_heads.add(key, replace(exchange, on_reply=None))  # it holds no connection

    def _prepare_for_body(self, exchange: Exchange, length: bytes | None) -> None:
        self._new_head = None  # such a head has effects of its own, so it is parsed each time
        self._admit(exchange)
        size = int(length.rstrip()[-20:]) if length else 0  # llhttp checked that it fits 64 bits
        coding = exchange.headers.get(b"transfer-encoding")
        if coding and coding.rstrip().lower() != b"chunked":
            # llhttp removes only the chunking, so the body would still be in the other encoding.
            raise HttpError(400, f"Transfer-Encoding: expected chunked, got {coding[:40].decode('latin-1')}")
        if size > self._shared.limits.max_body:
            raise self._body_too_large(f"{size:,}")
        if size > READ_SIZE:
            # Placed so that the first tensor is aligned. The pages cost nothing until they are written.
            block = np.empty(size + _ALIGNMENT, np.uint8)
            start = -(block.__array_interface__["data"][0] + (exchange.json_size or 0)) % _ALIGNMENT
            self._large_body = block.data[start : start + size]
        expects = exchange.headers.get(b"expect", b"").rstrip().lower() == b"100-continue"
        if expects and self._parser.get_http_version() == "1.1":  # an older client takes a 100 for its reply
            self._send_continue()

    def _body_too_large(self, size: str) -> HttpError:
        limit = self._shared.limits.max_body
        return HttpError(
            413, f"expected a body of at most {limit:,} bytes (", Option("max_body"), f"), got {size}"
        )


def _head_too_large() -> HttpError:
    return HttpError(431, f"expected a request line and headers of at most {MAX_HEAD:,} bytes, got more")

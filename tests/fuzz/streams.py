"""What comes off a socket before any codec sees it."""

import gzip
import zlib

from rowcall import InvalidInput
from rowcall.server.http.reader import RequestReader, SharedReadState
from rowcall.server.limits import Limits
from rowcall.wire import compression
from tests.serving import get, post

LIMIT = 1 << 17


def compressed_body(data):
    for encoding, reference in ((b"gzip", gzip.decompress), (b"deflate", zlib.decompress)):
        try:
            body = compression.decompress(data, encoding, LIMIT)
        except InvalidInput:
            continue
        assert body is None or (len(body) <= LIMIT and body == reference(data))


def compressed_bodies():
    return [
        pack(body) for pack in (gzip.compress, zlib.compress) for body in (b"", b"abc" * 9, bytes(LIMIT + 1))
    ]


class Recorder(RequestReader):
    def __init__(self, shared):
        super().__init__(shared)
        self.events = []

    def feed(self, data, step):
        """As a transport does."""
        while data and not self._done_reading:
            buffer = self.get_buffer(-1)
            size = min(step, len(buffer), len(data))
            assert size
            buffer[:size], data = data[:size], data[size:]
            self.buffer_updated(size)
        self._reset_request()
        assert self._shared.upload_budget == self._shared.limits.max_uploading
        return self.events

    def _receive(self, exchange, body):
        if not self._done_reading:
            self.events.append((exchange.method, exchange.target, exchange.json_size, bytes(body)))
            self._done_reading = b"close" in exchange.connection_header

    def _refuse(self, error):
        if not self._done_reading:
            self.events.append(error.status)
        self._done_reading = True

    def _send(self, *_):
        pass

    _send_continue = _admit = _send


def http_stream(data):
    """However a stream is cut into reads, it holds the same requests. Each ~ stands for a long run."""
    if data:
        stream = data[1:].replace(b"~", b"x" * 35_000, 3)
        step = (1 + data[0]) * (1 + len(stream) // 256)
        shared = SharedReadState(Limits(max_body=LIMIT))
        cut, whole = Recorder(shared).feed(stream, step), Recorder(shared).feed(stream, len(stream))
        assert Recorder(shared).feed(stream, step) == cut  # by now its heads are known
        if 431 in cut or 431 in whole:  # a long head is refused after some read, before any flaw in the next
            last = min(events.index(431) for events in (cut, whole) if 431 in events)
            cut, whole = cut[:last], whole[:last]
        assert cut == whole


def http_streams():
    chunked = get("/c", "Transfer-Encoding: chunked", method="POST") + b"2;a=b\r\n{}\r\n0\r\nT: 1\r\n\r\n"
    large = get("/l", "Content-Length: 70000", "Inference-Header-Content-Length: 3", method="POST") + b"~~"
    upgrade = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c")
    requests = [
        post(b"{}", "Expect: 100-continue"),
        post(b"{}", *upgrade),
        post(b"{}", *upgrade, "Inference-Header-Content-Length: 2"),
        chunked,
        chunked.replace(b"Transfer", "\r\n".join([*upgrade, "Transfer"]).encode()),
        large,
        large.replace(b"Content", b"Connection: close\r\nContent", 1),
        get("/v2", "A: ~", "A: b", "Connection: keep-alive").replace(b"1.1", b"1.0"),
        get("a:1", method="CONNECT"),
    ]
    repeated = bytes([len(post(b"{}")) - 1]) + post(b"{}") * 2
    return [repeated, *(step + request + get("/next") for request in requests for step in (b"\0", b"\x20"))]

"""HTTP/2 frames written by hand, for what no stock gRPC client would send."""

import socket
import struct
from collections import defaultdict
from types import SimpleNamespace

import hpack

from tests.doubles import WAIT

DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
END_STREAM = ACK = 1
END_HEADERS = 4
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
INFER, STREAM = (f"/inference.GRPCInferenceService/Model{kind}Infer" for kind in ("", "Stream"))
_HEAD, _MAX_FRAME = struct.Struct(">IBI"), 1 << 14


def frame(kind, flags, stream, payload=b""):
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def greeting(window=1 << 30):
    """`window` is how much the server may send on each stream."""
    more = frame(WINDOW_UPDATE, 0, 0, (1 << 30).to_bytes(4))
    return PREFACE + frame(SETTINGS, 0, 0, b"\0\4" + window.to_bytes(4)) + more


def headers(stream, path=INFER, fields=None, flags=END_HEADERS):
    usual = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    usual |= {"content-type": "application/grpc", "te": "trailers"} | (fields or {})
    block = hpack.Encoder().encode([(*field, True) for field in usual.items()], huffman=False)
    return frame(HEADERS, flags, stream, block)


def framed(message, compressed=False):
    return bytes([compressed]) + len(message).to_bytes(4) + message


def data(stream, body, last=True):
    return b"".join(
        frame(DATA, last and start + _MAX_FRAME >= len(body), stream, body[start : start + _MAX_FRAME])
        for start in range(0, len(body) or 1, _MAX_FRAME)
    )


def call(stream, message, path=INFER, fields=None):
    return headers(stream, path, fields) + data(stream, framed(message))


def reset(stream):
    return frame(RESET, 0, stream, (8).to_bytes(4))


class Replies:
    """What a server has sent, by stream. Stream 0 is the connection."""

    def __init__(self):
        self.streams = defaultdict(
            lambda: SimpleNamespace(fields={}, body=b"", ended=False, frames=[], window=0)
        )
        self._decoder, self._unparsed = hpack.Decoder(), b""

    def add(self, received):
        rest = self._unparsed + received
        while len(rest) >= _HEAD.size and len(rest) >= (stop := _HEAD.size + int.from_bytes(rest[:3])):
            word, flags, number = _HEAD.unpack_from(rest)
            kind, payload, rest, stream = (
                word & 0xFF,
                rest[_HEAD.size : stop],
                rest[stop:],
                self.streams[number],
            )
            stream.frames.append(kind)
            stream.ended |= kind == RESET or (kind in (DATA, HEADERS) and bool(flags & END_STREAM))
            if kind == HEADERS:
                stream.fields |= self._decoder.decode(payload)
            elif kind == DATA:
                stream.body += payload
            elif kind == WINDOW_UPDATE:
                stream.window += int.from_bytes(payload)
        self._unparsed = rest

    def messages(self, stream):
        found, body = [], self.streams[stream].body
        while body and len(body) >= (stop := 5 + int.from_bytes(body[1:5])):
            found.append(body[5:stop])
            body = body[stop:]
        return found


class Client(Replies):
    def __init__(self, port, window=1 << 30):
        super().__init__()
        self.socket = socket.create_connection(("127.0.0.1", port), WAIT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send, self.close = self.socket.sendall, self.socket.close
        self.send(greeting(window))
        self.read_until(lambda: self.streams[0].frames.count(SETTINGS) == 2)
        self.send(frame(SETTINGS, ACK, 0))

    def read_until(self, condition):
        while not condition():
            received = self.socket.recv(1 << 16)
            assert received, "the server closed the connection"
            self.add(received)

    def read_to_the_end(self):
        try:
            while received := self.socket.recv(1 << 16):
                self.add(received)
        except ConnectionResetError:
            pass

    def status(self, stream):
        """Waits for the end of the stream, and gives its gRPC status."""
        self.read_until(lambda: self.streams[stream].ended)
        return int(self.streams[stream].fields["grpc-status"])

    def ping(self):
        """Returns once the server has read all that was sent before."""
        answered = self.streams[0].frames.count(PING)
        self.send(frame(PING, 0, 0, bytes(8)))
        self.read_until(lambda: self.streams[0].frames.count(PING) > answered)

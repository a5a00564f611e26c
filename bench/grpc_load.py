"""gRPC load from one thread: a fixed number of calls under way, each with another row and a deadline.

h2load sends one body again and again, and takes a failed call for a success. This writes HTTP/2's frames
itself, so that it costs little, and keeps the end of every reply, where the output's values are.
"""

import select
import socket
import struct
import time
from contextlib import ExitStack
from itertools import cycle

DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4
HEAD = struct.Struct(">IBI")  # a frame's length and type, its flags, and its stream
FIELDS = {
    ":method": "POST",
    ":scheme": "http",
    ":path": "/inference.GRPCInferenceService/ModelInfer",
    ":authority": "127.0.0.1",
    "content-type": "application/grpc",
    "te": "trailers",
    "grpc-timeout": "30S",
}
# As a stock client does, it spells its headers out once, and then refers to HPACK's table.
SPELLED = b"".join(f"\x40{len(name):c}{name}{len(value):c}{value}".encode() for name, value in FIELDS.items())
INDEXED = bytes(0x80 | 62 + index for index in reversed(range(len(FIELDS))))


def frame(kind, flags, stream, payload=b""):
    return HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


class Channel:
    def __init__(self, connection, streams, messages, answers):
        self.socket, self.messages, self.answers = connection, messages, answers
        self.stream, self.asked, self.unparsed, self.under_way = -1, {}, b"", streams
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        window = frame(WINDOW_UPDATE, 0, 0, (1 << 30).to_bytes(4))
        greeting = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0) + window
        connection.sendall(greeting + b"".join(self.request() for _ in range(streams)))

    def request(self):
        self.stream = stream = self.stream + 2
        self.asked[stream], message = next(self.messages)
        headers = frame(HEADERS, END_HEADERS, stream, INDEXED if stream > 1 else SPELLED)
        return headers + frame(DATA, END_STREAM, stream, message)

    def read(self, again=True):
        """With `again`, each call that has ended is replaced with a new one."""
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionError("the server closed a connection")
        data, start, out = self.unparsed + data, 0, []
        while start + HEAD.size <= len(data):
            word, flags, stream = HEAD.unpack_from(data, start)
            kind, stop = word & 0xFF, start + HEAD.size + (word >> 8)
            if stop > len(data):
                break
            if kind == HEADERS and flags & END_STREAM:
                if stream in self.asked:
                    raise RuntimeError(f"a call failed: {data[start:stop]}")
                if again:
                    out.append(self.request())
                else:
                    self.under_way -= 1
            elif kind == DATA and word >> 8:
                self.answers.append((self.asked.pop(stream), data[start:stop]))
            elif kind in (SETTINGS, PING) and not flags & ACK:
                out.append(frame(kind, ACK, 0, data[start + HEAD.size : stop] * (kind == PING)))
            elif kind == GOAWAY or (kind == RESET and stream in self.asked):
                raise ConnectionError(f"the server gave up: {data[start:stop]}")
            start = stop
        self.unparsed = data[start:]
        if out:
            self.socket.sendall(b"".join(out))


def run(port, messages, connections, streams, seconds):
    """Calls a second after a warm-up of a third of `seconds`, and each reply with its message's index."""
    framed, answers = cycle(enumerate(len(m).to_bytes(5) + m for m in messages)), []
    with ExitStack() as stack:
        poller, channels = stack.enter_context(select.epoll()), {}
        for _ in range(connections):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            channels[connection.fileno()] = Channel(connection, streams, framed, answers)
            poller.register(connection, select.EPOLLIN)
        for span in (seconds / 3, seconds):
            before, began = len(answers), time.monotonic()
            while (elapsed := time.monotonic() - began) < span:
                for descriptor, _ in poller.poll(0.1):
                    channels[descriptor].read()
        rate = (len(answers) - before) / elapsed
        for channel in channels.values():  # Triton may crash if a connection closes with calls under way
            channel.socket.settimeout(30)
            while channel.under_way:
                channel.read(again=False)
    return rate, answers

"""One client's HTTP/2 socket: frames, flow control, and the ways a connection ends.

libnghttp2 does the protocol and its checks, and only this file uses its binding, ngh2.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol, cast

import ngh2
from ngh2 import DataReceived, NGH2Error, RequestReceived, StreamClosed

from rowcall.server.access_log import Entry
from rowcall.server.http.connection import Connections
from rowcall.server.limits import DISCARD_TIMEOUT

Headers = Sequence[tuple[bytes, bytes]]

MAX_STREAMS = 1024  # open on one connection; a client holds further calls back
MAX_HEADERS = 16 << 10  # less than in HTTP/1.1, since a few bytes can stand for all of them
RESETS = 4096, 1000  # at once, and then each second. A client sends one for each call that it gives up
WINDOW = 1 << 20  # bytes that a client may send on one stream before it has to wait
_WRITE_SIZE = 1 << 18

# Windows open by themselves, until `pause` shuts one. With manual acknowledgement, ngh2 would never return
# the part of a frame that it holds when the frame's stream is reset.
_CONFIGURATION = ngh2.Configuration(max_inbound_header_list_size=MAX_HEADERS, stream_reset_rate_limit=RESETS)
_SETTINGS = {
    ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    ngh2.Setting.MAX_HEADER_LIST_SIZE: MAX_HEADERS,
    ngh2.Setting.INITIAL_WINDOW_SIZE: WINDOW,
}


class Stream(Protocol):
    """What a connection tells a request, from its headers until its trailers are sent."""

    def on_data(self, data: bytes, last: bool) -> None: ...

    def on_writable(self) -> None:
        """While it is paused: some bytes may have left."""

    def on_tick(self) -> None: ...

    def on_stop(self) -> None:
        """The server is stopping."""

    def on_lost(self) -> None:
        """The client has reset the stream, or has left."""


Opener = Callable[["Http2Connection", int, dict[bytes, bytes]], Stream | None]


class Http2Connection(asyncio.Protocol):
    """Callbacks on the event loop's thread: no task and no timer is made for a stream.

    It is one of HTTP's `Connections`, whose limits, clock and timer it shares. `open_stream` gets each
    request's headers, and returns None if it has refused the request. `unflushed` is shared too.
    """

    def __init__(self, shared: Connections, open_stream: Opener, unflushed: list["Http2Connection"]) -> None:
        self.shared, self._open_stream, self._unflushed = shared, open_stream, unflushed
        self._session = ngh2.Connection(ngh2.Role.SERVER, _CONFIGURATION)
        self._streams: dict[int, Stream] = {}
        self._paused: set[int] = set()
        self._ended_early: set[int] = set()  # answered, while the client may still be sending
        self._will_flush = self._congested = self._pinged = False
        self._closed_at: float | None = None
        self._heard_at = self._used_at = self._read_at = shared.now
        self._replied = 0  # bytes of all replies so far
        self._read = self._unread = 0  # how many of those the client had read at the last tick, and had not

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.shared.add(self)
        if len(self.shared.open) > self.shared.limits.max_connections:
            self.abort()  # after SETTINGS and a GOAWAY, a client would connect again at once, and for ever
            return
        self._session.initiate_connection(_SETTINGS)
        self._session.set_local_window_size(16 * WINDOW)
        self._flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed_at = self.shared.now
        self.shared.remove(self)
        self._lose_streams()

    def data_received(self, data: bytes) -> None:
        self._heard_at, self._pinged = self.shared.now, False
        if self._closed_at is not None:
            return
        try:
            self._session.receive_data(data)
            if self._session.want_write:
                self._flush_soon()
        except (NGH2Error, ValueError):  # it is not HTTP/2, or is a flood
            self.abort()
        else:
            self._handle_events()

    def pause_writing(self) -> None:
        self._congested = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._congested = False
        self._transport.resume_reading()
        self._flush_soon()

    def _handle_events(self) -> None:
        streams = self._streams
        for event in self._session.events():
            if type(event) is DataReceived:
                if stream := streams.get(event.stream_id):
                    stream.on_data(event.data, event.end_stream)
            elif type(event) is RequestReceived:
                self._used_at = self.shared.now
                if stream := self._open_stream(self, event.stream_id, dict(event.headers)):
                    streams[event.stream_id] = stream
                    if event.end_stream:
                        stream.on_data(b"", True)
            elif type(event) is StreamClosed:
                if stream := streams.pop(event.stream_id, None):
                    self._paused.discard(event.stream_id)
                    stream.on_lost()
            elif type(event) is ngh2.TrailersReceived:
                if stream := streams.get(event.stream_id):
                    stream.on_data(b"", True)
            elif type(event) is ngh2.ConnectionClosed:
                self._close()

    def send(
        self, stream_id: int, headers: Headers | None, body: Sequence[bytes], trailers: Headers | None
    ) -> None:
        """Queue a reply or a part of one. It is written with the others of this turn of the event loop."""
        session = self._session
        try:
            if headers:
                session.send_response(stream_id, headers)
            for part in body:
                session.send_data(stream_id, part)
                self._replied += len(part)
            if trailers:
                self._streams.pop(stream_id, None)
                session.send_trailers(stream_id, trailers)
        except NGH2Error:  # the stream was reset, and that event is still to come
            pass
        if not self._will_flush:
            self._flush_soon()

    def refuse(self, stream_id: int, headers: Headers) -> None:
        """Reply with headers alone."""
        self._streams.pop(stream_id, None)
        with suppress(NGH2Error):
            self._session.send_response(stream_id, headers, end_stream=True)
        self.stop_reading(stream_id)
        self._flush_soon()

    def stop_reading(self, stream_id: int) -> None:
        """Once the stream's trailers have left, tell the client to send no more on it."""
        self._paused.discard(stream_id)
        self._ended_early.add(stream_id)

    def log_entry(self, headers: dict[bytes, bytes], request_id: str) -> Entry | None:
        log = self.shared.access_log
        if log is None:
            return None
        peer = self._transport.get_extra_info("peername")
        return log.begin(peer, "gRPC", headers.get(b":path", b""), request_id, headers)

    def pause(self, stream_id: int, paused: bool) -> None:
        """The client of a paused stream can send only what is left of its window."""
        (self._paused.add if paused else self._paused.discard)(stream_id)
        with suppress(NGH2Error):
            self._session.set_local_window_size(0 if paused else WINDOW, stream_id=stream_id)
        self._flush_soon()

    def unsent(self, stream_id: int | None = None) -> int:
        """Bytes of replies that wait for a window or for the socket, on one stream or on all."""
        return self._session.queued_body_size(stream_id)

    def _flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush = True
            if not self._unflushed:
                asyncio.get_running_loop().call_soon(self._flush_all)
            self._unflushed.append(self)

    def _flush_all(self) -> None:
        connections = self._unflushed.copy()
        self._unflushed.clear()
        for connection in connections:
            connection._flush()

    def _flush(self) -> None:
        self._will_flush = False
        while not self._congested and self._closed_at is None and not self._transport.is_closing():
            try:
                data = self._session.data_to_send(_WRITE_SIZE)
            except NGH2Error:
                self.abort()
                return
            self._transport.write(data)
            if len(data) < _WRITE_SIZE and not (self._ended_early and self._reset_ended()):
                self._handle_events()
                break
        if self._paused:
            for stream_id in list(self._paused):
                if stream := self._streams.get(stream_id):
                    stream.on_writable()

    def _reset_ended(self) -> bool:
        """Whether any stream was reset. A reset would overtake trailers that still wait for a window."""
        session, before = self._session, len(self._ended_early)
        for stream_id in list(self._ended_early):
            with suppress(NGH2Error):  # the stream has closed
                if min(session.stream_remote_window_size(stream_id), session.remote_window_size) <= 0:
                    continue
                session.reset_stream(stream_id, ngh2.ErrorCode.NO_ERROR)
            self._ended_early.remove(stream_id)
        return len(self._ended_early) < before

    def stop(self) -> None:
        """Close once the requests that have begun are answered."""
        with suppress(NGH2Error):
            self._session.send_goaway(debug_data=b"the server is stopping")
        self._flush_soon()
        for stream in list(self._streams.values()):
            stream.on_stop()

    def abort(self) -> None:
        self._closed_at = self.shared.now
        self._transport.abort()

    def _close(self) -> None:
        """Closing while the client still sends would reset the socket, and the last replies might be lost."""
        self._closed_at = self.shared.now
        self._lose_streams()
        if self._transport.is_closing():
            return
        if self._transport.can_write_eof():
            self._transport.write_eof()
        else:
            self._transport.close()

    def _lose_streams(self) -> None:
        while self._streams:
            self._streams.popitem()[1].on_lost()

    def unread(self) -> int:
        """Bytes of replies that wait because the client has not read them."""
        return self.unsent() + self._transport.get_write_buffer_size()

    def reads_slower_than(self, bytes_per_tick: float) -> bool:
        return self._unread > 0 and self._replied - self.unread() - self._read < bytes_per_tick

    def check_timeouts(self) -> None:
        now, patience, unread = self.shared.now, self.shared.limits.idle_timeout, self.unread()
        if not self._unread or self._replied - unread > self._read:
            self._read_at = now
        self._read, self._unread = self._replied - unread, unread
        if self._streams or unread:
            self._used_at = now
        if now - self._read_at >= patience or now - self._heard_at >= 2 * patience:
            self.abort()
        elif self._closed_at is not None:
            if not unread and (
                now > max(self._heard_at, self._closed_at) or now - self._closed_at >= DISCARD_TIMEOUT
            ):
                self.abort()
        elif now - self._used_at >= patience:  # pings are no use of a connection
            with suppress(NGH2Error):
                self._session.terminate_connection()
            self._flush_soon()
        elif now - self._heard_at >= patience and not self._pinged:
            self._pinged = True  # only a ping shows that the host of a waiting client is gone
            with suppress(NGH2Error):
                self._session.ping()
            self._flush_soon()
        if unread and self._read_at == now and self._congested:
            self._heard_at = now  # the client reads, and it is the server that does not listen
        for stream in list(self._streams.values()):
            stream.on_tick()

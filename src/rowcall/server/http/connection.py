"""One client's socket: replies in order, back-pressure, and the ways a connection ends."""

import asyncio
import socket
from collections import deque
from typing import Protocol, cast

from rowcall.errors import Option
from rowcall.server.access_log import AccessLog
from rowcall.server.errors import Cancelled, HttpError
from rowcall.server.http.exchange import CLOSE, Exchange
from rowcall.server.http.reader import RequestReader, SharedReadState
from rowcall.server.http.routes import RouteTable
from rowcall.server.limits import DISCARD_TIMEOUT, MAX_PIPELINED, SLOW_READER, Limits


class OpenConnection(Protocol):
    """HTTP's or gRPC's."""

    def stop(self) -> None: ...

    def abort(self) -> None: ...

    def unread(self) -> int: ...

    def reads_slower_than(self, bytes_per_tick: float) -> bool: ...

    def check_timeouts(self) -> None: ...


class Connections(SharedReadState):
    """The open connections, and one timer that checks all their timeouts while any is open."""

    def __init__(self, routes: RouteTable, limits: Limits, access_log: AccessLog | None = None) -> None:
        super().__init__(limits)
        self.routes, self.access_log = routes, access_log
        self.open: set[OpenConnection] = set()
        self.none_open = asyncio.Event()
        self.none_open.set()
        self._tick = min(1.0, limits.idle_timeout / 4, limits.timeout / 4)
        self._ticking = False

    def add(self, connection: OpenConnection) -> None:
        self.open.add(connection)
        self.none_open.clear()
        if not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(self._tick, self._sweep)

    def remove(self, connection: OpenConnection) -> None:
        self.open.discard(connection)
        if not self.open:
            self.none_open.set()

    def _drop_slow_readers(self) -> None:
        """While too many bytes of replies wait, disconnect the slow reader that has the most."""
        unread = {connection: size for connection in self.open if (size := connection.unread())}
        excess = sum(unread.values()) - self.limits.max_unread
        for connection in sorted(unread, key=unread.__getitem__, reverse=True):
            if excess > 0 and connection.reads_slower_than(SLOW_READER * self._tick):
                excess -= unread[connection]
                connection.abort()

    def _sweep(self) -> None:
        self._drop_slow_readers()
        for connection in list(self.open):
            connection.check_timeouts()
        self.now += self._tick
        self._ticking = bool(self.open)
        if self._ticking:
            asyncio.get_running_loop().call_later(self._tick, self._sweep)


class Connection(RequestReader):
    """Callbacks on the event loop's thread: no task and no timer is made for a request."""

    def __init__(self, connections: Connections) -> None:
        super().__init__(connections)
        self._connections, self._routes = connections, connections.routes
        self._waiting: deque[Exchange] = deque()
        self._stopping = self._paused = self._congested = self._client_done = self._sent_first_byte = False
        self._refused_at: float | None = None
        self._unsent = 0  # in the transport's buffer, at the last tick
        self._congested_at = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)
        if len(self._connections.open) > (limit := self._connections.limits.max_connections):
            reached = f"the server has its limit of {limit:,} connections ("
            self._refuse(HttpError(503, reached, Option("max_connections"), ")"))

    def eof_received(self) -> bool:
        self._done_reading = self._client_done = True
        self._reset_request()
        if not self._waiting or not self._transport.can_write_eof():  # TLS has no half-closed state
            return False
        # A client that only stopped sending looks the same as one that left, until something is written
        # to it. Every reply starts with "H", so that byte can be sent early.
        self._transport.write(b"H")
        self._sent_first_byte = True
        asyncio.get_running_loop().call_later(0.02, self._abort_if_client_left)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._done_reading = True
        self._connections.remove(self)
        self._reset_request()
        waiting, self._waiting = self._waiting, deque()
        for exchange in waiting:
            exchange.cancel(Cancelled())
        del self._parser  # it refers back to this connection, so both would wait for the garbage collector

    def pause_writing(self) -> None:
        self._congested, self._congested_at = True, self._connections.now
        self._throttle()

    def resume_writing(self) -> None:
        self._congested = False
        self._send()

    def _admit(self, exchange: Exchange) -> None:
        self._routes.admit(exchange)

    def _send_continue(self) -> None:
        self._waiting.append(
            Exchange(on_reply=self._send, began=self._connections.now, data=b"HTTP/1.1 100 Continue\r\n\r\n")
        )
        self._send()

    def _receive(self, exchange: Exchange, body: bytes | memoryview) -> None:
        if self._done_reading:
            return
        if self._stopping or exchange.connection_header is CLOSE:
            exchange.connection_header, self._done_reading = CLOSE, True
        exchange.began = self._connections.now
        self._waiting.append(exchange)
        if len(self._waiting) >= MAX_PIPELINED:
            self._throttle()
        self._routes.handle(exchange, body)

    def stop(self) -> None:
        """Close once the requests that have begun are answered."""
        self._stopping = True
        if self._mid_request:
            return
        self._done_reading = True
        if self._waiting:
            self._waiting[-1].connection_header = CLOSE
        else:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def unread(self) -> int:
        """Bytes of replies that wait because the client has not read them."""
        if not self._congested:
            return 0
        ready = [len(part) for each in self._waiting if each.data for part in (each.data, *each.rest)]
        return self._transport.get_write_buffer_size() + sum(ready)

    def reads_slower_than(self, bytes_per_tick: float) -> bool:
        read = self._unsent - self._transport.get_write_buffer_size()
        return self._congested_at < self._connections.now and read < bytes_per_tick

    def check_timeouts(self) -> None:
        now, limits = self._connections.now, self._connections.limits
        for exchange in list(self._waiting):
            if now - exchange.began >= limits.timeout:
                exchange.cancel(limits.no_answer())
        self._abort_if_client_left()
        unsent, self._unsent = self._unsent, self._transport.get_write_buffer_size()
        if self._unsent != unsent or (self._waiting and not unsent):
            self._last_progress = now  # the client is reading, or is waiting for the model
        elif self._refused_at is not None and not unsent and now - self._refused_at >= DISCARD_TIMEOUT:
            self._transport.close()
        elif now - self._last_progress >= limits.idle_timeout:
            if not self._done_reading and self._mid_request:
                self._refuse(HttpError(408, limits.stalled()))
            else:
                self._transport.abort()

    def _abort_if_client_left(self) -> None:
        if self._sent_first_byte and not self._transport.is_closing():
            connection = self._transport.get_extra_info("socket")
            if connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._transport.abort()

    def _refuse(self, error: HttpError) -> None:
        exchange = self._exchange or Exchange(on_reply=self._send, began=self._connections.now)
        self._reset_request()
        if self._done_reading:
            return
        self._done_reading, self._refused_at = True, self._connections.now
        exchange.connection_header = CLOSE
        self._waiting.append(exchange)
        exchange.fail(error)

    def _send(self) -> None:
        waiting, transport = self._waiting, self._transport
        if transport.is_closing():
            return
        while waiting and not self._congested and (data := waiting[0].data) is not None:
            rest = waiting.popleft().rest
            if self._sent_first_byte:
                self._sent_first_byte, data = False, data[1:]
            transport.write(data)
            if rest:
                transport.writelines(rest)
            self._last_progress = self._connections.now
        if self._paused:
            self._throttle()
        if self._done_reading and not waiting:
            # Closing with unread bytes resets the connection, and the error reply would be lost.
            if self._refused_at is None or self._client_done or self._stopping:
                transport.close()
            elif transport.can_write_eof():
                transport.write_eof()

    def _throttle(self) -> None:
        pause = self._congested or len(self._waiting) >= MAX_PIPELINED
        if pause != self._paused and not self._client_done:
            self._paused = pause
            (self._transport.pause_reading if pause else self._transport.resume_reading)()

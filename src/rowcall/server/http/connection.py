"""One client's socket: replies in order, back-pressure, and the ways a connection ends."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from typing import cast

from rowcall.errors import DeadlineExceeded
from rowcall.server.http.exchange import CLOSE, Exchange, Refusal
from rowcall.server.http.reader import Commons, Reader
from rowcall.server.limits import LINGER, MAX_PIPELINED, Limits
from rowcall.server.request_stats import Cancelled

Handler = Callable[[Exchange, bytes | memoryview], None]


class Connections(Commons):
    """The open connections, and one clock that ticks for them all while there are any."""

    def __init__(self, handle: Handler, limits: Limits) -> None:
        super().__init__(limits)
        self.handle = handle
        self.open: set[Connection] = set()
        self.none_open = asyncio.Event()
        self.none_open.set()
        self._tick = min(1.0, limits.idle_timeout / 4, limits.timeout / 4)
        self._ticking = False

    def add(self, connection: "Connection") -> None:
        self.open.add(connection)
        self.none_open.clear()
        if not self._ticking:
            self._ticking = True
            asyncio.get_running_loop().call_later(self._tick, self._sweep)

    def remove(self, connection: "Connection") -> None:
        self.open.discard(connection)
        if not self.open:
            self.none_open.set()

    def _sweep(self) -> None:
        for connection in list(self.open):
            connection.check_times()
        self.now += self._tick
        self._ticking = bool(self.open)
        if self._ticking:
            asyncio.get_running_loop().call_later(self._tick, self._sweep)


class Connection(Reader):
    """Callbacks on the event loop's thread: no task and no timer is made for a request."""

    def __init__(self, everyone: Connections) -> None:
        super().__init__(everyone)
        self._all = everyone
        self._waiting: deque[Exchange] = deque()
        self._stopping = self._paused = self._congested = self._client_done = self._said_h = False
        self._refused_at: float | None = None
        self._unsent = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._all.add(self)
        if len(self._all.open) > (limit := self._all.limits.max_connections):
            self._refuse(
                Refusal(503, f"the server has its limit of {limit:,} connections (--max-connections)")
            )

    def eof_received(self) -> bool:
        self._last = self._client_done = True
        self._drop()
        if not self._waiting or not self._transport.can_write_eof():  # TLS has no half-closed state
            return False
        # A client that only stopped sending looks the same as one that left, until something is written
        # to it. Every reply starts with this letter, so it can go ahead.
        self._transport.write(b"H")
        self._said_h = True
        asyncio.get_running_loop().call_later(0.02, self._check_still_there)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._last = True
        self._all.remove(self)
        self._drop()
        waiting, self._waiting = self._waiting, deque()
        for exchange in waiting:
            exchange.give_up(Cancelled())
        del self._parser  # it refers back to this, and would hold both until the collector ran

    def pause_writing(self) -> None:
        self._congested = True
        self._throttle()

    def resume_writing(self) -> None:
        self._congested = False
        self._send()

    def _invite_body(self) -> None:
        self._waiting.append(Exchange(self._send, self._all.now, data=b"HTTP/1.1 100 Continue\r\n\r\n"))
        self._send()

    def _receive(self, exchange: Exchange, body: bytes | memoryview) -> None:
        if self._last:
            return
        if self._stopping or exchange.connection_header is CLOSE:
            exchange.connection_header, self._last = CLOSE, True
        exchange.began = self._all.now
        self._waiting.append(exchange)
        if len(self._waiting) >= MAX_PIPELINED:
            self._throttle()
        self._all.handle(exchange, body)

    def stop(self) -> None:
        """Close once the requests that have begun are answered."""
        self._stopping = True
        if self._mid_request:
            return
        self._last = True
        if self._waiting:
            self._waiting[-1].connection_header = CLOSE
        else:
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def check_times(self) -> None:
        now, limits = self._all.now, self._all.limits
        for exchange in list(self._waiting):
            if now - exchange.began >= limits.timeout:
                exchange.give_up(DeadlineExceeded(f"no answer within {limits.timeout:g} s (--timeout)"))
        self._check_still_there()
        unsent, self._unsent = self._unsent, self._transport.get_write_buffer_size()
        if self._unsent != unsent or (self._waiting and not unsent):
            self._active = now  # the client is reading, or the model is what it waits for
        elif self._refused_at is not None and not unsent and now - self._refused_at >= LINGER:
            self._transport.close()
        elif now - self._active >= limits.idle_timeout:
            if not self._last and self._mid_request:
                self._refuse(
                    Refusal(408, f"the request stalled for {limits.idle_timeout:g} s (--idle-timeout)")
                )
            else:
                self._transport.abort()

    def _check_still_there(self) -> None:
        if self._said_h and not self._transport.is_closing():
            connection = self._transport.get_extra_info("socket")
            if connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._transport.abort()

    def _refuse(self, refusal: Refusal) -> None:
        self._drop()
        if self._last:
            return
        self._last, self._refused_at = True, self._all.now
        exchange = Exchange(self._send, self._all.now, connection_header=CLOSE)
        self._waiting.append(exchange)
        exchange.refuse(refusal)

    def _send(self) -> None:
        waiting, transport = self._waiting, self._transport
        if transport.is_closing():
            return
        while waiting and not self._congested and (data := waiting[0].data) is not None:
            waiting.popleft()
            if self._said_h:
                self._said_h, data = False, data[1:]
            transport.write(data)
            self._active = self._all.now
        if self._paused:
            self._throttle()
        if self._last and not waiting:
            # Closing with unread bytes resets the connection, and the reason for a refusal would be lost.
            if self._refused_at is None or self._client_done or self._stopping:
                transport.close()
            elif transport.can_write_eof():
                transport.write_eof()

    def _throttle(self) -> None:
        pause = self._congested or len(self._waiting) >= MAX_PIPELINED
        if pause != self._paused and not self._client_done:
            self._paused = pause
            (self._transport.pause_reading if pause else self._transport.resume_reading)()

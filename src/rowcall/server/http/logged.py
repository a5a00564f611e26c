"""A connection that keeps an entry for each request. Without the access log and traces it is not used."""

from rowcall.server.errors import HttpError
from rowcall.server.http.connection import Connection
from rowcall.server.http.exchange import Exchange


class LoggedConnection(Connection):
    def _receive(self, exchange: Exchange, body: bytes | memoryview) -> None:
        self._log_reply(exchange)
        super()._receive(exchange, body)

    def _refuse(self, error: HttpError) -> None:
        self._exchange = self._exchange or Exchange(on_reply=self._send, began=self._connections.now)
        self._log_reply(self._exchange)
        super()._refuse(error)

    def _log_reply(self, exchange: Exchange) -> None:
        assert self._connections.access_log is not None
        peer, method = self._transport.get_extra_info("peername"), exchange.method.decode()
        entry = self._connections.access_log.begin(
            peer, method, exchange.target, exchange.request_id, exchange.headers
        )

        def on_reply() -> None:
            assert exchange.data is not None
            exchange.on_reply = self._send  # so that the exchange is freed without the garbage collector
            entry.end(exchange.failure or int(exchange.data[9:12]))
            self._send()

        exchange.entry, exchange.on_reply = entry, on_reply

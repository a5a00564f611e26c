"""Liveness and readiness, as each protocol asks for them. They need no API key."""

from typing import NotRequired, TypedDict

import msgspec

from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route
from rowcall.wire.codec import Body

_LIVE, _READY = "Whether the server runs", "Whether any model can answer"


class Health(TypedDict):
    live: bool
    ready: NotRequired[bool]


def _ready(server: ServerContext, exchange: Exchange, _: Body) -> None:
    # The specification calls the key "live" here too, but KServe's client reads "ready".
    ready = server.repository.any_ready
    exchange.reply(msgspec.json.encode(Health(live=ready, ready=ready)), status=200 if ready else 503)


def _live_text(server: ServerContext, exchange: Exchange, _: Body) -> None:
    exchange.reply(b"ok", content_type=b"text/plain")


def _ready_text(server: ServerContext, exchange: Exchange, _: Body) -> None:
    text, status = (b"ok", 200) if server.repository.any_ready else (b"no model is ready", 503)
    exchange.reply(text, status=status, content_type=b"text/plain")


ROUTES = [
    Route("GET", "/v2/health/live", lambda *_: {"live": True}, _LIVE, Health, public=True),
    *(
        Route("GET", path, _ready, _READY, Health, statuses=(200, 503), public=True)
        for path in ("/v2/health/ready", "/health", "/ping")
    ),
    Route("GET", "/control/is_alive", _live_text, _LIVE, "text/plain", public=True),
    Route("GET", "/control/is_ready", _ready_text, _READY, "text/plain", statuses=(200, 503), public=True),
]

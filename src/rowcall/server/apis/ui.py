"""The status page, and the figures that it polls."""

from functools import partial
from importlib.resources import files
from typing import Any

from rowcall.models.probe.verdict import verdict_of
from rowcall.server import metadata
from rowcall.server.apis.sample_request import sample_request
from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import Route, Schema
from rowcall.wire.codec import Body, JsonCodec

_CODEC = JsonCodec()
_PAGE_POLICY = (
    b"Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    b"connect-src 'self'; img-src data:; frame-ancestors 'none'\r\n"
)

_Models = list[dict[str, Any]]  # only the page reads it


def _page(server: ServerContext, exchange: Exchange, _: Body) -> None:
    page = files("rowcall.server").joinpath("ui.html").read_bytes()
    exchange.reply(page, headers=_PAGE_POLICY, content_type=b"text/html; charset=utf-8")


def _models(server: ServerContext, _: Exchange, __: Body, *, with_samples: bool = False) -> _Models:
    """Totals, from which the page works out rates."""
    models: _Models = [dict(entry) for entry in metadata.index(server.repository, only_ready=False)]
    for document in models:
        if endpoint := server.repository.entries[document["name"], document["version"]].endpoint:
            model, requests = endpoint.engine.current().model, endpoint.stats
            document |= vars(endpoint.engine.stats()) | {
                "inputs": list(map(str, model.signature.inputs)),
                "outputs": list(map(str, model.signature.outputs)),
                "independence": verdict_of(model).word,
                "answered": sum(requests.latencies),
                "seconds": requests.seconds,
                "errors": requests.errors.total(),
                "queued": endpoint.engine.waiting_rows,
                "cached": endpoint.config.cache is not None,
                "sample": sample_request(model) if with_samples else None,
            }
    return models


ROUTES = [
    Route("GET", "/ui", _CODEC, Schema("The status page", gives="text/html"), _page),
    Route("GET", "/ui/models", _CODEC, Schema("The status page's figures", gives=_Models), _models),
    Route(
        "GET",
        "/ui/samples",
        _CODEC,
        Schema("The figures, and a sample request for each model", gives=_Models),
        partial(_models, with_samples=True),
    ),
]

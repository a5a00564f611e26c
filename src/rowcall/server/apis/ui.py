"""The status page, and the figures that it polls."""

from importlib.resources import files
from urllib.parse import parse_qsl

from rowcall.errors import InvalidInput
from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import BEARER_CHALLENGE, Route
from rowcall.server.ui.documents import Document, details, overview
from rowcall.server.ui.form import form_of
from rowcall.server.ui.sample_request import without_data
from rowcall.wire.codec import Body

_PAGE_POLICY = (
    b"Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    b"connect-src 'self'; img-src data: blob:; form-action 'none'; frame-ancestors 'none'\r\n"
)
_PARTS = "style.css", "values.js", "form.js", "rollout.js", "model.js", "status.js"


def _page(server: ServerContext, exchange: Exchange, _: Body) -> None:
    """It holds no data. Without the key it comes with a 401, and asks for the key itself."""
    folder = files("rowcall.server.ui")
    page = folder.joinpath("page.html").read_bytes()
    for name in _PARTS:
        page = page.replace(f"/* {name} */".encode(), folder.joinpath(name).read_bytes())
    admitted = server.access.admits(exchange.headers.get(b"authorization", b""))
    status, headers = (200, _PAGE_POLICY) if admitted else (401, _PAGE_POLICY + BEARER_CHALLENGE)
    exchange.reply(page, status=status, headers=headers, content_type=b"text/html; charset=utf-8")


def _models(server: ServerContext, exchange: Exchange, _: Body) -> Document:
    query = _query(exchange)
    limit = query.get("limit", "0")
    if not limit.isdecimal() or len(limit) > 9:
        raise InvalidInput(f"limit: expected a whole number of up to 9 digits, got {limit!r:.40}")
    return overview(server, query.get("filter", ""), int(limit))


def _model(server: ServerContext, exchange: Exchange, _: Body, name: str) -> Document:
    return details(server, name, _query(exchange).get("version"))


def _form(server: ServerContext, _: Exchange, __: Body, name: str, version: str | None) -> Document:
    method = server.router.find(name, version).describe().natural
    return form_of(without_data(method) if server.is_open else method)


def _query(exchange: Exchange) -> dict[str, str]:
    return dict(parse_qsl(exchange.target.partition(b"?")[2].decode("latin-1")))


ROUTES = [
    Route("GET", "/ui", _page, "The status page", "text/html", statuses=(200, 401), public=True),
    Route("GET", "/ui/models", _models, "The status page's list", Document),
    Route("GET", "/ui/models/{name}", _model, "The status page's open model", Document),
    Route(
        "GET",
        "/ui/models/{name}[/versions/{version}]/form",
        _form,
        "The fields of the status page's form",
        Document,
    ),
]

"""The status page, and the figures that it polls."""

from importlib.resources import files
from typing import Any

from rowcall.server import metadata
from rowcall.server.context import ServerContext
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.routes import BEARER_CHALLENGE, Route, Schema
from rowcall.server.slot import Slot
from rowcall.server.ui.form import form_of
from rowcall.wire.codec import Body, JsonCodec

_CODEC = JsonCodec()
_PAGE_POLICY = (
    b"Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    b"connect-src 'self'; img-src data: blob:; form-action 'none'; frame-ancestors 'none'\r\n"
)
_PARTS = "style.css", "values.js", "form.js", "rollout.js", "status.js"

_Document = dict[str, Any]  # only the page reads it


def _page(server: ServerContext, exchange: Exchange, _: Body) -> None:
    """It holds no data. Without the key it comes with a 401, and asks for the key itself."""
    folder = files("rowcall.server.ui")
    page = folder.joinpath("page.html").read_bytes()
    for name in _PARTS:
        page = page.replace(f"/* {name} */".encode(), folder.joinpath(name).read_bytes())
    admitted = server.access.admits(exchange.headers.get(b"authorization", b""))
    status, headers = (200, _PAGE_POLICY) if admitted else (401, _PAGE_POLICY + BEARER_CHALLENGE)
    exchange.reply(page, status=status, headers=headers, content_type=b"text/html; charset=utf-8")


def _models(server: ServerContext, _: Exchange, __: Body) -> list[_Document]:
    repository, models = server.repository, []
    for entry in metadata.index(repository, only_ready=False):
        slot = repository.slots.get((entry["name"], entry["version"]))
        models.append({**entry, **(_served(server, slot) if slot and slot.description else {})})
    return models


def _served(server: ServerContext, slot: Slot) -> _Document:
    capture, key = server.capture, (slot.name, slot.version)
    description = slot.describe()
    signatures = [method.signature for method in description.methods]
    return {
        "default": server.repository.defaults.get(slot.name) is slot,
        "revision": str(slot.revision),
        "signatures": [[list(map(str, each.inputs)), list(map(str, each.outputs))] for each in signatures],
        "independence": description.natural.verdict.word,
        "queued": slot.waiting_rows,
        "cached": slot.config.cache is not None,
        "recent": server.history.recent(slot),
        "capture": capture
        and {"written": capture.written[key], "dropped": capture.dropped[key], "trouble": capture.trouble},
    }


def _form(server: ServerContext, _: Exchange, __: Body, name: str, version: str) -> _Document:
    return form_of(server.router.find(name, version).describe().natural)


ROUTES = [
    Route(
        "GET",
        "/ui",
        _CODEC,
        Schema("The status page", gives="text/html", statuses=(200, 401)),
        _page,
        public=True,
    ),
    Route("GET", "/ui/models", _CODEC, Schema("The status page's figures", gives=list[_Document]), _models),
    Route(
        "GET",
        "/ui/models/{name}/versions/{version}/form",
        _CODEC,
        Schema("The fields of the status page's form", gives=_Document),
        _form,
    ),
]

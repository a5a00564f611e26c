"""The HTTP routes: the Open Inference Protocol, GraphPipe, embeddings, and monitoring."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any
from urllib.parse import quote, unquote

import httptools
import msgspec

import rowcall
from rowcall.errors import InvalidInput, RowcallError
from rowcall.server import metadata as documents
from rowcall.server.access import Access
from rowcall.server.apis import monitoring
from rowcall.server.apis.openai import embed
from rowcall.server.endpoint import Served
from rowcall.server.http.exchange import GRAPHPIPE, Exchange, Refusal, TooLarge
from rowcall.server.limits import Limits
from rowcall.server.repository.control import change_model
from rowcall.server.repository.repository import Repository
from rowcall.wire import compression
from rowcall.wire.graphpipe import codec as graphpipe
from rowcall.wire.oip.datatypes import DATATYPES
from rowcall.wire.oip.http_body import Body

_MODEL = r"/v2/models/([^/]+)(?:/versions/([^/]+))?"
_GRAPHPIPE = r"(?:/graphpipe/([^/]+)(?:/versions/([^/]+))?)?"
_HEALTH = re.compile(r"/v2/health/(live|ready)|/control/is_(alive|ready)")
_PAGE_POLICY = (
    b"Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    b"connect-src 'self'; img-src data:; frame-ancestors 'none'\r\n"
)


class _Selection(msgspec.Struct):
    ready: bool = False
    parameters: dict[str, msgspec.Raw] = {}


def infer_path(name: str) -> str:
    return f"/v2/models/{quote(name, safe='')}/infer"


class Routes:
    """A route's handler gets the exchange, the body and the path's parts. What it returns is sent as JSON."""

    def __init__(self, repository: Repository, access: Access, limits: Limits) -> None:
        self._repository, self._access, self._limits = repository, access, limits
        # The targets at which a name's latest version has inferred, and whether by GraphPipe.
        self._shortcuts: dict[bytes, tuple[str | None, bool]] = {}
        table: list[tuple[bytes, str, Callable[..., Any]]] = [
            (b"POST", f"{_MODEL}/infer", self._infer),
            (b"POST", "/v1/embeddings", lambda exchange, body: embed(repository, exchange, body)),
            (b"GET", "/v2", lambda *_: documents.SERVER),
            (b"GET", "/v2/models/stats", lambda *_: documents.statistics(repository, None, None)),
            (b"GET", _MODEL, self._metadata),
            (
                b"GET",
                f"{_MODEL}/ready",
                lambda _, __, *key: {"name": repository.find_ready(*key).name, "ready": True},
            ),
            (b"GET", f"{_MODEL}/config", lambda _, __, *key: documents.config(repository.find(*key))),
            (b"GET", f"{_MODEL}/stats", lambda _, __, *key: documents.statistics(repository, *key)),
            (
                b"POST",
                "/v2/repository/index",
                lambda _, body: documents.index(repository, _parsed(body).ready),
            ),
            (b"POST", "/v2/repository/models/([^/]+)/(load|unload)", self._change),
            (b"GET", "/metrics", self._metrics),
            (b"GET", "/ui", self._page),
            (b"GET", "/ui/(models|samples)", self._dashboard),
            (b"POST", _GRAPHPIPE, self._graphpipe),
            (b"GET", _GRAPHPIPE, self._graphpipe_metadata),
        ]
        self._table = [(method, re.compile(pattern), handler) for method, pattern, handler in table]

    def handle(self, exchange: Exchange, body: Body) -> None:
        headers, shortcut = exchange.headers, self._shortcuts.get(exchange.target)
        try:
            if self._access.api_key and not self._access.admits(headers.get(b"authorization", b"")):
                if not self._health(exchange):
                    challenge = b'WWW-Authenticate: Basic realm="rowcall"\r\n'
                    exchange.refuse(
                        Refusal(401, "expected the API key, as Authorization: Bearer KEY"), challenge
                    )
            elif shortcut is None or exchange.method != b"POST":
                self._route(exchange, body)
            elif shortcut[1]:
                self._graphpipe(exchange, body, shortcut[0], None)
            else:
                served = self._repository.latest.get(shortcut[0] or "")
                self._hand_over(served or self._repository.find(shortcut[0] or ""), exchange, body)
        except (Refusal, RowcallError) as error:
            exchange.refuse(error)

    def _route(self, exchange: Exchange, body: Body) -> None:
        if self._health(exchange):
            return
        path, method, allowed = _path(exchange), exchange.method.replace(b"HEAD", b"GET"), []
        for its_method, pattern, handler in self._table:
            if match := pattern.fullmatch(path):
                if its_method == method:
                    document = handler(exchange, body, *(part and unquote(part) for part in match.groups()))
                    if document is not None:
                        exchange.reply(msgspec.json.encode(document))
                    return
                allowed.append(its_method)
        if not allowed:
            paths = ", ".join(map(infer_path, self._repository.latest))
            raise Refusal(404, f"no route {path}; inference is at {paths}")
        refusal = Refusal(405, f"{path}: expected {allowed[0].decode()}, got {exchange.method.decode()}")
        exchange.refuse(refusal, b"Allow: %b\r\n" % allowed[0])

    def _health(self, exchange: Exchange) -> bool:
        match = _HEALTH.fullmatch(_path(exchange))
        if match is None or exchange.method not in (b"GET", b"HEAD"):
            return False
        well = "ready" not in match.groups() or self._repository.any_ready
        status = 200 if well else 503
        if match[2]:
            exchange.reply(b"ok" if well else b"no model is ready", status=status, kind=b"text/plain")
        else:  # the specification names the key "live" on both routes; KServe's client reads "ready"
            exchange.reply(msgspec.json.encode({"live": well, match[1]: well}), status=status)
        return True

    def _infer(self, exchange: Exchange, body: Body, name: str, version: str | None) -> None:
        served = self._repository.find(name, version)
        self._remember(exchange, name, version)
        self._hand_over(served, exchange, body)

    def _graphpipe(self, exchange: Exchange, body: Body, name: str | None, version: str | None) -> None:
        exchange.codec = GRAPHPIPE
        asks_metadata = len(body) < 100 and graphpipe.is_metadata_request(body)
        try:
            served = self._for_graphpipe(name, version)
        except Refusal as refusal:
            if asks_metadata:  # its reply has no place for an error
                exchange.reply(msgspec.json.encode({"error": str(refusal)}), status=refusal.status)
            raise
        if exchange.target not in self._shortcuts:
            self._remember(exchange, name, version)
        if asks_metadata:
            model = documents.model_of(served)
            description = msgspec.json.encode({"rowcall": documents.facts(served)}).decode()
            names = served.name, served.version, f"rowcall {rowcall.__version__}", description
            exchange.reply(b"", [graphpipe.encode_metadata(*names, model.signature)])
        else:
            self._hand_over(served, exchange, body)

    def _remember(self, exchange: Exchange, name: str | None, version: str | None) -> None:
        if version is None and len(self._shortcuts) < 1024 and len(exchange.target) < 256:
            self._shortcuts[exchange.target] = name, exchange.codec is GRAPHPIPE

    def _hand_over(self, served: Served, exchange: Exchange, body: Body) -> None:
        headers = exchange.headers
        if b"rowcall-fingerprint" in headers:
            exchange.pin = headers[b"rowcall-fingerprint"].decode("latin-1").strip()
        if b"content-encoding" not in headers or (coding := headers[b"content-encoding"].strip().lower()) in (
            b"identity",
            b"",
        ):
            served.infer(exchange, body)
        elif coding in compression.ENCODINGS:
            limit = self._limits.max_body
            # Deflate expands about a thousandfold at most.
            size, work = min(limit, 1032 * len(body)), partial(_expanded, body, coding, limit)
            served.aside(exchange, size, work, partial(served.infer, exchange))
        else:
            raise Refusal(
                415, f"expected a body in gzip, deflate or identity, got {coding.decode('latin-1')}"
            )

    def _for_graphpipe(self, name: str | None, version: str | None) -> Served:
        latest = self._repository.latest
        if name is not None:
            return self._repository.find(name, version)
        if len(self._repository.entries) == len(latest) == 1:
            return next(iter(latest.values()))
        names = {key[0] for key in self._repository.entries}
        if len(names) != 1:
            raise Refusal(
                404, f"expected /graphpipe/NAME, since this server has {len(names)} models; or see /ui"
            )
        return self._repository.find(names.pop())

    def _graphpipe_metadata(self, _: Exchange, __: Body, name: str | None, version: str | None) -> object:
        served = self._for_graphpipe(name, version)
        document = documents.metadata(self._repository, served)
        numbers = {datatype: graphpipe.type_number(dtype) for dtype, datatype in DATATYPES.items()}
        sides = {
            side: [
                {"name": t["name"], "description": "", "shape": t["shape"], "type": numbers[t["datatype"]]}
                for t in document[side]
            ]
            for side in ("inputs", "outputs")
        }
        server = f"rowcall {rowcall.__version__}"
        return {"name": served.name, "version": served.version, "server": server, "description": ""} | sides

    def _metadata(self, _: Exchange, __: Body, name: str, version: str | None) -> object:
        served = self._repository.find(name, version)
        facts = documents.facts(served)
        classes = {} if facts["classes"] is None else {"classes": facts["classes"]}
        return documents.metadata(self._repository, served) | classes | {"rowcall": facts}

    def _change(self, exchange: Exchange, body: Body, name: str, action: str) -> None:
        def answer(change: asyncio.Future[None]) -> None:
            if error := change.exception():
                exchange.refuse(error)
            else:
                exchange.reply(b"")

        parameters = _parsed(body).parameters
        change_model(self._repository, self._access, action, name, parameters).add_done_callback(answer)

    def _metrics(self, exchange: Exchange, _: Body) -> None:
        exchange.reply(
            monitoring.prometheus(self._repository), kind=b"text/plain; version=0.0.4; charset=utf-8"
        )

    def _page(self, exchange: Exchange, _: Body) -> None:
        page = files("rowcall.server").joinpath("ui.html").read_bytes()
        exchange.reply(page, headers=_PAGE_POLICY, kind=b"text/html; charset=utf-8")

    def _dashboard(self, _: Exchange, __: Body, what: str) -> object:
        return monitoring.dashboard(self._repository, with_samples=what == "samples")


def _path(exchange: Exchange) -> str:
    try:
        return (httptools.parse_url(exchange.target).path or b"").decode(errors="replace").rstrip("/")
    except httptools.HttpParserInvalidURLError:
        raise Refusal(400, "the request's target is not a URL") from None


def _parsed(body: Body) -> _Selection:
    try:
        return msgspec.json.decode(body or b"{}", type=_Selection)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput(f"expected a JSON object or no body: {error}") from None


def _expanded(body: Body, coding: bytes, limit: int) -> bytes | memoryview:
    if (data := compression.expanded(body, coding, limit)) is None:
        raise TooLarge(f"expected a body that expands to at most {limit:,} bytes (--max-body), got more")
    return data if len(data) <= 1 << 16 else memoryview(data)

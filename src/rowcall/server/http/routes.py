"""What a route is, and how a request finds its route. The routes themselves are in `server/apis/`."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal
from urllib.parse import quote, unquote

import httptools

from rowcall.errors import Option, RowcallError
from rowcall.memo import Memo
from rowcall.server.context import ServerContext
from rowcall.server.errors import HttpError, origin_of
from rowcall.server.http import cors
from rowcall.server.http.compressed import undo_encoding
from rowcall.server.http.exchange import Exchange
from rowcall.server.slot import Slot, Untried
from rowcall.tensors import Signature
from rowcall.wire import json_text
from rowcall.wire.codec import SLOW_BYTES, Body, JsonCodec, ModelInfo, ModelSchema

log = logging.getLogger("rowcall")

_PathParts = tuple[Any, ...]  # each is a string, or None if it was left out

_BASIC_CHALLENGE = b'WWW-Authenticate: Basic realm="rowcall"\r\n'
BEARER_CHALLENGE = _BASIC_CHALLENGE.replace(b"Basic", b"Bearer")


@dataclass(frozen=True)
class Route:
    """In `path`, `{name}` stands for one segment, and a part in square brackets may be left out.

    `handler` gets the server, the exchange, the body parsed as `takes`, and the path's segments. It returns
    a value to send as JSON, or None if it replies by itself. `takes` and `gives` are each a msgspec type for
    JSON, a media type for other content, or None. Where they depend on the model, `of_model` describes them.
    """

    method: Literal["GET", "POST"]
    path: str
    handler: Callable[..., object]
    summary: str
    gives: object = None
    takes: object = None
    codec: JsonCodec = field(default_factory=JsonCodec)  # it also encodes any error
    of_model: Callable[[ModelInfo], ModelSchema] | None = None
    statuses: tuple[int, ...] = (200,)  # those that come with `gives`
    raw_body: bool = False  # the handler gets bytes, which the codec decodes once it knows the model
    public: bool = False  # it needs no API key


class RouteTable:
    def __init__(self, server: ServerContext, routes: Iterable[Route]) -> None:
        self._server = server
        self._routes = [(_pattern(route.path), route) for route in routes]
        self._recent_posts = Memo[bytes, tuple[Route, _PathParts]](1024)  # by target, to skip the patterns
        self._has_key, self._has_cors = server.access.api_key is not None, bool(server.access.cors_origins)
        #: Whether a foreign host name is refused. A server that has a key, or is public, has any name.
        self.checks_host = not self._has_key
        self._own_host: bytes | None = None  # the last that passed
        self._parsers = ThreadPoolExecutor(4, "rowcall-parse")  # for large bodies that name their model

    def admit(self, exchange: Exchange) -> None:
        """Called at the headers of a large request. On any route, only a caller with the key may send one."""
        if self._has_cors:
            cors.add_headers(exchange, self._server.access)
        try:
            self._check_sender(exchange)
            self._check_key(exchange)
        except HttpError:
            with suppress(HttpError):
                exchange.codec = self._find(exchange)[0].codec
            raise

    def handle(self, exchange: Exchange, body: Body) -> None:
        try:
            if self._has_cors:
                cors.add_headers(exchange, self._server.access)
                if cors.answer_preflight(exchange):
                    return
            if b"origin" in exchange.headers or exchange.headers.get(b"host") != self._own_host:
                self._check_sender(exchange)
            recent = self._recent_posts.get(exchange.target) if exchange.method == b"POST" else None
            route, parts = recent or self._find(exchange)
            exchange.codec = route.codec
            if self._has_key and not route.public:
                self._check_key(exchange)
            if route.handler is infer:  # a plain call is much cheaper than the general one in `_run`
                infer(self._server, exchange, body, parts[0], parts[1])
            elif route.raw_body or not route.takes:
                self._run(route, exchange, parts, body)
            elif len(body) <= SLOW_BYTES:
                self._run(route, exchange, parts, route.codec.parse(body, route.takes))
            else:
                parse = asyncio.get_running_loop().run_in_executor(
                    self._parsers, _parse, route, exchange, body
                )
                parse.add_done_callback(partial(self._run_parsed, route, exchange, parts))
        except Exception as error:
            _fail(exchange, error)

    def _run(self, route: Route, exchange: Exchange, parts: _PathParts, body: Any) -> None:
        try:
            document = route.handler(self._server, exchange, body, *parts)
            if document is not None:
                exchange.reply(json_text.encode(document))
        except Untried as untried:
            untried.retry(partial(self._run, route, exchange, parts, body), exchange.fail)
        except Exception as error:
            _fail(exchange, error)

    def _run_parsed(
        self, route: Route, exchange: Exchange, parts: _PathParts, parse: asyncio.Future[Any]
    ) -> None:
        try:
            body = parse.result()
            if exchange.data is None:
                self._run(route, exchange, parts, body)
        except Exception as error:
            _fail(exchange, error)

    def _find(self, exchange: Exchange) -> tuple[Route, _PathParts]:
        path, method, other = _path(exchange), exchange.method.decode(), None
        for pattern, route in self._routes:
            if match := pattern.fullmatch(path):
                if route.method == method.replace("HEAD", "GET"):
                    parts = (part and unquote(part, errors="surrogateescape") for part in match.groups())
                    found = route, tuple(parts)
                    if method == "POST" and len(exchange.target) < 256:
                        self._recent_posts.add(exchange.target, found)
                    return found
                other = other or route
        if other:
            exchange.codec = other.codec
        self._check_key(exchange)  # a caller without the key must not learn the routes or the models' names
        if other:
            allow = f"Allow: {other.method}\r\n".encode()
            raise HttpError(405, f"{path}: expected {other.method}, got {method}", headers=allow)
        raise HttpError(404, f"no route {path}; {where_json_goes(self._server)}; /openapi.json lists all")

    def _check_sender(self, exchange: Exchange) -> None:
        """Keeps out the web pages that someone who can reach the server happens to have open."""
        access, host = self._server.access, exchange.headers.get(b"host")
        if host and self.checks_host and not access.is_own_host(host):
            raise HttpError(
                403,
                f"the host name {host.decode('latin-1')!r:.100} is not this server's. Name a proxy's with ",
                *(Option("allow_host"), ", or give ", Option("api_key")),
            )
        self._own_host = host
        if b"origin" in exchange.headers:
            cors.check_origin(exchange, access)

    def _check_key(self, exchange: Exchange) -> None:
        if not self._server.access.admits(exchange.headers.get(b"authorization", b"")):
            # For Basic, a browser would prompt at each request of a page's script.
            challenge = BEARER_CHALLENGE if b"x-requested-with" in exchange.headers else _BASIC_CHALLENGE
            raise HttpError(401, "expected the API key, as Authorization: Bearer KEY", headers=challenge)


def infer(server: ServerContext, exchange: Exchange, body: Body, name: str, version: str | None) -> None:
    """The handler of a route that runs the model in its path. The route's codec is an `InferenceCodec`."""
    key = (name, version) if version else name  # this lookup only saves a call
    slot = server.repository.direct.get(key) or _routed(server, exchange, name, version)
    headers = exchange.headers
    if b"rowcall-fingerprint" in headers:
        exchange.fingerprint = headers[b"rowcall-fingerprint"].decode("latin-1").strip()
    if b"content-encoding" in headers:
        body = undo_encoding(exchange, body, server.limits)
    if exchange.entry:
        exchange.entry.model, exchange.entry.version = slot.name, slot.version
    slot.infer(exchange, body)


def infer_by_hub_name(
    server: ServerContext, exchange: Exchange, request: object, name: str, suits: Callable[[Signature], bool]
) -> None:
    """The same for a route whose parsed `request` names the model."""
    slot = _routed(server, exchange, server.router.find_by_hub_name(name, suits).name, None)
    if exchange.entry:
        exchange.entry.model, exchange.entry.version = slot.name, slot.version
    slot.infer(exchange, request)


def _routed(server: ServerContext, exchange: Exchange, name: str, version: str | None) -> Slot:
    """Not every API has a field for the version, so a model with a rollout names it in a header."""
    slot = server.router.route(name, version, exchange, exchange.headers)
    if (rollout := server.repository.rollouts.by_name.get(name)) and rollout.is_active:
        exchange.reply_headers += b"Rowcall-Version: %b\r\n" % slot.version.encode()
    return slot


def where_json_goes(server: ServerContext) -> str:
    names = list(server.repository.defaults)
    name = names[0] if len(names) == 1 else "NAME"
    return f"records go to /models/{quoted(name)}/predict, and tensors to {infer_path(name)}"


def infer_path(name: str) -> str:
    return f"/v2/models/{quoted(name)}/infer"


def quoted(name: str) -> str:
    return quote(name, safe="", errors="surrogateescape")


def _pattern(path: str) -> re.Pattern[str]:
    with_options = re.escape(path).replace(r"\[", "(?:").replace(r"\]", ")?")
    return re.compile(re.sub(r"\\\{\w+\\\}", "([^/]+)", with_options))


def _path(exchange: Exchange) -> str:
    try:
        return (httptools.parse_url(exchange.target).path or b"").decode(errors="replace").rstrip("/")
    except httptools.HttpParserInvalidURLError:
        raise HttpError(400, "the request's target is not a URL") from None


def _parse(route: Route, exchange: Exchange, body: Body) -> Any:
    return route.codec.parse(body, route.takes) if exchange.data is None else None


def _fail(exchange: Exchange, error: Exception) -> None:
    if not isinstance(error, RowcallError):
        log.error("a route failed with %s", origin_of(error))
    exchange.fail(error)

"""What a route is, and how a request finds its route. The routes themselves are in `server/apis/`."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal
from urllib.parse import quote, unquote

import httptools
import msgspec

from rowcall.errors import Option, RowcallError
from rowcall.server.context import ServerContext
from rowcall.server.errors import HttpError, TooLarge
from rowcall.server.http.exchange import Exchange
from rowcall.server.http.reader import READ_SIZE
from rowcall.wire import compression
from rowcall.wire.codec import Body, JsonCodec

_PathParts = tuple[str | None, ...]

_MAX_CACHED_TARGETS = 1024
_MAX_EXPANSION = 1032  # deflate cannot compress by a larger factor


@dataclass(frozen=True)
class Schema:
    """`takes` and `gives` are each a msgspec type for JSON, a media type for other content, or None."""

    summary: str
    takes: object = None
    gives: object = None


@dataclass(frozen=True)
class Route:
    """In `path`, `{name}` stands for one segment, and a part in square brackets may be left out.

    `handler` gets the server, the exchange, the body parsed as `schema.takes`, and the path's segments. It
    returns a value to send as JSON, or None if it replies by itself. `codec` encodes any error.
    """

    method: Literal["GET", "POST"]
    path: str
    codec: JsonCodec
    schema: Schema
    handler: Callable[..., object]
    raw_body: bool = False  # the handler gets bytes, which the codec decodes once it knows the model
    public: bool = False  # it needs no API key


class RouteTable:
    def __init__(self, server: ServerContext, routes: Iterable[Route]) -> None:
        self._server = server
        self._routes = [(_pattern(route.path), route) for route in routes]
        self._recent_posts: dict[bytes, tuple[Route, _PathParts]] = {}  # by target, to skip the patterns

    def handle(self, exchange: Exchange, body: Any) -> None:
        try:
            recent = self._recent_posts.get(exchange.target) if exchange.method == b"POST" else None
            route, parts = recent or self._find(exchange)
            exchange.codec = route.codec
            if self._server.access.api_key and not route.public:
                self._check_key(exchange)
            if not route.raw_body and route.schema.takes:
                body = route.codec.parse(body, route.schema.takes)
            document = route.handler(self._server, exchange, body, *parts)
            if document is not None:
                exchange.reply(msgspec.json.encode(document))
        except RowcallError as error:
            exchange.fail(error)

    def _find(self, exchange: Exchange) -> tuple[Route, _PathParts]:
        path, method, other = _path(exchange), exchange.method.decode(), None
        for pattern, route in self._routes:
            if match := pattern.fullmatch(path):
                if route.method == method.replace("HEAD", "GET"):
                    found = route, tuple(part and unquote(part) for part in match.groups())
                    if method == "POST" and len(exchange.target) < 256:
                        if len(self._recent_posts) >= _MAX_CACHED_TARGETS:
                            self._recent_posts.clear()
                        self._recent_posts[exchange.target] = found
                    return found
                other = other or route
        if other:
            exchange.codec = other.codec
        self._check_key(exchange)  # a caller without the key must not learn the routes or the models' names
        if other:
            allow = f"Allow: {other.method}\r\n".encode()
            raise HttpError(405, f"{path}: expected {other.method}, got {method}", headers=allow)
        paths = ", ".join(map(infer_path, self._server.repository.latest))
        raise HttpError(404, f"no route {path}; inference is at {paths}")

    def _check_key(self, exchange: Exchange) -> None:
        if not self._server.access.admits(exchange.headers.get(b"authorization", b"")):
            challenge = b'WWW-Authenticate: Basic realm="rowcall"\r\n'
            raise HttpError(401, "expected the API key, as Authorization: Bearer KEY", headers=challenge)


def infer(server: ServerContext, exchange: Exchange, body: Body, name: str, version: str | None) -> None:
    """The handler of a route that runs the model in its path. The route's codec is an `InferenceCodec`."""
    endpoint, headers = server.router.find(name, version), exchange.headers
    if b"rowcall-fingerprint" in headers:
        exchange.fingerprint = headers[b"rowcall-fingerprint"].decode("latin-1").strip()
    coding = headers[b"content-encoding"].strip().lower() if b"content-encoding" in headers else b""
    if not coding or coding == b"identity":
        endpoint.infer(exchange, body)
    elif coding in compression.ENCODINGS:
        limit = server.limits.max_body
        size = min(limit, _MAX_EXPANSION * len(body))
        endpoint.infer_compressed(exchange, size, partial(_decompress, body, coding, limit))
    else:
        raise HttpError(415, f"expected a body in gzip, deflate or identity, got {coding.decode('latin-1')}")


def infer_path(name: str) -> str:
    return f"/v2/models/{quote(name, safe='')}/infer"


def _pattern(path: str) -> re.Pattern[str]:
    with_options = re.escape(path).replace(r"\[", "(?:").replace(r"\]", ")?")
    return re.compile(re.sub(r"\\\{\w+\\\}", "([^/]+)", with_options))


def _path(exchange: Exchange) -> str:
    try:
        return (httptools.parse_url(exchange.target).path or b"").decode(errors="replace").rstrip("/")
    except httptools.HttpParserInvalidURLError:
        raise HttpError(400, "the request's target is not a URL") from None


def _decompress(body: Body, coding: bytes, limit: int) -> Body:
    if (data := compression.decompress(body, coding, limit)) is None:
        raise TooLarge(
            f"expected a body that expands to at most {limit:,} bytes (", Option("max_body"), "), got more"
        )
    return data if len(data) <= READ_SIZE else memoryview(data)  # only bytes are tried on the fast path

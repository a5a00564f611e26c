"""Lets the pages of the given origins call the server from a browser, and refuses those of any other."""

from rowcall.errors import Option
from rowcall.server.access import Access
from rowcall.server.errors import HttpError
from rowcall.server.http.exchange import Exchange

_VARY = b"Vary: Origin\r\n"
_ALLOWED = _VARY + (
    b"Access-Control-Allow-Origin: %b\r\n"
    b"Access-Control-Expose-Headers: Inference-Header-Content-Length, Retry-After, X-Request-Id, "
    b"Rowcall-Version\r\n"
)
_PREFLIGHT = (
    b"Access-Control-Allow-Methods: GET, POST\r\nAccess-Control-Allow-Headers: %b\r\n"
    b"Access-Control-Max-Age: 7200\r\n"
)


def add_headers(exchange: Exchange, access: Access) -> None:
    """Errors get them too, or the page could not read their messages."""
    origin = exchange.headers.get(b"origin", b"").strip()
    if not exchange.reply_headers.startswith(_VARY):  # a large request has had them since its head came
        allowed = origin and access.allows_origin(origin)
        exchange.reply_headers = (_ALLOWED % origin if allowed else _VARY) + exchange.reply_headers


def check_origin(exchange: Exchange, access: Access) -> None:
    """A browser sends a plain POST from any page without asking first, and only hides the reply."""
    origin = exchange.headers[b"origin"].strip()
    if not (access.allows_origin(origin) or access.is_own_page(origin, exchange.headers)):
        raise _refusal(origin)


def _refusal(origin: bytes) -> HttpError:
    return HttpError(
        403, f"the origin {origin.decode('latin-1')!r:.100} is not among those of ", Option("cors")
    )


def answer_preflight(exchange: Exchange) -> bool:
    """Returns whether it was one. It needs no key, since a browser sends none, and is alike for all paths."""
    headers = exchange.headers
    if exchange.method != b"OPTIONS" or b"access-control-request-method" not in headers:
        return False
    if b"\nAccess-Control-Allow-Origin" not in exchange.reply_headers:
        raise _refusal(headers.get(b"origin", b""))
    exchange.reply(b"", headers=_PREFLIGHT % headers.get(b"access-control-request-headers", b"Content-Type"))
    return True

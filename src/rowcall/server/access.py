"""Who may call: the API key, TLS, the origins of browser apps, and the server's own host names."""

import base64
import binascii
import hmac
import ipaddress
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rowcall.errors import InvalidInput, Option


@dataclass(frozen=True, kw_only=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    certificate: Path | None = None
    private_key: Path | None = None
    allow_load: bool = False
    cors_origins: tuple[str, ...] = ()  # whose pages a browser may let call this server; "*" means any
    host_names: tuple[str, ...] = ()  # under which a proxy offers this server

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise InvalidInput(Option("api_key"), ": expected printable ASCII with no space at either end")
        if (self.certificate is None) != (self.private_key is None):
            raise InvalidInput(Option("tls_cert"), " and ", Option("tls_key"), " go together")
        object.__setattr__(self, "cors_origins", tuple(map(_origin, self.cors_origins)))
        object.__setattr__(self, "host_names", tuple(map(_host_name, self.host_names)))

    def allows_origin(self, origin: bytes) -> bool:
        return "*" in self.cors_origins or origin.decode("latin-1") in self.cors_origins

    def is_own_page(self, origin: bytes, headers: Mapping[bytes, bytes]) -> bool:
        """Whether this server gave the page. A browser says so itself, but only to HTTPS and to loopback."""
        if (site := headers.get(b"sec-fetch-site")) is not None:
            return site.strip() == b"same-origin"
        place = origin.lower().partition(b"://")[2]
        is_same = place == headers.get(b"host", b"").strip().lower()
        return bool(place) and (is_same or place.decode("latin-1") in self.host_names)

    def is_own_host(self, host: bytes) -> bool:
        """Whoever owns a name can point it at 127.0.0.1. Nobody owns an address or `localhost`."""
        name = _without_port(host.decode("latin-1"))
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name.strip("[]")))
        return (
            not name or name.rpartition(".")[2] == "localhost" or name in map(_without_port, self.host_names)
        )

    def admits(self, authorization: bytes) -> bool:
        """`Bearer KEY`, or the key as the password of `Basic`, which is all that a browser can send."""
        if self.api_key is None:
            return True
        scheme, _, secret = authorization.strip().partition(b" ")
        if scheme.lower() == b"basic":
            try:
                secret = base64.b64decode(secret).partition(b":")[2]
            except binascii.Error:
                return False
        return scheme.lower() in (b"basic", b"bearer") and hmac.compare_digest(
            secret.strip(), self.api_key.encode()
        )

    def tls(self) -> ssl.SSLContext | None:
        if self.certificate is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certificate, self.private_key, password="")
        except OSError as error:
            raise InvalidInput(
                *(Option("tls_cert"), ", ", Option("tls_key")),
                ": expected a PEM certificate and its unencrypted key in "
                f"{self.certificate} and {self.private_key}: {error}",
            ) from None
        return context


def _origin(text: str) -> str:
    """As a browser writes it: in lower case, with no default port and no slash at the end."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[][a-z0-9_.:-]+", origin):
        raise InvalidInput(
            Option("cors"), f": expected * or an origin such as http://localhost:3000, got {text!r}"
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _host_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9_.-]+(:\d+)?", text.lower()):
        raise InvalidInput(Option("allow_host"), f": expected a name such as models.example, got {text!r}")
    return text.lower()


def _without_port(host: str) -> str:
    return re.sub(r":\d*$", "", host.strip().lower()).removesuffix(".")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback

"""Who may call: the API key, TLS, and the origins of browser apps."""

import base64
import binascii
import hmac
import ipaddress
import re
import ssl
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

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise InvalidInput(Option("api_key"), ": expected printable ASCII with no space at either end")
        if (self.certificate is None) != (self.private_key is None):
            raise InvalidInput(Option("tls_cert"), " and ", Option("tls_key"), " go together")
        object.__setattr__(self, "cors_origins", tuple(map(_origin, self.cors_origins)))

    def allows_origin(self, origin: bytes) -> bool:
        return "*" in self.cors_origins or origin.decode("latin-1") in self.cors_origins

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


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback

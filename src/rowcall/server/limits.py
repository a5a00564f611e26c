"""What a client may take of the server."""

from dataclasses import dataclass

MAX_HEAD = 64 << 10
MAX_PIPELINED = 64  # unanswered requests on one connection, beyond which it is not read
LINGER = 10.0  # seconds for which a refused upload is discarded, so that its sender gets to read why
GRACE = 30.0  # seconds that accepted work gets after SIGTERM


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body: int = 256 << 20
    max_connections: int = 10_000
    idle_timeout: float = 300.0
    timeout: float = 600.0

    @property
    def max_uploading(self) -> int:
        """Bytes of unfinished bodies, over all connections."""
        return max(1 << 30, 2 * self.max_body)

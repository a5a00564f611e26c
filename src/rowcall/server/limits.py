"""Limits on the memory, connections and time that clients may use."""

from dataclasses import dataclass

MAX_HEAD = 64 << 10
MAX_PIPELINED = 64  # unanswered requests on one connection, after which reading from it pauses
DISCARD_TIMEOUT = 10.0  # seconds to read and drop a refused upload, so that the client can read the error
SLOW_READER = 1 << 20  # bytes a second
SHUTDOWN_TIMEOUT = 30.0  # seconds to finish accepted requests after SIGTERM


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

    @property
    def max_unread(self) -> int:
        """Bytes of replies that wait for their clients, after which slow readers are disconnected."""
        return max(256 << 20, 2 * self.max_body)

    def max_expanded(self, compressed: int) -> int:
        """The bytes that a compressed body of this size may expand to."""
        return min(self.max_body, max(16 << 20, 100 * compressed))

    def max_strings(self, compressed: int) -> int:
        """Of its values, those that may become Python objects, each of which costs far more than its text."""
        return max(1 << 18, 16 * compressed)

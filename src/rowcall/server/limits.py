"""Limits on the memory, connections and time that clients may use."""

from dataclasses import dataclass

from rowcall.errors import DeadlineExceeded, Option
from rowcall.server.errors import TooLarge
from rowcall.wire import compression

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

    def no_answer(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"no answer within {self.timeout:g} s (", Option("timeout"), ")")

    def stalled(self) -> DeadlineExceeded:
        seconds = self.idle_timeout
        return DeadlineExceeded(f"the request stalled for {seconds:g} s (", Option("idle_timeout"), ")")

    def expanded(self, body: bytes | memoryview, coding: bytes) -> bytes:
        """Decompress a body or a gRPC message, within a bound that grows with its size."""
        limit = min(self.max_body, max(16 << 20, 100 * len(body)))
        if (data := compression.decompress(body, coding, limit)) is None:
            hint = (" (", Option("max_body"), ")") if limit == self.max_body else (": send it uncompressed",)
            raise TooLarge(f"expected a body that expands to at most {limit:,} bytes, got more", *hint)
        return data

    def max_strings(self, compressed: int) -> int:
        """Of a compressed body's values, those that may become Python objects, which cost far more."""
        return max(1 << 18, 16 * compressed)

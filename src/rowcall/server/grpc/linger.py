"""Decides how long gRPC calls on the fast path wait for more calls. The clocks are passed in."""

from collections.abc import Callable
from time import monotonic, thread_time

_WINDOW = 24  # calls
_DISTINCT = 0.75  # distinct clients, as a share of a window's calls
_BUSY = 0.6  # of the event loop's time
_MAX_LINGER = 0.02  # seconds


class LingerPolicy:
    """grpcio hands over one call at a time, so the calls that are queued inside it never arrive as a batch.

    Many clients and a busy loop mean that calls are queued inside grpcio, on a machine of any speed. Waiting
    for about one more window of calls then saves each call more time than it costs.
    """

    def __init__(
        self, clock: Callable[[], float] = monotonic, cpu_time: Callable[[], float] = thread_time
    ) -> None:
        self._clock, self._cpu_time = clock, cpu_time
        self._peers: list[str] = []
        self._since = clock(), cpu_time()
        self._linger = self._expires = 0.0

    def linger(self, peer: str) -> float:
        """Count a call, and return the seconds that it should wait."""
        now, peers = self._clock(), self._peers
        peers.append(peer)
        if len(peers) == _WINDOW:
            (began, before), self._since = self._since, (now, self._cpu_time())
            span, busy = now - began, self._since[1] - before
            queued = busy > _BUSY * span and len(set(peers)) > _DISTINCT * _WINDOW
            self._linger = min(_DISTINCT * span, _MAX_LINGER) if queued else 0.0
            self._expires = now + 2 * span
            peers.clear()
        return self._linger if now < self._expires else 0.0

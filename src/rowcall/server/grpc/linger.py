"""How long cheap gRPC calls wait for company. No I/O; the clocks are passed in."""

from collections.abc import Callable
from time import monotonic, thread_time

_WINDOW = 24  # calls
_DISTINCT = 0.75  # of a window's calls, which must come from as many clients
_BUSY = 0.6  # of the event loop's time
_LONGEST = 0.02  # seconds


class Crowd:
    """grpcio hands over one call at a time, so a backlog in it never shows as a batch.

    Calls from many clients that keep the loop busy betray one, on a machine of any speed. Waiting for about
    as many again then costs each less than it saves.
    """

    def __init__(
        self, clock: Callable[[], float] = monotonic, worked: Callable[[], float] = thread_time
    ) -> None:
        self._clock, self._worked = clock, worked
        self._peers: list[str] = []
        self._since = clock(), worked()
        self._linger = self._expires = 0.0

    def linger(self, peer: str) -> float:
        """Count a call, and give its seconds."""
        now, peers = self._clock(), self._peers
        peers.append(peer)
        if len(peers) == _WINDOW:
            (began, before), self._since = self._since, (now, self._worked())
            span, busy = now - began, self._since[1] - before
            crowded = busy > _BUSY * span and len(set(peers)) > _DISTINCT * _WINDOW
            self._linger = min(_DISTINCT * span, _LONGEST) if crowded else 0.0
            self._expires = now + 2 * span
            peers.clear()
        return self._linger if now < self._expires else 0.0

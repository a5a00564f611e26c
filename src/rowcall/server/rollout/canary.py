"""Sends a share of a model's requests to another version, and watches how often each side fails."""

from collections.abc import Callable, Mapping
from random import random

from rowcall.server.call import Call
from rowcall.server.endpoint import Endpoint
from rowcall.server.rollout import policy
from rowcall.server.rollout.settings import CanaryRule

_WINDOW = 5000  # requests on the smaller side, after which all counts are halved, so that the past fades


class _Side:
    def __init__(self, endpoint: Endpoint, on_failure: Callable[[], None]) -> None:
        self.endpoint, self._on_failure = endpoint, on_failure
        self.failures = self.requests = 0

    def failed(self) -> None:
        self.failures = min(self.failures + 1, self.requests)
        self._on_failure()


class Canary:
    """Only the event loop's thread uses it. Only the requests that it divides count, for either side."""

    def __init__(
        self, default: Endpoint, endpoint: Endpoint, rule: CanaryRule, withdraw: Callable[[str], None]
    ) -> None:
        self._default, self._own = _Side(default, self._judge), _Side(endpoint, self._judge)
        self._header, self._withdraw = rule.header.lower().encode(), withdraw
        self._larger_side = self._own if rule.share > 0.5 else self._default
        self._window = _WINDOW * max(rule.share, 1 - rule.share) / max(min(rule.share, 1 - rule.share), 0.001)
        self.share = rule.share

    def pick(self, call: Call, headers: Mapping[bytes, bytes]) -> Endpoint:
        if not self.share or b"rowcall-fingerprint" in headers:
            return self._default.endpoint
        own, key = self._own, headers.get(self._header)
        draw = policy.position(own.endpoint.name, own.endpoint.version, key) if key else random()
        side = own if draw < self.share else self._default
        if self._larger_side.requests > self._window:
            for each in (own, self._default):
                each.failures, each.requests = each.failures // 2, each.requests // 2
        side.requests += 1
        call.on_failure = side.failed
        return side.endpoint

    def _judge(self) -> None:
        own, default = self._own, self._default
        if self.share and policy.fails_more(
            (own.failures, own.requests), (default.failures, default.requests)
        ):
            self.share = 0.0
            self._withdraw(
                f"{own.failures:,} of its {own.requests:,} recent requests failed, "
                f"and {default.failures:,} of the default's {default.requests:,}"
            )

"""Sends a share of a model's requests to another version, and watches how often each side fails."""

import asyncio
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from random import random
from time import monotonic
from typing import Any

from rowcall.errors import InvalidInput, Unavailable
from rowcall.server.call import Call
from rowcall.server.errors import Cancelled
from rowcall.server.rollout import policy
from rowcall.server.rollout.settings import CanaryRule
from rowcall.server.slot import Slot

_WINDOW = 5000  # requests on the smaller side, after which all counts are halved, so that the past fades
_MAX_SECOND_TRIES = 8  # at a time, for each side's failures


class _Side:
    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.failures = self.requests = self.second_tries = 0


class Canary:
    """Only the event loop's thread uses it. Only the requests that it divides count, for either side."""

    def __init__(self, default: Slot, slot: Slot, rule: CanaryRule, withdraw: Callable[[str], None]) -> None:
        self._default, self._own = _Side(default), _Side(slot)
        self._header, self._withdraw = rule.header.lower().encode(), withdraw
        self._larger_side = self._own if rule.share > 0.5 else self._default
        self._window = _WINDOW * max(rule.share, 1 - rule.share) / max(min(rule.share, 1 - rule.share), 0.001)
        self.share = rule.share
        self.refused_at = -math.inf  # when it last took a request for invalid that the default answers

    def pick(self, call: Call, headers: Mapping[bytes, bytes]) -> Slot:
        if not self.share or b"rowcall-fingerprint" in headers:
            return self._default.slot
        own, key = self._own, headers.get(self._header)
        if not own.slot.can_answer:  # it was evicted, and its source has failed since
            if own.slot.retry_at <= monotonic():
                own.slot.load()
            return self._default.slot
        draw = policy.position(own.slot.name, own.slot.version, key) if key else random()
        side = own if draw < self.share else self._default
        if self._larger_side.requests > self._window:
            for each in (own, self._default):
                each.failures, each.requests = each.failures // 2, each.requests // 2
        side.requests += 1
        call.on_failure = partial(self._failed, side)
        return side.slot

    def _failed(self, side: _Side, call: Call, error: BaseException | None, body: Any = None) -> None:
        """A request that the other version cannot answer either says nothing, so it is tried there too."""
        if body is None or isinstance(error, Cancelled):
            self._count(side, is_fault=True)
            return
        if side.second_tries >= _MAX_SECOND_TRIES:
            self._count(side, is_fault=False)
            return
        other, loop = self._default if side is self._own else self._own, asyncio.get_running_loop()

        def finish(answers: bool) -> None:
            side.second_tries -= 1
            if answers and side is self._own and isinstance(error, InvalidInput):
                self.refused_at = monotonic()
            self._count(side, is_fault=answers)

        def try_other() -> None:
            answers = False
            with suppress(Unavailable):
                answers = other.slot.loaded().would_answer(call, body)
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(finish, answers)

        side.second_tries += 1
        threading.Thread(target=try_other, name="rowcall-canary", daemon=True).start()

    def _count(self, side: _Side, *, is_fault: bool) -> None:
        if is_fault:
            side.failures = min(side.failures + 1, side.requests)
            self._judge()
        else:
            side.requests = max(side.requests - 1, side.failures)

    def _judge(self) -> None:
        own, default = self._own, self._default
        if self.share and policy.fails_more(
            (own.failures, own.requests), (default.failures, default.requests)
        ):
            self.share = 0.0
            last = max(own.slot.stats.last_failures.items(), key=lambda pair: pair[1].time, default=None)
            self._withdraw(
                f"{own.failures:,} of its {own.requests:,} recent requests failed, "
                f"and {default.failures:,} of the default's {default.requests:,}"
                + (f"; its last error: {last[1].origin or last[0]}" if last else "")
            )

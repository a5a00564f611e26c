"""What was measured of a model's candidates. It is stored, logged and shown by `inspect`."""

import math
from typing import Any

from msgspec import Struct, to_builtins

ORIGINAL = "original"


class Speed(Struct, frozen=True):
    """Rows a second."""

    one_row: float
    batch: float


class Difference(Struct, frozen=True):
    """How far one output is from the original's. A measure that does not suit the output is None."""

    output: str
    cosine: float | None = None  # the lowest
    agreement: float | None = None
    largest: float | None = None

    @property
    def identical(self) -> bool:
        return not self.largest and self.agreement in (None, 1)

    def __str__(self) -> str:
        if self.identical:
            return f"{self.output!r} is identical"
        measures = [
            None if self.largest is None else f"differs by up to {self.largest:.2g}",
            None if self.cosine is None else f"has a lowest cosine of {_rounded_down(self.cosine, 6)}",
            None if self.agreement is None else f"keeps {_rounded_down(100 * self.agreement, 2)}% of labels",
        ]
        return f"{self.output!r} {' and '.join(filter(None, measures))}"


class Trial(Struct, frozen=True, kw_only=True):
    candidate: str
    level: str
    status: str
    """One of "kept", "slower", "rejected", "unavailable" and "failed", or "passed" before the choice.
    A failure may not happen again: it is a crash, or a lack of memory or disk."""
    reason: str = ""
    rows: int = 0
    """How many it was checked on."""
    differences: tuple[Difference, ...] = ()
    batch_rows: int = 0
    speed: Speed | None = None
    original_speed: Speed | None = None
    """Measured in turn with `speed`."""

    @property
    def speedups(self) -> tuple[float, float]:
        """At one row, and in a batch."""
        assert self.speed and self.original_speed
        return self.speed.one_row / self.original_speed.one_row, self.speed.batch / self.original_speed.batch

    @property
    def gain(self) -> float:
        return math.sqrt(math.prod(self.speedups))

    @property
    def outcome(self) -> str:
        return f"{self.candidate}: {self.status}" + f", since {self.reason}" * bool(self.reason)

    @property
    def difference(self) -> str:
        found = "; ".join(map(str, self.differences))
        if found and all(difference.identical for difference in self.differences):
            found = "its answers are identical to the original's"
        return found and f"On {self.rows:,} rows, {found}"

    def __str__(self) -> str:
        form = "{:.2f} times the original's speed at one row, and {:.2f} in batches of {}"
        speed = form.format(*self.speedups, self.batch_rows) if self.speed else ""
        return ". ".join(filter(None, [self.outcome, speed, self.difference]))


class Record(Struct, frozen=True, kw_only=True):
    level: str
    checked_on: str
    """Where the rows came from, in words."""
    rows_digest: str
    trials: tuple[Trial, ...]

    @property
    def kept(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.status == "kept"), None)

    @property
    def summary(self) -> str:
        if self.kept:
            return f"the model runs in its {self.kept.candidate} form, checked on {self.checked_on}"
        cause = "no candidate was kept" if self.trials else "rowcall has no faster form of it"
        return f"the model runs as it is: {cause}"

    def to_dict(self) -> dict[str, Any]:
        kept = self.kept.candidate if self.kept else ORIGINAL
        candidates = [to_builtins(trial) for trial in self.trials]
        return {"level": self.level, "kept": kept, "checked_on": self.checked_on, "candidates": candidates}


def _rounded_down(value: float, digits: int) -> str:
    """So that nearly perfect never reads as perfect."""
    return f"{math.floor(round(value * 10**digits, 3)) / 10**digits:.10g}"

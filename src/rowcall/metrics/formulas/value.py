"""What every formula takes, besides its tallies, and what it gives."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from rowcall.metrics.task.labels import Label


class Scope(NamedTuple):
    """The classes of the whole run, and the total weight of the rows being reported on."""

    classes: Sequence[Label]
    positive: Label | None
    weight: Fraction = Fraction(0)
    #: How many rows of equal weight would be as much evidence.
    effective_rows: float = 0


class MetricValue(NamedTuple):
    """A value, or None with the reason in `remark`."""

    value: Any
    remark: str = ""
    error_bound: float = 0.0
    interval: tuple[float, float] | None = None

"""Conditions such as f1>=0.9, which a result must meet."""

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.accumulators.groups import group_text
from rowcall.metrics.formulas.value import MetricValue
from rowcall.text import printable, quoted

_SIGNS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_FORM = re.compile(r"\s*(each\s*:)?\s*([^<>=\s](?:[^<>=]*[^<>=\s])?)\s*([<>]=?)\s*([-+.\deE]+)\s*")
_GROUPS_NAMED = 20


class Verdict(NamedTuple):
    """`failures` has a sentence for the whole, or for each group, that does not meet the requirement."""

    requirement: str
    failures: Sequence[str]
    #: The names of those groups.
    groups: Sequence[Any] = ()

    @property
    def summary(self) -> str:
        more = len(self.failures) - _GROUPS_NAMED
        return "; ".join([*self.failures[:_GROUPS_NAMED], *[f"and {more:,} more groups"] * (more > 0)])

    def to_dict(self) -> dict[str, Any]:
        return {"requirement": self.requirement, "passed": not self.failures, "failures": self.failures}


class Requirement(NamedTuple):
    text: str
    for_each_group: bool
    name: str
    sign: str
    bound: float

    def judge(
        self, whole: Any, groups: Mapping[Any, Any], read: Callable[[Any, str], MetricValue]
    ) -> Verdict:
        """`read` finds a value by its name in `whole`, or in one of the `groups`."""
        if not self.for_each_group:
            why = self._fault(read(whole, self.name))
            return Verdict(self.text, [printable(f"{self.name} {why}")] * bool(why))
        faults = {name: why for name, part in groups.items() if (why := self._fault(read(part, self.name)))}
        failures = [f"in {quoted(group_text(name))}, {self.name} {why}" for name, why in faults.items()]
        return Verdict(
            self.text, list(map(printable, failures)) if groups else ["there are no groups"], [*faults]
        )

    def _fault(self, found: MetricValue) -> str:
        value, holds = found.value, _SIGNS[self.sign]
        if value is None:
            return f"is undefined: {found.remark}"
        if not isinstance(value, Real) or not math.isfinite(value):
            return f"is not a finite number: {value!s:.40}"
        short = f"{float(value):.6g}"
        if not holds(value, self.bound):
            return f"is {value if holds(float(short), self.bound) else short}"
        if not all(holds(float(value) + off, self.bound) for off in (found.error_bound, -found.error_bound)):
            return f"is {short}, and may be off by {found.error_bound:.2g}"
        return ""


def requirements(given: str | Sequence[str] | None) -> list[Requirement]:
    return [_parsed(text) for text in ([given] if isinstance(given, str) else given or ())]


def _parsed(text: str) -> Requirement:
    match = _FORM.fullmatch(str(text))
    if match and match[1] and match[2] == "skipped":
        raise InvalidInput(Option("require"), ": bad rows are counted only for all the rows; leave out each:")
    try:
        if match:
            return Requirement(text.strip(), bool(match[1]), match[2], match[3], float(match[4]))
    except ValueError:
        pass
    raise InvalidInput(
        Option("require"),
        f": expected a metric, one of >=, <=, > and <, and a number; got {text!r}. Quote it, as in ",
        Option("require", "f1>=0.9"),
        " or, for every group, ",
        Option("require", "each:f1>=0.9"),
    )

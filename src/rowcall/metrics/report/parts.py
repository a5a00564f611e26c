"""The groups or data sets of a result, side by side."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rowcall.metrics.accumulators.groups import group_text
from rowcall.metrics.formulas.value import MetricValue
from rowcall.metrics.report.page import Grid, Shown
from rowcall.metrics.report.tables import Table, cell, span, table
from rowcall.metrics.requirements import Verdict

_NAMED_IN_A_NOTE = 5


class Parts(NamedTuple):
    """`read` finds a value by its name in one of the `parts`. `by` names what they are."""

    by: str
    parts: Mapping[Any, Any]
    names: Sequence[str]
    read: Callable[[Any, str], MetricValue]

    def table(self) -> Table:
        """The last column has the interval of the first value that has one."""
        found = self._values()
        ranged = [at for at in range(len(self.names)) if any(row[at].interval for _, row in found)][:1]
        rows = [
            [*head, *(v.value for v in row), *(span(row[at].interval) for at in ranged)]
            for head, row in found
        ]
        title, header = self._heading()
        return table(title, [*header, *(f"{self.names[at]}, 95% interval" for at in ranged)], rows)

    def grid(self) -> Grid:
        rows: list[list[str | Shown]] = [
            [*head, *(Shown(cell(v.value), span(v.interval)) for v in row)] for head, row in self._values()
        ]
        return Grid(*self._heading(), rows)

    def notes(self) -> list[str]:
        """Why values are undefined."""
        places = defaultdict(list)
        for (place, _), row in self._values():
            for name, found in zip(self.names, row, strict=True):
                if found.value is None:
                    places[name, found.remark].append(place)
        notes = []
        for (name, why), where in places.items():
            more = len(where) - _NAMED_IN_A_NOTE
            named = "; ".join(where[:_NAMED_IN_A_NOTE]) + f" and {more:,} more" * (more > 0)
            notes.append(f"{name} is undefined for {cell(self.by)} = {named}: {why}.")
        return notes

    def _heading(self) -> tuple[str, list[str]]:
        return cell(f"By {self.by}"), list(map(cell, [self.by, "rows", *self.names]))

    def _values(self) -> list[tuple[list[str], list[MetricValue]]]:
        return [
            ([cell(group_text(group)), cell(part.rows)], [self.read(part, name) for name in self.names])
            for group, part in self.parts.items()
        ]


def verdict_tables(verdicts: Sequence[Verdict]) -> list[Table]:
    rows = [[verdict.requirement, "NOT MET" if verdict.failures else "met"] for verdict in verdicts]
    return [table("", ["Requirement", "Result"], rows)] if rows else []


def shown(found: MetricValue) -> Shown:
    """A value of the whole result."""
    small = f"95% interval: {span(found.interval)}" if found.interval else found.remark
    return Shown(cell(found.value), cell(small))

"""The groups or data sets of a result, side by side."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rowcall.errors import needs_extra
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
    verdicts: Sequence[Verdict] = ()

    def table(self) -> Table:
        """It ends with the first interval that is not of only one of two models, and with what is not met."""
        found, (title, header), unmet = self._values(), self._heading(), self._unmet()
        shared = (at for at, name in enumerate(self.names) if not name.startswith(("a.", "b.")))
        ranged = [at for at in shared if any(row[at].interval for _, row in found)][:1]
        header += [*(f"{self.names[at]}, 95% interval" for at in ranged), *["NOT MET"] * any(unmet)]
        rows = [
            [*head, *(v.value for v in row), *(span(row[at].interval) for at in ranged), failed][
                : len(header)
            ]
            for (head, row), failed in zip(found, unmet, strict=True)
        ]
        return table(title, header, rows)

    def grid(self) -> Grid:
        found, unmet = self._values(), self._unmet()
        rows: list[list[str | Shown]] = [
            [Shown(name, failed and f"Not met: {failed}"), size, *(shown(v, "") for v in row)]
            for ((name, size), row), failed in zip(found, unmet, strict=True)
        ]
        ranged = any(value.interval for _, row in found for value in row)
        styles = {at: "failed" for at, failed in enumerate(unmet) if failed}
        return Grid(*self._heading(), rows, "A range is a value's 95% interval." * ranged, styles)

    def _unmet(self) -> list[str]:
        failed = [(cell(verdict.requirement), set(verdict.groups)) for verdict in self.verdicts]
        return [", ".join(text for text, groups in failed if group in groups) for group in self.parts]

    def notes(self) -> list[str]:
        """Why values are undefined, or count as 0."""
        places = defaultdict(list)
        for (place, _), row in self._values():
            for name, found in zip(self.names, row, strict=True):
                if found.remark and (found.value is None or found.value == 0):
                    places[f"{name} is {'undefined' if found.value is None else 0}", found.remark].append(
                        place
                    )
        notes = []
        for (name, why), where in places.items():
            more = len(where) - _NAMED_IN_A_NOTE
            named = "; ".join(where[:_NAMED_IN_A_NOTE]) + f" and {more:,} more" * (more > 0)
            notes.append(f"{name} for {cell(self.by)} = {named}: {why}.")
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


def shown(found: MetricValue, prefix: str = "95% interval: ") -> Shown:
    """In a table, which has no `prefix`, the notes say why a value is undefined."""
    remark = found.remark if prefix or found.value is not None else ""
    return Shown(cell(found.value), cell(prefix + span(found.interval) if found.interval else remark))


def frame_of(
    whole: Any, kinds: Sequence[Parts], names: Sequence[str], read: Callable[..., MetricValue]
) -> Any:
    """A pandas frame of the values with these names, for the whole and then for each of its parts."""
    with needs_extra("sklearn", "to_frame"):
        import pandas

    parts = [("(all)", whole), *(each for kind in kinds for each in kind.parts.items())]
    index = pandas.Index(
        [group_text(name) for name, _ in parts], name=" or ".join(k.by for k in kinds) or None
    )
    rows = [[part.rows, *(read(part, name).value for name in names)] for _, part in parts]
    return pandas.DataFrame(rows, index, ["rows", *names])

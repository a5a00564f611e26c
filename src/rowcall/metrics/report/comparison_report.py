"""The result of a comparison of two models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from rowcall.metrics.accumulators.tallies import Extreme
from rowcall.metrics.formulas.value import MetricValue
from rowcall.metrics.report.page import Figures, Grid, RowList, Shown, render
from rowcall.metrics.report.parts import Parts, shown, verdict_tables
from rowcall.metrics.report.report import COUNTS, Report
from rowcall.metrics.report.significance import wilson_interval
from rowcall.metrics.report.tables import Table, cell, for_json, place, span, table
from rowcall.metrics.requirements import Verdict

_LEVEL = 0.05


def metric_in(name: str) -> tuple[str, str] | None:
    """For a name in a requirement that is a model's metric: "a", "b" or "change", and the metric."""
    if name in ("agreement", "max_difference", *COUNTS):
        return None
    side, _, metric = name.partition(".")
    return (side, metric) if metric and side in ("a", "b", "change") else ("b", name)


class PairedTest(NamedTuple):
    """`change` is B's `metric` less A's. `p_value` is two-sided."""

    name: str
    metric: str
    change: float
    p_value: float

    @property
    def better(self) -> str | None:
        """The model, "a" or "b", that is ahead by more than chance explains."""
        if self.p_value >= _LEVEL:
            return None
        return "b" if (self.change > 0) == (self.metric == "accuracy") else "a"


@dataclass(frozen=True, kw_only=True, repr=False)
class ComparisonReport:
    """`a`, `b` and `test` are None without labels; `max_difference` is if there are no scores to subtract."""

    rows: int
    skipped: int
    disagreements: int
    agreement_on: str
    max_difference: float | None
    furthest: Sequence[Extreme]
    rows_per_second: tuple[float, float] | None
    a: Report | None
    b: Report | None
    test: PairedTest | None
    notes: Sequence[str]
    groups: Mapping[Any, "ComparisonReport"] = field(default_factory=dict)
    #: The columns whose values name the groups.
    by: Sequence[str] = ()
    requirements: Sequence[Verdict] = ()
    _listed: RowList | None = None

    @property
    def agreement(self) -> float:
        return (self.rows - self.disagreements) / self.rows

    @property
    def agreement_interval(self) -> tuple[float, float]:
        return wilson_interval(self.agreement, self.rows)

    def __repr__(self) -> str:
        return f"<ComparisonReport of {self.rows:,} rows: {self.disagreements:,} disagree>"

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold: None stands for NaN and the infinities."""
        result = self._part() | {name: getattr(self, name) for name in ("skipped", "agreement_on", "notes")}
        result["furthest"] = [
            {"source": r.source, "row": r.row, "difference": r.size, "a": r.first, "b": r.second}
            for r in self.furthest
        ]
        speeds = self.rows_per_second or (None, None)
        for name, report, speed in zip("ab", (self.a, self.b), speeds, strict=True):
            result[name] = {**(report.to_dict() if report else {}), "rows_per_second": speed}
        if self.groups:
            result["by"] = self.by
            result["groups"] = [{"group": name, **part._part()} for name, part in self.groups.items()]
        if self.requirements:
            result["requirements"] = [verdict.to_dict() for verdict in self.requirements]
        return dict(for_json(result))

    def tables(self) -> list[Table]:
        """What a terminal shows, above the `notes`."""
        summary: list[tuple[str, object]] = [("rows", self.rows)]
        summary += [(name, found.value) for name, found in self._summary().items()]
        sides = [(name, *(self._value(f"{s}.{name}").value for s in "ab")) for name in self._scalars]
        if self.rows_per_second:
            sides.append(("rows a second", *map(round, self.rows_per_second)))

        header = ["Where", "A", "B", "Difference"][: 3 if self.max_difference is None else 4]
        furthest = [[place(r.source, r.row), str(r.first), str(r.second), r.size] for r in self.furthest]
        tables = [
            table("", ["Comparison", "Value"], summary),
            table("", ["Metric", "A", "B"], sides),
            table("Rows that differ most", header, [row[: len(header)] for row in furthest]),
        ]
        tables += [parts.table() for parts in self._parts()]
        return [
            t for t in (*tables, *self._tables_of_metrics(), *verdict_tables(self.requirements)) if t.rows
        ]

    def html(self, title: str = "Comparison") -> str:
        """One page that needs no other file."""
        values = {name: shown(found) for name, found in self._summary().items()}
        sides: list[list[str | Shown]] = []
        for name in self._scalars:
            found = [self._value(f"{side}.{name}") for side in ("a", "b", "change")]
            sides.append([cell(name), *(Shown(cell(each.value), span(each.interval)) for each in found)])
        if self.rows_per_second:
            sides.append(["rows a second", *(cell(round(speed)) for speed in self.rows_per_second), ""])
        grids = [Grid("The two models", ["Metric", "A", "B", "B - A"], sides)] * bool(sides)
        grids += [parts.grid() for parts in self._parts()]
        drawn = Figures(tables=self._tables_of_metrics(), lists=[self._listed] if self._listed else [])
        return render("page.html", title=cell(title), report=self, values=values, grids=grids, drawn=drawn)

    def _summary(self) -> dict[str, MetricValue]:
        summary = {
            "agreement": self._value("agreement"),
            "rows that disagree": MetricValue(self.disagreements),
        }
        if self.max_difference is not None:
            summary["largest difference"] = MetricValue(self.max_difference)
        if test := self.test:
            ahead = f"{test.better.upper()} is better" if test.better else "no clear difference"
            p_value = f"= {test.p_value:.3g}" if test.p_value > 1e-300 else "< 1e-300"
            summary[f"{test.name} test of {test.metric}"] = MetricValue(f"{ahead} (p {p_value})")
        return summary

    def _tables_of_metrics(self) -> list[Table]:
        return [
            t._replace(title=f"{t.title}, model {side}")
            for side, report in (("A", self.a), ("B", self.b))
            for t in (report._tables_of_metrics() if report else ())
        ]

    @property
    def _scalars(self) -> list[str]:
        return list(dict.fromkeys([*self.a._scalars, *self.b._scalars])) if self.a and self.b else []

    def _value(self, name: str) -> MetricValue:
        if name == "agreement":
            return MetricValue(self.agreement, interval=self.agreement_interval)
        if not (named := metric_in(name)):
            value = getattr(self, name)
            return MetricValue(value, "the models have no scores to subtract" * (value is None))
        assert self.a is not None and self.b is not None
        a, b = self.a._value(named[1]), self.b._value(named[1])
        if named[0] != "change":
            return a if named[0] == "a" else b
        if not (isinstance(a.value, Real) and isinstance(b.value, Real)):
            return MetricValue(None, a.remark or b.remark or "the metric is not a number")
        return MetricValue(float(b.value) - float(a.value), error_bound=a.error_bound + b.error_bound)

    def _required_value(self, name: str) -> MetricValue:
        if name == "agreement":  # A row that was left out may be one that only the new model fails on.
            return MetricValue((self.rows - self.disagreements) / (self.rows + self.skipped))
        return self._value(name)

    def _part(self) -> dict[str, Any]:
        plain = "rows", "agreement", "agreement_interval", "disagreements", "max_difference"
        result = {name: getattr(self, name) for name in plain}
        result |= {name: report._part() for name, report in (("a", self.a), ("b", self.b)) if report}
        return result | {"test": self.test and {**self.test._asdict(), "better": self.test.better}}

    def _parts(self) -> list[Parts]:
        names = ["agreement", *["max_difference"] * (self.max_difference is not None)]
        names += [f"{side}.{name}" for name in self._scalars for side in "ab"]
        parts = Parts(", ".join(self.by) or "group", self.groups, names, ComparisonReport._value)
        return [parts] * bool(self.groups)

"""The result of a comparison of two models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from rowcall.metrics.accumulators.tallies import LISTED_ROWS, Extreme, RowValues
from rowcall.metrics.formulas.value import MetricValue
from rowcall.metrics.report.figures import row_list
from rowcall.metrics.report.page import Figures, Grid, render
from rowcall.metrics.report.parts import Parts, frame_of, shown, verdict_tables
from rowcall.metrics.report.report import COUNTS, Report
from rowcall.metrics.report.significance import wilson_interval
from rowcall.metrics.report.tables import Table, cell, for_json, place, table
from rowcall.metrics.requirements import Verdict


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
    #: The model, "a" or "b", that is ahead by more than chance explains.
    better: str | None


@dataclass(frozen=True, kw_only=True, repr=False)
class ComparisonReport:
    """`a`, `b` and `test` are None without labels; `max_difference` is if there are no scores to subtract."""

    rows: int
    disagreements: int
    agreement_on: str
    max_difference: float | None
    #: With labels of classes: the rows that only B gets right, and those that only A does.
    fixed: int | None
    broke: int | None
    a: Report | None
    b: Report | None
    test: PairedTest | None
    #: Why there is no test, though there are labels.
    no_verdict: str
    skipped: int = 0
    furthest: Sequence[Extreme] = ()
    changed: Sequence[Extreme] = ()
    rows_per_second: tuple[float, float] | None = None
    notes: Sequence[str] = ()
    groups: Mapping[Any, "ComparisonReport"] = field(default_factory=dict)
    #: The columns whose values name the groups.
    by: Sequence[str] = ()
    requirements: Sequence[Verdict] = ()
    _row_values: Mapping[Extreme, RowValues] = field(default_factory=dict)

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
        keys = "difference", "source", "row", "a", "b", "label", "a_score", "b_score", "outcome"
        result["furthest"] = [dict(zip(keys, row, strict=True)) for row in self.furthest]
        result["changed"] = [dict(zip(keys[1:], row[1:], strict=True)) for row in self.changed]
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
        if self.test:
            summary.append(("paired test", self._value("verdict").remark))
        sides = [[name, *(found.value for found in values)] for name, values in self._sides().items()]
        tables = [
            table("", ["Comparison", "Value"], summary),
            table("", ["Metric", "A", "B", "B - A"], sides),
        ]
        tables += [parts.table() for parts in self._parts()]
        for title, rows in self._lists(LISTED_ROWS):
            facts = [{"Where": place(row.source, row.row), **self._facts(row)} for row in rows]
            names = [name for name in facts[0] if any(each[name] != "" for each in facts)]
            tables.append(table(title, names, ([each[name] for name in names] for each in facts)))
        return [
            t for t in (*tables, *self._tables_of_metrics(), *verdict_tables(self.requirements)) if t.rows
        ]

    def to_frame(self) -> Any:
        """A pandas frame with a row for the total and each group, and columns named as in a requirement."""
        names = [*self._counts(), *["better", "p_value"] * bool(self.a)]
        names += [f"{side}.{name}" for name in self._scalars for side in ("a", "b", "change")]
        return frame_of(self, self._parts(), names, ComparisonReport._value)

    def _repr_html_(self) -> str:
        return render("notebook.html", tables=self.tables(), notes=self.notes)

    def html(self, title: str = "Comparison") -> str:
        """One page that needs no other file."""
        sides: Any = [[cell(name), *(shown(v, "") for v in values)] for name, values in self._sides().items()]
        grids = [Grid("The two models", ["Metric", "A", "B", "B - A"], sides)] * bool(sides)
        lists = [
            row_list(name, rows, list(map(self._facts, rows)), self._row_values)
            for name, rows in self._lists(None)
        ]
        return render(
            "page.html",
            title=cell(title),
            report=self,
            values={name: shown(found) for name, found in self._summary().items()},
            grids=[*grids, *(parts.grid() for parts in self._parts())],
            drawn=Figures(tables=self._tables_of_metrics(), lists=lists),
        )

    def _summary(self) -> dict[str, MetricValue]:
        summary = {
            f"verdict on {self.test.metric}" if self.test else "verdict": self._value("verdict"),
            "agreement": self._value("agreement"),
            "rows that disagree": MetricValue(self.disagreements),
            "rows that B fixed": MetricValue(self.fixed),
            "rows that B broke": MetricValue(self.broke),
            "largest difference": MetricValue(self.max_difference),
        }
        return {name: found for name, found in summary.items() if found.value is not None}

    def _sides(self) -> dict[str, list[MetricValue]]:
        sides = {name: [self._value(f"{s}.{name}") for s in ("a", "b", "change")] for name in self._scalars}
        if self.rows_per_second:
            sides["rows a second"] = [*(MetricValue(round(n)) for n in self.rows_per_second), MetricValue("")]
        return sides

    def _lists(self, most: int | None) -> list[tuple[str, Sequence[Extreme]]]:
        """The rows whose class changed, and then the others that differ most."""
        changed = self.changed[:most]
        others = [row for row in self.furthest if row not in self.changed]
        lists = [(f"Rows whose class changed ({len(changed):,} of {self.disagreements:,})", changed)]
        lists.append((f"{'Other rows' if changed else 'Rows'} that differ most", others))
        return [(title, rows) for title, rows in lists if rows]

    def _facts(self, row: Extreme) -> dict[str, object]:
        facts: dict[str, object] = {"Label": "" if row.label is None else str(row.label)}
        for side, answer, score in (("A", row.first, row.first_score), ("B", row.second, row.second_score)):
            facts[side] = str(answer) if score is None else f"{answer} ({cell(score)})"
        difference = "" if self.max_difference is None or row in self.changed else row.size
        return facts | {"Difference": difference, "Result": row.outcome or ""}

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
        if name in ("better", "p_value"):
            return MetricValue(getattr(self.test, name, None))
        if name == "verdict" and (test := self.test):
            ahead = f"{test.better.upper()} is better" if test.better else "no clear difference"
            p_value = f"= {test.p_value:.3g}" if test.p_value > 1e-300 else "< 1e-300"
            return MetricValue(ahead, f"{test.name}, p {p_value}")
        if name == "verdict":
            return MetricValue("none" if self.no_verdict else None, self.no_verdict)
        if name in ("fixed", "broke") or not (named := metric_in(name)):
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
        return self._value(name if not (named := metric_in(name)) else ".".join(named))

    def _part(self) -> dict[str, Any]:
        plain = "rows", "agreement", "agreement_interval", "disagreements", "max_difference", "fixed", "broke"
        result = {name: getattr(self, name) for name in plain}
        result |= {name: report._part() for name, report in (("a", self.a), ("b", self.b)) if report}
        changes = {name: self._value(f"change.{name}").value for name in self._scalars}
        test = self.test and self.test._asdict()
        return result | {"change": changes, "test": test, "no_verdict": self.no_verdict or None}

    def _counts(self) -> list[str]:
        others = ["fixed", "broke"] if self.fixed is not None else ["max_difference"]
        return ["agreement", *(name for name in others if getattr(self, name) is not None)]

    def _parts(self) -> list[Parts]:
        """A group shows both values and the change of the tested metric, and the change of the others."""
        tested = self.test.metric if self.test else ""
        ordered = sorted(self._scalars, key=lambda name: name not in (tested, "rmse" * (tested == "mse")))
        both = [f"{side}.{name}" for name in ordered[:1] for side in "ab"]
        names = [*["verdict"] * bool(self.test), *both, *(f"change.{name}" for name in ordered)]
        by = ", ".join(self.by) or "group"
        parts = Parts(by, self.groups, [*names, *self._counts()], ComparisonReport._value, self.requirements)
        return [parts] * bool(self.groups)

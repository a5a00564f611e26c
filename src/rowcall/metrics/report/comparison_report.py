"""The result of a comparison of two models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rowcall.metrics.accumulators.tallies import Extreme
from rowcall.metrics.report.report import Report
from rowcall.metrics.report.tables import Table, for_json, place, table

_LEVEL = 0.05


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

    @property
    def agreement(self) -> float:
        return (self.rows - self.disagreements) / self.rows

    def __repr__(self) -> str:
        return f"<ComparisonReport of {self.rows:,} rows: {self.disagreements:,} disagree>"

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold: None stands for NaN and the infinities."""
        plain = ("rows", "skipped", "agreement", "agreement_on", "disagreements", "max_difference", "notes")
        result = {name: getattr(self, name) for name in plain}
        result["furthest"] = [
            {"source": r.source, "row": r.row, "difference": r.size, "a": r.first, "b": r.second}
            for r in self.furthest
        ]
        speeds = self.rows_per_second or (None, None)
        for name, report, speed in zip("ab", (self.a, self.b), speeds, strict=True):
            result[name] = {**(report.to_dict() if report else {}), "rows_per_second": speed}
        result["test"] = self.test and {**self.test._asdict(), "better": self.test.better}
        return dict(for_json(result))

    def tables(self) -> list[Table]:
        """What a terminal shows, above the `notes`."""
        summary: list[tuple[str, object]] = [("rows", self.rows), ("agreement", self.agreement)]
        summary.append(("rows that disagree", self.disagreements))
        if self.max_difference is not None:
            summary.append(("largest difference", self.max_difference))
        if test := self.test:
            ahead = f"{test.better.upper()} is better" if test.better else "no clear difference"
            p_value = f"= {test.p_value:.3g}" if test.p_value > 1e-300 else "< 1e-300"
            summary.append((f"{test.name} test of {test.metric}", f"{ahead} (p {p_value})"))

        sides: list[tuple[object, ...]] = []
        if self.a and self.b:
            names = [name for name in {**self.a.metrics, **self.b.metrics} if name != "confusion"]
            sides = [(name, self.a.metrics.get(name), self.b.metrics.get(name)) for name in names]
        if self.rows_per_second:
            sides.append(("rows a second", *map(round, self.rows_per_second)))

        header = ["Where", "A", "B", "Difference"][: 3 if self.max_difference is None else 4]
        furthest = [[place(r.source, r.row), str(r.first), str(r.second), r.size] for r in self.furthest]
        tables = [
            table("", ["Comparison", "Value"], summary),
            table("", ["Metric", "A", "B"], sides),
            table("Rows that differ most", header, [row[: len(header)] for row in furthest]),
        ]
        for side, report in (("A", self.a), ("B", self.b)):
            if report and "confusion" in report:
                tables += [t._replace(title=f"{t.title}, model {side}") for t in report.tables()[1:]]
        return [t for t in tables if t.rows]

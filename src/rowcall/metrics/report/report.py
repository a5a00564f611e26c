"""The result of an evaluation, for a program, a terminal or a browser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rowcall.errors import InvalidInput
from rowcall.metrics.formulas.value import MetricValue
from rowcall.metrics.report.page import Figures, Grid, Shown, render
from rowcall.metrics.report.parts import Parts, frame_of, shown, verdict_tables
from rowcall.metrics.report.tables import (
    MOST_CLASSES_SHOWN,
    Table,
    cell,
    class_table,
    for_json,
    mistakes_table,
    span,
    table,
    threshold_table,
)
from rowcall.metrics.requirements import Verdict
from rowcall.metrics.task.labels import Label
from rowcall.tensors import listed

_WORST_CLASSES, _MOST_IMPORTANT = 5, 10  # in a terminal
#: What a requirement may name besides the metrics.
COUNTS = ("rows", "skipped")


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """`report["accuracy"]` is a metric's value. `groups` and `datasets` hold a report for each part."""

    rows: int
    metrics: Mapping[str, Any]
    undefined: Mapping[str, str]
    error_bounds: Mapping[str, float]
    accuracy_interval: tuple[float, float] | None
    classes: Sequence[Label]
    positive: Label | None
    scores: str | None
    notes: Sequence[str]
    skipped: int = 0
    groups: Mapping[Any, "Report"] = field(default_factory=dict)
    datasets: Mapping[str, "Report"] = field(default_factory=dict)
    intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    #: The columns whose values name the groups.
    by: Sequence[str] = ()
    requirements: Sequence[Verdict] = ()
    #: Why a value counts as 0, or what it leaves out.
    remarks: Mapping[str, str] = field(default_factory=dict)
    by_class: Sequence[Mapping[str, Any]] = ()
    operating_points: Sequence[Mapping[str, Any]] = ()
    #: With `explain`: each column's mean absolute contribution, the largest first, and their scale.
    importance: Mapping[str, float] = field(default_factory=dict)
    scale: str = ""
    _figures: Figures | None = None
    #: Those of the metrics whose value is a table: "confusion" and "thresholds", unless the user's own.
    _tabular: Sequence[str] = ()

    def __getitem__(self, name: str) -> Any:
        if name in self.undefined:
            raise InvalidInput(f"{name} is undefined: {self.undefined[name]}")
        if name not in self.metrics:
            raise KeyError(f"{name!r} was not computed: the report has {listed(self.metrics)}")
        return self.metrics[name]

    def __contains__(self, name: object) -> bool:
        return name in self.metrics

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={cell(self.metrics[name])}" for name in self._scalars)
        return f"<Report of {self.rows:,} rows: {values}>"

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold: None stands for NaN and the infinities."""
        whole = {"skipped": self.skipped, "scores": self.scores, "classes": self.classes, "notes": self.notes}
        result = {**self._part(), **whole, "positive": self.positive}
        result |= {
            n: getattr(self, n)
            for n in ("by", "by_class", "operating_points", "importance", "scale")
            if getattr(self, n)
        }
        if self.requirements:
            result["requirements"] = [verdict.to_dict() for verdict in self.requirements]
        if self.groups:
            result["groups"] = [{"group": name, **part._part()} for name, part in self.groups.items()]
        if self.datasets:
            result["datasets"] = [{"dataset": name, **part._part()} for name, part in self.datasets.items()]
        return dict(for_json(result))

    def tables(self) -> list[Table]:
        """What a terminal shows, above the `notes`."""
        rows: list[tuple[str, object]] = [("rows", self.rows)]
        for name in self._scalars:
            rows.append((name, self.metrics[name]))
            if name in ("accuracy", "roc_auc") and name in self.intervals:
                rows.append((f"{name}, 95% interval", span(self.intervals[name])))
        tables = [table("", ["Metric", "Value"], rows)]
        tables += [parts.table() for parts in self._parts()]
        if len(self.by_class) > 2:
            worst = self.by_class[:_WORST_CLASSES]
            tables.append(class_table(f"Worst classes ({len(worst)} of {len(self.by_class):,})", worst))
        points = [p for p in self.operating_points if "thresholds" in self or p["in_use"] or p["best_f1"]]
        tables += [threshold_table("Operating points", points)] * bool(points)
        tables += [self._importance_table(_MOST_IMPORTANT)] * bool(self.importance)
        return [*tables, *self._tables_of_metrics(), *verdict_tables(self.requirements)]

    def to_frame(self) -> Any:
        """A pandas frame with a column for each metric, and a row for the total, each data set and group."""
        return frame_of(self, self._parts(), self._scalars, Report._value)

    def _repr_html_(self) -> str:
        return render("notebook.html", tables=self.tables(), notes=self.notes)

    def _tables_of_metrics(self) -> list[Table]:
        tables = [threshold_table("Thresholds", self["thresholds"])] if "thresholds" in self._tabular else []
        if "confusion" in self._tabular:
            names, matrix = [str(name) for name in self.classes], self.metrics["confusion"]
            if len(names) <= MOST_CLASSES_SHOWN:
                rows = [[name, *counts] for name, counts in zip(names, matrix, strict=True)]
                tables.append(table("Confusion", ["Label \\ predicted", *names], rows))
            else:
                counts = ((names[a], names[b], n) for a, row in enumerate(matrix) for b, n in enumerate(row))
                tables.append(mistakes_table(counts))
        return tables

    def html(self, title: str = "Evaluation") -> str:
        """One page that needs no other file. Figures and worst rows are on it if the job gathered them."""
        return render(
            "page.html",
            title=cell(title),
            report=self,
            values={name: shown(self._value(name)) for name in self._scalars},
            grids=[*(parts.grid() for parts in self._parts()), *self._breakdowns()],
            drawn=self._figures or Figures(tables=self._tables_of_metrics()),
        )

    def _importance_table(self, most: int | None) -> Table:
        rows = list(map(list, self.importance.items()))[:most]
        title = f"Importance ({len(rows):,} of {len(self.importance):,} columns)"
        return table(title, ["Column", f"Mean absolute contribution ({self.scale})"], rows)

    def _breakdowns(self) -> list[Grid]:
        grids = []
        if sizes := list(self.importance.values()):
            title, header, lines = self._importance_table(None)
            bars: list[list[str | Shown]] = [
                [name, Shown(text, bar=size / (sizes[0] or 1))]
                for (name, text), size in zip(lines, sizes, strict=True)
            ]
            grids.append(
                Grid(title, header, bars, "How far each column moves a row's raw score, on average.")
            )
        if self.by_class:
            title, header, lines = class_table("By class", self.by_class)
            rows: list[list[str | Shown]] = [
                [*line[:-1], Shown(line[-1], bar=c["f1"])]
                for line, c in zip(lines, self.by_class, strict=True)
            ]
            grids.append(
                Grid(title, header, rows, f"All {len(rows):,}, with the lowest F1 first. 0/0 counts as 0.")
            )
        if points := self.operating_points:
            caption = (
                "What each threshold gives. 'predicted' is the share of the rows that it calls positive."
            )
            styles = {at: "marked" for at, point in enumerate(points) if point["in_use"]}
            grids.append(Grid(*threshold_table("Thresholds", points), caption, styles))
        return grids

    @property
    def _scalars(self) -> list[str]:
        return [name for name in self.metrics if name not in self._tabular]

    def _value(self, name: str) -> MetricValue:
        if name not in self.metrics:
            other_task = MetricValue(None, "it is not a metric of the task that the model was judged on")
            return MetricValue(getattr(self, name)) if name in COUNTS else other_task
        value = self.metrics[name]
        why = self.undefined.get(name, "it gave no value") if value is None else self.remarks.get(name, "")
        return MetricValue(value, why, self.error_bounds.get(name, 0.0), self.intervals.get(name))

    def _part(self) -> dict[str, Any]:
        names = "accuracy_interval", "intervals", "error_bounds", "undefined", "remarks"
        extras = {name: getattr(self, name) for name in names if getattr(self, name)}
        return {"rows": self.rows, "metrics": self.metrics, **extras}

    def _parts(self) -> list[Parts]:
        datasets = Parts("data set", self.datasets, self._scalars, Report._value)
        groups = Parts(
            ", ".join(self.by) or "group", self.groups, self._scalars, Report._value, self.requirements
        )
        # A lone data set would only repeat the total.
        return [datasets] * (len(self.datasets) > 1) + [groups] * bool(self.groups)

"""The result of an evaluation, for a program, a terminal or a browser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rowcall.errors import InvalidInput
from rowcall.metrics.formulas.value import MetricValue
from rowcall.metrics.report.page import Figures, render
from rowcall.metrics.report.parts import Parts, shown, verdict_tables
from rowcall.metrics.report.tables import Table, cell, for_json, span, table, threshold_table
from rowcall.metrics.requirements import Verdict
from rowcall.metrics.task.labels import Label
from rowcall.tensors import listed

_MOST_CLASSES_IN_A_TABLE = 30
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
        if self.by:
            result["by"] = self.by
        if self.requirements:
            result["requirements"] = [verdict.to_dict() for verdict in self.requirements]
        if self.groups:
            result["groups"] = [{"group": name, **part._part()} for name, part in self.groups.items()]
        if self.datasets:
            result["datasets"] = [{"dataset": name, **part._part()} for name, part in self.datasets.items()]
        return dict(for_json(result))

    def tables(self) -> list[Table]:
        """What a terminal shows, above the `notes`."""
        rows = [[name, self.metrics[name]] for name in self._scalars]
        if self.accuracy_interval:
            interval = span(self.accuracy_interval)
            rows.insert(self._scalars.index("accuracy") + 1, ["accuracy, 95% interval", interval])
        tables = [table("", ["Metric", "Value"], [["rows", self.rows], *rows])]
        return [
            *tables,
            *(parts.table() for parts in self._parts()),
            *self._tables_of_metrics(),
            *verdict_tables(self.requirements),
        ]

    def _tables_of_metrics(self) -> list[Table]:
        tables = [threshold_table(self.metrics["thresholds"])] if "thresholds" in self._tabular else []
        if "confusion" in self._tabular:
            names, matrix = [str(name) for name in self.classes], self.metrics["confusion"]
            if len(names) <= _MOST_CLASSES_IN_A_TABLE:
                rows = [[name, *counts] for name, counts in zip(names, matrix, strict=True)]
                tables.append(table("Confusion", ["Label \\ predicted", *names], rows))
            else:
                cells = [(n, a, b) for a, row in enumerate(matrix) for b, n in enumerate(row) if n and a != b]
                rows = [[names[a], names[b], n] for n, a, b in sorted(cells, key=lambda c: -c[0])[:20]]
                tables.append(table("Commonest mistakes", ["Label", "Predicted", "Rows"], rows))
        return tables

    def html(self, title: str = "Evaluation") -> str:
        """One page that needs no other file. Figures and worst rows are on it if the job gathered them."""
        values = {name: shown(self._value(name)) for name in self._scalars}
        grids = [parts.grid() for parts in self._parts()]
        drawn = self._figures or Figures(tables=self._tables_of_metrics())
        return render(title, self.rows, values, self.requirements, self.notes, grids, drawn)

    @property
    def _scalars(self) -> list[str]:
        return [name for name in self.metrics if name not in self._tabular]

    def _value(self, name: str) -> MetricValue:
        if name not in self.metrics:
            other_task = MetricValue(None, "it is not a metric of the task that the model was judged on")
            return MetricValue(getattr(self, name)) if name in COUNTS else other_task
        value = self.metrics[name]
        why = self.undefined.get(name, "it gave no value") if value is None else ""
        return MetricValue(value, why, self.error_bounds.get(name, 0.0), self.intervals.get(name))

    def _part(self) -> dict[str, Any]:
        names = "accuracy_interval", "intervals", "error_bounds", "undefined"
        extras = {name: getattr(self, name) for name in names if getattr(self, name)}
        return {"rows": self.rows, "metrics": self.metrics, **extras}

    def _parts(self) -> list[Parts]:
        # A lone data set would only repeat the total.
        kinds = [("data set", self.datasets if len(self.datasets) > 1 else {})]
        kinds.append((", ".join(self.by) or "group", self.groups))
        return [Parts(by, parts, self._scalars, Report._value) for by, parts in kinds if parts]

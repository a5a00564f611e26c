"""The result of an evaluation, for a program, a terminal or a browser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rowcall.errors import InvalidInput
from rowcall.metrics.report.page import Figures, render
from rowcall.metrics.report.tables import Table, cell, for_json, table
from rowcall.metrics.task.labels import Label
from rowcall.tensors import listed

_MOST_CLASSES_IN_A_TABLE = 30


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
    groups: Mapping[Label | None, "Report"] = field(default_factory=dict)
    datasets: Mapping[str, "Report"] = field(default_factory=dict)
    _figures: Figures | None = None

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
        if self.groups:
            result["groups"] = [{"group": name, **part._part()} for name, part in self.groups.items()]
        if self.datasets:
            result["datasets"] = [{"dataset": name, **part._part()} for name, part in self.datasets.items()]
        return dict(for_json(result))

    def tables(self) -> list[Table]:
        """What a terminal shows, above the `notes`."""
        rows = [[name, self.metrics[name]] for name in self._scalars]
        if self.accuracy_interval:
            interval = " to ".join(map(cell, self.accuracy_interval))
            rows.insert(self._scalars.index("accuracy") + 1, ["accuracy, 95% interval", interval])
        tables = [table("", ["Metric", "Value"], [["rows", self.rows], *rows]), *self._part_tables()]
        if self._has_matrix:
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
        values = {name: cell(self.metrics[name]) for name in self._scalars}
        interval = " to ".join(map(cell, self.accuracy_interval or ()))
        return render(title, self.rows, values, interval, self.notes, self._part_tables(), self._figures)

    @property
    def _has_matrix(self) -> bool:
        matrix = self.metrics.get("confusion")
        return isinstance(matrix, list) and len(matrix) == len(self.classes) > 0

    @property
    def _scalars(self) -> list[str]:
        return [name for name in self.metrics if name != "confusion" or not self._has_matrix]

    def _part(self) -> dict[str, Any]:
        extras = {name: getattr(self, name) for name in ("accuracy_interval", "error_bounds", "undefined")}
        return {"rows": self.rows, "metrics": self.metrics, **{k: v for k, v in extras.items() if v}}

    def _part_tables(self) -> list[Table]:
        tables = []
        kinds: dict[str, Mapping[Any, Report]] = {"Data set": self.datasets, "Group": self.groups}
        for kind, parts in kinds.items():
            if len(parts) > (kind == "Data set"):  # A lone data set would only repeat the total.
                rows = [
                    [
                        "(missing)" if name is None else str(name),
                        p.rows,
                        *(p.metrics[m] for m in self._scalars),
                    ]
                    for name, p in parts.items()
                ]
                tables.append(table(f"By {kind.lower()}", [kind, "rows", *self._scalars], rows))
        return tables

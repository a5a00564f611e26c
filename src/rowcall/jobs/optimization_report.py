"""The result of `rowcall.optimize`, for a program or a terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from rowcall.metrics import Report, Table
from rowcall.metrics.report.tables import cell, table
from rowcall.models.model import Model
from rowcall.models.optimization_record import ORIGINAL, Record, Trial


@dataclass(frozen=True, repr=False)
class OptimizationReport:
    model: Model
    """The candidate that was kept, or else the original."""
    _record: Record
    metrics: Mapping[str, Report]
    """With a label: the report of "original", and of each candidate that ran."""

    @property
    def kept(self) -> str:
        return self._record.kept.candidate if self._record.kept else ORIGINAL

    @property
    def candidates(self) -> Sequence[Trial]:
        return self._record.trials

    def __repr__(self) -> str:
        return f"<Report of {self.model!r}: {self._record.summary}>"

    def to_dict(self) -> dict[str, Any]:
        metrics = {name: report.to_dict() for name, report in self.metrics.items()}
        return {**self._record.to_dict(), "fingerprint": self.model.fingerprint, "metrics": metrics}

    def tables(self) -> list[Table]:
        """What a terminal shows, above the `notes`."""
        tables = [self._speeds()] if self.candidates else []
        if self.metrics:
            names = self.metrics[ORIGINAL]._scalars
            rows = [[name, *(report.metrics[name] for report in self.metrics.values())] for name in names]
            tables.append(table("", ["Metric", *self.metrics], rows))
        return tables

    @property
    def notes(self) -> list[str]:
        notes = [". ".join(filter(None, [t.outcome, t.difference])) + "." for t in self.candidates]
        summary = self._record.summary
        return [*map(cell, notes), f"{summary[0].upper()}{summary[1:]}."]

    def _speeds(self) -> Table:
        rows = [[ORIGINAL, "" if self._record.kept else "kept", *"--"]]
        originals = [trial.original_speed for trial in self.candidates if trial.original_speed]
        if originals:
            rows[0][2:] = (
                _rate(median(s.one_row for s in originals)),
                _rate(median(s.batch for s in originals)),
            )
        for trial in self.candidates:
            rows.append([trial.candidate, trial.status, *"--"])
            if trial.speed:
                pairs = zip((trial.speed.one_row, trial.speed.batch), trial.speedups, strict=True)
                rows[-1][2:] = (f"{_rate(rate)} ({speedup:.2f}x)" for rate, speedup in pairs)
        size = max(trial.batch_rows for trial in self.candidates)
        header = ["Candidate", "Result", "One row", f"Batches of {size}" if size else "Batches"]
        return table("Rows a second", header, rows)


def _rate(rows: float) -> str:
    return f"{rows:,.0f}" if rows >= 100 else f"{rows:.3g}"

"""The HTML report: figures as inline SVG, with no script and no other file."""

import os
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from rowcall.metrics.accumulators.queries import Queries
from rowcall.metrics.accumulators.tallies import LISTED_ROWS, Bins, Picture, RowValues, WorstRows
from rowcall.metrics.formulas import classes as formulas
from rowcall.metrics.formulas.value import Scope
from rowcall.metrics.report.tables import Table, cell, place, table, threshold_table
from rowcall.metrics.requirements import Verdict
from rowcall.tensors import Array

MOST_CURVES = 20
_MOST_CLASSES_DRAWN = 30


class Shown(NamedTuple):
    """A value with small print: its interval, or why it is undefined."""

    text: str
    small: str = ""


class Grid(NamedTuple):
    """A table of the page. Its first column names the rows, and stays in view."""

    title: str
    header: list[str]
    rows: Sequence[Sequence[str | Shown]]

    @property
    def ranged(self) -> bool:
        return any(isinstance(value, Shown) and value.small for row in self.rows for value in row)


class Line(NamedTuple):
    """One class's two curves, as SVG points in a square of side 100, and the areas under them."""

    name: str
    roc: str
    precision_recall: str
    roc_auc: str
    average_precision: str


class Calibration(NamedTuple):
    """For each bin with rows: its mean probability, share of hits, share of all rows, and number."""

    points: list[tuple[float, float, float, int]]
    of_class: str
    error: str


class ListedRow(NamedTuple):
    place: str
    facts: list[tuple[str, str]]
    pictures: list[tuple[str, str]]
    values: list[tuple[str, str]]
    more: int


class RowList(NamedTuple):
    """`source` is the part of their path that all the rows share."""

    title: str
    source: str
    rows: list[ListedRow]


class Figures(NamedTuple):
    classes: Sequence[str] = ()
    matrix: Sequence[list[int | float]] = ()
    lines: Sequence[Line] = ()
    calibration: Calibration | None = None
    tables: Sequence[Table] = ()
    listed: RowList | None = None


def figures(scope: Scope, tallies: Mapping[str, Any], listed: RowList) -> Figures:
    """`tallies` are by measure."""
    names = [cell(str(name)) for name in scope.classes]
    matrix, lines, tables = [], [], []
    if (pairs := tallies.get("pairs")) and len(names) <= _MOST_CLASSES_DRAWN:
        matrix = formulas.confusion_matrix(pairs, scope.classes)
    elif pairs:
        mistakes = sorted((-n, str(a), str(b)) for (a, b), n in pairs.counts.items() if a != b)[:20]
        rows: list[Any] = [(a, b, formulas.amount(-n)) for n, a, b in mistakes]
        tables.append(table("Commonest mistakes", ["Label", "Predicted", "Rows"], rows))
    for code, curve in tallies["curves"].by_code.items() if "curves" in tallies else ():
        if curve.has_both_sides:
            fall_out, recall, precision = curve.outline()
            roc = _points(np.append(0, fall_out), np.append(0, recall))
            # Steps, as average precision counts them: straight lines would overstate the area.
            steps = _points(np.append(0, recall.repeat(2)[:-1]), precision.repeat(2))
            lines.append(
                Line(names[code], roc, steps, cell(curve.roc_auc()[0]), cell(curve.average_precision()[0]))
            )
    if "thresholds" in tallies:
        tables.append(threshold_table(formulas.thresholds(scope, tallies["thresholds"]).value))
    if "indicators" in tallies:
        scores, counts = ("precision", "recall", "f1"), formulas.class_counts(scope, tallies["indicators"])
        rows = [[str(name), formulas.amount(c.actual), *map(c.score, scores)] for name, c in counts.items()]
        tables.append(table("By label", ["Label", "rows", *scores], rows))
    if "queries" in tallies:
        tables.append(_worst_queries(tallies["queries"]))
    calibration = _calibration(scope, tallies["calibration"]) if "calibration" in tallies else None
    return Figures(names, matrix, lines, calibration, [t for t in tables if t.rows], listed)


def _calibration(scope: Scope, bins: Bins) -> Calibration:
    points = [
        (float(p / n), float(hits / n), float(n / scope.weight), at)
        for at, (n, hits, p) in enumerate(bins.totals())
        if n
    ]
    of_class = "" if scope.positive is None else cell(str(scope.positive))
    return Calibration(points, of_class, cell(formulas.calibration_error(scope, bins).value))


def _worst_queries(queries: Queries) -> Table:
    columns = queries.ndcg(), queries.mrr(), queries.recall(), queries.relevant
    rows = zip(map(str, queries.names), *(column.tolist() for column in columns), strict=True)
    worst = sorted((row for row in rows if row[-1] and row[1] < 1), key=lambda row: (row[1], row[0]))
    header = ["Query", *(f"{name}@{queries.k}" for name in ("ndcg", "mrr", "recall")), "relevant rows"]
    return table("Worst queries", header, worst[:LISTED_ROWS])


def row_list(title: str, worst: WorstRows, names: Sequence[str]) -> RowList:
    """`names` say what the two things that differ are, and what the rows are ranked by, if by a size."""
    extremes = worst.listed()
    sources = sorted({row.source for row in extremes})
    shared = os.path.commonprefix(sources)  # noqa: RUF071 (a source may be a URI, or no path)
    shared = shared if len(sources) == 1 and shared != "." else shared[: shared.rfind("/") + 1]
    rows = []
    for row in extremes:
        facts = list(zip(names, map(cell, (str(row.first), str(row.second), row.size)), strict=False))
        held = worst.values.get(row, RowValues({}))
        own, where = held.columns.items(), held.file or place(row.source, row.row)
        pictures = [(cell(name), value.uri) for name, value in own if isinstance(value, Picture)]
        values = [(cell(name), cell(value)) for name, value in own if isinstance(value, str)]
        rows.append(
            ListedRow(
                cell(where.removeprefix(shared).lstrip(",/ ") if shared else where),
                facts,
                pictures,
                values,
                held.more,
            )
        )
    return RowList(title, cell(shared), rows)


def _points(x: Array, y: Array) -> str:
    return " ".join(f"{100 * a:.1f},{100 - 100 * b:.1f}" for a, b in zip(x.tolist(), y.tolist(), strict=True))


def render(
    title: str,
    rows: int,
    values: Mapping[str, Shown],
    verdicts: Sequence[Verdict],
    notes: Sequence[str],
    grids: Sequence[Grid | Table],
    drawn: Figures,
) -> str:
    import jinja2

    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source, {"cell": cell}).render(
        title=cell(title), rows=rows, values=values, verdicts=verdicts, notes=notes, grids=grids, drawn=drawn
    )

"""The HTML report: figures as inline SVG, with no script and no other file."""

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np

from rowcall.metrics.accumulators.tallies import ConfusionCounts, Curves, Extreme
from rowcall.metrics.formulas import confusion_matrix
from rowcall.metrics.report.tables import Table, cell, place, table
from rowcall.metrics.task.labels import Label
from rowcall.tensors import Array

MOST_CURVES = 20
_MOST_CLASSES_DRAWN = 30


class Line(NamedTuple):
    """One class's two curves, as SVG points in a square of side 100, and the areas under them."""

    name: str
    roc: str
    precision_recall: str
    roc_auc: str
    average_precision: str


class Figures(NamedTuple):
    classes: list[str]
    matrix: list[list[int]]
    lines: list[Line]
    tables: list[Table]


def figures(
    classes: Sequence[Label],
    pairs: ConfusionCounts | None,
    curves: Curves | None,
    worst: list[Extreme],
    size: str,
) -> Figures:
    """`size` says what the worst rows are ranked by, and is empty if they are merely wrong."""
    names = [cell(str(name)) for name in classes]
    matrix, lines, tables = [], [], []
    if pairs and len(classes) <= _MOST_CLASSES_DRAWN:
        matrix = confusion_matrix(pairs, classes)
    elif pairs:
        mistakes = sorted((-n, str(a), str(b)) for (a, b), n in pairs.counts.items() if a != b)[:20]
        tables.append(
            table("Commonest mistakes", ["Label", "Predicted", "Rows"], [(a, b, -n) for n, a, b in mistakes])
        )
    for code, curve in curves.by_code.items() if curves else ():
        if curve.has_both_sides:
            fall_out, recall, precision = curve.outline()
            roc = _points(np.append(0, fall_out), np.append(0, recall))
            # Steps, as average precision counts them: straight lines would overstate the area.
            steps = _points(np.append(0, recall.repeat(2)[:-1]), precision.repeat(2))
            lines.append(
                Line(names[code], roc, steps, cell(curve.roc_auc()[0]), cell(curve.average_precision()[0]))
            )
    header = ["Where", "Label", "Predicted", size][: 4 if size else 3]
    rows = [[place(r.source, r.row), str(r.first), str(r.second), r.size][: len(header)] for r in worst]
    tables.append(table("Worst rows", header, rows))
    return Figures(names, matrix, lines, [t for t in tables if t.rows])


def _points(x: Array, y: Array) -> str:
    return " ".join(f"{100 * a:.1f},{100 - 100 * b:.1f}" for a, b in zip(x.tolist(), y.tolist(), strict=True))


def render(
    title: str,
    rows: int,
    values: Mapping[str, str],
    interval: str,
    notes: Sequence[str],
    parts: list[Table],
    drawn: Figures | None,
) -> str:
    import jinja2

    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source, {"cell": cell}).render(
        title=cell(title),
        rows=rows,
        values=values,
        interval=interval,
        notes=notes,
        parts=parts,
        drawn=drawn or Figures([], [], [], []),
    )

"""The plots and the lists of a page, from the tallies."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rowcall.metrics.accumulators.queries import Queries
from rowcall.metrics.accumulators.tallies import LISTED_ROWS, Bins, Extreme, Picture, RowValues
from rowcall.metrics.formulas import classes as formulas
from rowcall.metrics.formulas.value import Scope
from rowcall.metrics.report.page import Calibration, Figures, Line, ListedRow, RowList, Scatter
from rowcall.metrics.report.tables import MOST_CLASSES_SHOWN, Table, cell, mistakes_table, place, table
from rowcall.tensors import Array

MOST_CURVES = 20


def figures(scope: Scope, tallies: Mapping[str, Any], listed: RowList) -> Figures:
    """`tallies` are by measure."""
    names = [cell(str(name)) for name in scope.classes]
    matrix, lines, tables = [], [], []
    if (pairs := tallies.get("pairs")) and len(names) <= MOST_CLASSES_SHOWN:
        matrix = formulas.confusion_matrix(pairs, scope.classes)
    elif pairs:
        tables.append(mistakes_table((a, b, formulas.amount(n)) for (a, b), n in pairs.counts.items()))
    for code, curve in tallies["curves"].by_code.items() if "curves" in tallies else ():
        if curve.has_both_sides:
            fall_out, recall, precision = curve.outline()
            roc = _points(np.append(0, fall_out), np.append(0, recall))
            # Steps, as average precision counts them: straight lines would overstate the area.
            steps = _points(np.append(0, recall.repeat(2)[:-1]), precision.repeat(2))
            areas = cell(curve.roc_auc()[0]), cell(curve.average_precision()[0])
            lines.append(Line(names[code], " ".join(roc), " ".join(steps), *areas))
    if "queries" in tallies:
        tables.append(_worst_queries(tallies["queries"]))
    calibration = _calibration(scope, tallies["calibration"]) if "calibration" in tallies else None
    scatters = _scatters(tallies["points"].values) if "points" in tallies else []
    return Figures(names, matrix, lines, calibration, scatters, [t for t in tables if t.rows], [listed])


def _calibration(scope: Scope, bins: Bins) -> Calibration:
    points = [
        (float(p / n), float(hits / n), float(n / scope.weight), at)
        for at, (n, hits, p) in enumerate(bins.totals())
        if n
    ]
    of_class = "" if scope.positive is None else cell(str(scope.positive))
    return Calibration(points, of_class, cell(formulas.calibration_error(scope, bins).value))


def _scatters(points: Array) -> list[Scatter]:
    """Two plots for each target. `points` has the labels' columns, and then the predictions'."""
    plots = []
    for number, (labels, values) in enumerate(zip(*np.split(points.T, 2), strict=True), 1):
        target = f", target {number}" * (points.shape[1] > 2)
        ticks, (x, y) = _scaled(np.stack([labels, values]))
        error_ticks, (errors, _) = _scaled(np.stack([values - labels, labels - values]))
        plots += [
            Scatter(f"Predictions{target}", "Label", "Predicted", ticks, ticks, 100, _points(x, y)),
            Scatter(
                f"Errors{target}",
                "Predicted",
                "Predicted - label",
                ticks,
                error_ticks,
                50,
                _points(y, errors),
            ),
        ]
    return plots


def _scaled(values: Array) -> tuple[list[str], Array]:
    """An axis with round ticks that spans the values, and where they lie on it, from 0 to 1."""
    low, high = float(values.min()), float(values.max())
    if high - low <= max(abs(high) * 1e-9, 1e-300):
        low, high = low - max(abs(high), 1), high + max(abs(high), 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * times for times in (1, 2, 5, 10, 20) if unit * times >= (high - low) / 5)
    ticks = [step * at for at in range(math.floor(low / step), math.ceil(high / step) + 1)]
    size, suffix = next(((n, s) for n, s in ((1e9, "bn"), (1e6, "M"), (1e3, "k")) if 10 * step >= n), (1, ""))
    texts = [f"{tick / size:.10g}{suffix * bool(tick)}" for tick in ticks]
    return texts, (values - ticks[0]) / (ticks[-1] - ticks[0])


def _worst_queries(queries: Queries) -> Table:
    columns = queries.ndcg(), queries.mrr(), queries.recall(), queries.relevant
    rows = zip(map(str, queries.names), *(column.tolist() for column in columns), strict=True)
    worst = sorted((row for row in rows if row[-1] and row[1] < 1), key=lambda row: (row[1], row[0]))
    header = ["Query", *(f"{name}@{queries.k}" for name in ("ndcg", "mrr", "recall")), "relevant rows"]
    return table("Worst queries", header, worst[:LISTED_ROWS])


def row_list(
    title: str,
    extremes: Sequence[Extreme],
    facts: Sequence[Mapping[str, object]],
    values: Mapping[Extreme, RowValues],
) -> RowList:
    """`facts` has what to say about each of the rows, and `values` what they hold."""
    sources = sorted({row.source for row in extremes})
    shared = os.path.commonprefix(sources)  # noqa: RUF071 (a source may be a URI, or no path)
    shared = shared if len(sources) == 1 and shared != "." else shared[: shared.rfind("/") + 1]
    rows = []
    for row, said in zip(extremes, facts, strict=True):
        held = values.get(row, RowValues({}))
        own, where = held.columns.items(), held.file or place(row.source, row.row)
        rows.append(
            ListedRow(
                cell(where.removeprefix(shared).lstrip(",/ ") if shared else where),
                [
                    (name, cell(fact))
                    for name, fact in {**said, "Reasons": held.reasons}.items()
                    if fact != ""
                ],
                [(cell(name), value.uri) for name, value in own if isinstance(value, Picture)],
                [(cell(name), cell(value)) for name, value in own if isinstance(value, str)],
                held.more,
            )
        )
    return RowList(title, cell(shared), rows)


def _points(x: Array, y: Array) -> list[str]:
    return [f"{100 * a:.1f},{100 - 100 * b:.1f}" for a, b in zip(x.tolist(), y.tolist(), strict=True)]

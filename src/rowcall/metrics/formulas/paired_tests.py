"""Whether two models differ in a metric by more than chance explains.

Each test gives its name, the change that it tested (B less A), and a two-sided p-value.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from rowcall.metrics.accumulators.curves import Curve
from rowcall.metrics.accumulators.joint import Changes, JointConfusion, apart
from rowcall.metrics.accumulators.queries import Queries
from rowcall.metrics.formulas import influence
from rowcall.metrics.report.significance import mcnemar, paired_t, student_t
from rowcall.metrics.task.labels import Label, sort_labels
from rowcall.tensors import Array

Outcome = tuple[str, float, float]
#: Of the rarer class. With fewer, the test of an area errs more often than it says.
LEAST_ROWS = 10


def of_means(changes: Changes, weight: Fraction, counts_hits: bool) -> Outcome:
    """With `counts_hits`, every row's change is -1, 0 or 1."""
    (total,), (squares,) = changes.sum.totals(), changes.squares.totals()
    if counts_hits:
        return "McNemar", float(total / weight), mcnemar(int(squares - total) // 2, int(squares + total) // 2)
    return "paired t", float(total / weight), paired_t(changes.rows, total, squares * changes.coverage.factor)


def of_queries(name: str, a: Queries, b: Queries) -> Outcome:
    place = {query: at for at, query in enumerate(b.names)}
    changes = Changes()
    changes.add(getattr(b, name)()[[place[q] for q in a.names]] - getattr(a, name)(), slice(None), a.weights)
    return of_means(changes, Fraction(math.fsum(a.weights)), False)


def of_areas(name: str, joint: Curve, exact_change: float) -> Outcome | None:
    """DeLong's test, and the same for average precision: the variance is that of the rows' influence."""
    keys, counts, squares = joint.bins()
    areas, slopes = [], []
    for own in apart(keys):
        places = np.unique(~own, return_inverse=True)[1]
        area, slope = getattr(influence, name)(np.stack([np.bincount(places, side) for side in counts]))
        areas.append(area)
        slopes.append(slope.take(places, axis=1))
    variance, rows = influence.variance(counts, squares, slopes[1] - slopes[0])
    if not rows >= LEAST_ROWS:
        return None
    # These scores are rounded, so only a change that both they and the exact ones show counts.
    change = sorted([0.0, areas[1] - areas[0], exact_change])[1]
    return "DeLong" if name == "roc_auc" else "delta method", change, student_t(change, variance, rows - 1)


def of_counts(name: str, joint: JointConfusion, positives: list[Label | None], change: float) -> Outcome:
    """The jackknife, for a metric of the confusion matrix. A cell's rows are taken to weigh alike."""
    cells = sorted((cell for cell, weight in joint.squares.items() if weight), key=repr)
    whole = sum(joint.weights.values())
    weights = np.array([float(joint.weights[cell] / whole) for cell in cells])
    one_row = np.array([float(joint.squares[cell] / joint.weights[cell] / whole) for cell in cells])
    moves, differs = [], np.zeros(len(cells), bool)
    for side, positive in enumerate(positives):
        pairs = [cell[2 * side : 2 * side + 2] for cell in cells]
        code = {c: at for at, c in enumerate(sort_labels({c for pair in pairs for c in pair}))}
        truth, said = np.array([[code[c] for c in pair] for pair in pairs], int).reshape(-1, 2).T
        of_class = None if positive is None else code.get(positive, -1)
        moves.append(_without_one_row(name, truth, said, weights, one_row, of_class))
        differs ^= truth == said
    # A few rows that all favour one model have no variance, so they count for no more than in a sign test.
    rows = weights[differs].sum() ** 2 / ((weights * one_row)[differs].sum() or 1)
    variance = (weights / one_row * (moves[1] - moves[0]) ** 2).sum() * float(joint.coverage.factor)
    variance = max(variance, change**2 / max(rows, 1))
    return "jackknife", change, math.erfc(abs(change) / math.sqrt(2 * variance)) if change else 1.0


def _without_one_row(
    name: str, truth: Array, said: Array, weights: Array, one_row: Array, positive: int | None
) -> Array:
    """How far the metric moves if a row of each cell is left out. That changes two classes' terms."""
    hit, size = truth == said, int(max(truth.max(initial=0), said.max(initial=0))) + 1
    counts = np.stack(
        [np.bincount(c, w, size) for c, w in ((truth, weights * hit), (said, weights), (truth, weights))]
    )
    terms = _terms(name, counts, np.arange(size), positive)
    sums = total = terms.sum(axis=1, keepdims=True)
    for codes, lost in ((truth, [hit, hit, hit | True]), (said, [hit & False, ~hit, hit & False])):
        left = counts[:, codes] - one_row * lost
        sums = (
            sums + _terms(name, np.where(left > 1e-9 * one_row, left, 0), codes, positive) - terms[:, codes]
        )
    return np.asarray(_value(name, sums) - _value(name, total))


def _terms(name: str, counts: Array, codes: Array, positive: int | None) -> Array:
    """What each class adds to the sums that `_value` takes. `counts` are as in `ClassCounts`."""
    hits, claimed, actual = counts
    if name == "mcc":
        return np.stack([hits, actual, claimed * actual, actual**2, claimed**2])
    score, _, average = name.partition("_")
    base = {"precision": claimed, "f1": (claimed + actual) / 2}.get(score, actual)
    shares: dict[str, Any] = {"macro": claimed + actual > 0, "micro": base, "weighted": actual}
    shares |= {"accuracy": actual > 0, "": shares["macro"] if positive is None else codes == positive}
    return np.stack([shares[average] * hits / np.where(base, base, 1), shares[average]])


def _value(name: str, sums: Array) -> Array:
    above, below = sums[:2]
    if name == "mcc":
        spreads = (below**2 - sums[3:]).clip(0)
        above, below = above * below - sums[2], np.sqrt(spreads[0] * spreads[1])
    return np.asarray(above / np.where(below > 1e-12, below, np.inf))

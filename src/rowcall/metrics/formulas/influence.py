"""How much one row moves the area under a curve. The squares of that add up to the area's variance.

`counts` has the weight of the negative and of the positive rows at each score, from the highest down.
"""

import numpy as np

from rowcall.tensors import Array


def roc_auc(counts: Array) -> tuple[float, Array]:
    """The area, and its slope in each of the counts. These are DeLong's placements."""
    totals = counts.sum(axis=1, keepdims=True)
    false, true = (counts.cumsum(axis=1) - counts / 2) / totals
    area = float((counts[0] * true).sum() / totals[0, 0])
    return area, (np.stack([true, 1 - false]) - area) / totals


def average_precision(counts: Array) -> tuple[float, Array]:
    """As `roc_auc`. A row also changes the precision at each positive row that ranks behind it."""
    false, true = counts.cumsum(axis=1)
    taken = np.where(true, true + false, 1)
    precision = true / taken
    area = float((counts[1] * precision).sum() / true[-1])
    behind = (np.stack([-precision, 1 - precision]) * counts[1] / taken)[:, ::-1].cumsum(axis=1)[:, ::-1]
    return area, np.stack([behind[0], behind[1] + precision - area]) / true[-1]


def variance(counts: Array, squares: Array, slopes: Array) -> tuple[float, float]:
    """The variance, and the effective rows of the smaller side. `squares` are sums of squared weights."""
    with np.errstate(divide="ignore", invalid="ignore"):  # for a side of one row
        rows = np.nan_to_num(counts.sum(axis=1) ** 2 / squares.sum(axis=1), posinf=0)  # squares may underflow
        return float(((squares * slopes**2).sum(axis=1) * rows / (rows - 1)).sum()), float(rows.min())

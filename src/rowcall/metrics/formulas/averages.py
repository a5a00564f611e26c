"""Metrics that are means: over rows, or over queries."""

import math

import numpy as np

from rowcall.metrics.accumulators.queries import Queries
from rowcall.metrics.accumulators.tallies import Total, Weights
from rowcall.metrics.formulas.value import MetricValue, Scope
from rowcall.metrics.report.significance import mean_interval, wilson_interval


def share(scope: Scope, total: Total) -> MetricValue:
    value = total.sum.mean(scope.weight)
    interval = wilson_interval(value, scope.effective_rows, total.variance_of_heavy_rows(value))
    return MetricValue(value, interval=interval)


def mean(scope: Scope, total: Total, most: float = math.inf) -> MetricValue:
    """Of a measure that lies from 0 to `most`."""
    value = total.sum.mean(scope.weight)
    variance = max(total.squares.mean(scope.weight) - value * value, total.variance_of_heavy_rows(value))
    return MetricValue(value, interval=mean_interval(value, variance, scope.effective_rows, most))


def mape(scope: Scope, relative: Total, zeros: Total) -> MetricValue:
    if any(zeros.sum.totals()):
        return MetricValue(None, "it divides by the label, and some labels are 0")
    return mean(scope, relative)


def rmse(scope: Scope, squared: Total) -> MetricValue:
    roots = [math.sqrt(total / scope.weight) for total in squared.sum.totals()]
    interval = mean(scope, squared).interval if len(roots) == 1 else None
    ends = interval and (math.sqrt(interval[0]), math.sqrt(interval[1]))
    return MetricValue(math.fsum(roots) / len(roots), interval=ends)


def r2(scope: Scope, squared: Total, target: Total, target_squared: Total) -> MetricValue:
    sums = zip(target.sum.totals(), target_squared.sum.totals(), strict=True)
    spreads = [squares - total * total / scope.weight for total, squares in sums]
    if max(spreads) <= 0:
        return MetricValue(None, "it needs labels that vary, and all are the same")
    columns = zip(squared.sum.totals(), spreads, strict=True)
    scores = [
        1 - float(error) / float(spread) if float(spread) > 0 else not error for error, spread in columns
    ]
    return MetricValue(math.fsum(scores) / len(scores))


def over_queries(name: str, scope: Scope, queries: Queries) -> MetricValue:
    empty, count = int(np.count_nonzero(queries.relevant == 0)), len(queries.relevant)
    if empty == count:
        return MetricValue(None, "it needs a row with a label above 0, and there is none")
    weights, total = Weights(), Total(1)
    weights.add(queries.weights)
    total.add(getattr(queries, name)(), slice(None), queries.weights)
    found = mean(scope._replace(weight=weights.total, effective_rows=weights.effective_rows), total, 1)
    remark = f"{empty:,} of {count:,} queries count as 0, as they have no label above 0" if empty else ""
    return found._replace(remark=remark)

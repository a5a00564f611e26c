"""Confidence intervals and significance tests."""

import math
from fractions import Fraction
from functools import lru_cache

_Z_95 = 1.959963984540054


def wilson_interval(share: float, rows: float, variance: float = 0) -> tuple[float, float]:
    """Wilson's 95% interval for a proportion. Weighted rows whose `variance` is higher count as fewer."""
    if variance > (usual := share * (1 - share)) > 0:
        rows *= usual / variance
    pull = _Z_95**2 / max(rows, 1)
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(min(centre - reach, share), 0.0), min(max(centre + reach, share), 1.0)


def area_interval(area: float, variance: float, rows: float) -> tuple[float, float] | None:
    """A 95% interval for an area under a ROC curve, on the scale of logits. `rows` are the rarer class's."""
    if not rows >= 2:
        return None
    if not (variance > 0 and 0 < area < 1):  # no row is out of order, or all of them tie
        return wilson_interval(area, rows)
    factor = math.exp(min(_t_95(round(rows) - 1) * math.sqrt(variance) / (area * (1 - area)), 700))
    ends = [area / (area + (1 - area) * each) for each in (factor, 1 / factor)]
    # A few rows that all rank well show too little variance, so allow for one more that ranks at random.
    ends.append((area * rows + 0.5) / (rows + 1))
    return min(ends), max(ends)


def mean_interval(mean: float, variance: float, rows: float, most: float) -> tuple[float, float] | None:
    """Student's 95% interval for the mean of values from 0 to `most`. `variance` is that of these rows."""
    if round(rows) < 2 or not math.isfinite(variance):
        return None
    reach = _t_95(round(rows) - 1) * math.sqrt(max(variance, 0) / (rows - 1))
    return max(mean - reach, 0.0), min(mean + reach, float(most))


@lru_cache(4096)
def _t_95(freedom: int) -> float:
    low, high = _Z_95, 13.0
    while high - low > 1e-11:
        middle = (low + high) / 2
        tails = _beta_cdf(Fraction(freedom / (freedom + middle * middle)), freedom / 2, 0.5)
        low, high = (middle, high) if tails > 0.05 else (low, middle)
    return high


def mcnemar(only_a: int, only_b: int) -> float:
    """The exact two-sided p-value, from the numbers of rows that only one model gets right."""
    fewer, more = sorted((only_a, only_b))
    return 1.0 if more - fewer <= 1 else min(2 * _beta_cdf(Fraction(1, 2), more, fewer + 1), 1.0)


def paired_t(rows: int, total: Fraction, squares: Fraction) -> float:
    """The two-sided p-value for a mean of 0, from the sum of the differences and of their squares."""
    if rows < 2 or not total or not squares:
        return 1.0
    # This is df / (df + t**2), with no rounding.
    return _beta_cdf(1 - total * total / (rows * squares), (rows - 1) / 2, 0.5)


def student_t(change: float, variance: float, freedom: float) -> float:
    """The two-sided p-value for a change of 0."""
    spread = Fraction(freedom * variance)
    return _beta_cdf(spread / (spread + Fraction(change) ** 2), freedom / 2, 0.5) if change else 1.0


def _beta_cdf(x: Fraction, a: float, b: float) -> float:
    """The regularised incomplete beta function, by its continued fraction."""
    if x > (a + 1) / (a + b + 2):
        return 1 - _beta_cdf(1 - x, b, a)  # The fraction converges quickly only below the mean.
    if (point := float(x)) <= 0:
        return 0.0
    fraction, upper, lower = 1.0, 1.0, 0.0
    for step in range(1, 1_000_000):
        m = step // 2
        term = (-(a + m) * (a + b + m) if step % 2 else m * (b - m)) * point / ((a + step - 1) * (a + step))
        upper = (1 + term / upper) or 1e-300
        lower = 1 / ((1 + term * lower) or 1e-300)
        fraction *= upper * lower
        if step % 2 and abs(upper * lower - 1) < 1e-15:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(point) + b * math.log(1 - x) - log_beta) / (a * fraction)

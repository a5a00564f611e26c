"""A classifier's results by class and by threshold."""

from fractions import Fraction
from typing import Any

import numpy as np

from rowcall.metrics.accumulators.curves import Curve, probability_keys, score_keys
from rowcall.metrics.accumulators.tallies import ConfusionCounts, Total
from rowcall.metrics.formulas.classes import SCORES, ClassCounts, amount, class_counts, threshold_row
from rowcall.metrics.formulas.value import Scope
from rowcall.metrics.task.task import LOGITS, Task

_RECALLS = 0.1, 0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1
_PRECISIONS = 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99


def by_class(scope: Scope, tally: ConfusionCounts | Total, is_weighted: bool) -> list[dict[str, Any]]:
    """The lowest F1 first, then the most rows. Classes that are only ever predicted come last."""
    counts = class_counts(scope, tally)
    found = [(name, counts[name]) for name in scope.classes if name in counts]
    found.sort(key=lambda each: (not each[1].actual, each[1].score("f1"), -each[1].actual))
    size = "weight" if is_weighted else "rows"
    return [{"class": name, size: amount(c.actual), **{s: c.score(s) for s in SCORES}} for name, c in found]


def operating_points(
    scope: Scope, task: Task, interpretation: str, curve: Curve, pairs: ConfusionCounts
) -> list[dict[str, Any]]:
    """What `threshold` would give where recall or precision reaches a round value, and where F1 is best.

    One more row has what the model does now. A label output may follow a rule that has no threshold.
    """
    # Every probability of three digits, from 1 down, with more of them near 0 and 1.
    near_one = [(10**power - np.arange(100)) / 10**power for power in range(4, 13)]
    cuts = np.unique(np.concatenate([[0], *near_one, *(np.arange(100, 1000) / 10**n for n in range(3, 16))]))
    cuts = cuts[::-1]
    if interpretation == LOGITS and len(scope.classes) == 2:  # as in `Classified.ranking`
        with np.errstate(divide="ignore"):
            keys = score_keys(np.log(cuts / (1 - cuts)))
    else:
        keys = probability_keys(
            cuts.astype(float if interpretation == LOGITS else task.score_type).astype(float)
        )
    false, true = curve.from_keys_up(np.append(keys, np.iinfo(np.int64).min))
    actual, whole, claimed, hits = true[-1], true[-1] + false[-1], (true + false)[:-1], true[:-1]

    def row(at: int) -> dict[str, Any]:
        counts = ClassCounts(*map(Fraction, (hits[at], claimed[at], actual)))
        return threshold_row(float(cuts[at]), counts, Fraction(whole))

    now = threshold_row(
        task.options.threshold, class_counts(scope, pairs)[scope.classes[task.curve_codes[0]]], scope.weight
    )
    half = row(int(np.argmax(cuts == 0.5)))
    if now["threshold"] is None and len(scope.classes) == 2:
        is_half = task.label_output is None or all(np.isclose(now[s], half[s], 1e-9, 0) for s in SCORES)
        now["threshold"] = 0.5 if is_half else None
    best = int(np.argmax(hits / (claimed + actual)))
    chosen = {best, *(int(np.argmax(hits >= share * actual)) for share in _RECALLS)}
    lowest = (np.flatnonzero((hits > 0) & (hits >= share * claimed))[-1:] for share in _PRECISIONS)
    # Of the thresholds that find the same positive rows, the highest makes the fewest mistakes.
    chosen.update(np.searchsorted(hits, hits[np.concatenate(list(lowest))]).tolist())
    rows = [now, *(each for each in map(row, sorted(chosen)) if each["threshold"] != now["threshold"])]
    top = max(rows, key=lambda each: each["f1"])
    rows.sort(key=lambda each: (-each["predicted"], each["threshold"] or 0))
    return [each | {"in_use": each is now, "best_f1": each is top} for each in rows]

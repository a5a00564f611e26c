"""Which metric a comparison tests, and how."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

from rowcall.metrics.accumulators.joint import Changes, JointConfusion, interleaved, spread_out
from rowcall.metrics.accumulators.sums import row_sums
from rowcall.metrics.accumulators.tallies import Curves, Tallies, TallyKey, feed
from rowcall.metrics.formulas import paired_tests
from rowcall.metrics.formulas.names import Formula, by_name, formula
from rowcall.metrics.report.comparison_report import PairedTest
from rowcall.metrics.report.report import COUNTS, Report
from rowcall.metrics.task.reader import CheckedBatch, OutputReader
from rowcall.tensors import Array

_HITS = "correct", "top"
_LOSSES = "loss", "brier", "hamming", "error", "squared", "relative"
_MEANS = *_HITS, *_LOSSES, "gain", "precision", "recall", "f1"


class PairedTesting:
    """Tests the first metric that was asked for, or else accuracy or mse. `also` are the required ones."""

    def __init__(self, readers: Sequence[OutputReader], also: Sequence[str]) -> None:
        self._readers, options = readers, readers[0].options
        named = by_name(options)
        asked = [name for name in (*named, *also) if name not in ("confusion", "thresholds", *COUNTS)]
        defaults = ["accuracy"] if options.task == "multilabel" else ["accuracy", "mse"]
        self._metrics = {name: named.get(name) or formula(name, options) for name in asked[:1] or defaults}

    def _keys(self, name: str) -> list[tuple[TallyKey, ...]]:
        """Both models' keys, under each pair of interpretations that is still possible."""
        metric, (a, b) = self._metrics[name], (reader.task for reader in self._readers)
        assert a is not None and b is not None
        if not isinstance(metric, Formula) or (name in ("rmse", "r2") and a.width > 1):
            return []
        measure, one_curve = metric.measures[0], len(a.curve_codes) == len(b.curve_codes) == 1
        if measure not in (*_MEANS, "pairs", "queries", *["curves"] * one_curve):
            return []
        sides = [
            [metric.keys(task, each)[0] for each in reader.interpretations_for(metric.kind)]
            for task, reader in zip((a, b), self._readers, strict=True)
        ]
        return list(dict.fromkeys(product(*sides)))

    def feeds(self, a: CheckedBatch, b: CheckedBatch, queries: Array | None) -> dict[Any, tuple[Any, Any]]:
        """As `feed`, for a batch that the readers have observed."""

        @cache  # a model's key is in several pairs
        def fed(batch: CheckedBatch, key: TallyKey) -> tuple[Any, Any]:
            make, values = feed(key, batch, {}, queries)
            if key.measure != "curves":
                return make, values
            ((scores, positive),) = values.values()
            return make, (spread_out(scores), positive)

        feeds: dict[Any, tuple[Any, Any]] = {}
        for keys in (keys for name in self._metrics for keys in self._keys(name)):
            both = fed(a, keys[0]), fed(b, keys[1])
            (_, first), (_, second), measure = *both, keys[0].measure
            if measure == "queries":
                feeds |= dict(zip(enumerate(keys), both, strict=True))
            elif measure == "pairs":
                feeds[keys] = JointConfusion, (first, second)
            elif measure == "curves":
                (ours, positive), (theirs, _) = first, second
                feeds[keys] = partial(Curves, [0]), {0: (interleaved(ours, theirs), positive)}
            else:
                changes = (second.astype(np.float64) - first).reshape(a.rows, -1)
                feeds[keys] = Changes, row_sums(changes) / changes.shape[1]
        return feeds

    def test(self, tallies: Tallies, a: Report, b: Report, level: float) -> PairedTest | str:
        """The test at this level, or why there is none."""
        name = next((name for name in self._metrics if self._keys(name)), next(iter(self._metrics)))
        if not self._keys(name):
            return f"there is no paired test of {name} for these models"
        keys, weight = self._keys(name)[0], tallies.weights.total
        measure, tally = keys[0].measure, tallies.by_key.get(keys)
        if not weight or name in a.undefined or name in b.undefined:
            return f"{name} is undefined"
        if measure in ("pairs", "curves") and str(a.positive) != str(b.positive):
            return "the models have different positive classes (the positive option names one)"
        change = b[name] - a[name] if name in a and name in b else None
        outcome: paired_tests.Outcome | None
        if isinstance(tally, Changes):
            is_weighted = self._readers[0].options.weight is not None
            outcome = paired_tests.of_means(tally, weight, measure in _HITS and not is_weighted)
        elif isinstance(tally, JointConfusion):
            outcome = paired_tests.of_counts(name, tally, [a.positive, b.positive], b[name] - a[name])
        elif isinstance(tally, Curves):
            outcome = paired_tests.of_areas(name, tally.by_code[0], b[name] - a[name])
        else:
            outcome = paired_tests.of_queries(
                name.split("@")[0], *(tallies.by_key[k] for k in enumerate(keys))
            )
        if outcome is None:
            return f"a test of {name} needs {paired_tests.LEAST_ROWS} rows on each side"
        method, tested, p_value = outcome
        better = None if p_value >= level else "b" if (tested < 0) == (measure in _LOSSES) else "a"
        return PairedTest(method, name, tested if change is None else change, p_value, better)

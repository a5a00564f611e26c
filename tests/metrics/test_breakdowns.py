"""Results by class and by threshold, and the interval of roc_auc, held against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as sk

from tests.metrics.harness import evaluate

RANDOM = np.random.default_rng(0)
RARE = (RANDOM.random(10_000) < 0.006) * 1
MARGINS = RANDOM.normal(size=len(RARE)) + 2 * RARE - 7
WEIGHTS = RANDOM.lognormal(size=len(RARE))


@pytest.mark.parametrize("weights", [None, WEIGHTS[:2000]])
def test_every_class_is_listed_with_the_worst_first(weights):
    y = np.arange(2000) % 49
    scores = np.random.default_rng(0).normal(size=(2000, 50)) + 3 * np.eye(50)[y]
    scores[:, [7, 31]] = -9
    rows = evaluate(scores, y, weights=weights).to_dict()["by_class"]
    order = [row.pop("class") for row in rows]
    *values, size = sk.precision_recall_fscore_support(
        y, scores.argmax(1), labels=order, sample_weight=weights, zero_division=0
    )
    assert np.array([list(row.values()) for row in rows]) == pytest.approx(np.c_[size, *values])
    assert (set(order[:2]), order[-1], len(order)) == ({7, 31}, 49, 50)
    assert sorted(values[2][:-1]) == list(values[2][:-1])


@pytest.mark.parametrize(
    ("scores", "options"),
    [
        (special.expit(MARGINS), {}),
        (special.expit(MARGINS), {"weights": WEIGHTS, "threshold": 0.01234}),
        (special.expit(MARGINS).round(3).astype(np.float32), {}),
        (special.expit(MARGINS + 16), {}),
        (special.expit(-MARGINS), {"positive": 0}),
        (MARGINS, {"scores": "logits"}),
    ],
)
def test_each_operating_point_is_what_its_threshold_gives(scores, options):
    labels, weights = RARE if options.get("positive", 1) else 1 - RARE, options.get("weights")
    points = evaluate(scores, labels, batch=9999, **options).operating_points
    p = special.expit(scores) if "scores" in options else 1 - scores if "positive" in options else scores
    for point in points:
        found = sk.precision_recall_fscore_support(
            RARE, p >= point["threshold"], average="binary", sample_weight=weights, zero_division=0
        )
        assert (point["precision"], point["recall"], point["f1"]) == pytest.approx(found[:3])
    assert [point["threshold"] for point in points if point["in_use"]] == [options.get("threshold", 0.5)]
    precision, recall, _ = sk.precision_recall_curve(RARE, p, sample_weight=weights)
    best = (2 * precision * recall / (precision + recall + 1e-99)).max()
    assert [point["f1"] for point in points if point["best_f1"]] == [pytest.approx(best, rel=0.05)]
    assert len({round(point["recall"], 1) for point in points}) >= 7


@pytest.mark.parametrize(("cut", "shown"), [(0.5, "0.5 (in use)"), (0.02, "the model's own (in use)")])
def test_a_label_output_may_have_a_threshold_of_its_own(cut, shown):
    p = special.expit(MARGINS + 3)
    report = evaluate({"label": (p > cut) * 1, "p": p}, RARE, batch=9999)
    (row,) = (row for row in report.tables()[-1].rows if "in use" in row[0])
    assert (row[0], row[3]) == (shown, f"{sk.recall_score(RARE, p > cut):.4f}")


@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_interval_of_roc_auc_is_a_bootstraps(is_weighted):
    random = np.random.default_rng(0)
    y, z = np.arange(1500) < 300, random.normal(size=1500)
    scores, weights = (z + y).round(1), np.exp(-z / 2 * is_weighted)
    bins = np.unique(scores, return_inverse=True)[1]

    def area(rows):
        positive, negative = (np.bincount(bins[rows], (weights * side)[rows]) for side in (y, ~y))
        return positive @ (negative.cumsum() - negative / 2) / positive.sum() / negative.sum()

    expected = stats.bootstrap([np.arange(1500)], area, n_resamples=4000, method="percentile", rng=random)
    report = evaluate(scores, y, ["roc_auc"], scores="logits", weights=weights if is_weighted else None)
    assert report.intervals["roc_auc"] == pytest.approx(list(expected.confidence_interval), abs=0.004)


def test_few_rows_in_perfect_order_prove_little():
    assert evaluate([0.1, 0.2, 0.8, 0.9], [0, 0, 1, 1]).intervals["roc_auc"][0] < 0.5
    assert "roc_auc" not in evaluate([0.1, 0.2, 0.9], [0, 0, 1]).intervals

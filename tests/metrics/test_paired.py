"""The paired tests, held against resampling with scikit-learn's metrics, and against their error rate."""

from functools import partial

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as sk

from rowcall.metrics import Comparison, Options
from tests.metrics.harness import named, specs_of


def compared(metric, a, b, y, weights=None, queries=None, classes=(None, None)):
    a, b, roles = named(a), named(b), {"weight": None if weights is None else "w"}
    options = Options(metrics=metric, query=None if queries is None else "q", **roles)
    comparison = Comparison(specs_of(a), specs_of(b), *classes, options, labelled=True)
    comparison.update(a, b, y, weights=weights, queries=queries)
    return comparison.report()


def two_models(random, rows, classes=2, lead=0.0):
    y = random.integers(0, classes, rows)
    shared = random.normal(size=(rows, classes)) + np.eye(classes)[y]
    a, b = shared + random.normal(size=(2, rows, classes)) / 2
    return special.softmax(a, 1), special.softmax(b + lead * np.eye(classes)[y], 1), y


def of_answers(score, **options):
    return lambda y, p, **weights: score(y, p.argmax(1), **options, **weights)


def of_scores(score):
    return lambda y, p, **weights: score(y, p[:, 1], **weights)


@pytest.mark.parametrize(
    ("metric", "classes", "reference"),
    [
        ("roc_auc", 2, of_scores(sk.roc_auc_score)),
        ("average_precision", 2, of_scores(sk.average_precision_score)),
        ("log_loss", 2, sk.log_loss),
        ("precision", 2, of_answers(sk.precision_score)),
        ("f1", 3, of_answers(sk.f1_score, average="macro")),
        ("f1_weighted", 3, of_answers(sk.f1_score, average="weighted")),
        ("recall_micro", 3, of_answers(sk.recall_score, average="micro")),
        ("balanced_accuracy", 3, of_answers(sk.balanced_accuracy_score)),
        ("mcc", 3, of_answers(sk.matthews_corrcoef)),
    ],
)
def test_the_standard_error_is_a_jackknifes(metric, classes, reference):
    random = np.random.default_rng(1)
    (a, b, y), weights = two_models(random, 120, classes, 0.4), random.uniform(1, 2, 120)

    def change(kept):
        score = partial(reference, y, sample_weight=weights * kept)
        return score(b) - score(a)

    error = np.std([change(kept) for kept in 1 - np.eye(120)]) * 119**0.5
    test = compared([metric, "accuracy"], a, b, y, weights).test
    assert (test.metric, test.change) == (metric, pytest.approx(change(1)))
    assert stats.norm.isf(test.p_value / 2) == pytest.approx(abs(test.change) / error, rel=0.1)
    assert test.better == ("b" if test.p_value < 0.05 else None)


def test_queries_are_paired():
    random = np.random.default_rng(0)
    y, weights = random.integers(0, 3, (30, 8)), random.random(30)
    a, b = y + random.normal(size=y.shape), y + 3 * random.normal(size=y.shape)
    changes = [
        sk.ndcg_score([t], [q], k=5) - sk.ndcg_score([t], [p], k=5) for t, p, q in zip(y, a, b, strict=True)
    ]
    test = compared(None, a.ravel(), b.ravel(), y.ravel(), queries=np.arange(240) // 8).test
    assert (test.metric, test.better) == ("ndcg@10", "a")
    test = compared("ndcg@5", a.ravel(), b.ravel(), y.ravel(), weights.repeat(8), np.arange(240) // 8).test
    assert test.p_value == pytest.approx(stats.ttest_1samp(changes * weights, 0).pvalue)


@pytest.mark.parametrize("metric", ["roc_auc", "average_precision", "f1", "accuracy", "ndcg@3"])
def test_equal_models_get_a_winner_about_one_time_in_20(metric):
    random, queries = np.random.default_rng(0), np.arange(400) // 5 if "@" in metric else None
    weights = (random.lognormal(0, 0.7, 80).repeat(5) for _ in range(300))
    tests = [compared(metric, *two_models(random, 400), each, queries).test for each in weights]
    assert 0.015 < np.mean([test.better is not None for test in tests]) < 0.08


def test_light_rows_do_not_decide_where_the_few_heavy_ones_happen_to_agree():
    y, weights = np.arange(300) % 2, np.where(np.arange(300) < 6, 49.0, 1)
    for metric in ("accuracy", "f1"):
        assert compared(metric, y, y ^ (np.arange(300) > 210), y, weights).test.better is None


@pytest.mark.parametrize("metric", ["roc_auc", "average_precision"])
def test_the_same_order_of_rows_is_no_difference_in_an_area(metric):
    a, _, y = two_models(np.random.default_rng(0), 2000)
    assert compared("accuracy", a[:, 1], a[:, 1] ** 4, y).test.better == "a"
    for b in (
        a[:, 1] ** 4,
        0.3 + a[:, 1] * 1e-7,
    ):  # the joint counts cannot keep the second one's scores apart
        assert compared(metric, a[:, 1], b, y).test.p_value == 1


@pytest.mark.parametrize(("metric", "sign"), [("mae", -1), ("rmse", -1), ("r2", 1), ("mape", -1)])
def test_smaller_errors_win(metric, sign):
    y, a, b = np.random.default_rng(0).normal(size=(3, 200))
    test = compared(metric, y + 9 + 2 * a, y + 9 + b, y + 9).test
    assert (test.metric, test.better, np.sign(test.change)) == (metric, "b", sign)


def test_without_a_sound_test_there_is_no_verdict():
    def profit(outputs, labels):
        return labels

    three, (a, b, y) = two_models(np.random.default_rng(0), 200, 3), two_models(np.random.default_rng(0), 15)
    for report, why in (
        (compared(["calibration_error", "accuracy"], *three), "no paired test of calibration_error"),
        (compared("roc_auc", *three), "no paired test of roc_auc"),
        (compared(profit, *three), "no paired test of profit"),
        (compared("roc_auc", a, b, y), "needs 10 rows"),
        (compared("roc_auc", a, b, y * 0), "undefined"),
        (compared("f1", a, b, y, classes=([0, 1], [1, 0])), "different positive classes"),
    ):
        assert (report.test, why in report.no_verdict, why in report.notes[0]) == (None, True, True)

"""Weighted, multi-label and calibration metrics, and intervals, held against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from rowcall.errors import InvalidInput
from rowcall.metrics import BadRow
from tests.metrics.harness import evaluate

RANDOM = np.random.default_rng(0)
Z = RANDOM.normal(size=(400, 4)) * 2
Y = (Z + RANDOM.gumbel(size=Z.shape) * 2).argmax(axis=1)
SEVERAL = Z + RANDOM.logistic(size=Z.shape) > 1
WEIGHTS = RANDOM.lognormal(0, 2, 400) * (RANDOM.random(400) > 0.1)
weighted_or_not = pytest.mark.parametrize("w", [None, WEIGHTS], ids=["plain", "weighted"])


def agrees(outputs, labels, expected, **options):
    report = evaluate(outputs, labels, list(expected), **options)
    assert report.metrics == pytest.approx(expected, rel=1e-9, abs=1e-12)


def averaged(y, said, w, averages):
    functions = {"precision": sk.precision_score, "recall": sk.recall_score, "f1": sk.f1_score}
    return {
        name + f"_{average}" * (average != "binary"): function(
            y, said, average=average, sample_weight=w, zero_division=0
        )
        for name, function in functions.items()
        for average in averages
    }


@weighted_or_not
@pytest.mark.parametrize("binary", [False, True])
def test_classes(w, binary):
    p = special.expit(Z[:, 0]).round(2) if binary else special.softmax(Z, axis=1)
    y, said = (SEVERAL[:, 0].astype(int), p >= 0.5) if binary else (Y, p.argmax(axis=1))
    hot = y if binary else np.eye(4)[y]
    expected = averaged(y, said, w, ["binary"] if binary else ["macro", "micro", "weighted"]) | {
        "accuracy": sk.accuracy_score(y, said, sample_weight=w),
        "balanced_accuracy": sk.balanced_accuracy_score(y, said, sample_weight=w),
        "mcc": sk.matthews_corrcoef(y, said, sample_weight=w),
        "brier": sk.brier_score_loss(y, p, sample_weight=w),
        "log_loss": sk.log_loss(y, p, sample_weight=w),
        "roc_auc": sk.roc_auc_score(hot, p, sample_weight=w),
        "average_precision": sk.average_precision_score(hot, p, sample_weight=w),
    }
    if not binary:
        expected["top2"] = sk.top_k_accuracy_score(y, p, k=2, sample_weight=w)
    options = {"weights": w, "threshold": 0.5 if binary else None}
    agrees(p, y, expected, **options)
    matrix = evaluate(p, y, ["confusion"], **options)["confusion"]
    np.testing.assert_allclose(matrix, sk.confusion_matrix(y, said, sample_weight=w), rtol=1e-12)


@weighted_or_not
@pytest.mark.parametrize("offset", [0, 1e7])
def test_values(w, offset):
    y, said = Z[:, :2] + offset, Z[:, :2] + Z[:, 2:] / 3 + offset
    functions = {"mae": sk.mean_absolute_error, "rmse": sk.root_mean_squared_error, "r2": sk.r2_score}
    functions["mape"] = sk.mean_absolute_percentage_error
    agrees(said, y, {name: f(y, said, sample_weight=w) for name, f in functions.items()}, weights=w)


@weighted_or_not
@pytest.mark.parametrize(("squash", "cut"), [(np.positive, None), (special.expit, None), (np.positive, 0.8)])
def test_several_labels_a_row(w, squash, cut):
    p, y = special.expit(Z), SEVERAL
    said = p >= (cut or 0.5)
    each = {"log_loss": sk.log_loss, "brier": sk.brier_score_loss}
    expected = averaged(y, said, w, ["macro", "micro", "weighted", "samples"]) | {
        "accuracy": sk.accuracy_score(y, said, sample_weight=w),
        "hamming_loss": sk.hamming_loss(y, said, sample_weight=w),
        "roc_auc": sk.roc_auc_score(y, p, sample_weight=w),
        "average_precision": sk.average_precision_score(y, p, sample_weight=w),
        **{
            name: np.mean([f(y[:, n], p[:, n], sample_weight=w) for n in range(4)])
            for name, f in each.items()
        },
    }
    agrees(squash(Z), y, expected, weights=w, threshold=cut)


def test_several_labels_are_never_taken_for_one():
    for options in ({}, {"metrics": ["f1_micro"]}):
        with pytest.raises(InvalidInput, match="task='multilabel'"):
            evaluate(special.expit(Z), SEVERAL, **options)
    with pytest.raises(BadRow, match="a 0 or 1 for each label, got 0, 2"):
        evaluate(Z[:1, :2], [[0, 2]], task="multilabel")
    outputs = {"label": (Z > 1).astype(int), "probabilities": special.expit(Z)}
    agrees(outputs, SEVERAL, {"f1_micro": sk.f1_score(SEVERAL, Z > 1, average="micro")})


@pytest.mark.parametrize("binary", [False, True])
def test_calibration_error_and_whole_weights_as_repeated_rows(binary):
    p, y = (special.expit(Z[:, 0]), SEVERAL[:, 0]) if binary else (special.softmax(Z, axis=1), Y)
    times = np.arange(400) % 3
    hit, sure = (np.repeat(a, times) for a in ((y, p) if binary else (p.argmax(1) == y, p.max(1))))
    seen, promised = calibration_curve(hit, sure, n_bins=10)
    rows = np.histogram(sure, np.linspace(0, 1, 11))[0]
    expected = np.average(abs(seen - promised), weights=rows[rows > 0])
    agrees(p, y, {"calibration_error": expected}, weights=times)


@weighted_or_not
def test_each_row_of_the_threshold_table_is_what_that_threshold_gives(w):
    y, p = SEVERAL[:, 0], special.expit(Z[:, 0]).round(1).astype(np.float32)
    table = evaluate(p, y, ["thresholds"], weights=w)["thresholds"]
    assert len(table) == 19
    for row in table[1::4]:
        said = p >= np.float32(cut := row.pop("threshold"))
        assert row.pop("predicted") == pytest.approx(np.average(said, weights=w))
        accuracy = sk.accuracy_score(y, said, sample_weight=w)
        assert row == pytest.approx(averaged(y, said, w, ["binary"]) | {"accuracy": accuracy})
        agrees(p, y, row, weights=w, threshold=cut)


def test_intervals():
    def wilson(hits):
        return np.array(stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson"))

    y, said = SEVERAL[:, 0], Z[:, 0] > 0
    intervals = evaluate(Z[:, 0], y).intervals
    assert intervals["precision"] == pytest.approx(wilson(y[said]))
    assert intervals["recall"] == pytest.approx(wilson(said[y]))
    jaccard = wilson((y & said)[y | said])
    assert intervals["f1"] == pytest.approx(2 * jaccard / (1 + jaccard))
    for rows in (8, 400):
        errors = abs(Z[:rows, 0] - Z[:rows, 1])
        expected = tuple(stats.ttest_1samp(errors, 0).confidence_interval())
        for w in (None, np.full(rows, 0.1), np.full(rows, 1000)):
            assert evaluate(Z[:rows, 0], Z[:rows, 1], weights=w).intervals["mae"] == pytest.approx(expected)


@pytest.mark.parametrize(("positives", "weights"), [(60, (1, 30)), (1000, (8, 1))])
def test_intervals_follow_weights_that_differ_by_class(positives, weights):
    random, y = np.random.default_rng(0), np.arange(2000) < positives
    said, w = random.random(2000) < np.where(y, 0.7, 0.05), np.array(weights, float)[y * 1]
    names = ["recall", "precision", "accuracy"]
    found = evaluate(said * 0.9, y, names, weights=w).intervals
    found |= evaluate(said * 1.0, y * 1.0, ["mae"], weights=w).intervals
    assert found["recall"] == pytest.approx(evaluate(said * 0.9, y, names).intervals["recall"])
    for name, hits, base in (("precision", y, said), ("accuracy", y == said, 1), ("mae", y != said, 1)):
        resampled = random.poisson(1, (500, 2000)) * w * base
        width = np.ptp(np.quantile(resampled @ hits / resampled.sum(axis=1), [0.025, 0.975]))
        assert 0.92 * width < np.ptp(found[name]) < 3 * width


def test_one_value_is_not_judged_against_several_labels():
    with pytest.raises(InvalidInput, match="but the label has 2"):
        evaluate(Z[:, 0], Z[:, :2])


def test_what_has_no_value():
    assert "labels are 0" in evaluate([1.5, 2], [0, 2.5], ["mape"]).undefined["mape"]
    assert evaluate([1.5, 2], [0, 2.5], ["mape"], weights=[0, 1])["mape"] == 0.2
    assert "all of one" in evaluate([0.2, 0.7], [1, 1], ["mcc"]).undefined["mcc"]
    report = evaluate([0.2, 0.7], [0, 1], weights=[0, 2], groups=["a", "b"], page=True)
    assert set(report.groups["a"].undefined.values()) == {"every weight is 0"}
    with pytest.raises(InvalidInput, match="every weight is 0"):
        evaluate([0.2, 0.7], [0, 1], weights=[0, 0])


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_a_bad_weight_makes_a_bad_row(weight):
    with pytest.raises(BadRow, match="column 'w': expected a weight from 0 up") as caught:
        evaluate([0.2, 0.7], [0, 1], weights=[1, weight])
    assert caught.value.position == 1


@pytest.mark.parametrize("beside", [[], ["recall"]])
@pytest.mark.parametrize("names", [np.array([3, 7]), np.array(["no", "yes"], object)])
def test_a_metric_of_your_own_sees_the_class_that_the_threshold_picks(names, beside):
    def wrong(outputs, labels):
        return outputs["label"] != labels

    p, truth = special.softmax(Z[:, :2], axis=1), SEVERAL[:, 1].astype(int)
    outputs = {"label": names[p.argmax(axis=1)], "p": p}
    report = evaluate(outputs, names[truth], [wrong, *beside], model_classes=list(names), threshold=0.1)
    assert report["wrong"] == pytest.approx(np.mean((p[:, 1] >= 0.1) != truth))


def test_a_metric_of_your_own_sees_the_labels_that_the_threshold_picks():
    def wrong(outputs, labels):
        return (outputs["label"] != labels).mean(axis=1)

    outputs = {"label": (Z > 0).astype(int), "p": special.expit(Z)}
    report = evaluate(outputs, SEVERAL, [wrong, "hamming_loss"], task="multilabel", threshold=0.2)
    assert report["wrong"] == pytest.approx(sk.hamming_loss(SEVERAL, outputs["p"] >= 0.2))

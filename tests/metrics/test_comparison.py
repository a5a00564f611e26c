import json

import numpy as np
import pytest
from scipy import special, stats

from rowcall.errors import InvalidInput
from rowcall.metrics import Comparison, Options
from rowcall.metrics.report.significance import mcnemar
from tests.metrics.harness import evaluate, named, specs_of, text

P = np.array([[0.7, 0.2, 0.1], [0.1, 0.8, 0.1], [0.2, 0.2, 0.6]])


def compare(a, b, labels=None, classes=(None, None), options=None, skip_bad=False, roles=(), **settings):
    a, b = named(a), named(b)
    comparison = Comparison(
        specs_of(a), specs_of(b), *classes, options, labelled=labels is not None, **settings
    )
    comparison.update(a, b, labels, source="data", skip_bad=skip_bad, **dict(roles))
    report = comparison.report(rows_per_second=(1000.4, 2000))
    json.dumps(report.to_dict(), allow_nan=False)
    assert all(len(row) == len(table.header) for table in report.tables() for row in table.rows)
    return report


def test_classifiers_with_labels():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 4, 2000)
    a = rng.normal(size=(2000, 4)) + np.eye(4)[y]
    b = a + rng.normal(size=a.shape) * 0.3 + np.eye(4)[y] * 0.2
    report = compare(a, b, y)
    gaps = np.abs(a - b).max(axis=1)
    assert report.agreement == np.mean(a.argmax(1) == b.argmax(1))
    assert report.max_difference == gaps.max()
    assert [row.row for row in report.furthest] == np.argsort(-gaps)[:20].tolist()
    assert (report.a.metrics, report.b.metrics) == (evaluate(a, y).metrics, evaluate(b, y).metrics)
    right_a, right_b = a.argmax(1) == y, b.argmax(1) == y
    expected = stats.binomtest(int((right_a & ~right_b).sum()), int((right_a != right_b).sum())).pvalue
    assert report.test.p_value == pytest.approx(expected, rel=1e-9, abs=0)
    assert report.test.change == pytest.approx(right_b.mean() - right_a.mean())
    assert (report.test.better, compare(b, a, y).test.better, compare(a, a, y).test.better) == (
        "b",
        "a",
        None,
    )
    assert report.tables()[1].rows[-1] == ["rows a second", "1,000", "2,000", ""]
    assert (report.fixed, report.broke) == ((right_b & ~right_a).sum(), (right_a & ~right_b).sum())


def test_changed_classes_are_listed_before_larger_differences():
    a, b, y = np.array([0.45, 0.6, 0.52, 0.1]), np.array([0.55, 0.99, 0.49, 0.1]), np.array([1, 1, 1, 0])
    report = compare(a, b, y)
    changed, others = report.tables()[-2:]
    assert changed.rows == [
        ["data, row 0", "1", "0 (0.4500)", "1 (0.5500)", "fixed"],
        ["data, row 2", "1", "1 (0.5200)", "0 (0.4900)", "broke"],
    ]
    assert others.rows == [["data, row 1", "1", "1 (0.6000)", "1 (0.9900)", "0.3900"]]
    first = {"source": "data", "row": 0, "a": 0, "b": 1, "label": 1, "a_score": 0.45, "b_score": 0.55}
    assert report.to_dict()["changed"][0] == first | {"outcome": "fixed"}


def test_each_group_has_its_change_its_winner_and_what_it_fails():
    groups, y = np.repeat(["better", "chance", "worse"], 20), np.arange(60) % 2
    wrong_a, wrong_b = np.arange(60) < 26, np.arange(60) >= 50
    options = Options(require="each:change.accuracy>=0")
    report = compare(y ^ wrong_a, y ^ wrong_b, y, options=options, roles={"groups": groups})
    frame = report.to_frame()
    assert frame["change.accuracy"].tolist() == pytest.approx([16 / 60, 1, 0.3, -0.5])
    assert frame["better"].fillna("").tolist() == ["b", "b", "", "a"]
    assert frame.loc["chance", "p_value"] == pytest.approx(
        2 / 2**6
    )  # under 5%, but not under a third of that
    assert report.tables()[2].header[-2:] == ["agreement, 95% interval", "NOT MET"]
    assert [(row[2], row[-1]) for row in report.tables()[2].rows] == [
        ("B is better", ""),
        ("no clear difference", ""),
        ("A is better", "each:change.accuracy>=0"),
    ]


@pytest.mark.parametrize(
    ("a", "b"), [(0, 1), (0, 5), (3, 3), (3, 5), (40, 9), (0, 900), (5_000_000, 5_004_000)]
)
def test_mcnemar(a, b):
    assert mcnemar(a, b) == pytest.approx(stats.binomtest(a, a + b).pvalue, rel=1e-6, abs=0)


@pytest.mark.parametrize(("rows", "noise"), [(2, 1), (5, 3), (500, 1), (500, 2), (50_000, 1)])
def test_regressors_with_labels(rows, noise):
    y, a, b = np.random.default_rng(rows).normal(size=(3, rows))
    test = compare(y + a, y + b * noise, y).test
    assert test.p_value == pytest.approx(stats.ttest_rel(a**2, (b * noise) ** 2).pvalue, rel=1e-8, abs=0)
    assert test.change == pytest.approx(np.mean((b * noise) ** 2 - a**2))
    assert test.better == ("a" if noise == 2 else None)


def test_classes_are_matched_by_name():
    report = compare({"p": P}, {"q": P[:, ::-1]}, classes=(["a", "b", "c"], ["c", "b", "a"]))
    assert (report.agreement, report.max_difference, report.furthest) == (1, 0, [])


def test_a_model_without_classes_takes_the_others():
    report = compare({"label": text(*"abc"), "p": P}, np.log(P), classes=(["a", "b", "c"], None))
    assert report.agreement == 1
    assert any("logits and the other probabilities" in note for note in report.notes)


def test_a_lone_score_against_two_columns():
    p = special.expit(np.array([-1.0, 2, 3]))
    for pair in ((p, np.stack([1 - p, p], axis=1)), (np.stack([1 - p, p], axis=1), p)):
        report = compare(*pair, options=Options(task="classification"))
        assert (report.agreement, report.agreement_on, report.max_difference) == (1, "class", 0)


def test_labels_only():
    report = compare(text("1", "2", "x"), np.array([1, 2, 3]))
    assert (report.disagreements, report.max_difference) == (1, None)
    assert report.tables()[-1].rows == [["data, row 2", "x", "3"]]


def test_values_agree_within_the_tolerance():
    a = np.array([0, 0, 1e6, 1e6, np.nan, np.inf])
    b = np.array([5e-5, 5e-4, 1e6 + 50, 1e6 + 500, np.nan, np.inf])
    assert (compare(a, b).disagreements, compare(a, b).max_difference) == (2, 500)
    assert compare(a, b, tolerance=1e-3).agreement == 1


def test_without_labels_rows_are_scores_only_if_something_says_so():
    assert compare(P, P * 1000).agreement == 0
    assert compare(P, P * 1000, options=Options(task="classification")).agreement == 1
    assert compare(P, P * 1000, classes=(None, "abc")).agreement == 1
    count, price = np.arange(3), P[:, 0]
    assert compare({"n": count, "price": price}, {"n": count, "price": price * 7}).agreement == 0


@pytest.mark.parametrize("other", [{"a": P, "c": -P}, {"a": P}])
def test_an_output_without_a_partner_is_not_dropped(other):
    with pytest.raises(InvalidInput, match=r"output= and output_b=.*outputs="):
        compare({"a": P, "b": P}, other)


def test_a_new_nan_is_the_largest_difference():
    report = compare([1.0, 2, np.inf], [1.0, np.nan, 0])
    assert (report.disagreements, report.max_difference, report.furthest[0].row) == (2, np.inf, 1)


def test_several_outputs_are_all_compared():
    ids = np.array([2**60, -5, 7])
    a = {"boxes": np.zeros((3, 2, 4)), "scores": P, "id": ids}
    report = compare(a, {**a, "scores": P + np.array([[0], [0.25], [0]]), "id": ids + np.array([1, 0, 0])})
    assert [(row.row, round(row.size, 9)) for row in report.furthest] == [(0, 1), (1, 0.25)]
    assert report.disagreements == 2


def test_choosing_a_pair_of_outputs():
    a, b = {"x": P, "y": -P}, {"u": -P, "v": P}
    with pytest.raises(InvalidInput, match="output_b="):
        compare(a, b)
    assert compare(a, b, options=Options(output="x"), output_b="v").agreement == 1


def test_a_row_that_is_bad_for_one_model_counts_for_neither():
    report = compare(P, np.vstack([P[:2], [np.nan] * 3]), np.array([9, 1, 2]), skip_bad=True)
    assert (report.rows, report.a.rows, report.b.rows, report.skipped) == (1, 1, 1, 2)


def test_wrong_calls():
    with pytest.raises(InvalidInput, match="label="):
        compare(P, P, options=Options(metrics=["accuracy"]))
    with pytest.raises(InvalidInput, match="no rows"):
        compare(P[:0], P[:0])
    with pytest.raises(InvalidInput, match="got 3 and 2 values"):
        compare(P, P[:, :2], options=Options(task="regression"))


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_the_paired_test_follows_the_weights(task):
    """A is right on many light rows, and B on a few heavy ones."""
    y, weights = np.arange(210) % 2, np.repeat([1.0, 100.0, 0.0], [160, 40, 10])
    a, b = named(y ^ (weights > 1)), named(y ^ (weights <= 1))
    comparison = Comparison(specs_of(a), specs_of(b), options=Options(task=task, weight="w"), labelled=True)
    comparison.update(a, b, y, weights=weights)
    report, gains = comparison.report(), np.where(weights > 1, weights, -weights)[:200]
    metric = report.test.metric
    assert (report.test.better, metric) == ("b", "mse" if task == "regression" else "accuracy")
    assert report.test.p_value == pytest.approx(stats.ttest_1samp(gains, 0).pvalue, rel=1e-9)
    sign = -1 if task == "regression" else 1
    assert report.test.change == pytest.approx(sign * gains.sum() / weights.sum())

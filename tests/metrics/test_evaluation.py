import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import f1_score

from rowcall.errors import InvalidInput, ModelError
from rowcall.metrics import BadRow, Evaluation, Options, evaluation
from rowcall.metrics.accumulators import groups
from rowcall.tensors import TensorSpec
from tests.metrics.harness import evaluate, specs_of, text

P = np.array([[0.7, 0.2, 0.1], [0.1, 0.8, 0.1], [0.2, 0.2, 0.6], [0.5, 0.4, 0.1]])
Y = np.array([0, 1, 2, 1])
SIGMOID = np.array([0.1, 0.8, 0.6, 0.3])
BINARY = ["accuracy", "precision", "recall", "f1", "roc_auc", "log_loss"]
REGRESSION = ["mae", "rmse", "r2"]


@pytest.mark.parametrize(
    ("outputs", "labels", "options", "expected"),
    [
        (P, Y, {}, ["accuracy", "f1_macro", "log_loss"]),
        (P[:, :, None, None], Y[:, None], {}, ["accuracy", "f1_macro", "log_loss"]),
        (P, np.eye(3)[Y], {}, ["accuracy", "f1_macro", "log_loss"]),
        (np.eye(6)[Y], Y, {}, ["accuracy", "top5", "f1_macro", "log_loss"]),
        (SIGMOID, Y % 2, {}, BINARY),
        (SIGMOID, text("True", "false", "1.0", " 0"), {}, BINARY),
        (SIGMOID, text("no", "yes", "no", "no"), {"classes": "no, yes"}, BINARY),
        (SIGMOID, Y % 2, {"task": "regression"}, REGRESSION),
        (SIGMOID * 3, Y, {}, REGRESSION),
        (SIGMOID, text("1.5", "2", "-1e3", "0"), {}, REGRESSION),
        (P, P[::-1], {}, REGRESSION),
        (np.ones((4, 3, 3)), np.arange(36).reshape(4, 9), {}, REGRESSION),
        (Y, Y, {}, ["accuracy", "f1_macro"]),
        ({"label": Y.astype(str).astype(object), "p": P}, Y, {}, ["accuracy", "f1_macro"]),
    ],
)
def test_defaults_suit_the_task(outputs, labels, options, expected):
    assert list(evaluate(outputs, labels, batch=1, **options).metrics) == expected


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (Y.astype(np.float32), None),
        (Y.astype(np.uint8), None),
        (text("0", " 1", "2.0", b"1"), None),
        (Y, ["0", "1", "2"]),
        (Y + 1.0, np.array([1, 2, 3])),
        (np.array(["a", "b", "c", "b"]), [b"a", b"b", b"c"]),
        (text("1.1", "1.10", "01.1", "1.10"), ["1.1", "1.10", "01.1"]),
        (Y + 2**53, [str(2**53 + n) for n in range(3)]),
    ],
)
def test_labels_match_classes_across_types(labels, classes):
    assert evaluate(P, labels, model_classes=classes)["accuracy"] == 0.75


@pytest.mark.parametrize(
    ("labels", "classes", "position", "words"),
    [
        (Y + 1, None, 2, "got 3; if the labels count from 1, pass classes='1..3'"),
        (Y, ["a", "b", "c"], 0, "pass classes='0..2'"),
        (text("0", "cat", "1", "1"), None, 1, "got 'cat'; classes="),
        ([0, 1, 1, -1], None, 3, "got -1"),
        ([0, 1.5, 1, 1], None, 1, "got 1.5"),
        ([0, 1, np.nan, 1], None, 2, "got no label"),
        (text(0, 1, 1, None), None, 3, "got no label"),
        (np.ma.array(Y, mask=[0, 1, 0, 0]), None, 1, "got no label"),
        ([[1, 0, 0], [1, 1, 0], [0, 0, 0], [0, 0, 1]], range(3), 1, "one-hot"),
    ],
)
def test_a_bad_label_is_reported_with_its_position(labels, classes, position, words):
    with pytest.raises(BadRow, match=words) as caught:
        evaluate(P, labels, model_classes=classes)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.position, error.in_label, str(error)) == (position, True, str(caught.value))


@pytest.mark.parametrize("model_classes", [None, [0, 1, 2]])
def test_the_suggested_option_fixes_labels_that_count_from_one(model_classes):
    report = evaluate({"label": P.argmax(1), "p": P}, Y + 1, model_classes=model_classes, classes="1..3")
    assert report.metrics == evaluate(P, Y).metrics


def test_a_bad_row_counts_nothing_or_is_skipped():
    scores, labels = np.vstack([[np.nan, 0, 0], [9, 9, 9], P]), np.array([0, 7, *Y])
    run = Evaluation(specs_of({"y": P}), page=True)
    with pytest.raises(BadRow, match="output 'y': expected finite scores, got nan") as caught:
        run.update({"y": scores}, labels)
    assert (caught.value.position, caught.value.in_label) == (0, False)
    run.update({"y": scores}, labels, groups=text(*"xxaabb"), source="f.csv", positions=100, skip_bad=True)
    run.update({"y": scores[:2]}, labels[:2], skip_bad=True)
    report = run.report()
    assert (report.rows, report.skipped, report.metrics) == (4, 4, evaluate(P, Y).metrics)
    assert {name: part["accuracy"] for name, part in report.groups.items()} == {"a": 1, "b": 0.5}
    assert re.search(r"In (.*?)</p>.*?<h3>(.*?)<", report.html(), re.DOTALL).groups() == ("f.csv", "row 105")


def test_one_row_anywhere_can_show_that_the_scores_are_logits():
    scores, labels = np.vstack([P[:2], P[2:] / 2, [3, -1, 0]]), [*Y, 0]
    report = evaluate(scores, labels, batch=2)
    assert report.metrics == evaluate(scores, labels, scores="logits").metrics
    assert "read as logits, as 3 of 5 rows do not" in report.notes[0]
    assert evaluate(P, Y).scores == "probabilities"
    assert evaluate(P.astype(np.float16), Y).scores == "probabilities"
    assert evaluate(P, Y, scores="logits")["log_loss"] > evaluate(P, Y)["log_loss"]


@pytest.mark.parametrize("label", range(3))
def test_a_model_that_knows_nothing_gets_nothing_from_ties(label):
    report = evaluate(np.zeros((4, 3)), [label] * 4, ["accuracy", "top2", "hit_ratio@2", "top3", "f1_micro"])
    assert list(report.metrics.values()) == [0, 0, 0, 1, 0]


def test_tied_scores_rank_by_chance():
    report = evaluate(np.full(4, 0.5), [1, 1, 1, 0], ["accuracy", "roc_auc", "average_precision"])
    assert list(report.metrics.values()) == [0, 0.5, 0.75]


def test_a_threshold_overrides_the_label_output_and_is_reached_by_an_equal_score():
    outputs = {"label": np.array([1, 1]), "p": np.array([[0.3, 0.7], [0.4, 0.6]], np.float32)}
    assert evaluate(outputs, [1, 0], threshold=0.7)["accuracy"] == 1
    assert evaluate(outputs, [1, 0])["accuracy"] == 0.5


def test_very_confident_logits_keep_their_order():
    assert evaluate(np.array([[0.0, 50], [0, 60], [0, 900]]), [0, 1, 1])["roc_auc"] == 1


def test_what_cannot_be_computed_says_why_and_spares_the_rest():
    report = evaluate(SIGMOID, [1, 1, 1, 1])
    assert (report["accuracy"], report.metrics["roc_auc"]) == (0.5, None)
    with pytest.raises(InvalidInput, match="roc_auc is undefined: it needs rows of 1 and of another class"):
        report["roc_auc"]
    assert "labels that vary" in evaluate(SIGMOID, [0.1] * 4).undefined["r2"]
    assert "leaves out 1 of the classes" in evaluate(P, Y % 2, ["roc_auc"]).notes[-1]


def test_a_group_is_judged_with_the_classes_of_the_whole_run():
    said, labels = text(*"abbc"), text(*"aabc")
    report = evaluate(said, labels, ["recall", "confusion"], groups=np.array([1.0, 1, 1, np.nan]))
    assert report.groups[1]["recall"] == 0.75
    assert report.groups[None]["confusion"] == [[0, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert evaluate(said[:3], labels[:3], ["recall"], positive="a")["recall"] == 0.5


@pytest.mark.parametrize(
    ("outputs", "labels", "options", "words"),
    [
        (P[:0], Y[:0], {}, "no rows"),
        ({"a": P, "b": P}, Y, {}, "output='NAME'"),
        (P, Y, {"output": "z"}, "output=: expected one of 'y', got 'z'"),
        (P, Y, {"metrics": ["acuracy"]}, "one of accuracy.*got 'acuracy'"),
        (P, Y, {"metrics": ["top0"]}, "from 1 up"),
        (P, Y, {"metrics": ["mae"]}, "3 values a row, but the label has 1"),
        (P, Y, {"metrics": [3]}, "expected a metric's name"),
        (P, Y, {"metrics": [f1_score]}, "scikit-learn's f1_score .* name, such as 'f1'"),
        (P, Y, {"classes": "a,b"}, "scores 3 classes, but 2 are named"),
        (P, Y, {"classes": "a,b,a"}, "each class once"),
        (P, Y, {"positive": 5}, "positive=: expected one of 0, 1, 2, got 5"),
        (Y, Y, {"positive": 5}, "positive=: expected one of 0, 1, 2, got 5"),
        (P, Y, {"threshold": 0.5}, "two classes"),
        (SIGMOID, Y, {"threshold": 2}, "from 0 to 1"),
        (P, Y, {"scores": "odds"}, "scores=: expected one of"),
        (P * 2, Y, {"scores": "probabilities"}, "expected probabilities from 0 to 1"),
        (P, np.eye(4), {}, "3 for one-hot"),
        (Y, Y, {"metrics": ["log_loss"]}, "needs scores"),
        ({"l": text(*"abca"), "p": P}, text(*"abca"), {"metrics": ["log_loss"]}, "classes="),
        ({"l": Y + 5, "p": P}, Y, {}, "output 'l': expected one of 0, 1, 2, got 5"),
        (SIGMOID, text(*"abab"), {}, "classes='NEGATIVE,POSITIVE'"),
        (SIGMOID, [1, 2, np.inf, 3], {}, "finite number"),
        (np.ones((4, 3, 3)), Y, {"metrics": ["accuracy"]}, "one score for each class"),
    ],
)
def test_wrong_calls_name_the_fix(outputs, labels, options, words):
    with pytest.raises(InvalidInput, match=words):
        evaluate(outputs, labels, **options)


def test_a_wrong_option_fails_before_any_row():
    with pytest.raises(InvalidInput, match="needs scores"):
        Evaluation(specs_of({"y": Y}), None, Options(metrics=["top5"]))


def test_choosing_an_output():
    outputs = {"embedding": np.ones((4, 8)), "p": P}
    assert evaluate(outputs, Y, output="p")["accuracy"] == 0.75
    assert evaluate(outputs, Y, model_classes=range(3))["accuracy"] == 0.75


def test_a_classifier_that_answers_in_floats():
    classes = np.array([0.0, 1.0, 2.0])
    assert evaluate({"label": Y * 1.0, "p": P}, Y, model_classes=classes)["accuracy"] == 1
    assert evaluate(Y * 1.0, Y, model_classes=classes)["accuracy"] == 1
    assert evaluate(SIGMOID, [0, 1, 1, 1], model_classes=classes[:2])["accuracy"] == 0.75


def test_a_free_shape_is_learnt_from_the_rows_and_then_held():
    run = Evaluation([TensorSpec("y", np.float64, None)])
    run.update({"y": P}, Y)
    assert run.report()["accuracy"] == 0.75
    with pytest.raises(ModelError, match="expected 3 values a row, got 2"):
        run.update({"y": P[:, :2]}, Y)


def test_groups_are_bounded(monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_GROUPS", 3)
    monkeypatch.setattr(groups, "MOST_GROUPS", 3)
    with pytest.raises(InvalidInput, match="by=: expected a column of at most 3"):
        evaluate(P, Y, groups=np.arange(4))


class Largest:
    def __init__(self):
        self.value = 0

    def update(self, outputs, labels):
        self.value = max(self.value, (outputs["y"].max(axis=(1, 2)) * labels).max())

    def merge(self, other):
        self.value = max(self.value, other.value)

    def result(self):
        return self.value


class Returning(Largest):
    name = "returning"

    def merge(self, other):
        return max(self, other, key=Largest.result)


def first_value(outputs, labels):
    return outputs["y"][:, 0, 0] - labels


def test_a_users_metrics_take_any_outputs():
    outputs, mine = {"y": np.arange(16.0).reshape(4, 2, 2), "other": P}, Largest()
    report = evaluate(outputs, Y, [mine, Returning(), first_value], batch=3, groups=np.array([0, 0, 1, 1]))
    assert report.metrics == {"Largest": 22, "returning": 22, "first_value": 5}
    assert report.groups[0].metrics == {"Largest": 7, "returning": 7, "first_value": 1.5}
    assert mine.value == 0
    assert "first_value" in evaluate(outputs, Y, first_value, page=True).html()


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        ([lambda outputs, labels: 0.5], "one loss for each of 4 rows"),
        ([first_value], "'first_value' raised IndexError"),
        ([Largest], "an instance"),
        ([Largest(), Largest()], "two metrics are called 'Largest'"),
    ],
)
def test_a_faulty_metric_is_named(metrics, words):
    with pytest.raises(InvalidInput, match=words):
        evaluate(P, Y, metrics)


def test_importing_needs_only_numpy():
    code = "import sys, rowcall.metrics; print({'jinja2', 'scipy', 'sklearn', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

import pickle

import numpy as np
import pytest

from rowcall.errors import InvalidInput
from rowcall.metrics import Evaluation
from tests.metrics.harness import evaluate, specs_of, text

SIGMOID = np.array([0.1, 0.8, 0.6, 0.3])
SAID = np.array([0, 1, 1, 0])
REGRESSION = {"task": "regression"}


@pytest.mark.parametrize(
    ("outputs", "labels", "given", "words", "fix", "metric", "value"),
    [
        (SIGMOID, SAID + 1, {}, "classes=.*task=", {"classes": "1,2"}, "accuracy", 1),
        (SIGMOID - 0.5, SAID * 2 - 1, {}, "classes=.*task=", {"classes": "-1,1"}, "accuracy", 1),
        (SIGMOID, [0, 1, 1, -1], {}, "stray labels", REGRESSION, "mae", 0.5),
        (SAID + 1.0, SAID + 1, {"classes": "1,2"}, "whole numbers", {"scores": "logits"}, "roc_auc", 1),
        (SAID * 100, SAID * 100.4, {}, "task='regression'", REGRESSION, "mae", 0.2),
        (SAID, SAID + 1, {}, "holds 0, 1, but the labels are 1, 2", {"classes": "1,2"}, "accuracy", 1),
        (SAID, SAID * 2 - 1, {}, "classes=", {"task": "classification"}, "accuracy", 0.5),
        (np.arange(4), np.arange(4) + 1, {}, "classes=", {"classes": "1..4"}, "accuracy", 1),
        (SAID, text(*"fmmf"), {}, "classes=", {"classes": "f,m"}, "accuracy", 1),
    ],
)
def test_a_doubtful_task_names_the_option_that_settles_it(outputs, labels, given, words, fix, metric, value):
    with pytest.raises(InvalidInput, match=words):
        evaluate(outputs, labels, batch=1, **given)
    assert evaluate(outputs, labels, **given, **fix)[metric] == pytest.approx(value)


def test_a_doubt_of_one_shard_is_settled_by_another():
    shards = [Evaluation(specs_of({"y": SAID})) for _ in range(2)]
    shards[0].update({"y": SAID[:1]}, SAID[1:2])
    shards[1].update({"y": SAID}, SAID)
    with pytest.raises(InvalidInput, match="classes="):
        shards[0].report()
    assert shards[0].merge(pickle.loads(pickle.dumps(shards[1]))).report()["accuracy"] == 0.8


@pytest.mark.parametrize("threshold", [None, 0.5])
def test_scores_that_contradict_the_label_output(threshold):
    def notes(scores):
        return " ".join(evaluate({"label": SAID, "p": scores}, SAID, batch=3, threshold=threshold).notes)

    with pytest.raises(InvalidInput, match=r"contradict the model's own 'label' in 4 of 4.*output='label'"):
        notes(np.eye(2)[1 - SAID])
    assert evaluate({"label": SAID, "p": np.eye(2)[1 - SAID]}, SAID, output="label")["accuracy"] == 1
    assert "contradict" not in notes(np.eye(2)[[1, 1, 1, 0]]) + notes(np.full((4, 2), 0.5))


def test_the_models_own_classes_in_another_order():
    with pytest.raises(InvalidInput, match=r"another order.*positive="):
        evaluate(SIGMOID, text(*"fmmf"), model_classes=["f", "m"], classes="m,f")
    assert evaluate(SIGMOID, text(*"fmmf"), model_classes=["f", "m"], classes="f,m")["accuracy"] == 1


def test_scores_that_may_be_probabilities_are_not_taken_for_logits():
    labels, own = np.array([0, 1, 2, 0]), np.array([0.9, 0.8, 0.7, 0.6])
    against_the_rest = np.where(np.eye(3)[labels], own[:, None], 0.3)
    one_off = np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8], [-1, -1, -1]])
    for scores, problem in [(against_the_rest, "do not sum to 1"), (one_off, "except in 1 of 4")]:
        with pytest.raises(InvalidInput, match=f"{problem}.*scores='probabilities'"):
            evaluate(scores, labels, batch=1)
    with pytest.raises(InvalidInput, match="except in 1 of 21"):
        evaluate(np.r_[np.linspace(0.1, 0.9, 20), -1], np.arange(21) % 2)
    assert evaluate(against_the_rest, labels, ["accuracy"])["accuracy"] == 1
    report = evaluate(against_the_rest, labels, scores="probabilities")
    assert report["log_loss"] == pytest.approx(-np.log(own).mean())

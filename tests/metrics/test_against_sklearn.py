import os

import numpy as np
import pytest
from scipy import special, stats
from sklearn import datasets
from sklearn import metrics as sk
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import scale

from tests.metrics.harness import evaluate


def agrees(report, expected):
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=0, abs=1e-9)


def averages(labels, predicted):
    return {
        f"{name}_{average}": getattr(sk, f"{name}_score")(labels, predicted, average=average, zero_division=0)
        for name in ("precision", "recall", "f1")
        for average in ("macro", "micro", "weighted")
    }


@pytest.fixture(scope="module")
def digits():
    x, y = datasets.load_digits(return_X_y=True)
    model = LogisticRegression(max_iter=500).fit(x[:150] / 16, y[:150])
    return model.decision_function(x[150:] / 16).astype(np.float32), y[150:]


@pytest.fixture(scope="module")
def cancer():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    x = scale(x[:, :2])
    return LogisticRegression().fit(x[::3], y[::3]).decision_function(x), y


@pytest.mark.parametrize("reading", ["logits", "probabilities"])
@pytest.mark.parametrize("one_hot", [False, True])
def test_many_classes(digits, reading, one_hot):
    logits, y = digits
    p, hot = special.softmax(logits.astype(float), axis=1), np.eye(10)[y]
    expected = averages(y, p.argmax(1)) | {
        "accuracy": sk.accuracy_score(y, p.argmax(1)),
        "top2": sk.top_k_accuracy_score(y, p, k=2),
        "top5": sk.top_k_accuracy_score(y, p, k=5),
        "hit_ratio@3": sk.top_k_accuracy_score(y, p, k=3),
        "ndcg@3": sk.ndcg_score(hot, p, k=3),
        "ndcg@50": sk.ndcg_score(hot, p, k=50),
        "log_loss": sk.log_loss(y, p),
        "f1": sk.f1_score(y, p.argmax(1), average="macro"),
        "roc_auc": sk.roc_auc_score(y, p, multi_class="ovr"),
        "average_precision": sk.average_precision_score(hot, p),
    }
    report = evaluate(logits if reading == "logits" else p, hot if one_hot else y, [*expected, "confusion"])
    agrees(report, expected)
    assert report["confusion"] == sk.confusion_matrix(y, p.argmax(1)).tolist()
    assert (report.scores, report.rows) == (reading, len(y))
    interval = stats.binomtest(int((p.argmax(1) == y).sum()), len(y)).proportion_ci(method="wilson")
    assert report.accuracy_interval == pytest.approx(tuple(interval), abs=1e-12)


def test_one_class_against_the_rest(digits):
    logits, y = digits
    p = special.softmax(logits.astype(float), axis=1)
    expected = {"f1": sk.f1_score(y == 8, p.argmax(1) == 8), "roc_auc": sk.roc_auc_score(y == 8, p[:, 8])}
    agrees(evaluate(logits, y, positive="8"), expected)


FORMS = {
    "logit": lambda z: z,
    "logit column": lambda z: z[:, None],
    "sigmoid": special.expit,
    "two logits": lambda z: np.stack([-z / 2, z / 2], axis=1),
    "two probabilities": lambda z: special.expit(np.stack([-z, z], axis=1)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("positive", "threshold"), [(None, None), (0, None), (None, 0.8), (0, 0.3)])
def test_two_classes(cancer, form, positive, threshold):
    z, y = cancer
    truth, p = (y == 0, special.expit(-z)) if positive == 0 else (y == 1, special.expit(z))
    said = p >= (threshold or 0.5)
    expected = {
        "accuracy": sk.accuracy_score(truth, said),
        "precision": sk.precision_score(truth, said),
        "recall": sk.recall_score(truth, said),
        "f1": sk.f1_score(truth, said),
        "log_loss": sk.log_loss(truth, p),
        "roc_auc": sk.roc_auc_score(truth, p),
        "average_precision": sk.average_precision_score(truth, p),
    }
    agrees(evaluate(FORMS[form](z), y, list(expected), positive=positive, threshold=threshold), expected)


@pytest.mark.parametrize("names", [[0, 1, 2], [10, 20, 30], ["barolo", "grignolino", "other"]])
def test_an_exported_forest_with_its_ties_and_zeros(names):
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    import onnxruntime
    import skl2onnx

    x, codes = datasets.load_wine(return_X_y=True)
    x, y = x[:, :2].astype(np.float32), np.array(names)[codes]
    forest = RandomForestClassifier(6, random_state=0).fit(x[::3], y[::3])
    exported = skl2onnx.to_onnx(forest, x, options={"zipmap": False}).SerializeToString()
    said, p = onnxruntime.InferenceSession(exported).run(None, {"X": x})
    hot = np.eye(3)[codes]
    expected = averages(y, said.astype(y.dtype)) | {
        "accuracy": np.mean(y == said),
        "log_loss": -np.log(p.astype(float)[hot == 1].clip(2**-52, 1 - 2**-52)).mean(),
        "roc_auc": sk.roc_auc_score(hot, p),
        "average_precision": sk.average_precision_score(hot, p),
        "ndcg@2": sk.ndcg_score(hot, p, k=2),
    }
    agrees(evaluate({"label": said, "probabilities": p}, y, list(expected), model_classes=names), expected)


def test_certain_mistakes_are_clipped_alike():
    p, y = np.array([[1.0, 0], [0, 1], [0.3, 0.7]]), [1, 1, 0]
    agrees(evaluate(p, y, ["log_loss"]), {"log_loss": sk.log_loss(y, p)})
    with np.errstate(divide="ignore"):
        agrees(evaluate(np.log(p), y, ["log_loss"]), {"log_loss": sk.log_loss(y, p)})


def test_averages_cover_only_the_classes_that_occur():
    y, said = np.array([0, 0, 1, 1, 3]), np.array([0, 2, 1, 0, 1])
    expected = averages(y, said)
    agrees(evaluate(said, y, list(expected), model_classes=range(6)), expected)
    agrees(evaluate(said, y, list(expected)), expected)


@pytest.mark.parametrize("load", [datasets.load_diabetes, datasets.load_linnerud])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_regression(load, offset):
    x, y = load(return_X_y=True)
    y = scale(y) + offset if offset else y
    said = Ridge(0.1).fit(x, y).predict(x)
    expected = {
        "mae": sk.mean_absolute_error(y, said),
        "mse": sk.mean_squared_error(y, said),
        "rmse": sk.root_mean_squared_error(y, said),
        "r2": sk.r2_score(y, said),
    }
    agrees(evaluate(said.reshape(len(y), -1), y, list(expected), batch=7), expected)


def test_groups(digits):
    logits, y = digits
    groups = np.array(["b", "a", None], dtype=object)[np.arange(len(y)) % 3]
    report = evaluate(logits, y, ["accuracy", "f1"], groups=groups)
    assert list(report.groups) == ["a", "b", None]
    for name, part in report.groups.items():
        rows = groups == name
        said = logits[rows].argmax(1)
        assert part.rows == rows.sum()
        agrees(
            part, {"accuracy": np.mean(said == y[rows]), "f1": sk.f1_score(y[rows], said, average="macro")}
        )

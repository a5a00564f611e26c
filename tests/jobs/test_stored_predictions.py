"""`column://`, held against scikit-learn's metrics of the same columns."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression

import rowcall
from rowcall.errors import BadData, InvalidInput
from tests.jobs.harness import command

RANDOM = np.random.default_rng(0)
PETS = np.array(["cat", "cow", "dog"])
SCORES = RANDOM.dirichlet([1, 1, 1], 200)
FRAME = pd.DataFrame({"pet": RANDOM.choice(PETS, 200), "guess": PETS[SCORES.argmax(1)]})
FRAME = FRAME.assign(
    kind=PETS.searchsorted(FRAME["pet"]),
    code=SCORES.argmax(1),
    code_as_float=SCORES.argmax(1) * 1.0,
    sick=RANDOM.integers(0, 2, 200),
    risk=RANDOM.random(200),
    flagged=RANDOM.random(200) > 0.5,
    price=RANDOM.normal(5000, 900, 200),
    estimate=RANDOM.normal(5000, 900, 200),
    rounded=RANDOM.integers(1000, 9000, 200),
    vector=SCORES.tolist(),
    **{f"p_{pet}": SCORES[:, n] for n, pet in enumerate(PETS)},
    **{f"score{n}": SCORES[:, n] for n in range(3)},
)
LOSS = metrics.log_loss(FRAME["pet"], SCORES)
RIGHT = metrics.accuracy_score(FRAME["pet"], FRAME["guess"])


@pytest.fixture(params=["frame", "csv", "iterator"])
def data(request, tmp_path):
    FRAME.to_csv(tmp_path / "scored.csv", index=False)
    forms = {"frame": FRAME, "csv": tmp_path / "scored.csv", "iterator": iter([FRAME[:70], FRAME[70:]])}
    return forms[request.param]


@pytest.mark.parametrize(
    ("columns", "label", "metric", "expected"),
    [
        ("guess", "pet", "accuracy", RIGHT),
        ("code", "kind", "accuracy", RIGHT),
        ("code_as_float", "kind", "accuracy", RIGHT),
        ("flagged", "sick", "accuracy", metrics.accuracy_score(FRAME["sick"], FRAME["flagged"])),
        ("risk", "sick", "roc_auc", metrics.roc_auc_score(FRAME["sick"], FRAME["risk"])),
        ("flagged,risk", "sick", "log_loss", metrics.log_loss(FRAME["sick"], FRAME["risk"])),
        ("p_dog,p_cat,p_cow", "pet", "log_loss", LOSS),
        ("guess,p_*", "pet", "log_loss", LOSS),
        ("score*", "kind", "log_loss", LOSS),
        ("score2,score0,score1", "kind", "log_loss", LOSS),
        ("vector", "kind", "log_loss", LOSS),
        ("estimate", "price", "mae", metrics.mean_absolute_error(FRAME["price"], FRAME["estimate"])),
        ("rounded", "price", "mae", metrics.mean_absolute_error(FRAME["price"], FRAME["rounded"])),
        (
            "estimate,code",
            "price,kind",
            "mae",
            np.abs(FRAME[["estimate", "code"]].values - FRAME[["price", "kind"]].values).mean(),
        ),
    ],
)
def test_the_columns_say_what_they_hold(columns, label, metric, expected, data):
    report = rowcall.evaluate(f"column://{columns}", data, label=label)
    assert (report.rows, report[metric]) == (
        200,
        pytest.approx(expected, abs=1e-4 * (metric == "roc_auc") + 1e-9),
    )


def test_options_override_what_the_columns_suggest():
    report = rowcall.evaluate("column://code", FRAME, label="kind", task="regression")
    assert report["mae"] == pytest.approx(metrics.mean_absolute_error(FRAME["kind"], FRAME["code"]))
    assert rowcall.evaluate("column://score*", FRAME, label="pet", classes=PETS)["log_loss"] == pytest.approx(
        LOSS
    )
    stored = {"p": np.float32([0.7, 0.6]), "y": [1, 0]}
    assert rowcall.evaluate("column://p", stored, label="y", threshold=0.7)["accuracy"] == 1


def test_what_predict_wrote_agrees_with_its_model(digits, tmp_path):
    path = tmp_path / "scored.csv"
    rowcall.predict(digits.path, digits.csv, to=path, label="label", keep="*")
    label, score = pd.read_csv(path).columns[65:67]
    both = f"column://{label},{score[:-1]}*"
    # The stored columns are numbers too, and must not be taken for the model's features.
    for stored, options in ((both, {}), (f"column://{label}", {"inputs": "pixel*"})):
        report = rowcall.compare(stored, digits.path, path, label="label", **options)
        assert (report.agreement, report.a["accuracy"]) == (1, (digits.predicted == digits.labels).mean())
    report = json.loads(command("compare", digits.path, both, path, "--input", "X=pixel*", "--json").stdout)
    assert (report["agreement"], report["max_difference"] < 1e-5) == (1, True)


def test_the_best_class_of_top_k_is_a_class(digits):
    scored = rowcall.predict(digits.path, digits.csv, label="label", top_k=1)
    right = (digits.predicted == digits.labels).mean()
    assert rowcall.evaluate("column://top_class", scored, label="label")["accuracy"] == right


def test_stored_rankings_and_several_labels():
    points, grades = [3, 1, 2, 1, 2, 3], [0, 1, 2, 0, 2, 1]
    ranked = {"points": points, "grade": grades, "q": list("aaabbb")}
    report = rowcall.evaluate("column://points", ranked, label="grade", query="q", metrics=["mrr@3"])
    assert report["mrr@3"] == (1 / 2 + 1) / 2
    tags = pd.DataFrame({"a": [1, 0, 1], "b": [1, 1, 0], "p": [0.9, 0.2, 0.4], "q": [0.8, 0.6, 0.1]})
    report = rowcall.evaluate("column://p,q", tags, label="a,b", task="multilabel", metrics=["f1_micro"])
    assert report["f1_micro"] == metrics.f1_score(tags[["a", "b"]], tags[["p", "q"]] > 0.5, average="micro")


@pytest.mark.parametrize("columns", ["p_*", "*_score"])
@pytest.mark.parametrize(
    ("task", "metric"), [("auto", "log_loss"), ("multilabel", "brier"), ("regression", "mse")]
)
def test_columns_go_with_the_label_columns_of_their_names(columns, task, metric):
    hot = pd.get_dummies(FRAME["pet"], dtype=int)
    data = FRAME.join(hot).assign(**{f"{pet}_score": FRAME[f"p_{pet}"] for pet in PETS})
    report = rowcall.evaluate(f"column://{columns}", data, label="dog,cat,cow", task=task, metrics=[metric])
    assert report[metric] == pytest.approx(
        LOSS if task == "auto" else metrics.mean_squared_error(hot, SCORES)
    )


def test_one_hot_columns_go_with_the_classes_of_their_names():
    data = FRAME.join(pd.get_dummies(FRAME["pet"], dtype=int))
    model = LogisticRegression().fit(data[["kind", "risk"]], data["pet"])
    report = rowcall.evaluate(model, data, label="dog,cat,cow")
    assert report["accuracy"] == model.score(data[["kind", "risk"]], data["pet"])
    with pytest.raises(InvalidInput, match="in that order: label='cat,cow,dog'"):
        rowcall.compare("column://p_*", model, data, label="dog,cat,cow")
    report = rowcall.compare("column://p_*", model, data, label="cat,cow,dog")
    assert report.a["log_loss"] == pytest.approx(LOSS)


@pytest.mark.parametrize(("column", "label"), [("{}_score", "{}"), ("p_{}_kin", "{}_kin"), ("a-{}", "a-{}")])
def test_the_names_of_columns_give_the_classes(column, label):
    data = {column.format(pet): SCORES[:, n] for n, pet in enumerate(PETS)}
    labels = {"y": FRAME["pet"].map(label.format)}
    report = rowcall.evaluate(f"column://{column.format('*')}", data | labels, label="y")
    assert report["log_loss"] == pytest.approx(LOSS)


def test_class_1_is_positive_in_either_order_of_the_columns():
    data = FRAME.assign(p1=FRAME["risk"], p0=1 - FRAME["risk"], search="a")
    report = rowcall.evaluate("column://p1,p0", data, label="sick")
    assert report["f1"] == pytest.approx(metrics.f1_score(data["sick"], data["risk"] > 0.5))
    report = rowcall.evaluate("column://p1,p0", data, label="sick", query="search")
    assert report["ndcg@10"] == pytest.approx(metrics.ndcg_score([data["sick"]], [data["risk"]], k=10))


def test_points_are_not_taken_for_classes():
    data = FRAME.assign(points=(FRAME["risk"] * 10).astype(int))
    with pytest.raises(InvalidInput, match=r"only whole numbers.*scores='logits'"):
        rowcall.evaluate("column://points", data, label="sick")
    report = rowcall.evaluate("column://points", data, label="sick", scores="logits")
    assert report["roc_auc"] == pytest.approx(metrics.roc_auc_score(data["sick"], data["points"]))


def test_the_score_of_the_predicted_class_is_not_taken_for_that_of_the_second():
    data = FRAME.assign(top=(FRAME["risk"] > 0.5) * 1, sure=np.maximum(FRAME["risk"], 1 - FRAME["risk"]))
    with pytest.raises(InvalidInput, match=r"'sure' is never below 0\.5.*column://top$"):
        rowcall.evaluate("column://top,sure", data, label="sick")


def test_two_stored_columns_are_compared(data):
    report = rowcall.compare("column://flagged", "column://risk", data, label="sick")
    assert report.agreement == pytest.approx((FRAME["flagged"] == (FRAME["risk"] > 0.5)).mean())


def test_mistakes_are_named():
    cases = {
        "absent": "no column matches 'absent'",
        "sick": "not the label",
        "vector,risk": "one list",
        "": "no column",
    }
    for columns, message in cases.items():
        with pytest.raises(InvalidInput, match=message):
            rowcall.evaluate(f"column://{columns}", FRAME, label="sick")
    with pytest.raises(BadData, match="row 2, column 'p': expected a value"):
        rowcall.evaluate("column://p", {"p": [0.5, None], "y": [0, 1]}, label="y")
    with pytest.raises(InvalidInput, match="only evaluate and compare"):
        rowcall.predict("column://risk", FRAME)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
@pytest.mark.parametrize("label", ["pet", "rating", "rare"])
def test_the_output_of_predict_is_judged_as_its_model_is(label, suffix, tmp_path):
    rows = FRAME[["p_cat", "p_dog"]].assign(
        pet=FRAME["guess"], rating=FRAME["code"] + 1, rare=np.where(FRAME["risk"] < 0.05, "fraud", "good")
    )[["p_cat", "p_dog", label]]
    trained = LogisticRegression().fit(rows[["p_cat", "p_dog"]], rows[label])
    rowcall.predict(trained, rows, keep=label, to=(scored := tmp_path / f"scored.{suffix}"))
    for columns in ("label,probabilities*", "probabilities*"):
        stored = rowcall.evaluate(f"column://{columns}", scored, label=label)
        assert stored.metrics == pytest.approx(rowcall.evaluate(trained, rows, label=label).metrics)


@pytest.mark.parametrize("to", ["s.parquet", "s.arrow", "parts/", "pandas", "arrow"])
@pytest.mark.parametrize("classes", [["yes", "no"], [3, 1, 2], ["b", "never seen", "a"]])
def test_predict_stores_the_classes(classes, to, tmp_path):
    """Nothing in the rows shows these orders, as the model gives no label."""
    scores = SCORES[:, : len(classes)] / SCORES[:, : len(classes)].sum(axis=1, keepdims=True)
    model = rowcall.load(lambda x: x, example=scores[:2], independence="independent")
    model.classes = classes
    rows = pd.DataFrame({"x": scores.tolist(), "y": np.where(FRAME["sick"], classes[0], classes[-1])})
    if to in ("pandas", "arrow"):
        scored = rowcall.predict(model, rows if to == "pandas" else rows.to_dict("list"), label="y")
    else:
        rowcall.predict(model, rows, label="y", to=(scored := f"{tmp_path}/{to}"))
    stored, direct = (
        rowcall.evaluate("column://output", scored, label="y"),
        rowcall.evaluate(model, rows, label="y"),
    )
    assert (stored.classes, stored.metrics) == (tuple(classes), direct.metrics)
    assert stored["accuracy"] == (np.array(classes)[scores.argmax(1)] == rows["y"]).mean()


def test_scores_that_do_not_decide_the_stored_class_get_no_names():
    report = rowcall.evaluate("column://pet,vector", FRAME, label="guess")
    assert report.metrics.keys() == {"accuracy", "f1_macro"}


def test_a_regressors_several_values_are_not_scores_of_classes():
    rows = FRAME[["risk", "kind"]]
    trained = LinearRegression().fit(rows[["risk"]], SCORES)
    with pytest.raises(InvalidInput, match="3 values a row, but the label has 1"):
        rowcall.evaluate(trained, rows, label="kind")
    with pytest.raises(InvalidInput, match="3 values a row, but the label has 1"):
        rowcall.compare(trained, trained, rows, label="kind")

    def median_error(outputs, labels):
        return abs(outputs["prediction"][:, 1] - labels)

    expected = metrics.mean_absolute_error(rows["kind"], trained.predict(rows[["risk"]])[:, 1])
    report = rowcall.evaluate(trained, rows, label="kind", metrics=[median_error])
    assert report["median_error"] == pytest.approx(expected)

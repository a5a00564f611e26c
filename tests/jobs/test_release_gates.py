"""Groups, weights, requirements and pages, through the jobs and their commands."""

import base64
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
import xgboost
from PIL import Image
from sklearn import metrics as sk
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

import rowcall
from rowcall.errors import BadData, RequirementNotMet
from tests.jobs.harness import command, model_of

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame({"p": RANDOM.random(200), "w": RANDOM.random(200)})
FRAME["y"] = (FRAME.p > RANDOM.random(200)).astype(int)
FRAME["site"], FRAME["month"] = np.resize(["north", "south"], 200), np.resize([10, 10, 2, 2], 200)
SAME = model_of(lambda x: x, takes=(None,), independence="independent")
TIMID = model_of(lambda x: x / 1.5, takes=(None,), independence="independent")
F1 = sk.f1_score(FRAME.y, FRAME.p > 0.5)


def test_weights_and_several_grouping_columns_in_a_file_with_decimal_commas(tmp_path):
    FRAME.to_csv(tmp_path / "in.csv", sep=";", decimal=",", index=False)
    report = rowcall.evaluate(SAME, tmp_path / "in.csv", label="y", weight="W", by="site,month")
    assert list(report.groups) == [(site, month) for site in ("north", "south") for month in ("2", "10")]
    for (site, month), rows in FRAME.groupby(["site", "month"]):
        expected = sk.roc_auc_score(rows.y, rows.p, sample_weight=rows.w)
        assert report.groups[site, str(month)]["roc_auc"] == pytest.approx(expected)
    assert report.tables()[1].title == "By site, month"
    assert (report.to_dict()["by"], report.to_dict()["groups"][0]["group"]) == (
        ["site", "month"],
        ["north", "2"],
    )


def test_a_column_whose_name_holds_a_comma():
    frame = FRAME.assign(**{"site,month": "all"})
    assert list(rowcall.evaluate(SAME, frame, label="y", inputs="p", by="site,month").groups) == ["all"]


def test_a_bad_weight_names_its_row_or_is_left_out(tmp_path):
    (path := tmp_path / "in.csv").write_text("x,y,w\n0.9,1,3\n0.8,0,\n0.7,0,heavy\n0.6,0,1\n")
    with pytest.raises(BadData, match=r"in.csv, row 3: column 'w': expected a weight"):
        rowcall.evaluate(SAME, path, label="y", weight="w")
    report = rowcall.evaluate(SAME, path, label="y", weight="w", on_error="keep")
    assert (report["accuracy"], report.skipped) == (0.75, 2)


def test_label_columns_are_matched_to_a_models_classes_by_name():
    model = model_of(lambda x: x, gives=(None, 2), classes=["rude", "spam"])
    data = {"x": [[0.9, 0.1], [0.8, 0.7]], "spam": [0, 1], "rude": [1, 1]}
    assert rowcall.evaluate(model, data, label="spam,rude", task="multilabel")["accuracy"] == 1
    assert (
        rowcall.compare(model, model, data, label="spam,rude", metrics=["hamming_loss"]).b["hamming_loss"]
        == 0
    )


def test_a_multi_label_estimator(tmp_path):
    x = RANDOM.normal(size=(90, 3))
    y = (x + RANDOM.normal(size=x.shape) > 0).astype(int)
    fitted, data = OneVsRestClassifier(GaussianNB()).fit(x, y), {"x": x} | dict(zip("abc", y.T, strict=True))
    report = rowcall.evaluate(fitted, data, label="a:c", require="f1_micro>0.5", report=tmp_path / "r.html")
    assert report["f1_micro"] == pytest.approx(sk.f1_score(y, fitted.predict(x), average="micro"))
    assert report["roc_auc"] == pytest.approx(sk.roc_auc_score(y, fitted.predict_proba(x)))
    assert report.classes == ("a", "b", "c")
    both = rowcall.compare(fitted, fitted, data, label="a:c", task="multilabel")
    assert (both.agreement, both.b["f1_micro"]) == (1, report["f1_micro"])


def test_a_forest_of_two_labels_has_scores_of_that_width_which_are_not_the_labels():
    x, y = RANDOM.normal(size=(60, 3)), RANDOM.integers(0, 2, (60, 2))
    fitted = DecisionTreeClassifier(max_depth=2).fit(x, y)
    report = rowcall.evaluate(fitted, {"x": x, "y": y}, label="y", task="multilabel")
    assert report["hamming_loss"] == pytest.approx(sk.hamming_loss(y, fitted.predict(x)))
    assert "roc_auc" not in report


def judged(**options):
    return rowcall.evaluate(SAME, FRAME, **{"label": "y", "inputs": "p"} | options)


def test_a_requirement_adds_its_metric_and_holds_at_its_bound():
    report = judged(require=[f"f1 >= {F1}", "mcc>0", "rows>=200"])
    assert list(report.metrics)[-2:] == ["log_loss", "mcc"]
    assert [verdict["passed"] for verdict in report.to_dict()["requirements"]] == [True] * 3
    with pytest.raises(RequirementNotMet, match=r"^f1>\S+ is not met: f1 is 0\.\d+$") as caught:
        judged(metrics=["accuracy"], require=[f"f1>{F1}", "accuracy>0.1"])
    assert caught.value.report["f1"] == F1


@pytest.mark.parametrize("require", ["each:roc_auc>=0", "each:roc_auc<=1"])
def test_an_undefined_value_never_passes(require):
    with pytest.raises(RequirementNotMet, match=r"in '0', roc_auc is undefined: it needs.*; in '1', roc"):
        judged(by="y", require=require)


def test_neither_does_what_is_no_number():
    def broken(outputs, labels):
        return labels * np.nan

    for require in ("broken<1", "confusion>0"):
        with pytest.raises(RequirementNotMet, match="is not a finite number"):
            judged(metrics=[broken], require=require)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"require": "f1"}, "Quote it"),
        ({"require": "f1>=0,9"}, "and a number"),
        ({"require": "f2>=0.9"}, "require=: expected one of accuracy"),
        ({"require": "each:f1>=0.9"}, "needs groups"),
        ({"require": "f1>=0.9", "task": "regression"}, "not a metric of a regressor"),
        ({"require": "each:skipped<1", "by": "site"}, "only for all the rows"),
        ({"weight": "w,p"}, "one column"),
        ({"query": "site", "uneven": "reset"}, "cut or repeat"),
        ({"metrics": ["nowhere.py:loss"]}, "metrics=: cannot load nowhere.py:loss"),
    ],
)
def test_wrong_calls(options, words):
    with pytest.raises(rowcall.InvalidInput, match=words):
        judged(**options)


def test_a_comparison_by_group(tmp_path):
    options = {"label": "y", "inputs": "p", "by": "site", "report": tmp_path / "page.html"}
    with pytest.raises(RequirementNotMet) as caught:
        rowcall.compare(
            SAME, TIMID, FRAME, require=["a.f1>0.5", "each:change.recall>=0", "f1>0.7"], **options
        )
    assert [len(verdict.failures) for verdict in caught.value.report.requirements] == [0, 2, 1]
    for site, rows in FRAME.groupby("site"):
        part, a, b = caught.value.report.groups[site], rows.p > 0.5, rows.p > 0.75
        assert (part.agreement, part.max_difference) == pytest.approx(((a == b).mean(), rows.p.max() / 3))
        assert part.b["f1"] == pytest.approx(sk.f1_score(rows.y, b))
        assert (part.fixed, part.broke) == (
            ((a != b) & (b == rows.y)).sum(),
            ((a != b) & (a == rows.y)).sum(),
        )
        assert (part.test.metric, part.test.change) == ("f1", part.b["f1"] - part.a["f1"])
        change = sk.recall_score(rows.y, b) - sk.recall_score(rows.y, a)
        assert f"in '{site}', change.recall is {change:.6g}" in str(caught.value)
    page = (tmp_path / "page.html").read_text()
    assert all(words in page for words in ("By site", "Not met:", f">{FRAME.p.max()}<"))


def test_a_row_that_was_left_out_does_not_agree():
    data = {"x": [0.1, None]}
    with pytest.raises(RequirementNotMet, match=r"agreement is 0\.5"):
        rowcall.compare(SAME, SAME, data, on_error="keep", require="agreement>0.9")
    with pytest.raises(rowcall.InvalidInput, match="a metric needs label="):
        rowcall.compare(SAME, SAME, data, require="f1>0.9")


def test_the_commands_exit_with_what_failed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("in.csv", index=False)
    (tmp_path / "own.py").write_text(
        "def model(p):\n    return p\nmodel.example = [0.5]\n"
        "def miss(outputs, labels):\n    return abs(outputs['output'] - labels)\n"
    )
    shared = "in.csv", "--label", "y", "--by", "site,month", "--weight", "w", "--metric", "own.py:miss"
    done = command("evaluate", "own.py:model", *shared, "--json", "--require", "each:miss<0.01", status=1)
    expected = sk.mean_absolute_error(FRAME.y, FRAME.p, sample_weight=FRAME.w)
    assert json.loads(done.stdout)["metrics"] == {"miss": pytest.approx(expected)}
    assert "each:miss<0.01 is not met: in 'north, 2', miss is 0." in done.stderr
    done = command("compare", "own.py:model", "own.py:model", *shared, "--require", "change.miss<=0")
    assert re.search(r"^change.miss<=0 +met$", done.stdout, re.MULTILINE)


def test_the_page_shows_the_worst_rows_own_pictures_and_texts(tmp_path):
    Image.new("RGB", (900, 600), "red").save(photo := io.BytesIO(), "PNG")
    specs = [rowcall.TensorSpec(name, kind, [None]) for name, kind in (("image", bytes), ("text", str))]
    signature = rowcall.Signature(specs, [rowcall.TensorSpec("y", float, [None])])
    model = rowcall.load(lambda image, text: np.full(len(text), 0.9), signature=signature)
    data = {"image": [b"broken", photo.getvalue()], "text": ["fine", "<b>odd</b>" + "!" * 9999]}
    rowcall.evaluate(model, data | {"user_id": [7, 8], "y": [1, 0]}, label="y", report=tmp_path / "r.html")
    worst, other = (tmp_path / "r.html").read_text().split("<article>")[1:]
    picture = Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,(.*?)"', worst)[1])))
    assert (picture.size, picture.getpixel((9, 9))) == ((224, 149), pytest.approx((255, 0, 0), abs=3))
    assert all(words in worst for words in ("&lt;b&gt;odd", ">8<"))
    assert all(words in other for words in (">fine<", ">7<", ">6 bytes<"))
    assert len(worst) < 4000


@pytest.mark.parametrize(
    ("data", "options", "heading"),
    [("photos", {}, "dog/1.png"), ("list.csv", {"path_column": "shot"}, "row 3")],
)
def test_files_are_listed_by_name_with_their_pictures(tmp_path, data, options, heading):
    for name in ("cat", "dog"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.new("L", (9, 9)).save(tmp_path / "photos" / name / "1.png")
    (tmp_path / "list.csv").write_text("shot,folder\nphotos/cat/1.png,cat\nphotos/dog/1.png,dog\n")
    model = rowcall.load(lambda image: np.tile([0.9, 0.1], (len(image), 1)), example={"image": [b"x"]})
    rowcall.evaluate(
        model, tmp_path / data, label="folder", classes="cat,dog", report=tmp_path / "r.html", **options
    )
    worst = (tmp_path / "r.html").read_text().split("<article>")[1]
    assert all(words in worst for words in (f"<h3>{heading}</h3>", "dog/1.png<", "data:image/jpeg"))


def test_a_multi_label_booster_is_judged_by_its_labels_and_its_scores():
    random = np.random.default_rng(0)
    features = random.normal(size=(200, 3))
    tags = (features + random.normal(size=(200, 3)) > 0) * 1
    model = xgboost.XGBClassifier(n_estimators=3, max_depth=2).fit(features, tags)
    report = rowcall.evaluate(model, {"x": features, "tags": tags}, label="tags", task="multilabel")
    assert report["f1_macro"] == pytest.approx(sk.f1_score(tags, model.predict(features), average="macro"))
    assert report["roc_auc"] == pytest.approx(sk.roc_auc_score(tags, model.predict_proba(features)))

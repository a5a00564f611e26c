import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from tests.metrics.harness import evaluate, text
from tests.metrics.test_comparison import compare

P = np.array([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4], [0.3, 0.7]])
Y = np.array([0, 1, 1, 1])


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())


def test_json_is_strict():
    def endless(outputs, labels):
        return np.where(labels, np.inf, 1)

    report = evaluate(P, Y, ["accuracy", "confusion", "roc_auc", endless], groups=Y == 1)
    assert report["endless"] == np.inf
    result = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert result["rows"] == 4
    assert result["metrics"] == {
        "accuracy": 0.75,
        "confusion": [[1, 0], [1, 2]],
        "roc_auc": 1,
        "endless": None,
    }
    assert [(g["group"], g["rows"], list(g["undefined"])) for g in result["groups"]] == [
        (False, 1, ["roc_auc"]),
        (True, 3, ["roc_auc"]),
    ]


def test_tables():
    report = evaluate(P, Y, ["confusion", "accuracy"], groups=text("a\x1b[2J", "", None, None))
    summary, groups, confusion = report.tables()
    assert summary.rows == [
        ["rows", "4"],
        ["accuracy", "0.7500"],
        ["accuracy, 95% interval", "0.3006 to 0.9544"],
    ]
    assert groups.header == ["group", "rows", "accuracy", "accuracy, 95% interval"]
    assert groups.rows == [
        ["", "1", "1.0000", "0.2065 to 1.0000"],
        ["a\\x1b[2J", "1", "1.0000", "0.2065 to 1.0000"],
        ["(missing)", "2", "0.5000", "0.0945 to 0.9055"],
    ]
    assert confusion.rows == [["0", "1", "0"], ["1", "1", "2"]]
    with pytest.raises(KeyError, match="the report has 'confusion', 'accuracy'"):
        report["f1"]
    report = evaluate(np.tile([0.1, 0.6, 0.4, 0.8], 9), np.tile([0, 0, 1, 1], 9), ["roc_auc"])
    interval = "{:.4f} to {:.4f}".format(*report.intervals["roc_auc"])
    assert report.tables()[0].rows[1:] == [["roc_auc", "0.7500"], ["roc_auc, 95% interval", interval]]


def test_the_page_has_its_figures_whatever_the_metrics():
    page = Page(evaluate(P, Y, ["accuracy"], page=True).html())
    assert "95% interval: 0.3006 to 0.9544" in page.texts
    matrix = page.texts.index("Confusion matrix") + 4
    assert page.texts[matrix : matrix + 6] == ["0", "1", "0", "1", "1", "2"]
    roc, _, calibration = (attributes["points"] for tag, attributes in page.tags if tag == "polyline")
    assert roc == "0.0,100.0 0.0,66.7 0.0,33.3 0.0,0.0 100.0,0.0"
    assert calibration.split() == ["10.0,100.0", "40.0,0.0", "70.0,0.0", "80.0,0.0"]
    assert "Calibration error 0.3000" in page.texts
    assert "0.5 (in use) 0.5000 1.0000 0.6667 0.8000 0.7500" in " ".join(page.texts)
    assert "Worst rows row 2 Label 1 Predicted 0 Log loss 0.9163 row 3" in " ".join(page.texts)


def test_the_page_escapes_user_text_and_loads_nothing():
    names = ['<b x="1">bold</b>', "</title><i>{{ 7 * 7 }}"]
    labels = text(*names)[Y]
    evaluated = evaluate(P, labels, model_classes=names, groups=labels, page=True)
    compared = compare(P, P[::-1], labels, (names, names), roles={"groups": labels})
    for report in (evaluated, compared):
        for page in (Page(report.html(title=names[1])), Page(report._repr_html_())):
            assert set(names) <= set(page.texts)
            assert not {"b", "i", "script", "link", "img"} & {tag for tag, _ in page.tags}
            assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)


def test_many_classes_list_their_commonest_mistakes():
    report = evaluate(np.eye(40)[[5, 5, 7, 1]], [3, 3, 2, 1], ["confusion"], page=True)
    assert report.tables()[-1].rows == [["3", "5", "2"], ["2", "7", "1"]]
    texts = Page(report.html()).texts
    assert texts[texts.index("Commonest mistakes") + 4 :][:6] == ["3", "5", "2", "2", "7", "1"]


def test_a_regressors_page_lists_its_largest_errors():
    texts = Page(evaluate([5272246.2, 1, 3], [17659841, 1.5, 3], page=True).html()).texts
    assert " ".join(texts).endswith(
        "row 0 Label 17,659,841 Predicted 5,272,246 Absolute error 12,387,595 "
        "row 1 Label 1.5000 Predicted 1.0000 Absolute error 0.5000"
    )


def test_an_undefined_value_has_its_reason_in_the_whole_and_in_a_group():
    texts = Page(evaluate(P, [1] * 4, ["roc_auc"]).html()).texts
    assert texts[texts.index("undefined") + 1].startswith("it needs rows of 1 and of another class")
    report = evaluate(P, Y, ["roc_auc"], groups=text(*"aabc"))
    assert report.notes[-1].startswith("roc_auc is undefined for group = b; c: it needs rows of 1")


def test_a_groups_recall_of_0_has_its_reason():
    report, why = evaluate(P, Y, ["recall"], groups=text(*"abbb")), "it counts as 0, as no row is labelled 1"
    assert report.notes[-1] == f"recall is 0 for group = a: {why}."
    assert report.to_dict()["groups"][0]["remarks"] == {"recall": why}
    assert why in Page(report.html()).texts


@pytest.mark.parametrize("scale", [1e-9, 1, 3e7])
def test_a_regressors_points_lie_where_its_axes_say(scale):
    page = Page(evaluate(np.array([2, 9]) * scale, np.array([1, 5]) * scale, ["mae"], page=True).html())
    ticks = page.texts[page.texts.index("Predictions") + 1 : page.texts.index("Label")]
    end = float(ticks[-1].replace("M", "e6").replace("bn", "e9")) / scale
    dots = [re.findall(r"[\d.]+", a["d"])[:2] for tag, a in page.tags if a.get("d", "").endswith("h0")][:2]
    assert ticks[0] == "0"
    assert np.array(sorted(np.array(dots, float).tolist())) == pytest.approx(
        np.array([[1, end - 2], [5, end - 9]]) * 100 / end, abs=0.05
    )


def test_the_manuals_examples_run():
    manual = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert names["report"].metrics == {"accuracy": 0.75, "squared": pytest.approx(0.125)}

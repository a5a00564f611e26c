import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics

import rowcall
from rowcall.errors import BadData
from tests.jobs.harness import model_of, readers, total


@pytest.fixture
def frame(digits):
    return pd.read_csv(digits.csv)


def test_metrics_match_scikit_learn(digits):
    names = ["accuracy", "f1_macro", "log_loss", "roc_auc", "confusion"]
    report = rowcall.evaluate(digits.path, digits.csv, label="label", metrics=names)
    labels, predicted, scores = digits.labels, digits.predicted, digits.probabilities
    assert isinstance(report, rowcall.Report)
    assert report.rows == 450
    assert report["accuracy"] == metrics.accuracy_score(labels, predicted)
    assert report["f1_macro"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"), abs=1e-9)
    assert report["log_loss"] == pytest.approx(metrics.log_loss(labels, scores), abs=1e-6)
    assert report["roc_auc"] == pytest.approx(metrics.roc_auc_score(labels, scores, multi_class="ovr"))
    assert report["confusion"] == metrics.confusion_matrix(labels, predicted).tolist()


def test_a_loss_of_ones_own_gets_integer_classes_from_a_csv_file(digits):
    def miss(outputs, labels):
        return 1 - outputs["output_probability"][np.arange(len(labels)), labels]

    report = rowcall.evaluate(digits.path, digits.csv, label="label", metrics=[miss])
    assert report["miss"] == pytest.approx(
        1 - digits.probabilities[range(450), digits.labels].mean(), abs=1e-6
    )


def test_classes_that_only_look_like_numbers(tmp_path):
    (tmp_path / "in.csv").write_text("a,b,version\n1,0,1.1\n0,1,1.10\n0,1,1.1\n")
    model = model_of(lambda x: x, gives=(None, 2), classes=["1.1", "1.10"])
    report = rowcall.evaluate(model, tmp_path / "in.csv", label="version", metrics=["confusion"])
    assert report["confusion"] == [[1, 1], [0, 1]]


def test_data_sets_and_groups_are_reported_beside_the_total(digits, frame, tmp_path):
    frame["site"] = np.resize(["north", "south", None], 450)
    frame[:300].to_csv(tmp_path / "a.csv", index=False)
    frame[300:400].iloc[:, ::-1].rename(columns=str.upper).to_parquet(tmp_path / "b.parquet")
    other = {"image": digits.rows[400:], "label": digits.labels[400:], "site": frame["site"][400:]}
    data = [tmp_path / "a.csv", tmp_path / "b.parquet", other]
    report = rowcall.evaluate(digits.path, data, label="label", by="site")
    right = digits.predicted == digits.labels
    assert report["accuracy"] == right.mean()
    assert {name: part["accuracy"] for name, part in report.datasets.items()} == {
        str(data[0]): right[:300].mean(),
        str(data[1]): right[300:400].mean(),
        "data set 3": right[400:].mean(),
    }
    assert {name: part["accuracy"] for name, part in report.groups.items()} == {
        name: right[start::3].mean() for start, name in enumerate(["north", "south", None])
    }


def test_numbered_groups_are_in_numerical_order(digits, frame):
    frame["month"] = np.arange(450) % 12 + 1
    report = rowcall.evaluate(digits.path, frame, label="label", by="month", inputs=frame.columns[:64])
    assert list(report.groups) == [str(month) for month in range(1, 13)]


def test_a_later_data_set_with_a_renamed_column_is_not_read_by_position(digits, frame):
    with pytest.raises(BadData, match="data set 2 lacks 'pixel_9'"):
        rowcall.evaluate(digits.path, [frame, frame.rename(columns={"pixel_9": "age"})], label="label")


@pytest.mark.parametrize(
    ("uneven", "counts"),
    [
        ("relocate", [70_001, 33_000]),
        ("pass_none", [70_001, 33_000]),
        ("stop_everyone", [33_000, 33_000]),
        ("reset", [70_001, 70_001]),
    ],
)
def test_a_balanced_mix_counts_rows_not_batches(uneven, counts):
    data = [{"x": np.zeros((n, 2)), "target": np.arange(n) + 2.5} for n in (70_001, 33_000)]
    model, done = model_of(total, independence="independent"), []
    report = rowcall.evaluate(
        model, data, label="target", uneven=uneven, progress=lambda _, part: done.append(part)
    )
    targets = [np.resize(part["target"], count) for part, count in zip(data, counts, strict=True)]
    assert [part.rows for part in report.datasets.values()] == counts
    assert report["mae"] == np.concatenate(targets).mean()
    assert ("mae" in report.intervals) == (uneven != "reset")
    assert done == sorted(done)
    assert done[-1] == pytest.approx(1)


def test_many_data_sets_take_few_threads(tmp_path):
    for number in range(100):
        (tmp_path / f"{number}.csv").write_text(f"a,b,target\n1,{number},{number}.5\n")
    threads = []
    report = rowcall.evaluate(
        model_of(total),
        list(tmp_path.iterdir()),
        label="target",
        progress=lambda *_: threads.append(len(readers())),
    )
    assert (report.rows, len(report.datasets), report["mae"]) == (100, 100, 0.5)
    assert max(threads) <= 8


def test_a_label_outside_the_classes_names_its_place_and_the_fix(digits, frame, tmp_path):
    frame.assign(label=frame["label"] + 1).to_csv(tmp_path / "in.csv", index=False)
    row = digits.labels.tolist().index(9) + 2
    with pytest.raises(BadData, match=rf"in.csv, row {row}, column 'label': .*classes='1..10'"):
        rowcall.evaluate(digits.path, [tmp_path / "in.csv", digits.csv], label="label")
    assert not readers()
    report = rowcall.evaluate(digits.path, tmp_path / "in.csv", label="label", classes="1..10")
    assert report["accuracy"] == (digits.predicted == digits.labels).mean()


def test_keep_leaves_out_and_counts_each_kind_of_bad_row():
    data = {"x": [[1, 2], [-1, 2], None, [np.nan, 1], [1, 1], [2, 2]], "target": [5, 5, 5, 5, None, 8]}
    report = rowcall.evaluate(model_of(total), data, label="target", on_error="keep")
    assert (report.rows, report.skipped, report["mae"]) == (2, 4, 3)


def test_the_page_names_the_worst_row_as_the_file_numbers_it(digits, tmp_path):
    rowcall.evaluate(digits.path, digits.csv, label="label", report=tmp_path / "page.html")
    worst = digits.probabilities[range(450), digits.labels].argmin() + 2
    page = (tmp_path / "page.html").read_text()
    assert page.split("<h3>row ")[1].startswith(f"{worst}<")
    assert page.count("digits.csv</p>") == 1


def test_calls_that_cannot_work(digits, frame, tmp_path):
    frame[:0].to_csv(tmp_path / "header.csv", index=False)
    for data, options, message in [
        (tmp_path / "header.csv", {}, "no rows to judge"),
        (frame[:0], {}, "no rows to judge"),
        ([frame, frame[:0]], {"uneven": "reset"}, "none in 'data set 2'"),
        (frame, {"uneven": "longest"}, "uneven="),
        ([digits.csv, digits.csv], {}, "each data set once"),
        (frame, {"report": tmp_path / "data.csv"}, "report="),
        (frame, {"report": tmp_path / "missing" / "page.html"}, "report="),
    ]:
        with pytest.raises(rowcall.InvalidInput, match=message):
            rowcall.evaluate(digits.path, data, label="label", **options)


@pytest.mark.parametrize(
    ("column", "first"),
    [
        (pa.array([b"a", b"a", b"\xff"]), "a"),
        (pa.array([bytes(16), bytes(16), b"\xff" * 16], pa.uuid()), "00000000-0000-0000-0000-000000000000"),
        (pa.array(pd.cut([1, 2, 9], [0, 5, 10])), "(0, 5]"),
    ],
)
def test_groups_of_any_type(column, first):
    data = pa.table({"a": [1, 2, 3], "b": [1, 2, 3], "y": [2.5, 4, 6], "g": column})
    groups = rowcall.evaluate(model_of(total), data, label="y", by="g").groups
    assert (len(groups), groups[first]["mae"]) == (2, 0.25)

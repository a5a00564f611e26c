"""Labels as arrays, and results as frames."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import metrics as sk
from sklearn.linear_model import LinearRegression, LogisticRegression

import rowcall

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(90, 2)), RANDOM.permutation(90), ["a", "b"])
Y = pd.Series(np.where(X["a"] + RANDOM.normal(size=90) > 0, "yes", "no"), X.index, name="y")


@pytest.fixture(scope="module")
def trained():
    return LogisticRegression().fit(X.to_numpy(), Y)


@pytest.mark.parametrize(
    "label",
    [Y, Y.rename(None), Y.astype("category"), Y.to_numpy(), pl.Series(Y.tolist()), pa.array(Y), Y.tolist()],
)
def test_labels_of_any_kind_go_with_data_of_any_kind(trained, label):
    model, expected = rowcall.load(trained, optimize="off"), trained.score(X.to_numpy(), Y)
    for data in (X, X.to_numpy(), pl.from_pandas(X).lazy(), iter([X[:7], X[7:]])):
        assert rowcall.evaluate(model, data, label=label)["accuracy"] == expected


def test_the_column_that_a_series_came_from_is_no_feature(trained):
    expected = trained.score(X.to_numpy(), Y)
    assert rowcall.evaluate(trained, X.assign(y=Y == "yes"), label=Y)["accuracy"] == expected
    assert rowcall.compare(trained, trained, X, label=Y.to_numpy()).b["accuracy"] == expected
    assert rowcall.optimize(trained, X, label=Y).metrics["original"]["accuracy"] == expected


def test_several_targets():
    targets = pd.DataFrame(RANDOM.normal(size=(90, 2)), X.index, ["u", "v"])
    model = LinearRegression().fit(X, targets)
    for label in (targets, targets.to_numpy(), targets.to_numpy().tolist()):
        assert rowcall.evaluate(model, X, label=label)["r2"] == pytest.approx(model.score(X, targets))


def test_labels_that_may_be_of_other_rows_are_refused(trained):
    for data, label, words in (
        (X, Y.sort_index(), "in another order"),
        (X, Y[:5], "got 5 for 90 rows"),
        (iter([X]), Y[:5], "got 5 for 90 or more rows"),
        (iter([X[:5]]), Y, "got 90 for 5 rows"),
        (X, list(range(90)), "give the labels themselves as an array"),
        ("rows.csv", Y, "a column's name"),
        ([X, X], Y, "a column's name"),
    ):
        with pytest.raises(rowcall.InvalidInput, match=words):
            rowcall.evaluate(trained, data, label=label)


def test_a_frame_has_a_row_for_the_total_and_for_each_group():
    data = pd.DataFrame({"p": RANDOM.random(90), "y": np.arange(90) % 2, "site": ["n", "s", None] * 30})
    frame = rowcall.evaluate("column://p", data, label="y", by="site").to_frame()
    assert (frame.index.name, *frame.index) == ("site", "(all)", "n", "s", "(missing)")
    assert frame["rows"].tolist() == [90, 30, 30, 30]
    assert frame.loc["s", "roc_auc"] == pytest.approx(sk.roc_auc_score(data.y[1::3], data.p[1::3]))

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

import rowcall
from tests.jobs.harness import model_of

X = np.random.default_rng(0).normal(size=(200, 2))


def predicted(model, folder, **options):
    rowcall.predict(model, {"x": X}, to=folder / "out.parquet", **options)
    return pq.read_table(folder / "out.parquet").to_pydict()


@pytest.mark.parametrize(("positive", "column"), [(None, 1), ("no", 0)])
def test_a_threshold_replaces_the_models_own_label(tmp_path, positive, column):
    fitted = LogisticRegression(C=0.05).fit(X, np.where(X[:, 0] > 0, "yes", "no"))
    written = predicted(fitted, tmp_path, threshold=0.7, positive=positive)
    reached = fitted.predict_proba(X)[:, column] >= 0.7
    assert list(written) == ["label", "probabilities"]
    assert written["label"] == fitted.classes_[np.where(reached, column, 1 - column)].tolist()
    assert written["label"] != fitted.predict(X).tolist()


def test_logits_are_never_cut_as_if_they_were_probabilities(tmp_path):
    model = model_of(lambda x: x[:, 0])
    with pytest.raises(rowcall.InvalidInput, match="scores='logits'"):
        predicted(model, tmp_path, threshold=0.7, on_error="keep")
    written = predicted(model, tmp_path, threshold=0.7, scores="logits", classes="ham,spam")
    assert written["label"] == np.where(special.expit(X[:, 0]) >= 0.7, "spam", "ham").tolist()


@pytest.mark.parametrize(
    ("width", "options", "words"),
    [
        (3, {"threshold": 0.5}, "two classes"),
        (2, {"threshold": 0.5, "top_k": 1}, "got both"),
        (2, {"threshold": 70}, "from 0 to 1"),
        (2, {"positive": 1}, "go with threshold="),
    ],
)
def test_wrong_calls(tmp_path, width, options, words):
    with pytest.raises(rowcall.InvalidInput, match=words):
        predicted(model_of(lambda x: np.ones((len(x), width)), gives=(None, width)), tmp_path, **options)

"""A text that is filled before its vectorizer: "" is a text there, and a gap is not."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import rowcall


def filled(texts):
    return texts.fillna("nothing").to_numpy().ravel()


@pytest.mark.parametrize(
    "steps",
    [
        [SimpleImputer(strategy="constant", fill_value="nothing"), FunctionTransformer(np.ravel)],
        [SimpleImputer(strategy="most_frequent"), FunctionTransformer(np.ravel)],
        [FunctionTransformer(filled)],
    ],
)
def test_an_empty_text_is_not_filled(steps, tmp_path):
    frame = pd.DataFrame({"note": ["good day", "bad day", np.nan, "bad day"] * 20, "n": 1.0})
    texts = make_column_transformer((make_pipeline(*steps, CountVectorizer()), ["note"]))
    pipeline = make_pipeline(texts, Ridge()).fit(frame, [1, 2, 9, 3] * 20)
    model, rows = rowcall.load(pipeline, example=frame[:4]), frame[:3].assign(note=["", np.nan, "good day"])
    right = pipeline.predict(rows)
    assert abs(right[0] - right[1]) > 0.1
    with rowcall.Engine(model) as engine:
        np.testing.assert_allclose(engine.predict(rows)["prediction"], right)
    np.testing.assert_allclose(rowcall.predict(model, rows)["prediction"], right)
    rows[1:].to_csv(path := tmp_path / "rows.csv", index=False)
    np.testing.assert_allclose(rowcall.predict(model, path)["prediction"], right[1:])

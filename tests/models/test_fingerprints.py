"""Stored caches and decisions hold fingerprints. The texts here are those that earlier releases hashed."""

import hashlib
import json

import joblib
import pandas as pd
import sklearn
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

import rowcall

ROWS = pd.DataFrame(
    {
        "plan": pd.Series(["a", "", None], dtype=object),
        "city": ["x", "y", "y"],
        "note": ["aa bb", "cc", "dd"],
        "day": pd.date_range("2024", periods=3, unit="s"),
        "visits": pd.array([1, None, 3], "Int64"),
        "size": pd.Categorical([1, 2, 2]),
        "unused": 1,
    }
)


def spec(name, dtype):
    return f"TensorSpec(name='{name}', dtype=dtype('{dtype}'), shape=(None,))"


def test_an_estimators(tmp_path):
    steps = make_column_transformer(
        (OneHotEncoder(), ["plan"]),
        (make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder()), ["city"]),
        (CountVectorizer(), "note"),
        (OrdinalEncoder(), ["day"]),
        (MissingIndicator(features="all"), ["visits", "size"]),
    )
    joblib.dump(make_pipeline(steps, Ridge()).fit(ROWS, [1, 2, 3]), path := tmp_path / "m.joblib")
    specs = [spec(name, "float64" if name in ("visits", "size") else "<U") for name in ROWS.columns[:-1]]
    text = (
        f"('sklearn', '{sklearn.__version__}', ([{', '.join(specs)}], 'frame', "
        "['plan', 'city', 'note', 'day', 'visits', 'size', 'unused'], "
        "[('category', True, None, False), ('category', True, nan, True), ('document', False, nan, False), "
        "('time', False, nan, True), ('number', False, nan, False), ('number', False, nan, False)], "
        "{'visits': [Int64Dtype()], 'size': [1, 2]}, ('day', TimeType(unit='s', zone=None))), "
        f"({spec('prediction', 'float64')},))"
    )
    expected = hashlib.sha256(hashlib.sha256(path.read_bytes()).digest() + text.encode()).hexdigest()
    assert rowcall.load(path, example=ROWS[:2]).fingerprint == expected


def test_a_boosters(tmp_path):
    rows = ROWS[["city", "size", "unused"]].astype({"city": "category"})
    fitted = xgboost.XGBRegressor(n_estimators=1, enable_categorical=True).fit(rows, [1, 2, 3])
    fitted.save_model(path := tmp_path / "m.ubj")
    features = (
        "[Feature(name='city', kind='category', categories=('x', 'y'), dtype=None, booleans=False), "
        "Feature(name='size', kind='category', categories=(1, 2), dtype='int64', booleans=False), "
        "Feature(name='unused', kind='number', categories=(), dtype=None, booleans=False)]"
    )
    signature = (
        f"Signature(inputs=({spec('city', '<U')}, {spec('size', 'float64')}, {spec('unused', 'float64')}), "
        f"outputs=({spec('prediction', 'float32')},))"
    )
    text = json.dumps(["xgboost", xgboost.__version__, features, signature])
    expected = hashlib.sha256(hashlib.sha256(path.read_bytes()).digest() + text.encode()).hexdigest()
    assert rowcall.load(path).fingerprint == expected

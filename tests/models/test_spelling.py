"""A known category in another spelling is refused, and not scored as a new one."""

import re

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

import rowcall
from rowcall import InvalidInput
from rowcall.engine.job_engine import JobEngine
from tests.jobs.harness import command

PLANS = pd.DataFrame({"plan": ["free", "pro", "007"] * 20})
AMOUNTS = np.arange(60.0) % 3


@pytest.mark.parametrize("optimize", ["auto", "off"])
@pytest.mark.parametrize("library", ["sklearn", "lightgbm"])
def test_another_spelling_is_refused_unless_the_check_is_off(library, optimize, tmp_path):
    if library == "sklearn":
        fitted = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge()).fit(PLANS, AMOUNTS)
    else:
        settings = {"verbose": -1, "num_threads": 1, "min_data_per_group": 5}
        fitted = lightgbm.train(settings, lightgbm.Dataset(PLANS.astype("category"), AMOUNTS), 2)
    joblib.dump(fitted, path := tmp_path / "m.joblib")
    strict, lenient = (rowcall.load(path, optimize=optimize, check_spelling=on) for on in (True, False))
    assert strict.fingerprint != lenient.fingerprint  # or a cache would answer what the check refuses
    with rowcall.Engine(strict) as engine, rowcall.Engine(lenient) as other:
        unseen = engine.predict({"plan": ["new"]})["prediction"]
        spellings = {"PRO": "pro", "pro ": "pro", "\uff50ro": "pro", "7": "007", "7.0": "007"}
        for wrong, right in spellings.items():
            with pytest.raises(InvalidInput, match=rf"'plan'.*'{right}'.*'{wrong}'.*check_spelling=False"):
                engine.predict({"plan": ["free", wrong]})
            assert other.predict({"plan": [wrong]})["prediction"] == unseen
    rows = pd.DataFrame({"plan": ["free"] * 299 + ["PRO"]})
    lenient.fingerprint = strict.fingerprint  # as in a cache from before the check
    rowcall.predict(lenient, rows[-1:], cache=tmp_path / "cache")
    for cache in (None, tmp_path / "cache", tmp_path / "cache"):
        got = rowcall.predict(strict, rows, on_error="keep", cache=cache)["prediction"]
        assert got.isna().tolist() == [False] * 299 + [True]


@pytest.mark.parametrize("wrap", [lambda fitted: fitted, make_pipeline], ids=["alone", "in a pipeline"])
def test_catboost_knows_an_integer_in_one_spelling(wrap, tmp_path):
    rows = PLANS.assign(store=[7, 12] * 30)
    fitted = catboost.CatBoostRegressor(
        8, cat_features=list(rows), verbose=0, thread_count=1, allow_writing_files=False
    ).fit(rows, AMOUNTS + rows["store"])
    model, path = rowcall.load(wrap(fitted)), tmp_path / "in.csv"
    for store in ("7.0", "007", " 7"):
        path.write_text(f"plan,store\nfree,12\nfree,{store}\n")
        with pytest.raises(rowcall.RowcallError, match=r"'store'.*category '7'"):
            rowcall.predict(model, path)
    path.write_text("plan,store\n007,7\nfree,8.0\n")
    expected = fitted.predict([["007", 7], ["free", 8]])
    np.testing.assert_array_equal(rowcall.predict(model, path)["prediction"], expected)


@pytest.mark.parametrize("ordinal", [False, True])
def test_an_onnx_graphs_encoders(ordinal, tmp_path):
    skl2onnx = pytest.importorskip("skl2onnx", exc_type=ImportError)
    lenient = {"handle_unknown": "use_encoded_value", "unknown_value": -1}
    encoder = OrdinalEncoder(**lenient) if ordinal else OneHotEncoder(handle_unknown="ignore")
    rows = PLANS.assign(land=["de", "fr"] * 30)
    fitted = make_pipeline(encoder, Ridge()).fit(rows, AMOUNTS)
    types = [(name, skl2onnx.common.data_types.StringTensorType([None, 1])) for name in rows]
    (path := tmp_path / "m.onnx").write_bytes(
        skl2onnx.to_onnx(fitted, initial_types=types).SerializeToString()
    )
    with rowcall.Engine(path) as engine, rowcall.Engine(rowcall.load(path, check_spelling=False)) as other:
        (unseen,) = engine.predict({"plan": [["new"]], "land": [["de"]]}).values()
        assert unseen == pytest.approx(fitted.predict(rows[:1].assign(plan="new"))[0], abs=1e-6)
        with pytest.raises(InvalidInput, match=r"'plan'.*'pro'.*'PRO'"):
            engine.predict(misspelt := {"plan": [["PRO"]], "land": [["de"]]})
        assert [*other.predict(misspelt).values()] == [unseen]


SHOPS = pd.DataFrame({"plan": ["free", "pro", "007"] * 20, "shop": ["a", "b"] * 30})


@pytest.mark.parametrize("options", [{}, {"processes": True}], ids=["threads", "processes"])
@pytest.mark.parametrize("unknown", ["ignore", "error"])
def test_a_job_runs_one_row_for_all_that_share_a_refused_category(unknown, options, monkeypatch):
    fitted = make_pipeline(OneHotEncoder(handle_unknown=unknown), Ridge()).fit(SHOPS, AMOUNTS)
    random, model = np.random.default_rng(0), rowcall.load(fitted)
    values = {"plan": ["free", "pro", "007", "PRO", "7", "new"], "shop": ["a", "b", "a", "B"]}
    rows = pd.DataFrame({name: random.choice(each, 3000) for name, each in values.items()})
    bad = rows.isin(["PRO", "7", "B", *["new"] * (unknown == "error")])
    submit, requests = JobEngine.submit, []
    monkeypatch.setattr(JobEngine, "submit", lambda *a: requests.append(a) or submit(*a))
    got, good = rowcall.predict(model, rows, on_error="keep", **options), ~bad.any(axis=1)
    assert got["error"].isna().tolist() == good.tolist()
    np.testing.assert_allclose(got["prediction"][good], fitted.predict(rows[good]), atol=1e-12)
    for number in np.flatnonzero(~good):  # a row with two bad values may name either
        named = re.search(rf"row {number + 1}: input '(\w+)'.*(?:not|got) '(\w+)'", got["error"][number])
        assert bad[named[1]][number] and rows[named[1]][number] == named[2]
    assert len(requests) < 200


def test_a_job_shows_a_librarys_warning_once(tmp_path):
    encoder = OneHotEncoder(handle_unknown="ignore", drop="first")
    joblib.dump(make_pipeline(encoder, Ridge()).fit(PLANS, AMOUNTS), model := tmp_path / "m.joblib")
    pd.DataFrame({"plan": ["new"] * 200_000}).to_parquet(data := tmp_path / "in.parquet")
    done = command("predict", model, data, "-o", tmp_path / "out.parquet", "--optimize", "off")
    assert done.stderr.count("Found unknown categories") == 1

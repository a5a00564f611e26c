import os

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.stats import binomtest

import rowcall
from tests.jobs.harness import model_of, total


def test_a_model_against_one_that_sees_less(digits):
    original = rowcall.load(digits.path)

    def blurred(pixels):
        return original.run({"X": np.minimum(pixels, 5)})

    other, expected = rowcall.load(blurred, example=digits.rows[:2]), blurred(digits.rows)
    report = rowcall.compare(digits.path, other, digits.csv, label="label", inputs={"X": "pixel*"})
    gaps = np.abs(expected["output_probability"] - digits.probabilities).max(axis=1)
    right_a, right_b = digits.predicted == digits.labels, expected["output_label"] == digits.labels
    assert report.agreement == (expected["output_label"] == digits.predicted).mean() < 1
    assert report.max_difference == pytest.approx(gaps.max(), abs=1e-5)
    assert gaps[report.furthest[0].row - 2] == pytest.approx(gaps.max(), abs=1e-5)
    assert (report.a["accuracy"], report.b["accuracy"]) == (right_a.mean(), right_b.mean())
    test = binomtest(int((right_a & ~right_b).sum()), int((right_a != right_b).sum()))
    assert report.test.p_value == pytest.approx(test.pvalue)
    assert min(report.rows_per_second) > 0


def test_rows_stay_paired_when_the_models_fail_on_different_ones():
    def fussy(x):
        if (x == 7).any():
            raise ValueError("seven")
        return x.sum(axis=1) + (x[:, 0] == 5)

    models = [model_of(function, (None, None)) for function in (total, fussy)]
    data = {"x": [[1], [7, 1], [-1], [2, 2], [5], [3, 3], None, [4]]}
    report = rowcall.compare(*models, data, on_error="keep")
    assert (report.rows, report.skipped, report.disagreements) == (5, 3, 1)
    assert [(extreme.row, extreme.size) for extreme in report.furthest] == [(5, 1)]
    with pytest.raises(rowcall.ModelError, match=r"model B: the data, row 2: .*seven"):
        rowcall.compare(*models, {"x": data["x"][:2]})


def test_an_input_that_neither_model_has(digits):
    with pytest.raises(rowcall.InvalidInput, match="neither model has the input 'image', only 'X'"):
        rowcall.compare(digits.path, digits.path, digits.csv, inputs={"image": "pixel*"})


def test_each_job_can_run_its_model_in_other_processes(tmp_path):
    def elsewhere(x, home=os.getpid()):  # noqa: B008
        if os.getpid() != home and (x == 2).any():
            os._exit(1)
        return np.full(len(x), float(os.getpid() != home))

    model, data = model_of(elsewhere, takes=(None,), independence="independent"), {"x": [0.0], "l": [1.0]}
    rows, out = {"x": [0.0, 2.0]}, tmp_path / "out.parquet"
    assert rowcall.predict(model, rows, to=out, on_error="keep", processes=True) == (2, 1)
    assert pq.read_table(out)["y"].to_pylist() == [1, None]
    options = {"label": "l", "metrics": ["mae"], "processes": True}
    assert rowcall.evaluate(model, data, **options)["mae"] == 0
    report = rowcall.compare(model, model, data, **options)
    assert report.a["mae"] == report.b["mae"] == 0

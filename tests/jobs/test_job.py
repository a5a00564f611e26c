"""A job's parts may run anywhere, and its errors name options as the caller types them."""

import pickle
from functools import reduce

import numpy as np
import pytest

import rowcall
from rowcall.data.dataset import DataSet
from rowcall.engine.job_engine import JobEngine
from rowcall.errors import with_flags
from rowcall.jobs.comparison import CompareJob
from rowcall.jobs.evaluation import EvaluateJob
from rowcall.jobs.interleave import interleave
from rowcall.jobs.scorer import Scorer
from rowcall.metrics import BadRow, Evaluation, Options
from tests.jobs.harness import model_of, total

ROWS = np.random.default_rng(0).normal(size=(90, 3))
DATA = {"x": ROWS[:, :2], "y": ROWS[:, 2]}


def in_three_parts(job, models):
    dataset = DataSet(DATA)
    with JobEngine(models[0]) as first, JobEngine(models[-1]) as last:
        scorers = [Scorer(engine, "stop") for engine in (first, last)[: len(models)]]
        job.plan(scorers, {dataset.name: dataset.schema})
        (batch,) = interleave([dataset], job.columns, "relocate")
        parts = [
            pickle.dumps(pickle.loads(pickle.dumps(job)).run_part(scorers, [batch.slice(start, start + 30)]))
            for start in (60, 0, 30)
        ]
    return job.finish(reduce(job.merge, map(pickle.loads, parts)))


def test_an_evaluation_in_pickled_parts_equals_the_whole():
    report = in_three_parts(EvaluateJob("y", None, None, Options(), "stop", None), [model_of(total)])
    assert report.to_dict() == rowcall.evaluate(model_of(total), DATA, label="y").to_dict()
    assert report["mae"] == pytest.approx(np.abs(ROWS[:, :2].sum(axis=1) - ROWS[:, 2]).mean())


def test_a_comparison_in_pickled_parts_equals_the_whole():
    models = [model_of(total), model_of(lambda x: np.maximum(x.sum(axis=1), 0))]
    report = in_three_parts(CompareJob("y", None, Options(), "stop", None, 1e-4), models)
    whole = rowcall.compare(*models, DATA, label="y")
    assert (report.rows, report.test, report.furthest) == (90, whole.test, whole.furthest)
    assert report.disagreements == (ROWS[:, :2].sum(axis=1) < 0).sum()


@pytest.mark.parametrize(
    ("text", "options", "keyword", "flag"),
    [
        ("a,b,y\n1,2,3\n", {"label": "nope"}, "label=: no column", "--label: no column"),
        ("a,b,y\n1,2,3\n", {"inputs": "nope"}, "inputs['x']: no column", "--input x: no column"),
        ("a,b,c,y\n1,2,3,4\n", {}, "as in inputs={'x': 'b,c'}", "as in --input x=b,c"),
        ("1.5,2,3\n4,5,6\n", {}, "Give header_row=0 if", "Give --header-row 0 if"),
        ('a,b,y\n"1,234",2,3\n', {}, "give decimal='.' or", "give --decimal . or"),
        ("a,b,y\n1,,3\n1,2,3\n", {}, "give on_error='keep'", "give --on-error keep"),
    ],
)
def test_options_keep_their_spelling_through_every_wrapper(tmp_path, text, options, keyword, flag):
    (path := tmp_path / "in.csv").write_text(text)
    model, options = model_of(total), {"label": "y"} | options
    for job, models in ((rowcall.evaluate, [model]), (rowcall.compare, [model, model])):
        with pytest.raises(rowcall.InvalidInput) as caught:
            job(*models, path, **options)
        assert keyword in str(caught.value)
        assert "--" not in str(caught.value)
        assert flag in with_flags(caught.value)


def test_a_bad_row_keeps_its_place_and_options_when_pickled():
    with pytest.raises(BadRow) as caught:
        Evaluation([rowcall.TensorSpec("y", float, (None, 3))]).update({"y": np.eye(3)}, np.array([1, 2, 3]))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.position, error.in_label, error.reason) == (2, True, str(caught.value))
    assert with_flags(error).endswith("pass --classes 1..3")

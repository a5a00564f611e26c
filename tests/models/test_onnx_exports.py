"""Ordinary exports whose declarations are wrong or say too little."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import rowcall
from rowcall.models.model import fingerprint_of
from tests.graphs import reference, save, to_onnx

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)


def predict_file(model, rows, folder):
    pd.DataFrame(rows, columns=list("abc")).to_csv(folder / "in.csv", index=False)
    rowcall.predict(model, folder / "in.csv", to=folder / "out.csv")
    return pd.read_csv(folder / "out.csv").to_numpy()


def test_a_forest_with_two_targets_has_two_columns(tmp_path):
    forest = RandomForestRegressor(3, random_state=0).fit(X, X[:, :2])
    model = rowcall.load(save(tmp_path, to_onnx(forest, X[:1])))
    assert model.signature.outputs[0].shape == (None, 2)
    np.testing.assert_allclose(predict_file(model, X, tmp_path)[:, -2:], forest.predict(X), atol=1e-5)


@settings(max_examples=40)
@given(
    batch=st.sampled_from(["N", "1"]),
    width=st.integers(1, 3),
    last=st.sampled_from(["Squeeze", "Identity"]),
    declared=st.sampled_from(["[N]", "[N,1]", "[N,2]", "[1]", "[N,1,1]"]),
    rows=st.integers(0, 4),
)
def test_any_declared_output_shape_gives_a_true_signature(
    tmp_path_factory, batch, width, last, declared, rows
):
    body = (
        f"<float[3,{width}] w = {{{str(list(range(3 * width)))[1:-1]}}}> {{ z = MatMul(x, w) y = {last}(z) }}"
    )
    model = rowcall.load(
        save(tmp_path_factory.mktemp("m"), f"g (float[{batch},3] x) => (float{declared} y) {body}")
    )
    expected = X[:rows] @ np.arange(3 * width).reshape(3, width)
    expected = expected[:, 0] if (last, width) == ("Squeeze", 1) else expected
    assert model.independence == "independent" and "row by row" not in model.independence_reason
    assert model.signature.outputs[0].fits(expected.shape)
    with rowcall.Engine(model) as engine:
        np.testing.assert_allclose(
            engine.predict(X[:rows])["y"], expected.astype("f"), atol=1e-5, strict=True
        )


def test_only_a_coupled_squeezed_graph_leaves_its_cached_answers(tmp_path):
    path = save(
        tmp_path, "g (float[N,3] x) => (float[N] y) <int64[1] a = {1}> { z = ReduceSum(x, a) y = Squeeze(z) }"
    )
    plain = fingerprint_of(hashlib.sha256(path.read_bytes()).digest(), "onnx", "cpu", None)
    coupled = rowcall.load(path, independence="coupled")
    assert rowcall.load(path).fingerprint == plain != coupled.fingerprint
    np.testing.assert_allclose(predict_file(coupled, X, tmp_path)[:, -1], X.sum(axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("axes", "warned"),
    [
        ("time,batch,1", True),
        ("seq_len,Batch_Size,1", True),
        ("T,B,1", True),
        ("?,1,batch", True),
        ("batch,time,1", False),
        ("batch,batch,1", False),
        ("A,B,1", False),
        ("2,batch,1", False),
    ],
)
def test_a_batch_axis_that_is_not_the_first_is_reported(tmp_path, axes, warned):
    model = rowcall.load(save(tmp_path, f"g (float[{axes}] x) => (float[{axes}] y) {{ y = Neg(x) }}"))
    assert ("input 'x' has its 'batch' axis" in (model.traits.batch_axis_warning or "")) == warned


def test_blank_cells_reach_an_imputer(tmp_path):
    pipeline, rows = make_pipeline(SimpleImputer(), Ridge()).fit(X, X[:, 1]), X.copy()
    rows[3, 1] = np.nan
    written = predict_file(save(tmp_path, to_onnx(pipeline, X[:1])), rows, tmp_path)
    np.testing.assert_allclose(written[:, -1].astype(float), pipeline.predict(rows), atol=1e-5)


TREE = """ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2],
    nodes_featureids=[0,0,0], nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_values=[0.0,0.0,0.0],
    nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0], nodes_missing_value_tracks_true=[%d,0,0],
    target_treeids=[0,0], target_nodeids=[1,2], target_ids=[0,0], target_weights=[1.0,2.0]>"""
STEPS = {
    "{out} = Neg({x})": False,
    "{out} = ai.onnx.ml.Imputer<imputed_value_floats=[1.0], replaced_value_float=-1.0>({x})": False,
    "{out}_gap = IsNaN({x}) {out} = Where({out}_gap, zero, {x})": True,
    "{out}_there = Equal({x}, {x}) {out} = Where({out}_there, {x}, zero)": True,
    "{out}_low = Less({x}, zero) {out} = Where({out}_low, zero, {x})": False,
    "{out} = " + TREE % 1 + "({x})": True,
}


@settings(max_examples=40)
@given(*[st.lists(st.sampled_from(list(STEPS)), max_size=2)] * 2, st.sampled_from("ab"))
def test_an_input_takes_missing_values_if_no_nan_of_it_comes_out(tmp_path_factory, left, right, second):
    body, ends = [], []
    for branch, (name, steps) in enumerate([("a", left), (second, right)]):
        for number, step in enumerate(steps):
            body.append(step.format(x=name, out=(name := f"t{branch}{number}")))
        ends.append(name)
    head = "g (float[N,1] a, float[N,1] b) => (float[N,1] y) <float zero = {0}>"
    path = save(tmp_path_factory.mktemp("m"), f"{head} {{ {' '.join(body)} y = Add({', '.join(ends)}) }}")
    answer = reference(path, {"a": np.float32([[np.nan]]), "b": np.float32([[1]])})["y"]
    assert rowcall.load(path).signature.inputs[0].column.takes_missing == np.isfinite(answer).all()


def test_a_tree_without_tracks_takes_no_missing_values(tmp_path):
    model = rowcall.load(save(tmp_path, f"g (float[N,1] x) => (float[N,1] y) {{ y = {TREE % 0}(x) }}"))
    with pytest.raises(rowcall.InvalidInput, match="None"):
        model.signature.check([[None]])


def test_an_ort_file_is_run_like_its_onnx_file(digits, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 3
    onnxruntime.InferenceSession(digits.path, options)
    model = rowcall.load(tmp_path / "m.ort")
    assert (model.classes, model.independence) == (tuple(range(10)), "independent")
    np.testing.assert_allclose(
        model.run({"X": digits.rows})["output_probability"], digits.probabilities, atol=1e-5
    )
    (tmp_path / "m.ort").write_bytes((tmp_path / "m.ort").read_bytes()[:200])
    with pytest.raises(rowcall.ModelError, match=r"cannot load .*m\.ort"):
        rowcall.load(tmp_path / "m.ort")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_split_model_runs_in_a_child_that_was_forked_while_it_ran():
    code = """
import os, signal, sys, threading, numpy as np, rowcall
model, parent, inside = rowcall.load(sys.argv[1]), os.getpid(), threading.Semaphore(0)
inputs = {s.name: np.ones([n or 1 for n in s.shape], s.dtype) for s in model.signature.inputs}
expected, first = model.run(inputs), model.stages[0]
run = first.model.run
first.model.run = lambda x: run(x) if os.getpid() != parent else (inside.release(), threading.Event().wait())
for _ in range(first.calls):
    threading.Thread(target=model.run, args=[inputs], daemon=True).start()
    inside.acquire()
if child := os.fork():
    sys.exit(os.waitpid(child, 0)[1] != 0)
signal.alarm(30)
assert all((array == expected[name]).all() for name, array in model.run(inputs).items())
"""
    folder = os.path.join(os.path.dirname(__file__), "../split/format_1")
    subprocess.run([sys.executable, "-c", code, folder], check=True)

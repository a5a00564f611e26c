import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import rowcall
from rowcall import InvalidInput, ModelError
from tests.graphs import parse, reference, save, times, to_onnx

X = np.arange(12, dtype=np.float32).reshape(6, 2) - 3


def predict(model, inputs):
    with rowcall.Engine(model) as engine:
        return engine.predict(inputs)


def test_the_example_agrees_with_plain_onnx_runtime(digits):
    model = rowcall.load(digits.path)
    assert [str(spec) for spec in model.signature.outputs] == [
        "output_label: int64 [?]",
        "output_probability: float32 [?, 10]",
    ]
    assert model.classes == tuple(range(10))
    answer = predict(model, digits.rows)
    np.testing.assert_array_equal(answer["output_label"], digits.predicted)
    np.testing.assert_allclose(answer["output_probability"], digits.probabilities, atol=1e-5)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize(
    "kind", [RandomForestClassifier(10, random_state=0), LogisticRegression(max_iter=9999)]
)
def test_a_scikit_learn_export_keeps_its_classes(tmp_path, kind, zipmap):
    rows, target = load_wine(return_X_y=True)
    rows, labels = rows.astype(np.float32), np.array(["rosé", "red", "white"])[target]
    exported = to_onnx(kind.fit(rows, labels), rows[:1], options={"zipmap": zipmap}, target_opset=17)
    model = rowcall.load(save(tmp_path, exported))
    predicted, scores = predict(model, rows).values()
    assert model.classes == ("red", "rosé", "white")
    assert predicted.tolist() == kind.predict(rows).tolist()
    np.testing.assert_allclose(scores, kind.predict_proba(rows), atol=1e-4)


def test_inner_tensors_can_be_outputs(tmp_path):
    path = save(
        tmp_path, "g (float[N,2] x) => (float[N,2] y) { inner = Relu(x) y = RandomUniformLike(inner) }"
    )
    model = rowcall.load(path, outputs=["inner"])
    assert model.independence == "independent"  # the random node is not needed for it
    assert model.fingerprint != rowcall.load(path).fingerprint
    np.testing.assert_array_equal(predict(model, X)["inner"], np.maximum(X, 0))
    with pytest.raises(InvalidInput, match="unknown output 'iner': the model has 'inner', 'y'"):
        rowcall.load(path, outputs=["iner"])


def test_a_weight_listed_as_an_input_is_not_required(tmp_path):
    graph = parse(times(3))
    graph.graph.input.append(onnx.helper.make_tensor_value_info("k", onnx.TensorProto.FLOAT, []))
    model = rowcall.load(save(tmp_path, graph))
    assert model.independence == "independent"
    np.testing.assert_array_equal(predict(model, X)["y"], 3 * X)


@pytest.mark.parametrize(
    ("body", "batched"),
    [
        ("{ y = Neg(x) }", True),
        ("<int64[2] s = {1, -1}> { y = Reshape(x, s) }", False),
        ("{ y = Softmax<axis=0>(x) }", False),
        ("{ q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }", False),
    ],
)
def test_an_export_for_one_row_takes_many(tmp_path, body, batched):
    path = save(tmp_path, "g (float[1,2] x) => (float[1,2] y) " + body)
    model = rowcall.load(path)
    assert (model.independence, model.signature.inputs[0].shape) == ("independent", (None, 2))
    assert ("row by row" not in model.independence_reason) == batched
    expected = np.concatenate([reference(path, {"x": row[None]})["y"] for row in X])
    np.testing.assert_array_equal(predict(model, X)["y"], expected)


def test_an_output_declared_with_the_example_batch_size_follows_the_rows(tmp_path):
    model = rowcall.load(save(tmp_path, "g (float[N,2] x) => (float[1,2] y) { y = Neg(x) }"))
    assert (model.independence, model.signature.outputs[0].shape) == ("independent", (None, 2))
    np.testing.assert_array_equal(predict(model, X)["y"], -X)


def test_strings_bools_halves_and_odd_names(tmp_path):
    graph = parse(
        "g (string[N] s, bool[N] b, float16[N] h) => (string[N] t, bool[N] c, float16[N] i)"
        "{ t = Identity(s) c = Not(b) i = Neg(h) }"
    )
    model = save(tmp_path, onnx.compose.add_prefix(graph, "a/b:"))
    inputs = {"a/b:s": [b"abc", "é\0x"], "a/b:b": [True, False], "a/b:h": [0.5, 2]}
    answer = {name: array.tolist() for name, array in predict(model, inputs).items()}
    assert answer == {"a/b:t": ["abc", "é\0x"], "a/b:c": [False, True], "a/b:i": [-0.5, -2]}
    arrays = {name: np.array(value, object if name == "a/b:s" else None) for name, value in inputs.items()}
    assert rowcall.load(model).run(arrays)["a/b:t"][0] == "abc"


def test_scalars_and_outputs_with_no_row_axis(tmp_path):
    path = save(
        tmp_path, "g (float[N,2] x, float k) => (float s) { y = Mul(x, k) s = ReduceSum<keepdims=0>(y) }"
    )
    assert rowcall.load(path).independence == "coupled"
    total = predict(path, {"x": X, "k": 2})["s"]
    assert (total.shape, total) == ((), 2 * X.sum())
    with pytest.raises(InvalidInput, match="cannot be independent: the input k"):
        rowcall.load(path, independence="independent")


def test_any_layout_in_memory_gives_the_same_values(tmp_path):
    model = rowcall.load(save(tmp_path, times(2)))
    for rows in (X[::-2], np.asfortranarray(X), X.astype(X.dtype.newbyteorder())):
        np.testing.assert_array_equal(model.run({"x": rows})["y"], 2 * rows)


def test_an_input_that_is_also_an_output_is_copied(tmp_path):
    model = rowcall.load(save(tmp_path, times(2)), outputs=["x", "y"])
    answer = model.run({"x": X})["x"]
    np.testing.assert_array_equal(answer, X)
    assert not np.shares_memory(answer, X)


@pytest.mark.parametrize("ending", ["model.close()", "pass"])
def test_a_model_with_threads_runs_and_ends_after_a_fork(tmp_path, ending):
    code = f"""
import os, signal, sys, numpy as np, rowcall.host
rowcall.host.usable_cpus = lambda: 12
model = rowcall.load(sys.argv[1])
if child := os.fork():
    sys.exit(os.waitpid(child, 0)[1] != 0)
signal.alarm(30)
assert (model.run(dict(x=np.ones((1 << 18, 2), "f")))["y"] == 2).all()
{ending}
"""
    subprocess.run([sys.executable, "-c", code, save(tmp_path, times(2))], check=True)


def test_a_sparse_constant_is_read_from_beside_the_model(tmp_path):
    proto = parse("g (float[N,2] x) => (float[N,2] y) { y = Mul(x, k) }")
    values = onnx.numpy_helper.from_array(np.float32([3]), "values")
    (tmp_path / "k.bin").write_bytes(values.raw_data)
    onnx.external_data_helper.set_external_data(values, "k.bin")
    values.ClearField("raw_data")
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.int64([1])), [2])
    proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["k"], sparse_value=sparse))
    np.testing.assert_array_equal(predict(save(tmp_path, proto), X)["y"], X * [0, 3])

    proto.graph.node[0].attribute[0].sparse_tensor.values.external_data.add(key="offset", value="-4")
    with pytest.raises(ModelError, match="'values' has a bad offset"):
        rowcall.load(save(tmp_path, proto))


def test_zero_rows(digits, minilm):
    shapes = [array.shape for array in predict(digits.path, digits.rows[:0]).values()]
    assert shapes == [(0,), (0, 10)]
    empty = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], np.zeros((0, 5), int))
    assert predict(minilm("onnx/model.onnx"), empty)["last_hidden_state"].shape == (0, 5, 384)


def test_external_weights_are_fingerprinted_and_never_read_again(tmp_path):
    weights = np.random.default_rng(0).normal(size=(2, 2000)).astype(np.float32)
    graph = parse("g (float[N,2] x) => (float[N,2,1000] y) { z = MatMul(x, w) y = Reshape(z, s) }")
    for name, array in {"w": weights, "s": np.array([-1, 2, 1000])}.items():
        graph.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    path, data = tmp_path / "m.onnx", tmp_path / "m.data"
    onnx.save(graph, path, save_as_external_data=True, location=data.name, size_threshold=0)
    model, original = rowcall.load(path), data.read_bytes()
    data.write_bytes(bytes(4) + original[4:])
    assert rowcall.load(path).fingerprint != model.fingerprint
    data.write_bytes(original[:100])
    np.testing.assert_allclose(predict(model, X)["y"].reshape(6, -1), X @ weights, atol=1e-5)
    with pytest.raises(ModelError, match=r"m\.data is cut short"):
        rowcall.load(path)
    data.unlink()
    with pytest.raises(ModelError, match=r"cannot read .*m\.data: No such file"):
        rowcall.load(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "0 bytes"),
        (b"PK\3\4 a zip", "another format"),
        (b"version https://git-lfs.github.com", "Git LFS"),
    ],
)
def test_a_file_that_is_no_model_says_why(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        rowcall.load(tmp_path / "m.onnx")


def test_what_the_runtime_refuses_is_the_callers_fault(minilm):
    ones = np.ones((1, 4), int)
    good = {"input_ids": ones, "attention_mask": ones, "token_type_ids": 0 * ones}
    with rowcall.Engine(minilm("onnx/model.onnx")) as engine:
        with pytest.raises(InvalidInput, match=r"'input_ids' of shape \[1, 600\][^/]*'/embeddings[^(]*$"):
            engine.predict(dict.fromkeys(good, np.ones((1, 600), int)))
        with pytest.raises(InvalidInput, match=r"'input_ids'.*999999"):
            engine.predict(good | {"input_ids": 999_999 * ones})
        with pytest.raises(
            InvalidInput, match="'attention_mask': expected sequence_length 4, as in 'input_ids'"
        ):
            engine.predict(good | {"attention_mask": ones[:, :3]})


@pytest.mark.parametrize(
    ("graph", "steady"),
    [
        (times(2), True),
        ("g (float[N,2] x) => (float[N,2] y) { s = Shape(x) y = Expand(x, s) }", True),
        ("g (float[N,2] x, int64[2] s) => (float[A,B] y) { t = Abs(s) y = Tile(x, t) }", False),
    ],
)
def test_only_a_graph_whose_time_follows_its_shapes_may_run_on_the_event_loop(tmp_path, graph, steady):
    assert rowcall.load(save(tmp_path, graph)).traits.predictable_time == steady


def test_rows_run_one_by_one_never_get_a_neighbours_output(tmp_path):
    body = "{ m = ReduceMax(x) top = Equal(x, m) s = Squeeze(top) y = Compress(x, s) }"
    with rowcall.Engine(
        save(tmp_path, "g (float[1,3] x) => (float[K] y) " + body), workers=1, max_wait=20, max_batch=3
    ) as engine:
        futures = [engine.submit([row]) for row in ([1, 0, 0], [2, 2, 0], [np.nan] * 3)]
        assert [future.result()["y"].tolist() for future in futures] == [[1], [2, 2], []]


@pytest.mark.parametrize(
    ("graph", "other"),
    [
        ("g (float[N,2] x, float[1] k) => (float[N,2] y) { y = Mul(x, k) }", [2]),
        ("g (float[N,2] x, float[C] k) => (float[N,2] y) { y = Sub(x, k) }", [1, 2]),
        ("g (float[N,2] x, float[M,2] k) => (float[N,M] y) { y = Gemm<transB=1>(x, k) }", X[:3]),
    ],
)
def test_a_coupled_graphs_inputs_may_differ_in_their_first_axis(tmp_path, graph, other):
    path, inputs = save(tmp_path, graph), {"x": X, "k": np.float32(other)}
    np.testing.assert_array_equal(predict(path, inputs)["y"], reference(path, inputs)["y"])


def test_a_one_hot_pipeline_is_probed_on_its_own_categories(tmp_path):
    rows, labels = np.array([["a", "x"], ["b", "y"], ["c", "x"]], object), [0, 1, 0]
    pipeline = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(rows, labels)
    model = rowcall.load(save(tmp_path, to_onnx(pipeline, rows[:1].astype(str), target_opset=17)))
    assert model.independence == "independent"
    assert predict(model, model.traits.example)["output_label"].tolist() == [
        0
    ]  # the printed curl line sends this
    with pytest.raises(InvalidInput, match=r"'X' of shape \[1, 2\].*Unknown Category"):
        predict(model, [["z", "x"]])


@pytest.mark.skipif(os.environ.get("ROWCALL_TEST_ALL") != "1", reason="it needs 7 GB of memory")
def test_one_weight_above_2_gib(tmp_path):
    proto = parse("g (int64[N] i) => (float[N,1024] y) { y = Gather(table, i) }")
    table = proto.graph.initializer.add(name="table", data_type=1, dims=(530_000, 1024), data_location=1)
    table.external_data.add(key="location", value="weights")
    weights = np.memmap(tmp_path / "weights", np.float32, "w+", shape=tuple(table.dims))
    weights[-1] = np.arange(1024)
    weights.flush()
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    answer = rowcall.load(tmp_path / "m.onnx").run({"i": np.array([0, 529_999])})["y"]
    np.testing.assert_array_equal(answer, weights[[0, -1]])

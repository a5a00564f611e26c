import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import rowcall
from rowcall import ModelError, Signature, TensorSpec
from rowcall.models.model import set_verdict, verdict_of
from rowcall.models.verdict import Verdict
from tests.doubles import rows
from tests.graphs import reference, save

SIGNATURE = Signature([TensorSpec("x", "float32", (None, 2))], [TensorSpec("y", "float32", (None, 2))])
AXIS = "<int64[1] a = {0}, int64 z = {0}, float big = {500}, float p = {0.5}, bool yes = {1}>"


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("m = ReduceMean(x, a) y = Sub(x, m)", "moved by"),
        ("y = Softmax<axis=0>(x)", "moved by"),
        ("y = CumSum(x, z)", "moved by"),
        ("m = ReduceMax(x) k = Max(m, big) y = Div(x, k)", "moved by"),  # only a huge neighbour shows it
        ("y = ReduceSum(x, a)", "has shape"),
        ("y = Transpose(x)", "has shape"),
        ("y = Unique<axis=0, sorted=0>(x)", "has shape"),  # only equal rows show it
        ("y = RandomNormalLike(x)", "random"),
        ("y = Dropout(x, p, yes)", "random"),
        ("y = If(yes) <then_branch = t () => (float[N,2] u) { u = RandomUniformLike(x) }, "
         "else_branch = e () => (float[N,2] v) { v = Neg(x) }>", "random"),
    ],
)  # fmt: skip
def test_a_coupled_graph_is_found(tmp_path, body, reason):
    model = rowcall.load(save(tmp_path, f"g (float[N,2] x) => (float[A,B] y) {AXIS} {{ {body} }}"))
    assert model.independence == "coupled" and type(model.independence) is str
    assert reason in model.independence_reason
    assert verdict_of(model).random == (reason == "random")


@pytest.mark.parametrize("body", ["y = Softmax<axis=1>(x)", "y = Log(x)", "y = Exp(x)", "y = Dropout(x, p)"])
def test_an_independent_graph_is_found(tmp_path, body):
    model = rowcall.load(save(tmp_path, f"g (float[N,2] x) => (float[N,2] y) {AXIS} {{ {body} }}"))
    assert model.independence == "independent"


def test_rows_that_are_stop_words_are_dropped_as_the_graph_says(tmp_path):
    graph = (
        'g (string[N] x) => (string[M] y) { y = StringNormalizer<stopwords=["or"], is_case_sensitive=1>(x) }'
    )
    with rowcall.Engine(save(tmp_path, graph)) as engine:
        assert engine.predict(["this", "or", "that"])["y"].tolist() == ["this", "that"]


@pytest.mark.parametrize(("file", "verdict"), [("model", "independent"), ("model_quantized", "coupled")])
def test_minilm_gives_each_caller_its_own_answer(minilm, caplog, file, verdict):
    path = minilm(f"onnx/{file}.onnx")
    vocabulary = json.loads(Path(minilm("tokenizer.json")).read_bytes())["model"]["vocab"]
    texts = ["the cat sat down", "stocks fell very sharply", "rain is expected today"]
    ids = [np.array([[101, *map(vocabulary.get, text.split()), 102]]) for text in texts]
    requests = [{"input_ids": i, "attention_mask": np.ones_like(i), "token_type_ids": 0 * i} for i in ids]
    with rowcall.Engine(path, workers=1, max_batch=3, max_wait=20) as engine:
        assert engine.replicas[0].independence == verdict
        for request, future in [(request, engine.submit(request)) for request in requests]:
            expected = reference(path, request)["last_hidden_state"]
            np.testing.assert_allclose(future.result()["last_hidden_state"], expected, atol=1e-5)
        assert engine.stats().batches == (1 if verdict == "independent" else 3)
    assert caplog.text.count("independence='independent'") == (verdict == "coupled")


def test_a_graph_that_runs_no_made_up_row_is_probed_on_real_ones(tmp_path):
    graph = "g (float[N,W] x) => (float[N,3] y) <int64[2] s = {0, 3}>"
    graph += "{ r = Reshape(x, s) y = Softmax<axis=%d>(r) }"
    for axis, verdict in enumerate(["coupled", "independent"]):
        path, x = save(tmp_path, graph % axis), np.arange(12, dtype=np.float32).reshape(4, 3) ** 0.5
        model = rowcall.load(path)
        assert model.independence == "auto"
        with rowcall.Engine(model, max_batch=2) as engine:
            np.testing.assert_allclose(engine.predict(x)["y"], reference(path, {"x": x})["y"], rtol=1e-6)
        assert model.independence == verdict


@pytest.mark.parametrize("mode", ["batched", "sequential", "inplace"])
@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        (lambda x: x * 2, "independent"),
        (lambda x: x - x.mean(axis=0), "coupled"),
        (lambda x: x[::-1], "coupled"),
    ],
)
def test_a_function_is_probed_on_real_rows_only(mode, function, verdict):
    seen = set()

    def watched(x):
        seen.update(x.ravel().tolist())
        return function(x)

    model = rowcall.load(watched, signature=SIGNATURE)
    with rowcall.Engine(model, mode=mode, max_batch=2) as engine:
        assert not seen
        for x in (rows(1), rows(1), rows(5), rows(2, 3, 900)):
            np.testing.assert_array_equal(engine.predict(x)["y"], function(x))
        assert (model.independence, seen <= {1, 2, 3, 5, 900}) == (verdict, True)
        assert engine.stats().rows_computed == 6


def test_a_random_function_is_found():
    random = np.random.default_rng(0)
    model = rowcall.load(lambda x: x + random.random(x.shape), signature=SIGNATURE)
    with rowcall.Engine(model) as engine:
        engine.predict(rows(1))
    assert (model.independence, verdict_of(model).random) == ("coupled", True)


def test_a_bad_first_row_decides_nothing():
    def picky(x):
        assert (x > 0).all()
        return x

    model = rowcall.load(picky, signature=SIGNATURE)
    with rowcall.Engine(model) as engine:
        with pytest.raises(ModelError):
            engine.predict(rows(1, -1))
        engine.predict(rows(1, 2))
    assert model.independence == "independent"


def test_the_override_leaves_the_callers_model_alone(tmp_path):
    model = rowcall.load(save(tmp_path, "g (float[N,2] x) => (float[N,2] y) { y = Softmax<axis=0>(x) }"))
    assert rowcall.load(model, independence="independent").independence == "independent"
    assert model.independence == "coupled"


def test_the_grounds_of_a_verdict_outlast_options_and_pickling_but_not_another_word(tmp_path):
    model = rowcall.load(save(tmp_path, "g (float[N,2] x) => (float[N,2] y) { y = Neg(x) }"))
    set_verdict(model, found := Verdict("independent", "it was built so", by_construction=True))
    wrapped = rowcall.load(model, outputs=["y"])
    assert verdict_of(pickle.loads(pickle.dumps(wrapped))) == verdict_of(wrapped) == found
    model.independence = "coupled"
    assert verdict_of(model).declared and not verdict_of(model).by_construction


def test_integer_rows_are_probed_at_different_magnitudes(tmp_path):
    graph = "g (uint8[N,32,32] x) => (float[N,32,32] y) { f = Cast<to=1>(x) m = ReduceMax(f) y = Div(f, m) }"
    assert rowcall.load(save(tmp_path, graph)).independence == "coupled"


@pytest.mark.parametrize("cache", [None, rowcall.Cache()])
def test_a_probe_on_rows_of_one_magnitude_is_repeated_when_others_come(cache):
    model = rowcall.load(lambda x: x / x.max(), signature=SIGNATURE)
    with rowcall.Engine(model, cache=cache, max_batch=1) as engine:
        engine.predict([[16, 1], [3, 16]])
        assert model.independence == "independent"
        assert engine.predict(rows(4, 8))["y"][:, 0].tolist() == [0.5, 1]
        assert model.independence == "coupled"


def test_a_list_of_texts_is_probed():
    model = rowcall.load(lambda text: [len(t) for t in text], example=["a"])
    with rowcall.Engine(model) as engine:
        assert engine.predict(["a", "bcd"])["output"].tolist() == [1, 3]
    assert model.independence == "independent"

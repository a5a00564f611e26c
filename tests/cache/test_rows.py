import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowcall
from rowcall import Cache, DeadlineExceeded, InvalidInput, ModelError, Overloaded, Signature, TensorSpec
from rowcall.wire.oip.datatypes import DTYPES
from tests.doubles import WAIT, Scaler, occupied, rows
from tests.graphs import reference, save, times
from tests.serving import until

MODES = ["batched", "sequential", "inplace"]


class Echo(rowcall.Model):
    independence, fingerprint = "independent", "echo"

    def __init__(self, **dtypes):
        specs = [TensorSpec(name, dtype, None) for name, dtype in dtypes.items()]
        self.signature, self.seen = Signature(specs, specs), 0

    def run(self, inputs):
        self.seen += len(next(iter(inputs.values())))
        return inputs


def seen(model):
    return [value for batch in model.batches for value in batch]


@pytest.mark.parametrize("mode", MODES)
def test_only_the_missing_rows_reach_the_model(tmp_path, mode):
    model, cache = Scaler(), Cache(tmp_path, namespace="n")
    with rowcall.Engine(model, mode=mode, cache=cache) as engine:
        engine.predict(rows(*range(10, 20)), outputs=["z"])
        model.batches.clear()
        answer = engine.predict(x := rows(*range(30)))
        assert sorted(seen(model)) == [*range(10), *range(20, 30)]
        np.testing.assert_array_equal(answer["y"], 2 * x, strict=True)
        answer["y"][:] = 0
        assert engine.predict(rows(29, 3), outputs=["y"])["y"].tolist() == rows(58, 6).tolist()
        stats = engine.stats()
    assert (stats.rows, stats.rows_computed, stats.cache_hits, stats.cache_writes_dropped) == (42, 30, 12, 0)
    with rowcall.Engine(model := Scaler(), mode=mode, cache=cache) as engine:
        np.testing.assert_array_equal(engine.predict(x)["z"], x + 1, strict=True)
    assert not model.batches


@pytest.mark.parametrize("width", [0, 1, 3, 40])
@pytest.mark.parametrize("dtype", [d for d in DTYPES.values() if d.kind in "iuf"], ids=str)
def test_every_bit_survives(tmp_path, dtype, width):
    x = np.random.default_rng(0).integers(0, 256, (60, 2 * width * dtype.itemsize), np.uint8).view(dtype)
    x[0], x[2] = 0, -0.0
    x[4:8].view(np.uint8)[:] = np.uint8([[255], [0], [254], [0]]) | 127  # NaNs with different payloads
    x, flags = x[::2, ::2], np.arange(30) % 2 > 0
    for computed in (True, False):
        with rowcall.Engine(model := Echo(x=dtype, flag=bool), cache=tmp_path) as engine:
            for part in (slice(10, 20), slice(None), slice(None, None, -1)):
                answer = engine.predict({"x": x[part], "flag": flags[part]})
                assert (answer["x"].tobytes(), answer["x"].shape) == (x[part].tobytes(), x[part].shape)
                np.testing.assert_array_equal(answer["flag"], flags[part], strict=True)
        assert model.seen == computed * len({(a.tobytes(), b) for a, b in zip(x, flags, strict=True)})


def test_rows_that_only_look_alike_are_kept_apart(tmp_path):
    raw = [
        [b"ab", b"c"],
        [b"a", b"bc"],
        [b"", b"abc"],
        [b"abc", b""],
        [b"\0", b"\xff"],
        [b"\0\0", b"\xff" * 99],
    ]
    requests = [{"b": raw, "s": ["", "é", "\0", "x" * 99, "", ""]}, {"b": [b"a", b"ab"], "s": ["bc", "c"]}]
    requests += [
        {"b": np.array(raw[0], object).reshape(shape), "s": [""]} for shape in ((1, 2, 1), (1, 1, 2))
    ]
    for computed in (10, 0):
        with rowcall.Engine(model := Echo(b=bytes, s=str), cache=tmp_path) as engine:
            for request in requests * 2:
                answer = {name: array.tolist() for name, array in engine.predict(request).items()}
                assert answer == {name: np.array(value, object).tolist() for name, value in request.items()}
        assert model.seen == computed


def test_outputs_whose_shapes_differ_between_requests():
    class Widest(Scaler):
        def run(self, inputs):
            return {"y": np.zeros((len(inputs["x"]), int(inputs["x"].max())))}

    with rowcall.Engine(Widest(outputs="y"), cache=Cache()) as engine:
        shapes = [engine.predict(rows(*x))["y"].shape for x in ([1], [3], [1], [3, 3], [1, 3], [1, 5])]
    assert shapes == [(1, 1), (1, 3), (1, 1), (2, 3), (2, 3), (2, 5)]


def test_a_row_is_computed_once_within_a_request_and_across_callers():
    engine, model, _ = occupied(cache=Cache())
    futures = [engine.submit(x) for x in (rows(0, 1, 1, 2), rows(2, 0, 3), rows(3))]
    model.gate.set()
    assert [future.result()["y"][:, 0].tolist() for future in futures] == [[0, 2, 2, 4], [4, 0, 6], [6]]
    assert (seen(model), engine.stats().cache_hits) == ([0, 1, 2, 3], 5)
    engine.close()


@pytest.mark.parametrize("ending", ["fails", "cancels", "times out"])
def test_followers_outlive_the_first_caller(ending):
    engine, model, _ = occupied(cache=Cache())
    first = engine.submit(
        rows(1, -1 if ending == "fails" else 2), timeout=0.2 if ending == "times out" else None
    )
    followers = [engine.submit(rows(1, 5)), engine.submit(rows(1))]
    if ending == "cancels":
        first.cancel()
    elif ending == "times out":
        assert isinstance(first.exception(WAIT), DeadlineExceeded)
    engine.swap(Scaler(10))  # they end on the model that accepted them
    model.gate.set()
    assert [future.result(WAIT)["y"][:, 0].tolist() for future in followers] == [[2, 10], [2]]
    assert ending != "fails" or isinstance(first.exception(), ModelError)
    engine.close()


def test_inplace_followers_time_out_or_outlive_the_first_caller():
    model = Scaler(held=True)
    with rowcall.Engine(model, mode="inplace", cache=Cache()) as engine, ThreadPoolExecutor(2) as callers:
        first = callers.submit(engine.predict, rows(1, -1))
        model.wait_until_entered()
        with pytest.raises(DeadlineExceeded):
            engine.predict(rows(1), timeout=0.02)
        follower = callers.submit(engine.predict, rows(1))
        until(lambda: len(engine._dispatcher.pool.unfinished()) == 2)
        model.gate.set()
        assert (type(first.exception()), follower.result()["y"][0, 0]) == (ModelError, 2)


def test_rows_that_nobody_waits_for_are_not_computed_and_waiting_is_bounded():
    engine, model, _ = occupied(cache=Cache(), max_queue=2)
    abandoned = [engine.submit(rows(1, 2)) for _ in range(2)]
    for x in (rows(1), rows(9)):
        with pytest.raises(Overloaded):
            engine.submit(x)
    assert all(future.cancel() for future in abandoned)
    kept = engine.submit(rows(9))
    model.gate.set()
    engine.close()
    assert (seen(model), kept.result()["y"][0, 0]) == ([0, 9], 18)


def test_errors_are_not_cached():
    with rowcall.Engine(model := Scaler(), cache=Cache()) as engine:
        for _ in range(2):
            with pytest.raises(ModelError):
                engine.predict(rows(-1))
    assert seen(model) == [-1, -1]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("independence", ["auto", "coupled"])
def test_a_coupled_model_is_cached_by_whole_request_and_a_random_one_never(tmp_path, mode, independence):
    random = np.random.default_rng(0)
    for name, function, computed in (
        ("c", lambda x: x - x.mean(), 5),
        ("r", lambda x: x + random.random(), 9),
    ):
        model = rowcall.load(function, example=rows(1), independence=independence)
        with rowcall.Engine(model, mode=mode, cache=Cache(tmp_path, namespace=name)) as engine:
            answers = [
                engine.predict(rows(*x))["output"][0, 0] for x in ([1, 3], [1, 3], [1, 5], [1], [1, 5])
            ]
            assert engine.stats().rows_computed == computed
        assert answers == [-1, -1, -2, 0, -2] if name == "c" else len(set(answers)) == 5


def test_a_graph_with_scalars_is_cached_whole(tmp_path):
    path = save(
        tmp_path, "g (float[N,2] x, float k) => (float s) { y = Mul(x, k) s = ReduceSum<keepdims=0>(y) }"
    )
    with rowcall.Engine(path, cache=tmp_path) as engine:
        answers = [engine.predict({"x": rows(1, 2), "k": k})["s"] for k in (1, 2, 1)]
        assert ([a.tolist() for a in answers], engine.stats().batches) == ([6, 12, 6], 2)


def test_rows_batched_under_an_override_do_not_answer_without_it(tmp_path):
    path = save(tmp_path, "g (float[N,2] x) => (float[N,2] y) { y = Softmax<axis=0>(x) }")
    with rowcall.Engine(rowcall.load(path, independence="independent"), workers=1, cache=tmp_path) as engine:
        assert engine.predict(rows(1, 2))["y"][0, 0] < 1
    with rowcall.Engine(path, cache=tmp_path) as engine:
        assert engine.predict(rows(1))["y"][0, 0] == 1


def test_a_function_needs_a_namespace_and_finds_its_rows_after_a_restart(tmp_path):
    with pytest.raises(InvalidInput, match="namespace"):
        rowcall.Engine(Scaler(), cache=tmp_path)
    for namespace, factor, computed in (("v1", 2, 4), ("v2", 3, 4), ("v1", 2, 0)):
        model = rowcall.load(lambda x, factor=factor: factor * x, example=rows(1))
        with rowcall.Engine(model, cache=Cache(tmp_path, namespace=namespace)) as engine:
            for x in (rows(7), rows(7), rows(1, 2, 7, 3)):
                np.testing.assert_array_equal(engine.predict(x)["output"], factor * x)
            assert engine.stats().rows_computed == computed


@pytest.mark.parametrize("namespace", ["n", None])
def test_models_without_fingerprints_never_share_rows_across_swaps(tmp_path, namespace):
    first, second = Scaler(2), Scaler(3)
    with rowcall.Engine(first, cache=Cache(tmp_path if namespace else None, namespace=namespace)) as engine:
        for model in (second, first, second, first):
            engine.predict(rows(1))
            second.factor += 1
            engine.swap(model)
            assert engine.predict(rows(1))["y"][0, 0] == model.factor
        assert engine.stats().rows_computed == (3 if namespace else 5)
        first.factor = 9
        for model in (first, second, first):
            engine.swap(model)
            assert engine.predict(rows(1))["y"][0, 0] == model.factor


def test_a_refitted_objects_method_is_not_answered_from_before(tmp_path):
    class Estimator:
        weight = 1

        def predict(self, x):
            return self.weight * x

    estimator = Estimator()
    cache = Cache(tmp_path, namespace="n")
    with rowcall.Engine(rowcall.load(estimator.predict, example=[1]), cache=cache) as engine:
        engine.predict([1, 1, 50, 900])
        assert engine.stats().cache_hits == 1  # the probe is not counted
        estimator.weight = 5
        engine.swap(rowcall.load(estimator.predict, example=[1]))
        assert engine.predict([1])["output"] == [5]


def test_a_request_that_a_swap_overtakes_is_still_run(monkeypatch):
    with rowcall.Engine(Scaler(), cache=Cache()) as engine:
        pool = engine._dispatcher.pool
        get = pool._scope.get

        def overtaken(keys):
            engine.swap(Scaler(10))
            until(lambda: pool._inner._wake._waiters)
            return get(keys)

        monkeypatch.setattr(pool._scope, "get", overtaken)
        assert engine.predict(rows(1), timeout=WAIT)["y"][0, 0] == 2


def test_requests_that_mostly_hit_are_bounded_too():
    engine, model, _ = occupied(cache=Cache(), max_queue=10)
    engine.submit(rows(*[0] * 7, 1))
    with pytest.raises(Overloaded):
        engine.submit(rows(*[2] * 8))
    model.gate.set()
    engine.close()


def test_closing_from_a_callback_loses_no_write(tmp_path):
    engine, model, first = occupied(cache=(cache := Cache(tmp_path, namespace="n")), mode="sequential")
    engine.submit(rows(1))
    first.add_done_callback(lambda _: engine.close())
    model.gate.set()
    first.result()
    engine.close()
    with rowcall.Engine(Scaler(), cache=cache) as engine:
        engine.predict(rows(0, 1))
        assert engine.stats().cache_hits == 2


def test_a_model_that_is_cheaper_than_its_lookups_is_said_to_be_once(tmp_path, caplog, minilm):
    with rowcall.Engine(minilm("onnx/model.onnx"), cache=Cache()) as engine:
        for n in range(60):
            engine.predict({"input_ids": [[n]], "attention_mask": [[1]], "token_type_ids": [[0]]})
    with rowcall.Engine(save(tmp_path, times(2)), cache=Cache(), max_batch=5000) as engine:
        for x in np.arange(100_000, dtype=np.float32).reshape(10, -1, 2):
            engine.predict(x)
    assert ["model.onnx> is cheaper" in m and str(tmp_path) in m for m in caplog.messages] == [True]


def test_many_threads_compute_each_row_once(tmp_path):
    model, start = Scaler(), threading.Barrier(6)

    def ask(seed):
        start.wait()
        for values in np.random.default_rng(seed).integers(0, 500, (100, 8)):
            assert engine.predict(rows(*values))["y"][:, 0].tolist() == (2 * values).tolist()

    with (
        rowcall.Engine(model, workers=3, cache=Cache(tmp_path, namespace="n")) as engine,
        ThreadPoolExecutor(6) as pool,
    ):
        list(pool.map(ask, range(6)))
    assert len(seen(model)) == len(set(seen(model)))


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    bodies = ["y = Neg(x) z = Abs(x)", "y = Abs(x) z = Neg(x)", "y = Softmax<axis=0>(x) z = Neg(x)"]
    head = "g (float[N,W] x) => (float[N,W] y, float[N,W] z) "
    return [save(folder, f"{head}{{ {body} }}", f"{n}.onnx") for n, body in enumerate(bodies)]


REQUESTS = st.tuples(
    st.lists(st.integers(-3, 3), min_size=1, max_size=6),
    st.sampled_from([1, 2, 30]),
    st.sampled_from(["y", "z", "zy"]),
)


@given(
    st.sampled_from(MODES), st.lists(REQUESTS | REQUESTS | st.integers(0, 2) | st.just("reopen"), max_size=25)
)
def test_any_history_agrees_with_the_uncached_model(graphs, mode, steps):
    folder, current, known = tempfile.mkdtemp(), 0, set()
    engine = rowcall.Engine(graphs[0], mode=mode, cache=folder)
    for step in steps:
        if step == "reopen":
            engine.close()
            engine = rowcall.Engine(graphs[current], mode=mode, cache=folder)
        elif isinstance(step, int):
            engine.swap(graphs[current := step])
        else:
            values, width, names = step
            x, before = rows(*values, width=width), engine.stats().rows_computed
            answer, expected = engine.predict(x, outputs=list(names)), reference(graphs[current], {"x": x})
            assert [(n, a.tobytes()) for n, a in answer.items()] == [
                (n, expected[n].tobytes()) for n in names
            ]
            units = [tuple(values)] if current == 2 else [(value,) for value in values]
            new = {(current, width, unit) for unit in units} - known
            assert engine.stats().rows_computed - before == sum(len(unit) for _, _, unit in new)
            known |= new
    engine.close()
    shutil.rmtree(folder)


class Labeller(rowcall.Model):
    """Its outputs are trusted, so they reach the cache as they are."""

    independence, fingerprint, traits = "independent", "labeller", rowcall.Traits(trusted_io=True)
    signature = Signature(Scaler().signature.inputs, [TensorSpec("label", str, (None,))])

    def __init__(self, label):
        self.label = label

    def run(self, inputs):
        return {"label": np.array([self.label] * len(inputs["x"]), object)}


@pytest.mark.parametrize(("label", "hits", "dropped"), [(np.str_("é"), 2, 0), ("\ud800", 0, 2)])
def test_numpy_strings_are_stored_and_what_cannot_be_is_dropped(tmp_path, label, hits, dropped):
    for _ in range(2):
        with rowcall.Engine(Labeller(label), cache=tmp_path) as engine:
            assert engine.predict(rows(1, 2))["label"].tolist() == [label] * 2
    assert (engine.stats().cache_hits, engine.stats().cache_writes_dropped) == (hits, dropped)

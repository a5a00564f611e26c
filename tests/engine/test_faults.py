"""Exits, forks, edits and long texts: each costs only the request that it concerns."""

import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowcall
from rowcall import Cache, Engine, ModelError
from rowcall.engine.batching.backlog import Backlog
from rowcall.engine.dispatcher import Dispatcher
from rowcall.engine.options import SERVING
from rowcall.engine.request import Request
from rowcall.models.config import ModelConfig
from rowcall.tensors import Rows
from tests.doubles import WAIT, Scaler, rows
from tests.graphs import save

NEGATE = "g (float[N,4] x) => (float[N,4] y) { y = Neg(x) }"
BROKEN = "g (float[N,4] x) => (float[N,4] y) <int64[2] s = {-1, 67}> { r = Reshape(x, s) y = Neg(r) }"


@pytest.mark.parametrize("ending", [SystemExit, GeneratorExit])
def test_an_exit_in_the_model_fails_only_its_own_request(ending):
    def picky(x):
        if (x < 0).any():
            raise ending("negative")
        return x

    with Engine(
        rowcall.load(picky, example=[1.0], independence="independent"), max_batch=3, max_wait=WAIT
    ) as engine:
        good, bad, other = [engine.submit([value]) for value in (1.0, -1.0, 2.0)]
        assert [each.result()["output"][0] for each in (good, other)] == [1, 2]
        assert isinstance(bad.exception(), ModelError)


def test_an_exit_while_loading_is_a_model_error(tmp_path):
    (tmp_path / "m.py").write_text("import sys\nsys.exit(3)\n")
    with pytest.raises(ModelError, match="SystemExit"):
        rowcall.load(f"{tmp_path / 'm.py'}:f")


@pytest.mark.parametrize("history", ["idle", "cache", "swapped"])
def test_a_graph_that_cannot_run_never_replaces_one_that_works(tmp_path, history):
    good, x = save(tmp_path, NEGATE), np.ones((100, 4), np.float32)
    (tmp_path / "broken").mkdir()
    for _ in range(2):  # the second engine finds the rows in the cache
        with Engine(good, cache=tmp_path / "cache") as engine:
            if history != "idle":
                engine.predict(x)
            if history == "swapped":
                engine.swap(good)
            with pytest.raises(ModelError, match="fails on rows"):
                engine.swap(save(tmp_path / "broken", BROKEN))
            assert engine.predict(2 * x)["y"][0, 0] == -2


def test_a_broken_graph_whose_input_was_renamed_is_refused_too(tmp_path):
    with Engine(save(tmp_path, NEGATE)) as engine, pytest.raises(ModelError, match="fails on rows"):
        engine.swap(save(tmp_path, BROKEN.replace(" x)", " z)").replace("(x,", "(z,")))


def test_a_replaced_worker_runs_the_code_that_its_siblings_run(tmp_path, monkeypatch):
    (tmp_path / "scaling_of_rows.py").write_text("FACTOR = 2\n")
    (tmp_path / "late_import.py").write_text("FACTOR = 5\n")
    (tmp_path / "score.py").write_text(
        "import os, scaling_of_rows\n"
        "def score(x):\n"
        "    if x[0] < 0:\n"
        "        os._exit(1)\n"
        "    return x * (__import__('late_import') if x[0] == 9 else scaling_of_rows).FACTOR\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = rowcall.load(f"{tmp_path / 'score.py'}:score", example=[1.0], independence="independent")
    with Engine(model, processes=True, workers=1) as engine:
        assert [engine.predict([x])["output"][0] for x in (1.0, 9.0)] == [2, 45]
        (tmp_path / "scaling_of_rows.py").write_text("FACTOR = 30\n")
        (tmp_path / "late_import.py").write_text("FACTOR = 50\n")
        with pytest.raises(ModelError):
            engine.predict([-1.0])
        assert engine.predict([1.0])["output"][0] == 2
        with pytest.raises(ModelError, match=r"late_import\.py has changed"):
            engine.predict([9.0])


def test_an_engine_made_after_a_fork_answers_though_the_model_was_running():
    script = """
        import os, signal, threading
        import rowcall

        class Scorer:
            running, go_on = threading.Event(), threading.Event()

            def __call__(self, x):
                if x[0] == 5:
                    self.running.set()
                    self.go_on.wait()
                return 2 * x

        model = rowcall.load(Scorer(), example=[1.0], independence="independent")
        engine = rowcall.Engine(model)
        engine.submit([5.0])
        Scorer.running.wait()
        if os.fork() == 0:
            signal.alarm(20)
            print(rowcall.Engine(model).predict([2.0])["output"][0], flush=True)
            os._exit(0)
        os.wait()
        Scorer.go_on.set()
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True) == "4.0\n"


def text_request(lengths):
    inputs = {"text": np.array(["a" * length for length in lengths], object)}
    return Request(Rows.measure(inputs, len(lengths), inputs), (), ("y",), lambda _: None)


@given(
    st.lists(
        st.lists(st.sampled_from([0, 5, 100, 3000, 10**5]), min_size=1, max_size=40), min_size=1, max_size=5
    )
)
def test_batches_of_text_keep_to_their_cost_and_take_each_row_once(requests):
    backlog, requests = Backlog(ModelConfig()), list(map(text_request, requests))
    for request in requests:
        backlog.add(request, now=0)
    taken = {request: [] for request in requests}
    while group := backlog.next_group(0):
        batch = backlog.take(group, workers=1, running_cost=0)
        cost = sum(Rows.measure(part.inputs, part.rows, part.inputs).cost for part in batch)
        assert cost <= group.sizer.limit or sum(part.rows for part in batch) == 1
        for part in batch:
            taken[part.whole or part] += range(part.start, part.start + part.rows)
        last = group
    assert all(numbers == list(range(request.rows)) for request, numbers in taken.items())
    assert backlog.rows == last.cost == 0


@pytest.mark.parametrize("cached", [False, True])
def test_a_large_request_runs_texts_of_like_length_together_and_keeps_its_order(cached, tmp_path):
    spans = []

    def measure(text, weight):
        lengths = np.array([len(each) for each in text])
        spans.append((lengths.min(), lengths.max()))
        return lengths * weight

    lengths, weights = 16 * np.random.default_rng(0).permutation(250), np.arange(250.0)
    model = rowcall.load(measure, example={"text": ["a"], "weight": [1.0]}, independence="independent")
    with Engine(model, cache=rowcall.Cache(tmp_path, namespace="a") if cached else None) as engine:
        spans.clear()
        (answers,) = engine.predict({"text": ["a" * n for n in lengths], "weight": weights}).values()
    assert answers.tolist() == (lengths * weights).tolist()
    assert len(spans) > 2 and np.ravel(spans).tolist() == sorted(np.ravel(spans))


def test_short_texts_do_not_raise_the_limit_for_long_ones():
    sizes = []

    def embed(text):
        sizes.append(sum(map(len, text)))
        return np.zeros(len(text))

    with Engine(rowcall.load(embed, example=["a"], independence="independent")) as engine:
        for _ in range(4):
            engine.predict(["hi"] * 512)
        sizes.clear()
        engine.predict(["word " * 500] * 512)
    assert sizes[0] <= 4096 * 16 and sum(sizes) == 512 * 2500


def test_a_server_looks_a_large_request_up_on_a_worker_and_in_pieces(monkeypatch):
    dispatcher, lookups = Dispatcher(Scaler(), ModelConfig(cache=Cache()), SERVING), []
    get = dispatcher.pool._scope.get

    def watched(keys):
        lookups.append((threading.current_thread(), len(keys)))
        return get(keys)

    monkeypatch.setattr(dispatcher.pool._scope, "get", watched)
    x = rows(*range(40_000))
    for _ in range(2):
        ended = threading.Event()
        request = dispatcher.offer(x, None, lambda _, ended=ended: ended.set())
        dispatcher.dispatch()
        assert ended.wait(WAIT)
        np.testing.assert_array_equal(request.result["y"], 2 * x)
    assert dispatcher.stats().cache_hits == dispatcher.stats().rows_computed == 40_000
    assert all(thread is not threading.current_thread() and count <= 16_384 for thread, count in lookups)
    dispatcher.close(None)


@pytest.mark.parametrize("optimize", ["off", "auto"])
def test_classes_that_are_numpy_strings_become_pythons_own(optimize):
    from sklearn.linear_model import LogisticRegression

    x, y = np.arange(8.0).reshape(4, 2), np.array([*np.array(list("aabb"))], object)
    estimator = LogisticRegression().fit(x, y)
    with rowcall.Engine(rowcall.load(estimator, optimize=optimize)) as engine:
        labels = engine.predict(x)["label"].tolist()
    assert labels == estimator.predict(x).tolist() and set(map(type, labels)) == {str}

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest

import rowcall
from rowcall import EngineClosed, ModelError
from rowcall.engine.serving_engine import ServingEngine
from rowcall.models.config import ModelConfig
from tests.doubles import WAIT, Scaler, occupied, rows
from tests.graphs import save, times
from tests.serving import until


@pytest.mark.parametrize("balance", ["fifo", "round_robin"])
@pytest.mark.parametrize("mode", ["batched", "sequential", "inplace"])
def test_swaps_under_load_are_all_or_nothing(tmp_path, mode, balance):
    paths = [save(tmp_path, times(factor), f"{factor}.onnx") for factor in range(1, 21)]
    x, stop, at_least, seen = rows(*range(1, 12)), threading.Event(), 1, set()

    def ask():
        while not stop.is_set():
            floor = at_least
            (factor,) = np.unique(engine.predict(x)["y"] / x)
            assert factor >= floor
            seen.add(factor)

    with (
        rowcall.Engine(paths[0], mode=mode, balance=balance, workers=3, max_batch=2) as engine,
        ThreadPoolExecutor(3) as pool,
    ):
        callers = [pool.submit(ask) for _ in range(3)]
        try:
            until(lambda: 1 in seen)
            for factor, path in enumerate(paths[1:], 2):
                engine.swap(path)
                at_least = factor
                assert [replica.fingerprint for replica in engine.replicas] == [
                    rowcall.load(path).fingerprint
                ] * 3
            until(lambda: 20 in seen)
        finally:
            stop.set()
        assert [caller.result() for caller in callers] == [None] * 3


def test_accepted_work_ends_on_the_old_model_while_the_new_one_answers():
    engine, old, running = occupied()
    queued = engine.submit(rows(1))
    engine.swap(new := Scaler(10, outputs="yzw"))
    assert engine.replicas == [new]
    assert {name: array[0, 0] for name, array in engine.predict(rows(1)).items()} == {
        "y": 10,
        "z": 2,
        "w": -1,
    }
    old.gate.set()
    engine.close()
    assert {name: array[0, 0] for name, array in queued.result().items()} == {"y": 2, "z": 2}
    assert running.done()
    assert engine.stats().requests == 3
    with pytest.raises(EngineClosed):
        engine.swap(old)


@pytest.mark.parametrize("cache", [None, rowcall.Cache()])
def test_a_swap_between_a_servers_submit_and_its_dispatch_wakes_the_old_model(cache):
    engine, answers = ServingEngine("m", "1", Scaler(), ModelConfig(cache=cache)), SimpleQueue()
    engine.current().submit({"x": rows(1)}, None, answers.put, None, "")
    engine.swap(Scaler(10))
    engine.dispatch()
    assert answers.get(timeout=WAIT).result["y"][0, 0] == 2
    engine.close(WAIT)


def test_the_engine_lets_go_of_a_model_that_was_replaced():
    with rowcall.Engine(Scaler()) as engine:
        engine.predict(rows(1))
        old = weakref.ref(engine.replicas[0])
        engine.swap(Scaler())
        until(lambda: gc.collect() >= 0 and old() is None)


def test_a_model_that_does_not_load_or_run_leaves_the_old_one(tmp_path):
    good = save(tmp_path, times(2))
    (tmp_path / "half.onnx").write_bytes(good.read_bytes()[:40])
    broken = (
        "g (float[N,2] x) => (float[N,2] y) <int64[1] i = {5}>"
        "{ j = Cast<to=7>(x) k = Abs(j) m = Add(k, i) y = GatherElements(x, m) }"
    )
    with rowcall.Engine(good) as engine:
        engine.predict(rows(1))
        for path in (tmp_path / "half.onnx", tmp_path / "absent.onnx", save(tmp_path, broken, "broken.onnx")):
            with pytest.raises(ModelError, match=path.name):
                engine.swap(path)
            assert engine.predict(rows(1))["y"][0, 0] == 2


def test_the_engine_closes_what_it_loaded_and_nothing_else():
    with rowcall.Engine("tests.doubles:Scaler") as engine:
        loaded = engine.replicas[0]
        engine.swap(loaded)
        engine.predict(rows(1))
        assert not loaded.closed
        engine.swap(mine := Scaler())
    assert (loaded.closed, mine.closed) == (True, False)


def test_a_replica_can_be_swapped_back_in_unless_it_was_closed(tmp_path):
    with rowcall.Engine(save(tmp_path, times(2))) as engine:
        old = engine.replicas[0]
        for model, factor in ((save(tmp_path, times(3)), 3), (old, 2), (Scaler(4), 4)):
            engine.swap(model)
            assert engine.predict(rows(1))["y"][0, 0] == factor
        old.close()
        with pytest.raises(ModelError, match="fails on rows"):
            engine.swap(old)


def test_an_example_shows_a_broken_model_before_the_swap():
    with pytest.raises(ModelError, match="poisoned"):
        rowcall.load(Scaler(), example=rows(-1))
    with pytest.raises(ModelError, match="ZeroDivisionError"):
        rowcall.load(lambda x: 1 / 0, signature=Scaler().signature, example=rows(1))

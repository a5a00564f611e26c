import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rowcall
from rowcall import EngineClosed, ModelError
from tests.doubles import Scaler, occupied, rows
from tests.graphs import save, times


@pytest.mark.parametrize("balance", ["fifo", "round_robin"])
@pytest.mark.parametrize("mode", ["batched", "sequential", "inplace"])
def test_swaps_under_load_are_all_or_nothing(tmp_path, mode, balance):
    paths = [save(tmp_path, times(factor), f"{factor}.onnx") for factor in range(1, 21)]
    x, stop, at_least = rows(*range(1, 12)), threading.Event(), 1

    def ask():
        seen = set()
        while not stop.is_set():
            floor = at_least
            (factor,) = np.unique(engine.predict(x)["y"] / x)
            assert factor >= floor
            seen.add(factor)
        return seen

    with (
        rowcall.Engine(paths[0], mode=mode, balance=balance, workers=3, max_batch=2) as engine,
        ThreadPoolExecutor(3) as pool,
    ):
        callers = [pool.submit(ask) for _ in range(3)]
        try:
            for factor, path in enumerate(paths[1:], 2):
                engine.swap(path)
                at_least = factor
                assert [replica.fingerprint for replica in engine.replicas] == [
                    rowcall.load(path).fingerprint
                ] * 3
        finally:
            stop.set()
        assert len(set.union(*(caller.result() for caller in callers))) > 1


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


def test_the_engine_closes_what_it_loaded_and_nothing_else(tmp_path):
    path = save(tmp_path, times(2))
    with rowcall.Engine(path) as engine:
        loaded = engine.replicas[0]
        engine.swap(loaded)
        assert engine.predict(rows(1))["y"][0, 0] == 2
        engine.swap(mine := Scaler())
    assert not mine.closed
    with pytest.raises(ModelError, match="closed"):
        loaded.run({"x": rows(1)})

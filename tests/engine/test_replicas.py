import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import rowcall
from rowcall import DeadlineExceeded, Overloaded
from rowcall.models.pickling import is_installed
from tests.doubles import WAIT, Scaler, rows

MODES = ["batched", "sequential", "inplace"]


class Fragile(Scaler):
    """Raises if two callers are ever inside."""

    thread_safe = False

    def __init__(self):
        super().__init__()
        self.inside = threading.Lock()

    def run(self, inputs):
        assert self.inside.acquire(blocking=False), "two callers in one replica"
        time.sleep(0.001)
        outputs = super().run(inputs)
        self.inside.release()
        return outputs


class Copyable(Fragile):
    def replicate(self):
        return Copyable()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("kind", "count"), [(Fragile, 1), (Copyable, 3)])
def test_a_model_that_is_not_thread_safe_has_one_caller_at_a_time(mode, kind, count, caplog):
    model = kind()
    engines = [rowcall.Engine(model, mode=mode, workers=3, max_batch=1) for _ in range(2)]
    with ThreadPoolExecutor(8) as callers:
        answers = callers.map(lambda n: engines[n % 2].predict(rows(n))["y"][0, 0], range(60))
        engines[0].swap(model)
        assert list(answers) == list(range(0, 120, 2))
    replicas = engines[1].replicas
    assert len(set(replicas)) == count
    assert ("not known to be thread-safe" in caplog.text) == (count == 1)
    for engine in engines:
        engine.close()
    assert [replica.closed for replica in replicas] == [False, True, True][:count]


def test_replicas_of_a_graph_share_one_session(digits):
    with rowcall.Engine(digits.path, workers=3) as engine:
        assert (len(engine.replicas), len(set(engine.replicas))) == (3, 1)


@pytest.mark.parametrize(
    ("balance", "order"), [("fifo", [1, 2, 1, 2, 0, 1]), ("round_robin", [1, 2, 0, 1, 2, 0])]
)
def test_inplace_lends_by_balance(balance, order):
    with rowcall.Engine(Copyable(), mode="inplace", workers=3, balance=balance) as engine:
        replicas = engine.replicas
        replicas[0].gate.clear()
        slow = threading.Thread(target=engine.predict, args=[rows(99)])
        slow.start()
        replicas[0].wait_until_entered()
        for value in range(6):
            if value == 2:  # by now the others have been free for longer
                replicas[0].gate.set()
                slow.join()
            engine.predict(rows(value))
    used = [next(i for i, replica in enumerate(replicas) if [value] in replica.batches) for value in range(6)]
    assert used == order
    assert set(replicas[1].threads) == {threading.current_thread()}


def test_inplace_times_only_the_wait_and_bounds_the_line():
    model = Scaler(held=True)
    with (
        rowcall.Engine(model, mode="inplace", workers=1, max_queue=1) as engine,
        ThreadPoolExecutor(2) as callers,
    ):
        running = callers.submit(engine.predict, rows(1), timeout=0.01)
        model.wait_until_entered()
        with pytest.raises(DeadlineExceeded):
            engine.predict(rows(2), timeout=0.05)
        waiting = callers.submit(engine.predict, rows(3))
        deadline = time.monotonic() + WAIT
        while not engine._dispatcher.pool._waiting and time.monotonic() < deadline:
            time.sleep(0.001)
        with pytest.raises(Overloaded):
            engine.predict(rows(4))
        model.gate.set()
        assert [future.result()["y"][0, 0] for future in (running, waiting)] == [2, 6]


def test_an_application_under_pythons_prefix_is_the_users_own_code():
    assert all(map(is_installed, (sys, json, pytest, rowcall)))
    for file in (f"{sys.base_prefix}/src/app/model.py", f"{rowcall.__path__[0]}_models/model.py"):
        assert not is_installed(SimpleNamespace(__file__=file))

import os
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rowcall
from rowcall import DeadlineExceeded, Engine, EngineClosed, InvalidInput, ModelError, host
from rowcall.engine.job_engine import JobEngine
from rowcall.engine.replicas import hang_detector
from rowcall.errors import Unavailable
from tests.doubles import WAIT
from tests.processes import (
    CRASH,
    EXIT,
    HANG,
    RAISE,
    WAIT_FOR_FILE,
    Moody,
    children,
    is_running,
    rows,
    segments,
)
from tests.serving import until


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = children()
    yield
    assert children() <= before and not segments()


@pytest.fixture
def moody(tmp_path):
    return Moody(tmp_path)


@pytest.fixture
def impatient(monkeypatch, moody):
    """It gives a run 0.2 s, but ends none before the model has met its trouble."""
    overdue = hang_detector.HangDetector.overdue
    monkeypatch.setattr(hang_detector, "_MIN_SECONDS", 0.2)
    monkeypatch.setattr(hang_detector.HangDetector, "overdue", lambda *a: moody.troubles() and overdue(*a))


def one_process(model, **options):
    return Engine(model, processes=True, workers=1, **options)


def pid_of(engine):
    return int(engine.predict(rows(1), timeout=WAIT)["pid"][0])


def test_a_graph_answers_as_the_runtime_does_on_a_process_a_cpu(digits, monkeypatch):
    monkeypatch.setattr(host, "usable_cpus", lambda: 2)
    before = children()
    with Engine(digits.path, processes=True) as engine:
        assert len(children() - before) == len(engine.replicas) == len(segments()) == 2
        label, scores = engine.predict(digits.rows).values()
    assert np.array_equal(label, digits.predicted)
    np.testing.assert_allclose(scores, digits.probabilities, atol=1e-6)


def test_every_kind_of_tensor_arrives_as_it_was():
    lock = threading.Lock()

    def echo(text, blob, numbers):
        with lock:
            return {"text": text, "blob": blob, "numbers": numbers[:, ::-1]}

    inputs = {
        "text": np.array(["", "a\0", "żółć 🐧"], object),
        "blob": np.array([b"\xff\0", b"", b"x" * 100_000], object),
        "numbers": np.arange(2**62, 2**62 + 6).reshape(3, 2),
    }
    with one_process(rowcall.load(echo, example=inputs)) as engine:
        for chosen in (slice(None), slice(1, 2)):
            given = {name: array[chosen] for name, array in inputs.items()}
            outputs = engine.predict(given)
            assert [a.tolist() for a in outputs.values()] == [a.tolist() for a in echo(**given).values()]
            assert all(array.flags.writeable for array in outputs.values())


def test_the_pages_of_a_large_request_are_handed_back():
    with one_process(rowcall.load(lambda x: x + 1, example=rows(1), independence="coupled")) as engine:
        x = np.arange(9e6)
        assert np.array_equal(engine.predict(x)["output"], x + 1)
        assert segments()[0].stat().st_size == 0


@pytest.mark.parametrize("mode", ["batched", "sequential", "inplace"])
def test_a_crash_fails_its_request_and_the_process_is_replaced(moody, mode, caplog):
    with one_process(moody, mode=mode) as engine:
        first = pid_of(engine)
        with pytest.raises(ModelError, match="Segmentation fault"):
            engine.predict(rows(CRASH))
        last = pid_of(engine)
    assert len({first, last, os.getpid()}) == 3
    assert f"replacing process {first}" in caplog.text
    assert [path.name for path in moody.folder.glob("closed-*")] == [f"closed-{last}"]


@pytest.mark.parametrize(
    ("poison", "timeout", "error", "message"),
    [(EXIT, None, ModelError, "status 3"), (HANG, 0.5, DeadlineExceeded, "timeout")],
)
def test_only_the_culprit_of_a_merged_batch_fails(moody, impatient, poison, timeout, error, message):
    with one_process(moody, max_batch=4, max_wait=WAIT) as engine:
        futures = [engine.submit(rows(x), timeout=timeout if x < 0 else None) for x in (1, poison, 2, 3)]
        with pytest.raises(error, match=message):
            futures.pop(1).result(WAIT)
        assert [future.result(WAIT)["y"][0] for future in futures] == [2, 4, 6]
    assert moody.troubles()[0][1] == 4 and len(moody.troubles()) <= 2


def test_a_slow_request_holds_up_none_that_it_was_merged_with_and_is_answered(moody, impatient):
    (moody.folder / "running").touch()
    with one_process(moody, max_batch=3, max_wait=WAIT) as engine:
        slow, *others = [engine.submit(rows(x)) for x in (WAIT_FOR_FILE, 1, 2)]
        assert [future.result(WAIT)["y"][0] for future in others] == [2, 4]
        (moody.folder / "running").unlink()
        assert slow.result(WAIT)["y"][0] == 2 * WAIT_FOR_FILE


@pytest.mark.parametrize("cache", [None, rowcall.Cache()])
def test_a_hung_worker_is_replaced_once_its_caller_has_left(moody, impatient, cache):
    with one_process(moody, max_batch=1, cache=cache) as engine:
        future = engine.submit(rows(HANG, 7))  # it runs in parts
        until(moody.troubles)
        future.cancel()
        assert pid_of(engine) != moody.troubles()[0][0]


def test_a_timeout_alone_costs_no_process(moody, monkeypatch):
    monkeypatch.setattr(hang_detector, "_MIN_SECONDS", WAIT)
    (moody.folder / "running").touch()
    with one_process(moody) as engine:
        first = pid_of(engine)
        with pytest.raises(DeadlineExceeded):
            engine.predict(rows(WAIT_FOR_FILE), timeout=0.2)
        (moody.folder / "running").unlink()
        assert pid_of(engine) == first


def test_max_run_ends_a_hang_that_has_no_timeout(moody):
    with one_process(moody, mode="inplace", max_run=1) as engine:
        with pytest.raises(ModelError, match="hung: no answer within 1 s"):
            engine.predict(rows(HANG))
        assert pid_of(engine) != moody.troubles()[0][0]


def test_a_run_is_overdue_at_ten_times_the_slowest_and_never_within_two_seconds():
    policy = hang_detector.HangDetector()
    assert [policy.overdue(1, seconds) for seconds in (1.9, 2.1)] == [False, True]
    policy.runs.extend([(4, 1.0), (2, 0.1)])
    assert [policy.overdue(*run) for run in ((1, 9), (1, 11), (8, 19), (8, 21))] == [False, True] * 2


def test_a_worker_that_is_killed_from_outside_fails_nobody(moody):
    (moody.folder / "running").touch()
    with one_process(moody) as engine:
        future = engine.submit(rows(WAIT_FOR_FILE))
        until(moody.troubles)
        os.kill(moody.troubles()[0][0], signal.SIGKILL)
        until(lambda: len(moody.troubles()) == 2)
        (moody.folder / "running").unlink()
        assert future.result(WAIT)["pid"][0] == moody.troubles()[1][0]


@pytest.mark.parametrize("mode", ["batched", "inplace"])
def test_the_others_answer_while_one_is_replaced(moody, mode):
    with Engine(moody, processes=True, workers=2, mode=mode) as engine:
        (moody.folder / "loading").touch()
        with pytest.raises(ModelError):
            engine.predict(rows(EXIT))
        assert len({pid_of(engine) for _ in range(20)}) == 1


@pytest.mark.parametrize("kills", [1, 2])
def test_a_worker_that_is_killed_as_it_loads_gets_a_second_try(moody, kills):
    (moody.folder / "loading").touch()
    seen = children()
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(one_process, moody)
        try:
            for _ in range(kills):
                until(lambda: children() - seen)
                [pid] = children() - seen
                os.kill(pid, signal.SIGKILL)
                seen.add(pid)
        finally:
            (moody.folder / "loading").unlink()
    if kills == 2:
        assert "as it loaded the model" in str(starting.exception())
    else:
        with starting.result() as engine:
            assert engine.predict(rows(3))["y"] == 6


def test_requests_fail_while_no_replacement_loads_and_not_after(moody):
    with one_process(moody) as engine:
        (moody.folder / "broken").touch()
        with pytest.raises(ModelError):
            engine.predict(rows(EXIT))
        with pytest.raises(Unavailable, match="the weights are gone"):
            engine.predict(rows(1))
        with pytest.raises(ModelError, match="cannot load the model: OSError: the weights are gone"):
            engine.swap(moody)
        (moody.folder / "broken").unlink()
        until(lambda: engine._dispatcher.ready)
        assert engine.predict(rows(1))["y"] == 2


def test_an_exception_costs_no_process_and_keeps_its_traceback(moody):
    with one_process(moody) as engine:
        first = pid_of(engine)
        with pytest.raises(ModelError, match="raised KeyError: 'a poisoned row'") as caught:
            engine.predict(rows(RAISE))
        assert pid_of(engine) == first
    assert 'raise KeyError("a poisoned row")' in "".join(traceback.format_exception(caught.value))


def test_close_with_a_timeout_ends_a_hung_worker(moody):
    engine = one_process(moody)
    future = engine.submit(rows(HANG))
    until(moody.troubles)
    engine.close(0.01)
    assert isinstance(future.exception(0), EngineClosed) and not is_running(moody.troubles()[0][0])


def test_workers_outlive_the_thread_that_made_the_engine(moody):
    with ThreadPoolExecutor(1) as pool:
        engine = pool.submit(one_process, moody).result()
        first = pool.submit(pid_of, engine).result()
    with engine:
        assert pid_of(engine) == first


def test_the_probe_the_cache_config_and_a_swap():
    def scaler(factor):
        return rowcall.load(lambda x, config: factor * x + len(config), example=rows(1))

    with one_process(scaler(2), cache=rowcall.Cache()) as engine:
        for _ in range(2):
            assert engine.predict(rows(1, 50))["output"].tolist() == [2, 100]
        assert (engine.replicas[0].independence, engine.stats().cache_hits) == ("independent", 2)
        ended, dispatcher = threading.Event(), engine._dispatcher
        request = dispatcher.offer_to(dispatcher.pool, rows(1), None, lambda _: ended.set(), config="abc")
        dispatcher.dispatch()
        assert ended.wait(WAIT) and request.result["output"] == 5
        engine.swap(rowcall.load(lambda x: x - x.mean(), example=rows(1)))
        assert engine.predict(rows(1, 51))["output"].tolist() == [-25, 25]
        assert engine.replicas[0].independence == "coupled"
        until(lambda: len(segments()) == 1)


FILE = """
import ctypes, os, sqlite3
import rowcall

libc = ctypes.CDLL(None)

def function(x):
    return x * (libc.abs(-2) if x[0] else os._exit(1))

function.example = [1.0]

class Lookup(rowcall.Model):
    signature = rowcall.Signature(*([rowcall.TensorSpec(n, "float64", (None,))] for n in ("x", "output")))

    def __init__(self):
        self.table = sqlite3.connect(":memory:")

    def run(self, inputs):
        x = inputs["x"]
        return {"output": x * (self.table.execute("select abs(-2)").fetchone()[0] if x[0] else os._exit(1))}
"""


@pytest.mark.parametrize("name", ["function", "Lookup"])
def test_a_file_may_hold_what_does_not_pickle_and_be_edited_later(tmp_path, name):
    (file := tmp_path / "native.py").write_text(FILE)
    with JobEngine(f"{file}:{name}", processes=True, workers=1) as engine:
        file.write_text(FILE.replace("-2", "-3"))
        with pytest.raises(ModelError, match="status 1"):
            engine.predict(rows(0))
        assert engine.predict(rows(4))["output"] == 8
    with pytest.raises(InvalidInput, match="cannot be sent to a worker process"):
        one_process(rowcall.load(f"{file}:{name}"))  # its owner may have changed it since


SCRIPT = """
import ctypes, functools, os, subprocess
import rowcall

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def stuck(x):
    if x[0] < 0:
        print(os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
        ctypes.PyDLL(None).sleep(60)
    return x * fibonacci(N)

N = 4
engine = rowcall.Engine(rowcall.load(stuck, example=[1.0]), processes=True, workers=1)
print(engine.predict([2.0])["output"][0], flush=True)
if not os.fork():
    os.read(0, 1)
    os._exit(0)
engine.predict([-1.0])
"""


def test_nothing_survives_kill_9_of_an_unguarded_script_not_even_for_its_fork(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        try:
            assert float(parent.stdout.readline()) == 6
            pids = parent.stdout.readline().split()
            assert list(map(is_running, pids)) == [True, True]
        finally:
            parent.kill()
        until(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize("options", [{"processes": 2}, {"max_run": 5}, {"processes": True, "max_run": 0}])
def test_bad_options_are_refused(moody, options):
    with pytest.raises(InvalidInput, match=list(options)[-1]):
        Engine(moody, **options)

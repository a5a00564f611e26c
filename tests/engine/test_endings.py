import asyncio
import gc
import subprocess
import sys
import threading
from concurrent.futures import wait

import numpy as np
import pytest

import rowcall
from rowcall import DeadlineExceeded, EngineClosed, Overloaded
from tests.doubles import WAIT, Scaler, occupied, rows
from tests.serving import until


def test_callers_of_a_hung_model_time_out_and_free_their_places():
    model = Scaler(held=True)
    with rowcall.Engine(model, workers=1, max_queue=1) as engine:
        running = engine.submit(rows(1), timeout=1)
        model.wait_until_entered()
        for timeout in (0.02, 0.02, 0, -1):
            with pytest.raises(DeadlineExceeded):
                engine.predict(rows(2), timeout=timeout)
        assert isinstance(running.exception(WAIT), DeadlineExceeded)
        model.gate.set()
    assert model.batches == [[1]]


def test_a_request_that_times_out_before_it_is_queued_takes_no_place(monkeypatch):
    engine, model, _ = occupied()
    pool = engine._dispatcher.pool

    def late(request, timeout, offer=pool.offer):
        until(lambda: not request.open)
        return offer(request, timeout)

    monkeypatch.setattr(pool, "offer", late)
    with engine:
        assert isinstance(engine.submit(rows(1), timeout=0.001).exception(WAIT), DeadlineExceeded)
        waiting = pool.waiting_rows
        model.gate.set()
    assert (waiting, model.batches) == (0, [[0]])


def test_a_full_queue_refuses_and_recovers():
    engine, model, _ = occupied(max_queue=3)
    accepted = engine.submit(rows(1, 2))
    with pytest.raises(Overloaded, match="max_queue"):
        engine.submit(rows(3, 4), timeout=WAIT)
    model.gate.set()
    accepted.result()
    assert len(engine.predict(rows(*range(50)))["y"]) == 50  # an empty queue takes any request
    assert engine.stats().requests == 3
    engine.close()


def test_cancelled_requests_are_not_run():
    engine, model, running = occupied(max_queue=3)
    cancelled = engine.submit(rows(1, 2, 3))
    assert cancelled.cancel()
    assert running.cancel()
    assert not wait([cancelled, running], WAIT).not_done

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.apredict(rows(4)), 0.01)
        await asyncio.sleep(0)

    asyncio.run(give_up())
    kept = engine.submit(rows(5))
    model.gate.set()
    engine.close()
    assert (model.batches, kept.result()["y"][0, 0]) == ([[0], [5]], 10)


def test_a_failed_part_stops_the_rest_of_its_request():
    model = Scaler()
    with rowcall.Engine(model, workers=1, max_batch=2) as engine, pytest.raises(rowcall.ModelError):
        engine.predict(rows(1, 2, -1, 4, 5, 6))
    assert model.batches == [[1, 2], [-1, 4]]


def test_close_finishes_accepted_work_and_ends_the_threads():
    engine, model, _ = occupied()
    queued = engine.submit(rows(1))
    threading.Timer(0.05, model.gate.set).start()
    engine.close()
    assert queued.result(0)["y"][0, 0] == 2
    model.threads[0].join(WAIT)
    assert not model.threads[0].is_alive()
    with pytest.raises(EngineClosed):
        engine.predict(rows(1))


def test_close_with_a_timeout_abandons_a_hung_model():
    engine, model, running = occupied()
    queued = engine.submit(rows(1))
    engine.swap(Scaler())
    engine.close(timeout=0.05)
    assert [type(future.exception(0)) for future in (running, queued)] == [EngineClosed] * 2
    engine.close()
    model.gate.set()


def test_a_callback_may_close_the_engine():
    engine, model, running = occupied()
    closed = threading.Event()
    running.add_done_callback(lambda _: (engine.close(), closed.set()))
    model.gate.set()
    assert closed.wait(WAIT)


def test_a_forgotten_engine_finishes_and_ends():
    engine, model, running = occupied()
    del engine
    gc.collect()
    model.gate.set()
    model.threads[0].join(WAIT)
    assert (running.done(), model.threads[0].is_alive()) == (True, False)


def test_an_idle_engine_wakes_no_thread(digits):
    code = """
import resource, sys, time, numpy, rowcall
engine = rowcall.Engine(sys.argv[1])
engine.submit(numpy.zeros((99, 64))).result()
time.sleep(0.5)
before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
time.sleep(1)
print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", code, digits.path], timeout=60)) <= 8


def test_a_forked_child_is_told_instead_of_hanging(digits):
    code = """
import os, sys, numpy, rowcall
engine = rowcall.Engine(sys.argv[1])
if not os.fork():
    try:
        engine.submit(numpy.zeros((1, 64))).result(20)
    except rowcall.EngineClosed as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert b"fork" in subprocess.check_output([sys.executable, "-c", code, digits.path], timeout=60)


def test_endless_rows_of_nothing_are_refused():
    with rowcall.Engine(Scaler()) as engine, pytest.raises(rowcall.InvalidInput, match="expected values"):
        engine.predict(np.zeros((10**12, 0), np.float32))

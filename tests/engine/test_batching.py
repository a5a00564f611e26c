import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowcall
from rowcall import InvalidInput, ModelError
from tests.doubles import WAIT, Scaler, occupied, rows
from tests.serving import until


def test_waiting_requests_merge_by_shape_up_to_max_batch():
    engine, model, _ = occupied(max_batch=4)
    requests = [rows(1, 2), rows(3, width=5), rows(4), rows(5, 6), rows(7, width=5)]
    futures = [
        engine.submit(x, outputs=names) for x, names in zip(requests, ["y", "z", "z", None, "y"], strict=True)
    ]
    model.gate.set()
    engine.close()
    assert model.batches == [[0], [1, 2, 4], [3, 7], [5, 6]]
    assert [list(future.result()) for future in futures] == [["y"], ["z"], ["z"], ["y", "z"], ["y"]]
    np.testing.assert_array_equal(futures[2].result()["z"], rows(5))
    stats = engine.stats()
    assert (stats.requests, stats.rows, stats.rows_computed, stats.batches, stats.cache_hits) == (
        6,
        8,
        8,
        4,
        0,
    )


def test_a_large_request_is_split_across_workers():
    model = Scaler(held=True)
    with rowcall.Engine(model, workers=3, max_batch=4) as engine:
        future = engine.submit(x := rows(*range(30)))
        for _ in range(3):
            model.wait_until_entered()
        model.gate.set()
        np.testing.assert_array_equal(future.result()["y"], 2 * x)
    assert max(map(len, model.batches)) == 4


def test_a_large_request_lets_small_ones_by():
    engine, model, _ = occupied(max_batch=2)
    engine.submit(rows(1, 2, 3, 4, 5, 6))
    engine.submit(rows(9))
    model.gate.set()
    engine.close()
    assert model.batches == [[0], [1, 2], [9], [3, 4], [5, 6]]


def test_sequential_runs_each_request_by_itself():
    engine, model, _ = occupied(mode="sequential", max_batch=2)
    for x in (rows(1), rows(2), rows(3, 4, 5)):
        engine.submit(x)
    model.gate.set()
    engine.close()
    assert model.batches == [[0], [1], [2], [3, 4, 5]]


def test_max_wait_holds_a_batch_until_it_is_full_or_due():
    model = Scaler()
    with rowcall.Engine(model, workers=2, max_batch=3, max_wait=WAIT) as engine:
        futures = [engine.submit(rows(value)) for value in range(4)]
        futures[0].result(WAIT / 2)
        assert model.batches == [[0, 1, 2]]
    assert futures[3].done()  # closing does not wait for company
    with rowcall.Engine(model, max_wait=0.01) as engine:
        assert engine.predict(rows(1), timeout=WAIT)["y"][0, 0] == 2


def test_one_bad_request_fails_alone():
    engine, model, _ = occupied()
    futures = {value: engine.submit(rows(value)) for value in [1, 2, 3, -1, 4, 5, 6]}
    with pytest.raises(InvalidInput):
        engine.submit([["a", "b"]])
    model.gate.set()
    with pytest.raises(ModelError, match="ValueError: a poisoned row"):
        futures.pop(-1).result()
    assert all(future.result()["y"][0, 0] == 2 * value for value, future in futures.items())
    engine.close()


def test_a_dropped_row_never_shifts_the_answers():
    class Filter(Scaler):
        def run(self, inputs):
            return super().run({"x": inputs["x"][inputs["x"][:, 0] != 7]})

    engine, model, _ = occupied(Filter(held=True))
    dropped, kept = engine.submit(rows(7)), engine.submit(rows(8))
    model.gate.set()
    assert kept.result()["y"].tolist() == [[16, 16]]
    assert "wrong number of rows" in str(dropped.exception())
    engine.close()


def test_inputs_must_agree_on_their_rows():
    model = rowcall.load(lambda x, mask: x * mask, example={"x": [1.0], "mask": [True]})
    with rowcall.Engine(model) as engine, pytest.raises(InvalidInput, match=r"'mask' of shape \[1\]"):
        engine.predict({"x": [1, 2], "mask": [True]})


def test_nobody_shares_memory():
    class Careless(Scaler):
        scratch = np.zeros((9, 2), np.float32)

        def run(self, inputs):
            super().run(inputs)
            out = self.scratch[: len(inputs["x"])]
            out[:] = inputs["x"]
            inputs["x"][:] = -5
            return {"y": out, "z": out}

    engine, model, first = occupied(Careless(held=True))
    x = rows(1)
    a, b = engine.submit(x), engine.submit(rows(2))
    x[:] = 99
    model.gate.set()
    a.result()["y"][:] = 0
    assert [f.result()["z"][0, 0] for f in (first, a, b)] == [0, 1, 2]
    assert b.result()["y"].base is None
    engine.predict(x)
    assert x[0, 0] == 99
    engine.close()


@given(
    mode=st.sampled_from(["batched", "sequential", "inplace"]),
    workers=st.integers(1, 3),
    max_batch=st.none() | st.integers(1, 9),
    spans=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 40)), min_size=1, max_size=20),
)
def test_any_traffic_agrees_with_plain_onnx_runtime(digits, mode, workers, max_batch, spans):
    spans = [slice(start, start + count) for start, count in spans]
    with (
        rowcall.Engine(digits.path, mode=mode, workers=workers, max_batch=max_batch) as engine,
        ThreadPoolExecutor(6) as callers,
    ):
        answers = list(callers.map(lambda span: engine.predict(digits.rows[span]), spans))
        assert engine.stats().rows_computed == sum(span.stop - span.start for span in spans)
    for span, answer in zip(spans, answers, strict=True):
        np.testing.assert_allclose(answer["output_probability"], digits.probabilities[span], atol=1e-5)


@pytest.mark.parametrize("mode", ["batched", "sequential"])
def test_coroutines_leave_the_loop_free(mode):
    model = Scaler(held=True)

    async def main(engine):
        answers = asyncio.gather(*(engine.apredict(rows(value)) for value in range(4)))
        asyncio.get_running_loop().call_later(0.01, model.gate.set)
        return [answer["y"][0, 0] for answer in await answers]

    with rowcall.Engine(model, mode=mode) as engine:
        assert asyncio.run(main(engine)) == [0, 2, 4, 6]
    assert threading.current_thread() not in model.threads


@pytest.mark.parametrize(
    "options", [{"mode": "fast"}, {"balance": "x"}, {"workers": 0}, {"max_batch": 1.5}, {"max_wait": -1}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(InvalidInput, match=next(iter(options))):
        rowcall.Engine(Scaler(), **options)


def test_a_lone_short_row_skips_the_queue_and_is_still_checked_and_counted(digits, monkeypatch):
    monkeypatch.setattr("rowcall.engine.engine.INLINE_BUDGET", 1e9)  # however busy the machine is
    with rowcall.Engine(digits.path) as engine:
        for _ in range(3):
            engine.predict(digits.rows[:1])
            until(lambda: not engine._dispatcher.is_busy)  # a worker answers before it is free
        with monkeypatch.context() as patch:
            patch.setattr("rowcall.engine.version.Request", None)
            labels = [next(iter(engine.predict(digits.rows[n : n + 1]).values()))[0] for n in range(20)]
            with pytest.raises(InvalidInput, match="expected shape"):
                engine.predict(digits.rows[:1, :5])
        assert labels == digits.predicted[:20].tolist()
        assert (engine.stats().requests, engine.stats().rows_computed) == (23, 23)
        engine.swap(rowcall.load(lambda x: {"y": x[:, 0] + 1}, example=digits.rows[:2]))
        assert engine.predict(digits.rows[:1])["y"] == 1
    with pytest.raises(rowcall.EngineClosed):
        engine.predict(digits.rows[:1])


class Predictable(rowcall.Model):
    """Not thread-safe. It takes `seconds` of CPU time, and a row of -1 stays inside until `gate` opens."""

    independence = "independent"
    signature = rowcall.Signature(*([rowcall.TensorSpec(name, "float32", (None, 2))] for name in "xy"))
    traits = rowcall.Traits(predictable_time=True, trusted_io=True)

    def __init__(self):
        self.seconds, self.thread, self.entered, self.gate = 0, None, threading.Event(), threading.Event()

    def run(self, inputs):
        self.thread, end = threading.current_thread(), time.thread_time() + self.seconds
        while time.thread_time() < end:
            pass
        if (inputs["x"] == -1).any():
            self.entered.set()
            assert self.gate.wait(WAIT)
        return {"y": inputs["x"] * 2}

    def runs_inline(self, engine):
        engine.predict(rows(1))
        return self.thread is threading.current_thread()


@pytest.mark.parametrize("same_engine", [True, False])
def test_an_inline_run_never_waits_for_a_model_that_is_in_use(monkeypatch, same_engine):
    monkeypatch.setattr("rowcall.engine.engine.INLINE_BUDGET", 1e9)
    model = Predictable()
    with rowcall.Engine(model) as engine, rowcall.Engine(model) as other:
        until(lambda: model.runs_inline(engine))
        (engine if same_engine else other).submit(rows(-1))
        assert model.entered.wait(WAIT)
        assert engine._dispatcher.pool.run_row(rows(1)) is None
        request = engine._dispatcher.offer(rows(1), None, lambda _: None, inline_budget=1e9)
        assert request.open
        model.gate.set()
    np.testing.assert_array_equal(request.result["y"], rows(2))


def test_a_lone_row_that_has_become_slow_leaves_the_callers_thread_until_it_is_short_again():
    model = Predictable()
    with rowcall.Engine(model) as engine:
        until(lambda: model.runs_inline(engine))
        model.seconds = 0.02
        assert [model.runs_inline(engine) for _ in range(5)][2:] == [False] * 3
        model.seconds = 0
        until(lambda: model.runs_inline(engine))

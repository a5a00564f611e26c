"""A verdict covers only the kinds of batch that it was checked on, and is audited afterwards."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowcall
from rowcall import Cache, Engine, Signature, TensorSpec
from rowcall.checks.budget import AuditBudget
from rowcall.checks.closeness import KERNEL, OTHER_BATCH, difference
from tests.graphs import save
from tests.serving import Running, post, until


def fill_with_mean(x):
    known = np.isfinite(x)
    return np.where(known, x, np.where(known, x, 0).sum(axis=0) / np.maximum(known.sum(axis=0), 1))


def top(count):
    return lambda x: np.where(np.argsort(np.argsort(-x[:, 0]))[:, None] < count, x, 0)


def boxes(x):
    counts = np.where(x[:, 0] < 1000, 1, 3)
    return np.where(np.arange(counts.max()) < counts[:, None], x[:, :1], 0)


def warmed(function, **options):
    """An engine whose first probe has found nothing."""
    model = rowcall.load(function, example=[[1.0, 1.0]])
    engine = Engine(model, **options)
    engine.predict([[1.0, 2.0], [5.0, 3.0], [20.0, 9.0]])
    assert model.independence == "independent"
    return engine, model


VALUES = st.one_of(st.integers(1, 2000).map(float), st.sampled_from([np.nan, np.inf]))


@pytest.mark.parametrize("cache", [None, Cache()])
@pytest.mark.parametrize("function", [fill_with_mean, boxes, lambda x: 2 * x], ids=["fill", "pad", "plain"])
@given(st.lists(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=3), min_size=1, max_size=4))
def test_each_caller_gets_the_answer_to_its_own_request(function, cache, requests):
    requests = [np.array(rows) for rows in requests]
    engine, _ = warmed(function, cache=cache, max_wait=0.002)
    with engine:
        for _ in range(2):  # the second time, from the cache
            for rows, future in [(rows, engine.submit(rows)) for rows in requests]:
                np.testing.assert_array_equal(future.result()["output"], function(rows))


@pytest.mark.parametrize(
    "options", [{}, {"cache": Cache()}, {"workers": 2}, {"mode": "inplace", "cache": Cache()}]
)
@pytest.mark.parametrize(("kept", "count"), [(10, 10_000), (1000, 1500)])
def test_a_request_that_is_much_larger_is_checked_before_it_is_split(kept, count, options, caplog):
    engine, model = warmed(top(kept), **options)
    rows = np.random.default_rng(0).random((count, 2)) + 1
    with engine:
        np.testing.assert_array_equal(engine.predict(rows)["output"], top(kept)(rows))
        assert model.independence == "coupled"
    assert engine.stats().verdicts_revoked == caplog.text.count("is coupled") == 1  # once its workers end


def test_a_graph_that_fills_from_its_batch_is_found_on_the_servers_fast_path(tmp_path):
    graph = """g (float[N,1] x) => (float[N,1] y) <float zero = {0}> {
        gap = IsNaN(x) known = Where(gap, zero, x) most = ReduceMax(known) y = Where(gap, most, x) }"""

    def request(value):
        data = np.float32(value).tobytes()
        head = (
            b'{"inputs":[{"name":"x","datatype":"FP32","shape":[1,1],"parameters":{"binary_data_size":4}}]}'
        )
        return post(head + data, f"Inference-Header-Content-Length: {len(head)}")

    server = Running(save(tmp_path, graph))
    try:
        client = server.connect()
        for values, expected in [([1, 2, 3], [1, 2, 3])] * 5 + [([90000, np.nan, 5], [90000, 0, 5])] * 2:
            client.send(b"".join(map(request, values)))
            assert [client.read().json["outputs"][0]["data"][0] for _ in values] == expected
    finally:
        server.stop()


def fill_forward(x):
    last = np.maximum.accumulate(np.where(np.isnan(x), 0, np.arange(len(x))[:, None]))
    return np.nan_to_num(np.take_along_axis(x, last, 0))


@pytest.mark.parametrize(
    ("function", "harmless", "gap"),
    [
        (fill_with_mean, [np.nan, 0, 0], np.nan),
        (fill_with_mean, [np.nan, -7, 7], np.nan),
        (fill_forward, [np.nan, 5, 6], np.nan),
        (lambda x: fill_with_mean(np.where(x == -999, np.nan, x)), [1, 2], -999),
    ],
)
def test_a_gap_that_is_filled_right_by_chance_proves_nothing(function, harmless, gap):
    engine, _ = warmed(function, cache=Cache())
    with engine:
        for column in [*[harmless] * 4, [777, gap], [5, gap]]:
            rows = np.stack([column, np.ones(len(column))], axis=1)
            np.testing.assert_array_equal(engine.predict(rows)["output"], function(rows))


@pytest.mark.parametrize("seconds", [0.002, 0.11])
def test_no_large_request_is_answered_from_the_cache_while_its_check_runs(seconds):
    def slow(x):
        time.sleep(seconds * (len(x) >= 8))
        return top(10)(x)

    engine, _ = warmed(slow, cache=Cache(), workers=2)
    rows = np.random.default_rng(0).random((24, 2)) + 1
    with engine:
        for part in np.split(rows, 6):
            engine.predict(part)
        for future in [engine.submit(rows) for _ in range(6)]:
            np.testing.assert_array_equal(future.result()["output"], top(10)(rows))


@given(st.integers(9, 60), st.booleans())
@settings(max_examples=12)
def test_callers_get_their_own_answers_while_the_verdict_changes(kept, cached):
    engine, _ = warmed(top(kept), cache=Cache() if cached else None, workers=2, max_wait=0.001)

    def call(seed):
        random = np.random.default_rng(seed)
        for count in range(1, 9):
            rows = random.random((count, 2)) + 1
            np.testing.assert_array_equal(engine.predict(rows)["output"], rows)

    with engine, ThreadPoolExecutor(8) as callers:
        list(callers.map(call, range(8)))


def test_the_folder_remembers_what_a_check_found(tmp_path):
    cache = Cache(tmp_path, namespace="fill")
    engine, _ = warmed(fill_with_mean, cache=cache)
    with engine:
        engine.predict([[np.nan, 1], [5, 1]])
    with Engine(model := rowcall.load(fill_with_mean, example=[[1.0, 1.0]]), cache=cache) as engine:
        assert model.independence == "coupled"
        for _ in range(2):
            engine.predict([[3, 1], [5, 1]])
        assert engine.stats().cache_hits == 2  # by whole request


@pytest.fixture
def frequent_audits(monkeypatch):
    """At the usual share, a pause of the machine during an audit delays the next one by many seconds."""
    monkeypatch.setattr("rowcall.checks.budget.SHARE", 1.0)


@pytest.mark.parametrize(("rows", "offset"), [(1, 0.0), (1, 1.8e9), (40, 0.0), (40, 1.8e9)])
def test_an_audit_finds_a_small_change(rows, offset, frequent_audits):
    """Also before a verdict, beside float32's rounding, and in a number as large as a clock's."""
    random, rates = np.random.default_rng(0), [1.0]
    weights, x = random.random((64, 8), np.float32), 100 * random.random((rows, 64), np.float32)

    def priced(x):
        return x.astype(float) * rates[0] * 1e3 + offset if offset else x @ weights * np.float32(rates[0])

    with Engine(rowcall.load(priced, example=x[:1]), cache=Cache()) as engine:
        before = engine.predict(x)["output"]
        rates[0] = 1.005
        until(lambda: not np.array_equal(engine.predict(x)["output"], before))


def test_texts_of_other_lengths_are_checked():
    def share(text):  # it pads to 16, or to the longest
        lengths = np.array([len(each) for each in text])
        return lengths / max(16, lengths.max())

    with Engine(rowcall.load(share, example=["a"]), cache=Cache()) as engine:
        engine.predict(["a", "abc"])
        assert engine.predict(["abcd", "x" * 64])["output"].tolist() == [1 / 16, 1]
        assert engine.predict(["abcd"])["output"].tolist() == [1 / 4]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_column_hides_no_change_in_a_small_one(dtype):
    def priced(x):
        return np.stack([x[:, 0] * 1e7, x[:, 1] / x[:, 1].sum()], axis=1).astype(dtype)

    model, rows = rowcall.load(priced, example=[[1.0, 1.0]]), np.array([[1.0, 2.0], [5.0, 3.0], [20.0, 9.0]])
    with Engine(model, max_batch=1) as engine:
        np.testing.assert_array_equal(engine.predict(rows)["output"], priced(rows))


def test_a_column_that_is_only_rounding_noise_is_no_difference():
    expected = np.array([[1.0, 3e-8], [2.0, -1e-7]], np.float32)
    assert not difference(expected, np.array([[1.0000001, -5e-8], [2.0, 1e-7]], np.float32), OTHER_BATCH)
    assert difference(expected, np.array([[1.0, 3e-6], [2.0, -1e-7]], np.float32), OTHER_BATCH)


@pytest.mark.parametrize(
    ("expected", "got", "differs"),
    [
        (1e6, 1e6 + 1e-4, False),
        (1e6, 1e6 + 1e-2, True),
        (0, 1e-10, False),
        (0, 1e-8, True),
        (np.inf, 1, True),
    ],
)
def test_a_kernel_is_judged_value_by_value(expected, got, differs):
    assert bool(difference(np.array([1e12, expected]), np.array([1e12, got]), KERNEL)) == differs


def test_a_clock_in_an_output_is_not_cached():
    with Engine(rowcall.load(lambda x: x + time.time(), example=[1.0]), cache=Cache()) as engine:
        answers = [engine.predict([1.0, 2.0])["output"][0] for _ in range(3)]
        assert answers == sorted(set(answers)) and engine.stats().cache_hits == 0


def test_an_audit_finds_a_stale_cache_and_the_folder_remembers(tmp_path, caplog):
    rates = [2.0]

    def engine_with_cache():
        model = rowcall.load(lambda x: x * rates[0], example=[1.0])
        return Engine(model, cache=Cache(tmp_path, namespace="rates"))

    with engine_with_cache() as engine:
        assert engine.predict([1.0, 5.0])["output"].tolist() == [2, 10]
        rates[0] = 3.0
        until(lambda: engine.predict([1.0, 5.0])["output"].tolist() == [3, 15])
        rates[0] = 4.0
        assert engine.predict([1.0, 5.0])["output"].tolist() == [4, 20]
        assert (engine.replicas[0].independence, engine.stats().verdicts_revoked) == ("coupled", 1)
    assert "no longer cached" in caplog.text
    with engine_with_cache() as engine:
        assert engine.predict([1.0, 5.0])["output"].tolist() == [4, 20]


def test_an_audit_finds_a_dependence_that_no_kind_shows(frequent_audits):
    def clip_after_a_marker(x):
        time.sleep(0.002)  # audits get a share of the model's time
        return x * (x != 7).all()

    engine, model = warmed(clip_after_a_marker, max_batch=4)
    with engine:
        engine.predict(np.array([[1.0, 2.0], [6, 1], [3, 4], [5, 6]] * 2))
        rows = np.array([[1.0, 2.0], [7, 1], [3, 4], [5, 6]] * 2)
        until(lambda: engine.predict(rows) and model.independence == "coupled")


def test_audits_keep_to_a_hundredth_of_the_time():
    budget, audits = AuditBudget(), 0.0
    for _ in range(10_000):
        if budget.allows(0.01, least_cost=0.002):
            assert not budget.allows(0)  # another thread, while this audit runs
            budget.spent(0.005)
            audits += 0.005
    assert 0.9 <= audits <= 1.005


def test_a_declared_model_sees_each_row_once():
    seen = []

    def logged(x):
        seen.extend(x.tolist())
        return x

    signature = Signature([TensorSpec("x", float, [None])], [TensorSpec("y", float, [None])])
    rows = [*map(float, range(5000)), np.inf]
    with Engine(
        rowcall.load(logged, signature=signature, independence="independent"), cache=Cache()
    ) as engine:
        for _ in range(3):
            engine.predict(rows)
    assert sorted(seen) == rows


def test_rounding_and_ties_do_not_make_a_model_coupled():
    """Large terms cancel, and the kernel sums in another order for a large batch."""

    def regression(x):
        terms = [np.float32(2000) * x[:, 0], x[:, 1], np.float32(-2000) * x[:, 0]]
        score = (terms[0] + terms[2]) + terms[1] if len(x) > 64 else sum(terms)
        return {"score": score + 10, "label": score > x[:, 1] * (x[:, 0] == 7) - (x[:, 0] != 7)}

    rows = np.random.default_rng(0).uniform(10, 40, (4000, 2)).astype(np.float32)
    model = rowcall.load(regression, example=rows[:2])
    assert difference(regression(rows)["score"][:64], regression(rows[:64])["score"], OTHER_BATCH)
    with Engine(model, cache=Cache()) as engine:
        for _ in range(20):
            engine.predict(rows)
    assert model.independence == "independent", model.independence_reason


def test_a_model_that_fails_now_and_then_is_not_coupled():
    calls = itertools.count()

    def flaky(x):
        if len(x) == 1 and next(calls) == 5:
            raise ConnectionError
        return x

    engine, model = warmed(flaky)
    with engine:
        engine.predict(np.arange(400.0).reshape(200, 2))
    assert next(calls) > 5 and model.independence == "independent"


@pytest.mark.parametrize("on_error", ["stop", "keep"])
def test_a_job_fails_when_its_model_turns_out_to_be_coupled(tmp_path, on_error):
    values = np.arange(1.0, 20_001)
    values[-5] = np.inf
    table, out = pa.table({"x": values}), tmp_path / "out.parquet"
    with pytest.raises(rowcall.ModelError, match=r"turned out to be coupled.*independence='coupled'"):
        rowcall.predict(rowcall.load(fill_with_mean, example=[1.0]), table, to=out, on_error=on_error)
    assert not out.exists()
    rowcall.predict(rowcall.load(fill_with_mean, example=[1.0], independence="coupled"), table[-6:], to=out)
    assert pq.read_table(out)["output"].to_pylist() == [19995, 0, 19997, 19998, 19999, 20000]

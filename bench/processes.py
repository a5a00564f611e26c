"""A pure-Python, CPU-bound function on two worker processes against one."""

import time
from statistics import median

import numpy as np

import rowcall
from bench import ROUNDS, verdict

ROWS = 1500


def primes_below(n):
    """By trial division, which holds the GIL for a millisecond or two a row."""
    return np.array(
        [sum(all(k % d for d in range(2, int(k**0.5) + 1)) for k in range(2, m)) for m in n.tolist()]
    )


def by_sieve(n):
    prime = np.arange(n.max()) > 1
    for divisor in range(2, n.max()):
        prime[2 * divisor :: divisor] = False
    return prime.cumsum()[n - 1]


def rows_a_second(engine, rows):
    """One request a row, all sent at once."""
    started = time.perf_counter()
    futures = [engine.submit(row) for row in rows[:, None]]
    answers = np.concatenate([future.result()["output"] for future in futures])
    seconds = time.perf_counter() - started
    assert np.array_equal(answers, by_sieve(rows))
    return len(rows) / seconds


def run():
    rows = np.random.default_rng(0).integers(1000, 3000, ROWS)
    model = rowcall.load(primes_below, example=rows[:2])
    with (
        rowcall.Engine(model, processes=True, workers=1) as one,
        rowcall.Engine(model, processes=True, workers=2) as two,
        rowcall.Engine(model, workers=2) as threads,
    ):
        engines = {"one process": one, "two processes": two, "two threads": threads}
        for engine in engines.values():
            engine.predict(rows[:100])  # the probe is not what is measured
        rounds = [{name: rows_a_second(each, rows) for name, each in engines.items()} for _ in range(ROUNDS)]
    print("processes: a pure-Python function, one row a request")
    for name in engines:
        print(f"  {name}: {median(each[name] for each in rounds):,.0f} rows/s")
    verdict("two processes against one", (r["two processes"] / r["one process"] for r in rounds), 1.7)

"""The row cache against a bare loop over LMDB, against no cache, and against itself at ten times the size."""

import hashlib
import logging
import tempfile
import time
from statistics import median

import lmdb
import numpy as np

import rowcall
from bench import ROUNDS, WORK, verdict
from bench.workloads import minilm, tokens
from rowcall.engine.job_engine import JobEngine

ROWS = 1024


class Crossed(rowcall.Model):
    """Two inputs and two outputs: each output is the other input."""

    independence, fingerprint = "independent", "crossed"

    def __init__(self, dtype):
        specs = [rowcall.TensorSpec(name, dtype, (None,)) for name in "abxy"]
        self.signature = rowcall.Signature(specs[:2], specs[2:])

    def run(self, inputs):
        return {"x": inputs["b"], "y": inputs["a"]}


def timed(work, *arguments):
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def hits(engine, inputs):
    """The time for one request, which must be right and must not have reached the model."""
    computed = engine.stats().rows_computed
    seconds, outputs = timed(engine.predict, inputs)
    assert engine.stats().rows_computed == computed
    assert np.array_equal(outputs["x"], inputs["b"]) and np.array_equal(outputs["y"], inputs["a"])
    return seconds


def run():
    logging.getLogger("rowcall").setLevel(logging.ERROR)  # this model is cheaper than any cache
    numbers = {name: np.random.default_rng(seed).random(ROWS, np.float32) for seed, name in enumerate("ab")}
    rows = [a.tobytes() + b.tobytes() for a, b in zip(*numbers.values(), strict=True)]
    with tempfile.TemporaryDirectory(dir=WORK) as folder, lmdb.open(folder) as environment:
        with environment.begin(write=True) as transaction:
            for row in rows:
                transaction.put(hashlib.sha256(row).digest(), row)

        def bare_loop():
            with environment.begin() as transaction:
                get, sha256 = transaction.get, hashlib.sha256
                return [get(sha256(row).digest()) for row in rows]

        def texts():  # new objects each time, as a server would have
            return {name: np.array([f"{name}{n:03x}" for n in range(ROWS)], object) for name in "ab"}

        assert bare_loop() == rows
        for dtype, inputs in (("float32", numbers.copy), ("str", texts)):
            print(f"\ncache: {ROWS:,} rows of {dtype}, all hits", flush=True)
            with rowcall.Engine(Crossed(dtype), cache=folder) as engine:
                engine.predict(inputs())
            rounds = []
            for _ in range(20 * ROUNDS):
                loop = median(timed(bare_loop)[0] for _ in range(5))
                with rowcall.Engine(Crossed(dtype), cache=folder) as engine:
                    reopened = hits(engine, inputs())
                    rounds.append((loop, reopened, median(hits(engine, inputs()) for _ in range(5))))
            loop, reopened, warm = np.array(rounds).T
            times = [1e3 * median(seconds) for seconds in (loop, warm, reopened)]
            print("  bare loop {:.2f} ms, rowcall {:.2f} ms, just after reopening {:.2f} ms".format(*times))
            verdict("time over the loop's", median(warm / loop), 1, at_most=True)
            verdict("the same just after reopening", median(reopened / loop), 3, at_most=True)


def run_minilm():
    print(f"\ncache: MiniLM, {ROWS:,} rows of 32 tokens a request", flush=True)
    model, random, misses, mostly_hits = rowcall.load(minilm()), np.random.default_rng(0), [], []
    with (
        tempfile.TemporaryDirectory(dir=WORK) as folder,
        rowcall.Engine(model) as plain,
        rowcall.Engine(model, cache=folder) as cached,
    ):
        plain.predict(tokens(random, ROWS))
        for _ in range(3 * ROUNDS):  # the difference is smaller than one round's noise
            earlier, new, mixed = (tokens(random, ROWS) for _ in range(3))
            seen = random.permutation(ROWS)[: round(0.9 * ROWS)]
            mixed["input_ids"][seen] = new["input_ids"][seen]
            before, hits_before = timed(plain.predict, new)[0], cached.stats().cache_hits
            cached.predict(earlier)  # so that its rows are being written during the next, as in a stream
            cold = timed(cached.predict, new)[0]
            cached._dispatcher.flush()
            warm, outputs = timed(cached.predict, mixed)
            cached._dispatcher.flush()
            after, expected = timed(plain.predict, mixed)
            assert (cached.stats().cache_hits - hits_before, cached.stats().cache_writes_dropped) == (
                len(seen),
                0,
            )
            np.testing.assert_allclose(outputs["last_hidden_state"], expected["last_hidden_state"], atol=1e-4)
            misses.append(2 * cold / (before + after))
            mostly_hits.append(after / warm)
    print(f"  the rounds' misses range from {min(misses):.2f} to {max(misses):.2f}")
    verdict("all misses, time over no cache's", misses, 1.03, at_most=True)
    verdict("90% hits, speed over no cache's", mostly_hits, 8)


def run_size():
    logging.getLogger("rowcall").setLevel(logging.ERROR)
    print(f"\ncache: {ROWS:,} random rows from disk, among one and ten million", flush=True)
    random, model, sizes = np.random.default_rng(0), Crossed("uint32"), (1_000_000, 10_000_000)

    def rows(numbers):
        values = numbers.astype(np.uint32).byteswap()  # in the order of their keys, which fills quickly
        return {"a": values, "b": ~values}

    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        for size in sizes:
            with JobEngine(model, cache=f"{folder}/{size}") as engine:
                for chunk in np.arange(size).reshape(-1, 50_000):
                    engine.predict(rows(chunk))
        rounds = []
        for _ in range(ROUNDS):
            rounds.append([])
            for size in sizes:
                with rowcall.Engine(model, cache=f"{folder}/{size}") as engine:
                    requests = random.choice(size, (200, ROWS), replace=False)  # none is asked for twice
                    rounds[-1].append(median(hits(engine, rows(numbers)) for numbers in requests))

        with JobEngine(model, cache=rowcall.Cache(f"{folder}/stream", max_bytes=64 << 20)) as engine:
            stream = (rows(random.integers(2**32, size=50_000)) for _ in range(60))
            _, second, last = np.reshape([timed(engine.predict, chunk)[0] for chunk in stream], (3, -1)).sum(
                1
            )
    print(
        f"  into 64 MiB: {1e6 / second:,.0f} new rows a second in the second million, then {1e6 / last:,.0f}"
    )
    small, large = np.array(rounds).T
    print(f"  {1e6 * median(small) / ROWS:.2f} and {1e6 * median(large) / ROWS:.2f} µs a row")
    verdict("time among ten million over one million", median(large / small), 2, at_most=True)

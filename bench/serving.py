"""rowcall with no options against tuned mosec and Triton's Python backend."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

import numpy as np

from bench import ROUNDS, load, servers, verdict
from bench.workloads import WORKLOADS, session

SECONDS = 5


def run(name):
    workload = WORKLOADS[name]
    model, random = workload.model(), np.random.default_rng(0)
    rows = [workload.rows(random, 1) for _ in range(9)]
    reference = session(model)
    answers = [reference.run(None, row)[0].ravel() for row in rows]
    del reference
    print(f"\n{name}: {workload.connections} connections", flush=True)

    def measure(server):
        # The answers are checked during the warm-up, when they share batches with wrk's rows.
        warm_up = load.start(server, rows[0], workload.connections, 2)
        time.sleep(0.3)
        for row, answer in zip(rows, answers, strict=True):
            np.testing.assert_allclose(server.ask(row), answer, rtol=1e-3, atol=1e-4)
        load.result(warm_up)
        figures = load.result(load.start(server, rows[0], workload.connections, SECONDS))
        return figures | {"memory": servers.memory(server.pid)}

    rounds = []
    for _ in range(3 * ROUNDS):  # several targets are closer than the noise of three rounds
        rounds.append(figures := {})
        for start in (servers.rowcall, servers.mosec, servers.triton):
            with start(model, workload, rows[0]) as server:
                figures[start.__name__] = measure(server)
                if name == "tiny" and start is servers.rowcall:
                    figures["rowcall, JSON"] = measure(replace(server, encoding="json"))
        if name == "minilm":
            figures["bare runtime"] = {"rate": bare_rate(model, workload, random)}
    report(name, rounds)


def bare_rate(model, workload, random):
    """The most rows a second that ONNX Runtime gives alone, over batch sizes and ways to use the CPUs."""
    cpus, rates = len(os.sched_getaffinity(0)), []
    for callers, threads in ((cpus, 1), (1, cpus)):
        runtime = session(model, threads)
        for size in (4, 8, 16, 32):
            batch = workload.rows(random, size)

            def rate(_, runtime=runtime, batch=batch, size=size):
                runtime.run(None, batch)
                started, done = time.perf_counter(), 0
                while (elapsed := time.perf_counter() - started) < 2:
                    runtime.run(None, batch)
                    done += size
                return done / elapsed

            with ThreadPoolExecutor(callers) as pool:
                rates.append(sum(pool.map(rate, range(callers))))
    return max(rates)


def report(name, rounds):
    units = {"rate": "{:9,.0f} a second", "p99": "p99 {:6.2f} ms", "memory": "{:4.0f} MiB"}
    for who, keys in rounds[0].items():
        cells = [
            form.format(median(r[who][key] for r in rounds)) for key, form in units.items() if key in keys
        ]
        print(f"  {who:<14}", "   ".join(cells))

    def ratio(key, *peers, best=max, who="rowcall"):
        return median(r[who][key] / best(r[peer][key] for peer in peers) for r in rounds)

    if name == "tiny":
        verdict("rate over mosec's", ratio("rate", "mosec"), 1.5)
        verdict("rate over Triton's", ratio("rate", "triton"), 3)
        verdict("p99 over mosec's", ratio("p99", "mosec"), 1, at_most=True)
        verdict("JSON over binary", ratio("rate", "rowcall", who="rowcall, JSON"), 0.75)
    elif name == "minilm":
        verdict("rate over the bare runtime's best", ratio("rate", "bare runtime"), 0.9)
    else:
        verdict(
            "rate over the better peer's", ratio("rate", "mosec", "triton"), 1.5 if name == "single" else 1.1
        )
    if name in ("tiny", "minilm"):
        verdict(
            "memory over the smaller peer's", ratio("memory", "mosec", "triton", best=min), 1, at_most=True
        )

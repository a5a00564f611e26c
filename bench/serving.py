"""rowcall with no options against tuned mosec and Triton's Python backend."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

import numpy as np

from bench import ROUNDS, load, servers, verdict
from bench.workloads import WORKLOADS, session

SECONDS = 3
TARGETS = {"single": 2, "mlp": 1.15, "image": 1.1}  # over the better peer


def run(name):
    workload = WORKLOADS[name]
    model, random = workload.model(), np.random.default_rng(0)
    rows = [workload.rows(random, 1) for _ in range(9 if name == "image" else 200)]
    reference = session(model)
    answers = [reference.run(None, row)[0].ravel() for row in rows[:9]]
    del reference
    print(f"\n{name}: {workload.connections} connections", flush=True)

    def measure(server, seconds=SECONDS):
        figures = load.result(load.start(server, rows, workload.connections, seconds))
        return figures | {"memory": servers.memory(server.pid)}

    def warm_up(server):
        """The answers are checked meanwhile, when they share batches with wrk's rows."""
        wrk = load.start(server, rows, workload.connections, 1)
        time.sleep(0.2)
        for row, answer in zip(rows, answers, strict=False):
            np.testing.assert_allclose(server.ask(row), answer, rtol=1e-3, atol=1e-4)
        load.result(wrk)
        return server

    def tuned(peer):
        rates = {}
        for batch, wait in workload.sweep:
            with peer(model, replace(workload, **{peer.__name__: (batch, wait)}), rows[0]) as server:
                rates[batch, wait] = measure(warm_up(server), 2)["rate"]
        best = max(rates, key=rates.get)
        print(f"  {peer.__name__} is best with batches of {best[0]} and a wait of {best[1]} ms", flush=True)
        return replace(workload, **{peer.__name__: best})

    settings = {servers.rowcall: workload} | {peer: tuned(peer) for peer in (servers.mosec, servers.triton)}
    with ExitStack() as stack:
        running = {
            s.__name__: warm_up(stack.enter_context(s(model, w, rows[0]))) for s, w in settings.items()
        }
        for encoding in ("json", "json with a timeout") * (name == "tiny"):
            running[encoding] = warm_up(replace(running["rowcall"], encoding=encoding))
        rounds = []
        for n in range(2 * ROUNDS - 1):  # several targets are closer than the noise of three rounds
            rounds.append({who: measure(running[who]) for who in list(running)[:: -1 if n % 2 else 1]})
            if name == "minilm":
                rounds[-1]["bare runtime"] = {"rate": bare_rate(model, workload, random)}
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
                while (elapsed := time.perf_counter() - started) < 1:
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
        print(f"  {who:<20}", "   ".join(cells))

    def ratio(key, *peers, best=max, who="rowcall"):
        return [r[who][key] / best(r[peer][key] for peer in peers) for r in rounds]

    if name == "tiny":
        verdict("rate over mosec's", ratio("rate", "mosec"), 2)
        verdict("rate over Triton's", ratio("rate", "triton"), 3)
        verdict("p99 over mosec's", ratio("p99", "mosec"), 1, at_most=True)
        verdict("JSON over binary", ratio("rate", "rowcall", who="json"), 0.75)
        verdict(
            "JSON with an id and a timeout over JSON", ratio("rate", "json", who="json with a timeout"), 0.75
        )
    elif name == "minilm":
        verdict("rate over the bare runtime's best", ratio("rate", "bare runtime"), 0.9)
    else:
        verdict("rate over the better peer's", ratio("rate", "mosec", "triton"), TARGETS[name])
    if name in ("tiny", "minilm"):
        verdict(
            "memory over the smaller peer's", ratio("memory", "mosec", "triton", best=min), 1, at_most=True
        )

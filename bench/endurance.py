"""Whether memory stays flat: over a million served requests, and over 200 swaps under load."""

import os
import threading

import numpy as np

import rowcall
from bench import load, servers, verdict
from bench.workloads import WORKLOADS, mlp, session


def run():
    print("\nendurance", flush=True)
    requests()
    swaps()


def requests():
    workload = WORKLOADS["tiny"]
    row = workload.rows(np.random.default_rng(0), 1)
    with servers.rowcall(workload.model(), workload, row) as server:
        load.result(load.start(server, row, workload.connections, 2))
        before, count = servers.memory(server.pid), 0
        while count < 1_000_000:
            count += load.result(load.start(server, row, workload.connections, 5))["requests"]
        after = servers.memory(server.pid)
    verdict(
        f"memory after {count:,} requests ({after:.0f} MiB) over before", after / before, 1.05, at_most=True
    )


def swaps():
    models = [mlp(f"swap{seed}", 784, 1024, 1024, 10, seed=seed) for seed in range(2)]
    row = WORKLOADS["mlp"].rows(np.random.default_rng(0), 4)
    answers = [session(model).run(None, row)[0] for model in models]
    stop, wrong, sizes = threading.Event(), [], []

    def ask():
        while not stop.is_set():
            try:
                answer = engine.predict(row)["y"]
                assert any(np.allclose(answer, right, atol=1e-4) for right in answers)
            except Exception as error:
                wrong.append(error)

    with rowcall.Engine(models[0]) as engine:
        callers = [threading.Thread(target=ask, daemon=True) for _ in range(4)]
        for caller in callers:
            caller.start()
        for swap in range(220):
            engine.swap(models[swap % 2])
            if not 20 <= swap < 200:
                sizes.append(servers.own_memory(os.getpid()))
        stop.set()
        for caller in callers:
            caller.join()
    if wrong:
        raise wrong[0]
    before, after = np.median(sizes[:20]), np.median(sizes[-20:])
    verdict(f"memory after 200 swaps ({after:.0f} MiB) over before", after / before, 1.05, at_most=True)

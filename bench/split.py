"""MiniLM in two stages against the whole model: in one process, and with a stage on a second."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack
from statistics import median

import numpy as np

import rowcall
from bench import ROUNDS, WORK, verdict
from bench.workloads import WORKLOADS, session

SECONDS = 8


def run():
    print("\nsplit: MiniLM in two stages", flush=True)
    workload = WORKLOADS["minilm"]
    model = workload.model()
    cuts = [cut(model, by) for _ in range(ROUNDS) for by in ("size", "time")]
    sizes = [file.stat().st_size for file in (WORK / "split-size").glob("stage*")]

    folder, rows = WORK / "split-time", workload.rows(np.random.default_rng(0), 64)
    requests = [{name: array[row : row + 1] for name, array in rows.items()} for row in range(64)]
    expected = session(model).run(None, rows)[0]
    with ExitStack() as stack:
        argv = [sys.executable, "-m", "rowcall", "serve", folder / "stage1.onnx", "--port", "0"]
        server = stack.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        address = server.stdout.readline().split()[-1]
        models = {
            "whole": model,
            "one process": folder,
            "two processes": rowcall.load(folder, place={1: address}),
        }
        engines = {name: stack.enter_context(rowcall.Engine(each)) for name, each in models.items()}
        for engine in engines.values():
            np.testing.assert_allclose(engine.predict(rows)["last_hidden_state"], expected, atol=1e-4)
        rounds = [
            {name: rate(engine, requests, workload.connections) for name, engine in engines.items()}
            for _ in range(ROUNDS)
        ]
    for name in models:
        print(f"  {name:<16}{median(rates[name] for rates in rounds):7.0f} rows/s")
    for name in ("one process", "two processes"):
        verdict(f"{name}, over the whole", (rates[name] / rates["whole"] for rates in rounds), 0.85)
    verdict("largest share of the weights, by size", max(sizes) / sum(sizes), 0.6, at_most=True)
    for by, seconds in (("size", cuts[::2]), ("time", cuts[1::2])):
        verdict(f"seconds for `rowcall split --by {by}`", (seconds), 10, at_most=True)


def cut(model, by):
    """The whole command's seconds, from the interpreter's start to the checked folder."""
    folder = WORK / f"split-{by}"
    shutil.rmtree(folder, ignore_errors=True)
    began = time.perf_counter()
    argv = [sys.executable, "-m", "rowcall", "split", model, "--stages", "2", "--by", by, "-o", folder]
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def rate(engine, requests, callers):
    """Rows a second, when each caller sends one row as soon as it has its last answer."""
    waiting, answered, began = {engine.submit(row) for row in requests[:callers]}, 0, time.perf_counter()
    while waiting:
        done, waiting = wait(waiting, return_when=FIRST_COMPLETED)
        for future in done:
            future.result()
            answered += 1
            if time.perf_counter() - began < SECONDS:
                waiting.add(engine.submit(requests[answered % len(requests)]))
    return answered / (time.perf_counter() - began)

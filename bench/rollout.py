"""Callers' p99 with no shadow, with one as fast as the default, and with a far slower one."""

import json
import shutil
from statistics import median
from urllib.request import urlopen

import numpy as np

from bench import WORK, by_name, load, servers, verdict
from bench.workloads import WORKLOADS, mlp, session

SHADOWS = {"no shadow": "", "a shadow": "shadow = 2", "a slow shadow": "shadow = 3"}
# Connections, and the mean pause in ms before each request. At full load there is no capacity to spare.
LOADS = {"light load": (16, 10), "full load": (64, 0)}
SECONDS = 4


def run():
    workload, random, folder = WORKLOADS["tiny"], np.random.default_rng(0), WORK / "rollout"
    models = workload.model(), mlp("retrained", 64, 128, 10, seed=1), mlp("slow", 64, 2048, 2048, 2048, 10)
    for version, model in enumerate(models, 1):
        (folder / str(version)).mkdir(parents=True, exist_ok=True)
        shutil.copy(model, folder / f"{version}/model.onnx")
    rows, config = [workload.rows(random, 1) for _ in range(10_000)], WORK / "rollout.toml"
    print("\nshadow: tiny, mirrored to a retrained copy, and to a model of 900 times its size", flush=True)

    def measure(keys):
        config.write_text(f"[models.model]\ndefault_version = 1\n{keys}")
        with servers.rowcall(folder, workload, rows[0], flags=["--config", config]) as server:
            load.result(load.start(server, rows[:100], 16, 1, 10))
            results = {}
            for name, (connections, pause) in LOADS.items():
                before = _shadow_counts(server)
                result = load.result(load.start(server, rows, connections, SECONDS, pause))
                mirrored, skipped = _shadow_counts(server) - before
                results[name] = result | {"mirrored": mirrored, "skipped": skipped}
            answer = session(models[0]).run(None, rows[0])[0]
            np.testing.assert_allclose(server.ask(rows[0]), answer.ravel(), atol=1e-4)
        assert not keys or results["light load"]["mirrored"], "the shadow did no work"
        return results

    rounds = by_name(measure, SHADOWS)
    for name in LOADS:
        for shadow in SHADOWS:
            p99, rate, mirrored, skipped = (
                median(each[shadow][name][figure] for each in rounds)
                for figure in ("p99", "rate", "mirrored", "skipped")
            )
            print(
                f"  {name}, {shadow:<14} p99 {p99:6.2f} ms {rate:8,.0f} a second; "
                f"{mirrored:,.0f} rows mirrored, {skipped:,.0f} skipped"
            )
        for shadow in list(SHADOWS)[1:]:
            ratios = [each[shadow][name]["p99"] / each["no shadow"][name]["p99"] for each in rounds]
            verdict(f"{name}: p99 with {shadow} over p99 with none", ratios, 1.1, at_most=True)


def _shadow_counts(server):
    """The rows that were mirrored so far, and those that were skipped."""
    with urlopen(f"http://127.0.0.1:{server.port}/models/model/rollout") as response:
        shadows = [each["shadow"] for each in json.load(response)["versions"] if each["shadow"]]
    assert not any(each["errors"] for each in shadows)
    return sum(
        (np.array([each["rows"] + each["repeated"], each["skipped"]]) for each in shadows), np.zeros(2)
    )

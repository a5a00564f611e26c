"""A folder of 1,000 boosters: the start, memory, threads, a cold call, and what an idle watch costs."""

import json
import os
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import numpy as np

from bench import WORK, servers, verdict

COUNT = int(os.environ.get("MODEL_COUNT", "1000"))
LIMIT, IDLE = max(COUNT // 20, 1), 10
RECORD = {f"x{n}": 0.5 for n in range(20)}


def run():
    import xgboost

    folder, random, answers = WORK / f"many-{COUNT}", np.random.default_rng(0), []
    for number in range(COUNT):
        rows, path = random.random((200, len(RECORD))), folder / f"m{number}/1/model.ubj"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            data = xgboost.DMatrix(rows, rows[:, 0] + number, feature_names=list(RECORD))
            xgboost.train({"max_depth": 4, "nthread": 1}, data, 50).save_model(path)
        began = time.perf_counter()
        answer = xgboost.Booster(model_file=path).inplace_predict(np.array([list(RECORD.values())]))
        answers.append((answer[0], time.perf_counter() - began))
    print(f"\nmany: {COUNT:,} XGBoost models of 50 trees, each called twice", flush=True)
    print(f"  XGBoost loads one and answers in {median(s for _, s in answers) * 1000:.1f} ms", flush=True)
    for flags in ([], ["--max-loaded", str(LIMIT)]):
        _measure(folder, answers, flags)


def _measure(folder, answers, flags):
    command = [sys.executable, "-m", "rowcall", "serve", folder, "--port", "0", "--watch", *flags]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = HTTPConnection(server.stdout.readline().split("//")[1].strip())
            start, shown = time.perf_counter() - began, 0
            while shown < (1 if flags else COUNT):  # it answers once its banner is read
                shown += "curl " in server.stdout.readline()
            rounds, memory = [], []
            for _ in range(2):
                rounds.append([_call(client, number, right) for number, (right, _) in enumerate(answers)])
                memory.append(servers.memory(server.pid))
            time.sleep(4)
            before = _cpu_seconds(server.pid)
            time.sleep(IDLE)
            idle, threads = (_cpu_seconds(server.pid) - before) / IDLE, os.listdir(f"/proc/{server.pid}/task")
        finally:
            server.terminate()
    print(
        f"  {' '.join(flags) or 'all loaded'}: starts in {start:.1f} s; a {'cold' if flags else 'warm'} call "
        f"takes {median(rounds[1]) * 1000:.1f} ms; {memory[0]:,.0f} MiB, then {memory[1]:,.0f} MiB; "
        f"{len(threads)} threads when idle"
    )
    verdict("percent of a core when idle under --watch", 100 * idle, 1, at_most=True)
    verdict("memory after the second round over the first", memory[1] / memory[0], 1.05, at_most=True)


def _call(client, number, right):
    began = time.perf_counter()
    client.request("POST", f"/models/m{number}/predict", json.dumps(RECORD).encode())
    answer, seconds = json.load(client.getresponse()), time.perf_counter() - began
    np.testing.assert_allclose(answer["prediction"], right, rtol=1e-5)
    return seconds


def _cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

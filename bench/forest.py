"""A random forest served to one-row clients: the default mode against one request at a time."""

import sys
import time
from statistics import median

import joblib
import numpy as np
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier

from bench import ROUNDS, WORK, load, servers, verdict

CONNECTIONS = 64
SECONDS = 5


def run():
    pixels, digits = load_digits(return_X_y=True)
    forest = RandomForestClassifier(random_state=0).fit(pixels[9:], digits[9:])
    joblib.dump(forest, path := WORK / "forest.joblib")
    rows = [{"X": row[None].astype(np.float32)} for row in pixels[:9]]
    print(f"\nforest: {len(forest.estimators_)} trees, {CONNECTIONS} connections", flush=True)

    def measure(*options):
        port = servers.free_port()
        command = [sys.executable, "-m", "rowcall", "serve", f"model={path}", "--port", port, *options]
        with servers._running(command, {}, servers.Server(port, 0, "json"), rows[0]) as server:
            # The answers are checked during the warm-up, when they share batches with wrk's rows.
            warm_up = load.start(server, rows[0], CONNECTIONS, 2)
            time.sleep(0.3)
            np.testing.assert_array_equal([server.ask(row)[0] for row in rows], forest.predict(pixels[:9]))
            load.result(warm_up)
            return load.result(load.start(server, rows[0], CONNECTIONS, SECONDS))

    rounds = [{"default": measure(), "sequential": measure("--mode", "sequential")} for _ in range(ROUNDS)]
    for mode in rounds[0]:
        rate, p99 = (median(figures[mode][key] for figures in rounds) for key in ("rate", "p99"))
        print(f"  {mode:<14} {rate:9,.0f} a second   p99 {p99:6.2f} ms")
    verdict(
        "rate over sequential", median(r["default"]["rate"] / r["sequential"]["rate"] for r in rounds), 10
    )

"""`tree_runtime.py onedal|lleaves MODEL ROWS.npy ANSWERS.npy`: for each line of input, the seconds of a call.

Each runs with the better of one thread and all of them.
"""

import os
import sys
import time

os.environ["DO_NOT_TRACK"] = "1"

import numpy as np

runtime, path, rows_file, answers_file = sys.argv[1:]
rows = np.load(rows_file)
if runtime == "lleaves":
    import lleaves

    model = lleaves.Model(path)
    model.compile(cache=f"{path}.o")

    def predict(threads):
        return model.predict(rows, n_jobs=threads)
else:
    import daal4py
    import lightgbm
    import xgboost

    booster = (xgboost if path.endswith(".ubj") else lightgbm).Booster(model_file=path)
    model = daal4py.mb.convert_model(booster)

    def predict(threads):
        if daal4py.num_threads() != threads:
            daal4py.daalinit(threads)
        return model.predict_proba(rows)[:, 1]


def seconds_each(threads):
    predict(threads)
    started, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < 0.4:
        predict(threads)
        calls += 1
    return seconds / calls


np.save(answers_file, predict(1))
print("ready", flush=True)
for _ in sys.stdin:
    print(min(map(seconds_each, (1, len(os.sched_getaffinity(0))))), flush=True)

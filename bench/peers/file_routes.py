"""`python file_routes.py ROUTE MODEL DATA` computes accuracy, macro F1 and log loss, and prints what it took.

A route imports what it needs and returns its job. The time is the job's, loading the model included.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd  # pyarrow would import these two during the job
import pyarrow.compute  # noqa: F401


def with_rowcall():
    import rowcall.backends.onnx.model
    import rowcall.data.formats.parquet_arrow
    from rowcall import evaluate

    def job(model, data):
        report = evaluate(
            rowcall.load(model), data, label="label", metrics=["accuracy", "f1_macro", "log_loss"]
        )
        return report.rows, list(report.metrics.values())

    return job


def with_pyarrow():
    import onnxruntime
    import pyarrow.parquet as pq

    def job(model, data):
        session = onnxruntime.InferenceSession(model)
        confusion, loss = np.zeros((10, 10)), 0.0
        for batch in pq.ParquetFile(data).iter_batches(1024):
            pixels, labels = batch["pixels"].flatten().to_numpy().reshape(-1, 784), batch["label"].to_numpy()
            predicted, scores = session.run(None, {"X": pixels})
            confusion += np.bincount(10 * labels + predicted.ravel(), minlength=100).reshape(10, 10)
            loss -= np.log(scores[np.arange(len(labels)), labels].astype(float).clip(2.2e-16)).sum()
        rows, right = confusion.sum(), confusion.diagonal()
        f1 = 2 * right / (confusion.sum(0) + confusion.sum(1))
        return rows, [right.sum() / rows, f1.mean(), loss / rows]

    return job


def with_nothing_else():
    """The floor: every core decodes row groups and runs the model. No checks, no order and no metrics."""
    import onnxruntime
    import pyarrow.parquet as pq

    def job(model, data):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model, options)

        def rows_of(group):
            file = pq.ParquetFile(data, pre_buffer=False, buffer_size=65536)
            batches = file.iter_batches(1024, [group], use_threads=False)
            pixels = (batch["pixels"].flatten().to_numpy().reshape(-1, 784) for batch in batches)
            return sum(len(session.run(None, {"X": each})[0]) for each in pixels)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return sum(pool.map(rows_of, range(pq.read_metadata(data).num_row_groups))), None

    return job


def with_pandas():
    import onnxruntime
    from sklearn.metrics import accuracy_score, f1_score, log_loss

    def job(model, data):
        frame = pd.read_parquet(data)
        predicted, scores = onnxruntime.InferenceSession(model).run(None, {"X": np.stack(frame["pixels"])})
        labels = frame["label"]
        f1 = f1_score(labels, predicted, average="macro")
        return len(frame), [accuracy_score(labels, predicted), f1, log_loss(labels, scores)]

    return job


def peak_memory():
    """In MiB. `getrusage` would report the parent's peak, if that is higher."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM:")) / 1024


if __name__ == "__main__":
    route, model, data = sys.argv[1:]
    routes = {
        "rowcall": with_rowcall,
        "pyarrow": with_pyarrow,
        "pandas": with_pandas,
        "floor": with_nothing_else,
    }
    job = routes[route]()
    began = time.perf_counter()
    rows, metrics = job(model, data)
    seconds = time.perf_counter() - began
    print(json.dumps({"seconds": seconds, "memory": peak_memory(), "rows": rows, "metrics": metrics}))

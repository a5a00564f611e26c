"""`python source_memory.py SOURCE FOLDER` evaluates one kind of source, and prints its rows and peak memory.

The peak is of the process's own pages: a Hugging Face data set maps its file, which the system may drop.
"""

import importlib
import json
import os
import sys
import threading
import time
from pathlib import Path

import pyarrow as pa

import rowcall

use = importlib.import_module


def batches(folder, name="rows"):
    return pa.ipc.open_stream(pa.OSFile(f"{folder}/{name}.arrows"))


# Files are read up to 32 MiB ahead on each thread, which the smaller job must have the rows to fill.
REPEATS = {"Delta": 3, "lines": 3}
SOURCES = {
    "Delta": lambda folder: f"{folder}/delta",
    "JSON array": lambda folder: f"{folder}/rows.json",
    "lines": lambda folder: f"{folder}/rows.txt",
    "CSV in UTF-16": lambda folder: f"{folder}/rows.csv",
    "Arrow stream": batches,
    "batches": lambda folder: (batch for batch in batches(folder)),
    "records": lambda folder: (row for batch in batches(folder, "records") for row in batch.to_pylist()),
    "lazy Polars": lambda folder: use("polars").scan_parquet(f"{folder}/rows.parquet"),
    "pyarrow dataset": lambda folder: use("pyarrow.dataset").dataset(f"{folder}/rows.parquet"),
    "Hugging Face": lambda folder: use("datasets").Dataset.from_file(f"{folder}/rows.arrows"),
    "DuckDB": lambda folder: use("duckdb").sql(f"select * from '{folder}/rows.parquet'"),
}


def own_memory():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon:")) / 1024


def watch(samples):
    while True:
        samples.append(own_memory())
        time.sleep(0.02)


def job(source, folder):
    data, signature = SOURCES[source](folder), rowcall.Signature
    data = [data] * REPEATS[source] if source in REPEATS else data
    if source == "lines":  # it has no label
        length = signature(
            [rowcall.TensorSpec("text", str, (None,))], [rowcall.TensorSpec("y", int, (None,))]
        )
        model = rowcall.load(lambda text: list(map(len, text)), signature=length)
        return rowcall.predict(model, data, format="lines", keep="", to=f"{folder}/lengths.parquet").rows
    total = signature([rowcall.TensorSpec("x", float, (None, 16))], [rowcall.TensorSpec("y", float, (None,))])
    model = rowcall.load(lambda x: x.sum(axis=1), signature=total)
    encoding = "utf-16" if "UTF-16" in source else None
    report = rowcall.evaluate(model, [data], label="total", metrics=["mae"], encoding=encoding)
    assert report["mae"] < 1e-9, report["mae"]
    return report.rows


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    samples = []
    threading.Thread(target=watch, args=(samples,), daemon=True).start()
    print(json.dumps({"rows": job(*sys.argv[1:]), "memory": max(samples)}))

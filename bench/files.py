"""`evaluate` over Parquet against pyarrow and pandas, and each source's memory at ten times the rows."""

import gzip
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from bench import WORK, by_name, verdict
from bench.peers import source_memory

FASHION = Path("/usr/share/datasets/fashion-mnist")
ROUTES = Path(__file__).parent / "peers" / "file_routes.py"
ROWS, GROUP = 200_000, 10_000
# Text is slow to read, and fills the reader's buffers with fewer rows.
FEWER_ROWS = {"JSON array": 50_000, "records": 50_000, "CSV in UTF-16": 100_000}


def run():
    print("\nfiles", flush=True)
    model, small, large = job()
    routes = {name: (name, small) for name in ("rowcall", "pyarrow", "pandas", "floor")}
    routes["rowcall, ten times the rows"] = ("rowcall", large)
    rounds = by_name(lambda route: measure(model, *route), routes)
    for results in rounds:
        # The large file holds the small one's rows ten times, so it has the same metrics.
        for name, result in results.items():
            expected = results["pandas"]
            assert result["rows"] == ROWS * (10 if routes[name][1] == large else 1), (name, result)
            if name != "floor":
                np.testing.assert_allclose(result["metrics"], expected["metrics"], atol=1e-4, err_msg=name)
    for name in routes:
        seconds, memory = (
            median(results[name][what] for results in rounds) for what in ("seconds", "memory")
        )
        print(f"  {name:<28}{seconds:6.2f} s{memory:7.0f} MiB")

    def over_rowcall(name, what):
        return [results[name][what] / results["rowcall"][what] for results in rounds]

    verdict("speed over the pyarrow loop", over_rowcall("pyarrow", "seconds"), 1.4)
    verdict("speed over pandas", over_rowcall("pandas", "seconds"), 3)
    verdict("speed over the floor, a pyarrow loop on each core", over_rowcall("floor", "seconds"), 1)
    verdict("peak MiB", max(results["rowcall"]["memory"] for results in rounds), 400, at_most=True)
    for what, name, target in (("seconds", "time", 11), ("memory", "memory", 1.2)):
        growth = over_rowcall("rowcall, ten times the rows", what)
        verdict(f"{name} at ten times the rows", growth, target, at_most=True)


def run_sources():
    """Memory does not depend on the machine's load, so there is one round. `SOURCES=a,b` runs some."""
    print("\nsources", flush=True)
    folders = [source_files(times) for times in (1, 10, 30)]
    for name in os.environ["SOURCES"].split(",") if "SOURCES" in os.environ else source_memory.SOURCES:
        commands = ([sys.executable, source_memory.__file__, name, folder] for folder in folders)
        results = [json.loads(subprocess.check_output(command)) for command in commands]
        rows = FEWER_ROWS.get(name, ROWS) * source_memory.REPEATS.get(name, 1)
        assert [result["rows"] for result in results] == [rows, 10 * rows, 30 * rows], name
        small, large, largest = (result["memory"] for result in results)
        print(f"  {name}: {small:.0f} MiB for {rows:,} rows, then {large:.0f} and {largest:.0f}")
        verdict("at ten times the rows", large / small, 1.2, at_most=True)
        verdict("from there to thirty times, with its buffers full", largest / large, 1.2, at_most=True)


def source_files(times):
    """Sixteen random columns and their sum, in every layout that a source reads."""
    from deltalake import write_deltalake

    folder = WORK / f"sources-x{times}"
    if (folder / "delta").exists():
        return folder
    folder.mkdir(exist_ok=True)
    values = np.random.default_rng(0).integers(0, 10**6, (16, GROUP)) / 1000
    table = pa.table({f"x{n}": column for n, column in enumerate(values)} | {"total": values.sum(axis=0)})
    counts = {name: times * rows // GROUP for name, rows in (FEWER_ROWS | {"": ROWS}).items()}
    for name, count in (("rows", counts[""]), ("records", counts["records"])):
        with pa.ipc.new_stream(folder / f"{name}.arrows", table.schema) as writer:
            writer.write_table(pa.concat_tables([table] * count))
    whole = pa.concat_tables([table] * counts[""])
    pq.write_table(whole, folder / "rows.parquet", row_group_size=10 * GROUP, use_dictionary=False)
    csv.write_csv(table, text := pa.BufferOutputStream())
    header, lines = text.getvalue().to_pybytes().decode().split("\n", 1)
    (folder / "rows.txt").write_text(lines * counts[""])
    (folder / "rows.csv").write_text(f"{header}\n" + lines * counts["CSV in UTF-16"], "utf-16")
    (folder / "rows.json").write_text(
        f"[{','.join([json.dumps(table.to_pylist())[1:-1]] * counts['JSON array'])}]"
    )
    write_deltalake(folder / "delta", whole)
    return folder


def job():
    """The model, the 200,000 rows, and ten times as many."""
    model, small, large = (WORK / name for name in ("fashion.onnx", "fashion.parquet", "fashion-x10.parquet"))
    if not all(path.exists() for path in (model, small, large)):
        if not FASHION.is_dir():
            sys.exit(f"{FASHION} is missing. On Debian: apt-get install dataset-fashion-mnist")
        build(model, {small: ROWS, large: 10 * ROWS})
    return model, small, large


def measure(model, route, data):
    command = [sys.executable, ROUTES, route, model, data]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def build(model, files):
    """A scikit-learn MLP, and the 10,000 test images tiled to a number of rows, a row group each time."""
    from skl2onnx import to_onnx
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    print("  building the model and the data, once", flush=True)
    images, labels = fashion("train")
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mlp = MLPClassifier((256, 128), max_iter=2, random_state=0).fit(images[:20_000], labels[:20_000])
    model.write_bytes(to_onnx(mlp, images[:1], options={"zipmap": False}).SerializeToString())
    images, labels = fashion("t10k")
    pixels = pa.FixedSizeListArray.from_arrays(images.ravel(), 784).cast(pa.list_(pa.float32()))
    table = pa.table({"pixels": pixels, "label": labels})
    for path, rows in files.items():
        draft = path.with_suffix(".part")
        with pq.ParquetWriter(draft, table.schema) as writer:
            for _ in range(rows // GROUP):
                writer.write_table(table)
        draft.rename(path)


def fashion(part):
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8)[header:]
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 784).astype(np.float32) / 255, labels.astype(np.int64)

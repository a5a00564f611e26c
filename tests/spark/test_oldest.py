"""The oldest Spark that pyproject.toml declares, in the environment that `make test` builds for it."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from tests.cluster import need_java
from tests.programs import need

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv/spark/bin/python"
JOB = """
import datetime, sys
import pyarrow.parquet as pq
import rowcall
from pyspark.ml.linalg import Vectors
from rowcall.spark.session import started

model, data, out = rowcall.load(sys.argv[1]), *sys.argv[2:]
with started("local[1]") as spark:
    at = datetime.datetime(2020, 1, 2, 3, 4, 5)
    rows = [list(map(int, line.split(","))) for line in open(data).readlines()[1:]]
    frame = spark.createDataFrame([(Vectors.dense(r[:-1]), r[-1], at) for r in rows], ["X", "label", "at"])
    scored = rowcall.spark.predict(model, frame).collect()
    assert {row.at for row in scored} == {at}
    rowcall.spark.predict(model, data, label="label", to=out)
    assert pq.read_table(out)["output_label"].to_pylist() == [row.output_label for row in scored]
    print(spark.version, rowcall.spark.evaluate(model, frame, label="label")["accuracy"])
    print(*(row.output_label for row in scored))
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_oldest_spark(digits, tmp_path):
    need_java()
    if not PYTHON.exists() and not os.environ.get("CI"):
        pytest.skip("run make .venv/spark/.done")
    own = {"PYSPARK_PYTHON": str(PYTHON), "PYSPARK_DRIVER_PYTHON": str(PYTHON)}
    # Another test's Spark may have left its settings here.
    environment = {name: value for name, value in os.environ.items() if "SPARK" not in name} | own
    command = [PYTHON, "-c", JOB, digits.path, digits.csv, tmp_path / "out"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    version, accuracy, *predicted = done.stdout.split()
    assert f'"pyspark[connect]>={version}"' in (ROOT / "pyproject.toml").read_text()
    assert float(accuracy) == (digits.predicted == digits.labels).mean()
    assert list(map(int, predicted)) == digits.predicted.tolist()


@pytest.mark.slow
def test_the_oldest_connect_client_gives_up_on_an_absent_server(digits):
    environment = {name: value for name, value in os.environ.items() if "SPARK" not in name}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"sc://127.0.0.1:{closed.getsockname()[1]}"
        job = ["evaluate", digits.path, digits.csv, "--label", "label", "--spark", address]
        command = [need(PYTHON), "-c", "from rowcall.cli import main; main()", *job]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert f"cannot start Spark on {address}" in done.stderr

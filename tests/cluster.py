"""A standalone Spark master and its workers, on 127.0.0.1."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pyspark
import pytest


def need_java():
    if not shutil.which("java") and not os.environ.get("CI"):
        pytest.skip("Spark needs Java 17")


@contextmanager
def standalone(folder, workers=2, cores=2):
    """Gives the master's URL."""
    home = Path(pyspark.__file__).parent
    environment = os.environ | {"SPARK_HOME": str(home), "SPARK_LOCAL_IP": "127.0.0.1"}
    environment |= {
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
    }

    def start(name, kind, *arguments):
        command = [home / "bin/spark-class", f"org.apache.spark.deploy.{kind}", "--host", "127.0.0.1"]
        with open(folder / f"{name}.log", "w") as log:
            command += ["--port", "0", "--webui-port", "0", *arguments]
            process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        stack.callback(stop, process)

    def logged(name, pattern):
        deadline = time.monotonic() + 120
        while not (found := re.search(pattern, (folder / f"{name}.log").read_text())):
            assert time.monotonic() < deadline, (folder / f"{name}.log").read_text()
            time.sleep(0.1)
        return found[0]

    with ExitStack() as stack:
        start("master", "master.Master")
        url = logged("master", r"spark://127\.0\.0\.1:\d+(?=\s)")
        for n in range(workers):
            start(n, "worker.Worker", "--cores", str(cores), "--memory", "2g", "-d", folder / f"work{n}", url)
        for n in range(workers):
            logged(n, "Successfully registered")
        yield url


def stop(process):
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(15)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()

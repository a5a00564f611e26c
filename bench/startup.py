"""How soon the command answers, with its files in the page cache."""

import subprocess
import sys
import time
from pathlib import Path
from urllib.request import urlopen

from bench import WORK, verdict
from bench.cache import timed

COMMAND = Path(sys.executable).with_name("rowcall")


def until_ready():
    began = time.perf_counter()
    command = [COMMAND, "serve", WORK.parent / "examples/digits.onnx", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            urlopen(f"{server.stdout.readline().split()[-1]}/v2/health/ready").close()
            return time.perf_counter() - began
        finally:
            server.terminate()


def run():
    print("\nstartup", flush=True)
    helps = [timed(subprocess.check_output, [COMMAND, "--help"])[0] for _ in range(9)]
    verdict("seconds for --help", helps, 0.3, at_most=True)
    verdict("seconds until serve is ready", (until_ready() for _ in range(9)), 1, at_most=True)

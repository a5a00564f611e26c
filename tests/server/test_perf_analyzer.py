"""Triton's own load generator, which tests/install_perf_analyzer.sh installs."""

import csv
import os
import subprocess
from pathlib import Path

import pytest

from tests.server.repositories import with_catalog
from tests.text_folder import text_folder

PROGRAM = Path(os.environ.get("PERF_ANALYZER") or Path(__file__).parents[2] / ".venv/perf/bin/perf_analyzer")


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("kind", ["numbers", "text"])
def test_it_measures_a_served_model(serve, digits, tmp_path, kind, protocol):
    if not PROGRAM.exists() and not os.environ.get("CI"):
        pytest.skip("this needs perf_analyzer")
    if kind == "numbers":
        server = serve(digits.path, grpc=True)
    else:  # it sends no tensor that has only a batch axis
        text_folder(tmp_path / "m/1")
        (tmp_path / "m/config.pbtxt").write_text(
            'max_batch_size: 64 input { name: "text" dims: 1 reshape {} }'
        )
        server = with_catalog(serve, [tmp_path / "m"], grpc=True)
    # Any three windows of 20 requests count as stable, so the machine's load decides nothing.
    options = "-m m -b 2 --measurement-mode count_windows --measurement-request-count 20 -s 999 -f report.csv"
    options += " --string-data hello" * (kind == "text")
    address = server.address if protocol == "http" else server.grpc_address
    command = [PROGRAM, *options.split(), "-i", protocol, "-u", address]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    (report,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0 and float(report["Server Compute Infer"]) > 0
    assert server.dispatcher.stats().rows >= 2 * 3 * 20
    assert server.repository.defaults["m"].stats.errors.total() == 0

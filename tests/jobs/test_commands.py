import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from tests import graphs
from tests.jobs.harness import COMMAND, command


def test_evaluate_prints_results_and_keeps_notices_apart(digits):
    arguments = "evaluate", digits.path, digits.csv, "--label", "label", "--metric", "accuracy"
    accuracy = (digits.predicted == digits.labels).mean()
    done = command(*arguments, "--json")
    report = json.loads(done.stdout)
    assert (report["rows"], report["metrics"]) == (450, {"accuracy": accuracy})
    assert "X <- 'pixel_0'" in done.stderr
    assert re.search(rf"^accuracy +{accuracy:.4f}$", command(*arguments).stdout, re.M)


def test_predict_with_chosen_columns_and_a_dialect(tmp_path):
    data, out = tmp_path / "in.dat", tmp_path / "out.csv"
    data.write_text("007;1,5;2;x\n008;n/a;3;y\n")
    done = command(
        *("predict", graphs.save(tmp_path, graphs.times(2)), data, "-o", out, "--format", "csv"),
        *("--header-row", 0, "--input", "x=2,1", "--keep", 0, "--on-error", "keep"),
    )
    frame = pd.read_csv(out, dtype={"0": str})
    assert frame.iloc[0, :3].tolist() == ["007", 4, 3]
    assert "row 2, column '1'" in frame["error"][1]
    assert done.stdout == ""
    assert re.search(r"bad rows.*: 1$", done.stderr, re.M)


@pytest.mark.parametrize(
    ("name", "text", "options", "status", "message"),
    [
        ("in.csv", "a,b\n1,2\n3,4\n5,x\n", [], 1, "in.csv, row 4, column 'b'"),
        ("in.parquet", "not Parquet", [], 1, "cannot be read as parquet"),
        ("in.csv", "a,b,c\n1,2,3\n", [], 2, "--input x="),
        ("in.csv", "a,b\n1,2\n", ["--input", "x=a", "--input", "x=b"], 2, "once for each input"),
        ("out.csv", "a,b\n1,2\n", [], 2, "would replace the input"),
    ],
)
def test_exit_status_tells_bad_data_from_a_wrong_call(tmp_path, name, text, options, status, message):
    model, data = graphs.save(tmp_path, graphs.times(2)), tmp_path / name
    data.write_text(text)
    done = command("predict", model, data, "-o", tmp_path / "out.csv", *options, status=status)
    assert message in done.stderr
    assert set(tmp_path.iterdir()) == {model, data}
    assert data.read_text() == text


def test_min_agreement_sets_the_exit_status(tmp_path):
    models = [graphs.save(tmp_path, graphs.times(factor), f"{factor}.onnx") for factor in (2, 3)]
    (tmp_path / "in.csv").write_text("a,b\n0,0\n0,0\n0,0\n1,2\n")
    arguments = "compare", *models, tmp_path / "in.csv", "--task", "regression", "--json", "--min-agreement"
    assert json.loads(command(*arguments, 0.75).stdout)["max_difference"] == 2
    failed = command(*arguments, 0.76, "--report", tmp_path / "page.html", status=1)
    assert json.loads(failed.stdout)["agreement"] == 0.75
    assert "agreement>=0.76 is not met: agreement is 0.75" in failed.stderr
    assert "<b>Not met:</b> agreement&gt;=0.76" in (tmp_path / "page.html").read_text()


HANGS = """
import threading
import numpy as np

def model(x):
    if x.max() > 1000:
        print("stuck", flush=True)
        threading.Event().wait()
    return x

model.example = np.zeros((1, 1))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_stuck_job_and_leaves_no_output(tmp_path, stop):
    (tmp_path / "hangs.py").write_text(HANGS)
    np.save(tmp_path / "in.npy", np.arange(5000.0)[:, None])
    arguments = ["predict", "hangs.py:model", "in.npy", "-o", "out.csv"]
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().startswith(b"stuck")
            process.send_signal(stop)
            assert process.wait(30) == 130
        finally:
            process.kill()
    assert sorted(os.listdir(tmp_path)) == ["hangs.py", "in.npy"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(digits):
    screen, terminal = os.openpty()
    arguments = [*COMMAND, "evaluate", digits.path, digits.csv, "--label", "label", "--json"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        assert json.load(process.stdout)["rows"] == 450
    assert re.search(rb"100%.*450 rows, [\d,]+ a second.*left", shown)


def test_help_imports_nothing_heavy():
    code = "import sys, rowcall.cli; print({'numpy', 'pyarrow', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rowcall

ROOT = Path(__file__).parent.parent


def test_the_public_names():
    assert set(rowcall.__all__) == {
        *("Engine", "Model", "Signature", "TensorSpec", "Traits", "load"),
        *("RowcallError", "InvalidInput", "ModelError", "Overloaded", "DeadlineExceeded", "EngineClosed"),
        *("Cache", "Metric", "Report", "compare", "evaluate", "joint", "optimize", "predict", "split"),
    }
    assert all(getattr(rowcall, name).__name__ == name for name in rowcall.__all__)
    assert set(rowcall.graph.__all__) == {"Device", "cut", "mark_edges", "place", "placement", "unmark_edges"}


def test_importing_turns_telemetry_off_and_loads_nothing_heavy():
    code = (
        "import os, sys, rowcall.cli;"
        "print(os.environ['ORT_DISABLE_TELEMETRY'], {'numpy', 'onnxruntime', 'pyarrow'} & set(sys.modules))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"1 set()\n"


@pytest.mark.slow
def test_the_demo_serves_the_answers_of_scikit_learn(tmp_path):
    output = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True, cwd=tmp_path)
    assert '-> {"label": "Adelie"' in output and re.search(r"in a probability +0\n", output)

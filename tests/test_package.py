import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rowcall
from bench import chart
from tests.cluster import need_java
from tests.serving import command

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]


def test_the_public_names():
    assert set(rowcall.__all__) == {
        *("Engine", "Model", "Signature", "TensorSpec", "load"),
        *("RowcallError", "InvalidInput", "ModelError", "Overloaded", "DeadlineExceeded", "EngineClosed"),
        *("Cache", "Metric", "Report", "compare", "evaluate", "joint", "predict", "split"),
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


def test_the_demo_scores_the_example(digits):
    output = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True, timeout=60)
    assert f"accuracy {(digits.predicted == digits.labels).mean():.4f}" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    if page.name == "spark.md":
        need_java()
        monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    with command(ROOT / "examples/digits.onnx") as server:
        code = code.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
        result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_chart_shows_the_published_figures():
    assert (ROOT / "docs/serving.svg").read_text() == chart.drawn()
    assert chart.drawn().count("<rect") == 1 + 3 + 5 * 3

"""The manual's examples, run as they are written."""

import re
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from bench import chart
from tests import serving
from tests.cluster import need_java
from tests.jobs.harness import command

ROOT = Path(__file__).parent.parent
DIGITS = ROOT / "examples/digits.onnx"
ELSEWHERE = re.compile(r"cuda|s3://|://triton|0\.0\.0\.0")  # these need a GPU, or another host


def python_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def commands_of(page):
    blocks = re.findall(r"```(?:sh|console)\n(.*?)```", page.read_text(), re.DOTALL)
    lines = re.findall(r"^(?:\$ )?rowcall (.*)", "".join(blocks).replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines if not ELSEWHERE.search(line)]


PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if python_of(p) or commands_of(p)
]


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    """What the pages take a reader to have."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("model_repository/fraud/1").mkdir(parents=True)
    for name in ("one.onnx", "two.onnx", "model.onnx", "model_repository/fraud/1/model.onnx"):
        Path(name).write_bytes(DIGITS.read_bytes())
    Path("scorer.py").write_text("def score(x):\n    return x.sum(1)\n")
    np.save("rows.npy", np.ones((2, 4), np.float32))
    Path("reviews.csv").write_text("text,sentiment\nA fine film.,positive\nI hated it.,negative\n")


@pytest.mark.usefixtures("readers_files")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)).removeprefix("docs/"))
def test_the_examples_run(page, monkeypatch):
    if page.name == "spark.md":
        need_java()
        monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    if code := python_of(page):
        with serving.command("hf://Xenova/all-MiniLM-L6-v2" if page.name == "text.md" else DIGITS) as server:
            code = code.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
            result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    for verb, *arguments in commands_of(page):
        if verb == "serve":
            with serving.command(*arguments, *["--grpc-port", 0] * ("--grpc-port" in arguments)) as server:
                assert server.curls
        else:
            command(verb, *arguments)
            for option, value in pairwise(arguments):
                assert option not in ("-o", "--report") or Path(value).exists()


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 20
    assert [n for n in named if not (ROOT / "src/rowcall" / n).exists() and not (ROOT / n).exists()] == []


def test_the_chart_shows_the_published_figures():
    assert (ROOT / "docs/serving.svg").read_text() == chart.drawn()
    assert chart.drawn().count("<rect") == 1 + 3 + 5 * 3

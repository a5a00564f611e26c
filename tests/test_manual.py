"""The manual's examples, run as they are written."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import sklearn

from bench import chart
from examples.make_penguins import train
from tests import reference, serving
from tests.cluster import need_java
from tests.jobs.harness import command
from tests.programs import need

ROOT = Path(__file__).parent.parent
DIGITS = ROOT / "examples/digits.onnx"
PHOTOS = Path(sklearn.__file__).parent / "datasets/images"
# These need a GPU, another host, a model that the page does not make, or jq.
ELSEWHERE = re.compile(r"cuda|s3://|://triton|0\.0\.0\.0|/churn/|\| jq")


def python_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def commands_of(page):
    """Those of rowcall and of curl. A quoted word may go on for several lines."""
    blocks = "".join(re.findall(r"```(?:sh|console)\n(.*?)```", page.read_text(), re.DOTALL))
    lines = re.findall(
        r"^(?:\$ )?((?:rowcall|curl) (?:[^'\n]|'[^']*')*)", blocks.replace("\\\n", ""), re.MULTILINE
    )
    return [shlex.split(line, comments=True) for line in lines if not ELSEWHERE.search(line)]


PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if python_of(p) or commands_of(p)
]


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    """What the pages take a reader to have."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    graphs = "one", "two", "new", "model", "model_repository/fraud/1/model", "models/fraud/7/model"
    copies = {f"{name}.onnx": DIGITS for name in graphs}
    copies |= {"cat.jpg": PHOTOS / "china.jpg", "photos/daisy/flower.jpg": PHOTOS / "flower.jpg"}
    for name, source in copies.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, name)
    train(tmp_path)
    Path("record.json").write_text(json.dumps({"X": [8] * 64}))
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
    if config := re.search(r"```toml\n(\[models.*?)```", page.read_text(), re.DOTALL):
        Path("rowcall.toml").write_text(config[1])
    with ExitStack() as servers:
        for program, *arguments in commands_of(page):
            if program == "curl":
                words = [
                    re.sub(r"(localhost|127\.0\.0\.1):8000", f"127.0.0.1:{server.port}", a) for a in arguments
                ]
                reply = subprocess.run(
                    [need("curl"), "--fail-with-body", *words], capture_output=True, text=True
                )
                assert reply.returncode == 0, reply.stdout
                continue
            servers.close()
            verb, *arguments = arguments
            if verb == "serve":
                arguments += ["--grpc-port", 0] * ("--grpc-port" in arguments)
                server = servers.enter_context(serving.command(*arguments))
                assert server.curls
            else:
                command(verb, *arguments)
                for option, value in pairwise(arguments):
                    assert option not in ("-o", "--report") or Path(value).exists()


def test_the_reference_pages_are_current():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "run `make reference`"


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 20
    assert [n for n in named if not (ROOT / "src/rowcall" / n).exists() and not (ROOT / n).exists()] == []


def test_the_chart_shows_the_published_figures():
    assert (ROOT / "docs/speed.svg").read_text() == chart.drawn()
    assert len(chart.rows()) > 10

"""The manual's examples, run as they are written, and held to the output that the page shows."""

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
from examples import make_flights, make_penguins
from tests import reference, serving
from tests.cluster import need_java
from tests.jobs.harness import command
from tests.programs import need

ROOT = Path(__file__).parent.parent
DIGITS = ROOT / "examples/digits.onnx"
PHOTOS = Path(sklearn.__file__).parent / "datasets/images"
# These need a GPU, another host, a model that the page does not make, or jq.
ELSEWHERE = re.compile(r"cuda|s3://|://triton|0\.0\.0\.0|/churn/|\| jq")
# The output on these pages is for the reader's own pictures, or for another model than the one here.
OTHER_OUTPUT = "guides/images.md", "docs/splitting.md"


def python_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def commands_of(page):
    """The words of each command, and the output below it. A quoted word may go on for several lines."""
    found = []
    for kind, block in re.findall(r"```(sh|console)\n(.*?)```", page.read_text(), re.DOTALL):
        line = r"(?:rowcall|curl|head|ls) (?:[^'\n]|'[^']*')*"
        pattern = rf"^\$ ({line})\n((?:(?!\$ ).*\n)*)" if kind == "console" else rf"^({line})()"
        found += re.findall(pattern, block.replace("\\\n", ""), re.MULTILINE)
    return [(shlex.split(line, comments=True), shown) for line, shown in found if not ELSEWHERE.search(line)]


def absent_lines(shown, printed):
    """The lines of `shown` that were not printed. Spaces do not count, and `...` stands for anything."""
    printed = "".join(printed.split())
    return [
        line
        for line in shown.splitlines()
        if not re.search(".*?".join(map(re.escape, "".join(line.split()).split("..."))), printed)
    ]


def output_of(*words):
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if python_of(p) or commands_of(p)
]


@pytest.fixture(scope="module")
def demo_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    make_penguins.train(folder)
    make_flights.train(folder, rows=5000)
    return folder


@pytest.fixture
def readers_files(demo_files, tmp_path, monkeypatch):
    """What the pages take a reader to have."""
    monkeypatch.chdir(shutil.copytree(demo_files, tmp_path, dirs_exist_ok=True))
    Path("examples").symlink_to(ROOT / "examples")
    graphs = "one", "two", "new", "model", "model_repository/fraud/1/model", "models/fraud/7/model"
    copies = {f"{name}.onnx": DIGITS for name in graphs}
    copies |= {"cat.jpg": PHOTOS / "china.jpg", "photos/daisy/flower.jpg": PHOTOS / "flower.jpg"}
    for name, source in copies.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, name)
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
        with ExitStack() as servers:
            if "127.0.0.1:8000" in code:
                model = "hf://Xenova/all-MiniLM-L6-v2" if page.name == "text.md" else DIGITS
                port = servers.enter_context(serving.command(model)).port
                code = code.replace("127.0.0.1:8000", f"127.0.0.1:{port}")
            printed = output_of(sys.executable, "-c", code)
        shown = re.findall(r"```python\n[^`]*```\n\n```\n([^`]*)```", page.read_text())
        assert absent_lines("".join(shown), printed) == []
    if config := re.search(r"```toml\n(\[models.*?)```", page.read_text(), re.DOTALL):
        Path("rowcall.toml").write_text(config[1])
    with ExitStack() as servers:
        for (program, *arguments), shown in commands_of(page):
            if program == "rowcall" and arguments[0] == "serve":
                servers.close()
                arguments += ["--grpc-port", 0] * ("--grpc-port" in arguments)
                server = servers.enter_context(serving.command(*arguments[1:]))
                assert server.curls
                printed = "".join(server.banner).replace(f":{server.port}", ":8000")
            elif program == "rowcall":
                servers.close()
                done = command(*arguments)
                printed = done.stderr + done.stdout
                for option, value in pairwise(arguments):
                    assert option not in ("-o", "--report") or Path(value).exists()
            elif program == "curl":
                address = f"127.0.0.1:{server.port}"
                words = [re.sub(r"(localhost|127\.0\.0\.1):8000", address, a) for a in arguments]
                printed = output_of(need("curl"), "--fail-with-body", *words)
            else:
                printed = output_of(program, *arguments)
            assert str(page).endswith(OTHER_OUTPUT) or absent_lines(shown, printed) == [], printed


def test_a_shown_line_that_differs_is_found():
    assert absent_lines("rows  450\nf1  0.97...\nmcc  0.5", "rows 450\nf1 0.9734\nmcc 0.6") == ["mcc  0.5"]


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

"""`python -m tests.install wheel|lowest|git [PYTHON...]`: the base install, in new environments elsewhere.

It needs only the standard library. The git form installs the last commit, and the lowest form a wheel with
each dependency at its declared lower bound.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent.resolve()
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
SERVED = """
import subprocess, sys, rowcall
serve = [sys.executable, "-m", "rowcall", "serve", "examples/digits.onnx", "--port", "0", "--grpc-port", "0"]
serve += ["--cache", "cache", "--capture", "capture"]
with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
    try:
        http = server.stdout.readline().split()[2]
        grpc = next(line.split()[2] for line in server.stdout if line.startswith("gRPC on"))
        models = f"{http}/v2/models/digits", f"grpc://{grpc}/digits", "examples/digits.onnx"
        assert len({rowcall.Engine(model).predict([[8] * 64])["output_label"][0] for model in models}) == 1
    finally:
        server.terminate()
"""


def run(folder, *command, status=0):
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout if status == 0 else done.stderr


def wheel(folder, python):
    """Built from a copy, so that nothing left by an earlier build gets in."""
    shutil.copytree(
        ROOT / "src", folder / "copy/src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "copy")
    run(folder, python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./copy")
    return next(folder.glob("dist/*.whl"))


def check(folder, kind, base):
    run(folder, base, "-m", "venv", "env")
    python, rowcall = folder / "env/bin/python", folder / "env/bin/rowcall"
    package = wheel(folder, python) if kind != "git" else f"git+{ROOT.as_uri()}"
    pins = ["--constraint", ROOT / "constraints.txt"] if os.environ.get("CI") else []
    if kind == "lowest":
        declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        pins = [requirement.replace(">=", "==") for requirement in declared]
    run(folder, python, "-m", "pip", "install", "--no-compile", *pins, package)
    shutil.copytree(ROOT / "examples", folder / "examples")

    job = ["examples/digits.csv", "--label", "label", "--json", "--report", "report.html"]
    accuracy = json.loads(run(folder, rowcall, "evaluate", "examples/digits.onnx", *job))["metrics"][
        "accuracy"
    ]
    assert accuracy > 0.9 and "<svg" in (folder / "report.html").read_text()
    run(folder, rowcall, "split", "examples/digits.onnx", "--stages", "2", "-o", "parts")
    assert json.loads(run(folder, rowcall, "evaluate", "parts", *job))["metrics"]["accuracy"] == accuracy
    assert "original" in run(folder, rowcall, "optimize", "examples/digits.onnx", *job[:3])
    run(folder, rowcall, "predict", "examples/digits.onnx", *job[:3], "--optimize", "exact", "-o", "scored/")
    run(folder, rowcall, "compare", "examples/digits.onnx", "parts", *job)
    run(folder, python, "-c", SERVED)
    assert "--max-batch" in run(folder, rowcall, "serve", "--help")
    for model, extra in (("hf://owner/repo", "text"), ("m.pt2", "torch"), ("m.skops", "sklearn")):
        (folder / Path(model).name).touch()
        assert f"pip install '.[{extra}]'" in run(folder, rowcall, "inspect", model, status=1)
    print(f"{kind} on {run(folder, python, '--version').strip()}: serves, evaluates and splits")


if __name__ == "__main__":
    for base in sys.argv[2:] or [sys.executable]:
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder), sys.argv[1], base)

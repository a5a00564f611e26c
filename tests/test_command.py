import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

import rowcall
from rowcall import cli
from rowcall.errors import Option
from rowcall.models.option_values import size_in_bytes
from tests.doubles import WAIT
from tests.graphs import save
from tests.programs import need
from tests.serving import Client, command, first_value, get, post, row, until


def run(*arguments):
    argv = [Path(sys.executable).parent / "rowcall", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=170)


def test_inspect(digits):
    fingerprint = rowcall.load(digits.path).fingerprint
    text = run("inspect", digits.path).stdout
    for fact in ("X: float32 [?, 64]", fingerprint, f"{digits.path.stat().st_size:,} bytes", "independent: "):
        assert fact in text
    facts = json.loads(run("inspect", digits.path, "--json", "--outputs", "output_label").stdout)
    assert facts["outputs"] == [{"name": "output_label", "dtype": "int64", "shape": [None]}]
    assert facts["independence"] == "independent"


def test_exit_statuses(digits):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, status, text in [
            (["inspect", "absent.onnx"], 1, "No such file"),
            (["inspect", digits.path, "--outputs", "nope"], 2, "unknown output 'nope'"),
            (["serve", digits.path, "--port", taken.getsockname()[1]], 1, "--port"),
            (["serve", digits.path, digits.path], 2, "two models are named 'digits'"),
            (["serve", digits.path, "--max-body", "lots"], 2, "--max-body"),
            (["predict", "absent.onnx", "rows.csv", "-o", "out.xlsx"], 2, "expected an output that ends in"),
            (["serve"], 2, "MODEL"),
        ]:
            result = run(*arguments)
            assert (result.returncode, text in result.stderr, "Traceback" in result.stderr) == (
                status,
                True,
                False,
            )


def test_every_printed_curl_line_works(digits, minilm, tmp_path):
    need("curl")
    image = save(tmp_path, "g (float[1,3,224,224] x) => (float[1,3,1,1] y) { y = GlobalAveragePool(x) }")
    text = save(
        tmp_path, "g (string[N] s, bool b) => (string[N] t) { t = Identity(s) }", "it's a $(name).onnx"
    )
    with command(digits.path, f"image={image}", text, minilm("onnx/model.onnx"), models=4) as server:
        assert server.banner[0] == f"Serving on http://127.0.0.1:{server.port}\n"
        answers = [
            subprocess.run(line, shell=True, capture_output=True, timeout=WAIT) for line in server.curls
        ]
    names = [json.loads(answer.stdout)["model_name"] for answer in answers]
    assert names == ["digits", "image", "it's a $(name)", "model"]


def test_sigterm_finishes_accepted_work(tmp_path):
    (tmp_path / "m.py").write_text(f"""
import pathlib, time
def double(x):
    if (x == 7).any():
        pathlib.Path({str(tmp_path / "entered")!r}).touch()
        while not pathlib.Path({str(tmp_path / "go")!r}).exists():
            time.sleep(0.01)
    return 2 * x
""")
    np.save(tmp_path / "rows.npy", np.ones((1, 2), np.float32))
    with command(f"{tmp_path}/m.py:double", "--example", tmp_path / "rows.npy") as server:
        running, sending, idle = (Client(server.port) for _ in range(3))
        try:
            running.send(post(row(7)))
            sending.send(get("/v2") + post(row(1))[:-5])
            assert (sending.read().status, idle.ask(get("/v2")).status) == (200, 200)
            until((tmp_path / "entered").exists)
            server.send_signal(signal.SIGTERM)
            assert idle.is_closed()
            sending.send(post(row(1))[-5:])
        finally:
            (tmp_path / "go").touch()
        assert [first_value(client.read()) for client in (running, sending)] == [14, 2]
        assert server.wait(WAIT) == 0


@pytest.mark.parametrize(
    ("text", "size"), [("2GB", 2 * 10**9), ("1.5 MiB", 3 << 19), ("4k", 4096), ("12", 12)]
)
def test_sizes(text, size):
    assert size_in_bytes(text) == size


def test_every_option_that_a_message_names_is_a_flag_of_some_command():
    commands = typer.main.get_command(cli.app).commands.values()
    flags = {
        flag for command in commands for each in command.params for flag in each.opts + each.secondary_opts
    }
    source = "".join(path.read_text() for path in Path(cli.__file__).parents[1].rglob("*.py"))
    named = re.findall(r'Option\("(\w+)"(, False)?', source)
    missing = {name for name, off in named if Option(name, False if off else None).flag not in flags}
    assert missing == {"signature", "max_run"}  # named only to a caller who gave them, in Python

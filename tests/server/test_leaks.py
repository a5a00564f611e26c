"""With its default settings, a server keeps its callers' rows, its files and its memory to itself."""

import os
import pty
import subprocess
import sys

import joblib
import numpy as np
import onnx
import pandas as pd
import pytest

import rowcall
from rowcall import Signature, TensorSpec
from rowcall.server.access import Access
from rowcall.server.capture.capture import Capture
from rowcall.tensors.column import Column
from tests.doubles import WAIT, Scaler
from tests.server.repositories import factor_of, index, put
from tests.serving import Client, command, post, row


def test_pages_of_other_origins_and_foreign_host_names_are_refused(serve):
    plain = serve(Scaler())
    keyed = serve(Scaler(), access={"api_key": "k"})
    proxied = serve(Scaler(), access={"host_names": ("Models.example",)})
    own, key = f"Host: {plain.address}", "Authorization: Bearer k"
    for server, status, *headers in [
        (plain, 200, own),
        (plain, 200, "Host: LOCALHOST:80"),
        (plain, 200, "Host: [::1]:8000"),
        (plain, 200, own, f"Origin: http://{plain.address}"),
        (plain, 403, own, "Origin: https://page.example"),
        (plain, 403, own, "Origin: null"),
        (plain, 403, own, "Origin: http://127.0.0.1:1", "Sec-Fetch-Site: same-site"),
        (plain, 403, "Host: page.example", "Origin: http://page.example", "Sec-Fetch-Site: same-origin"),
        (plain, 403, "Host: page.example"),
        (plain, 403, "Host: localhost.page.example"),
        (keyed, 200, key, "Host: page.example"),
        (keyed, 403, key, own, "Origin: https://page.example"),
        (proxied, 200, "Host: models.example:443", "Origin: https://models.example"),
        (proxied, 200, own, "Origin: http://models.example"),
        (proxied, 403, "Host: page.example"),
    ]:
        assert server.connect().ask(post(row(1), *headers)).status == status, headers
    assert "--allow-host" in plain.connect().ask(post(bytes(20_000), "Host: page.example")).json["error"]
    with pytest.raises(rowcall.InvalidInput, match="a name such as"):
        Access(host_names=("https://models.example",))


def test_an_empty_key_in_the_environment_does_not_start_a_server(tmp_path):
    argv = [sys.executable, "-m", "rowcall", "serve", put(tmp_path / "m.onnx", 1), "--port", "0"]
    environment = os.environ | {"ROWCALL_API_KEY": ""}
    result = subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=WAIT)
    assert (result.returncode, "ROWCALL_API_KEY is empty" in result.stderr) == (2, True)


WARNS = """
import warnings
import rowcall

class Warns(rowcall.Model):
    specs = [rowcall.TensorSpec("x", "str", (None,))]
    signature, independence = rowcall.Signature(specs, specs), "independent"

    def run(self, inputs):
        warnings.warn(f"cannot parse {inputs['x'][0]}")
        return inputs

model = Warns()
"""


@pytest.mark.parametrize("options", [[], ["--processes", "--workers", "1"]])
def test_a_librarys_warning_puts_no_value_in_the_log(options, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONWARNINGS", raising=False)  # a server in this process sets it for its workers
    (tmp_path / "warns.py").write_text(WARNS)
    with (
        (tmp_path / "log").open("w") as log,
        command(f"m={tmp_path}/warns.py:model", "--allow-host", "m.example", *options, stderr=log) as process,
    ):
        client = Client(process.port)
        assert client.ask(post({"x": "eve@home"}, "Host: m.example", path="/models/m/predict")).status == 200
        client.close()
    text = (tmp_path / "log").read_text()
    assert "eve@home" not in text and (options or "UserWarning at " in text)


def test_the_curl_line_has_values_of_training_only_in_a_terminal(tmp_path):
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    fitted = make_pipeline(OneHotEncoder(), Ridge()).fit(pd.DataFrame({"email": ["eve@home"]}), [1])
    joblib.dump(fitted, path := tmp_path / "m.joblib")
    with command(path, "--optimize", "off") as process:
        assert "eve@home" not in "".join(process.banner) and '{"email": "text"}' in process.curls[0]
    screen, terminal = pty.openpty()
    argv = [sys.executable, "-m", "rowcall", "serve", path, "--port", "0", "--optimize", "off"]
    with subprocess.Popen(argv, stdout=terminal) as process, open(screen) as lines:
        os.close(terminal)
        try:
            assert "eve@home" in next(line for line in lines if "curl " in line)
        finally:
            process.terminate()


@pytest.mark.parametrize("key", [None, "k"])
def test_a_public_servers_form_shows_the_example_only_behind_a_key(key, serve, monkeypatch):
    monkeypatch.setattr("rowcall.server.app.is_loopback", lambda _: False)
    server = serve(rowcall.load(lambda email: email, example=["eve@home"]), access={"api_key": key})
    request = b"GET /ui/models/m/form HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer k\r\n\r\n"
    assert server.connect().ask(request).json["fields"][0]["sample"] == ("eve@home" if key else "text")


@pytest.mark.parametrize(("before", "expected"), [(None, 0o600), (0o755, 0o600), (0o2750, 0o640)])
def test_stored_rows_are_private_unless_their_folder_is_a_groups(before, expected, serve, tmp_path):
    folders, umask = [tmp_path / "cache", tmp_path / "capture"], os.umask(0o022)
    try:
        for folder in folders if before else ():
            folder.mkdir()
            folder.chmod(before)
        capture = Capture(folders[1], share=1.0, max_bytes=1 << 20)
        server = serve([put(tmp_path / "m.onnx", 2)], cache=folders[0], server={"capture": capture})
        assert factor_of(server.connect(), "m") == 2
        server.stop()
    finally:
        os.umask(umask)
    files = [*folders[0].glob("*.mdb"), *folders[1].rglob("*.parquet")]
    assert [file.stat().st_mode & 0o777 for file in files] == [expected] * 2
    assert [folder.stat().st_mode & 0o7777 for folder in folders] == [before or 0o700] * 2


def test_files_in_a_served_folder_may_link_only_within_it(serve, tmp_path):
    models = tmp_path / "models"
    for name, weights in [("inside", models / ".shared"), ("outside", tmp_path / "private")]:
        model = onnx.load(path := put(models / name / "model.onnx", 0))
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(3), "k"))
        onnx.save(model, path, save_as_external_data=True, location="w", size_threshold=0)
        path.with_name("w").rename(weights)
        path.with_name("w").symlink_to(weights)
    (models / "linked.onnx").symlink_to(put(tmp_path / "private.onnx", 5))
    (tmp_path / "current").symlink_to(models)
    server = serve([tmp_path / "current", f"named={models}/outside/model.onnx"])
    assert [factor_of(server.connect(), name) for name in ("inside", "named")] == [3, 3]
    for name in ("outside", "linked"):
        assert "outside the served folder" in index(server)[name, "1"][1]


class Wide(rowcall.Model):
    independence, runs = "independent", 0
    signature = Signature(
        [TensorSpec("x", "float32", (None,))], [TensorSpec("y", "float64", (None, 1 << 20))]
    )

    def run(self, inputs):
        self.runs += 1
        raise RuntimeError("not to be run")


def test_too_large_a_reply_is_refused_before_the_model_runs(serve):
    client = serve(model := Wide()).connect()
    tensor = {"name": "x", "datatype": "FP32", "shape": [300], "data": [1] * 300}
    for body, path, problem in [
        ([{"x": 1}] * 65, "/models/m/predict", "values to return as JSON"),
        ([{"x": 1}] * 300, "/models/m/predict?top_k=1", "bytes"),
        ({"inputs": [tensor]}, "/v2/models/m/infer", "values to return as JSON"),
        ({"inputs": [tensor], "parameters": {"binary_data_output": True}}, "/v2/models/m/infer", "bytes"),
    ]:
        reply = client.ask(post(body, path=path))
        assert (reply.status, problem in reply.json["error"], model.runs) == (400, True, 0)


def test_each_name_of_a_wide_record_is_looked_at_a_few_times():
    looks = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            looks.append(self)
            return str.__eq__(self, other)

        def __str__(self):
            looks.append(self)
            return str.__str__(self)

    specs = [
        TensorSpec(f"f_{n}", "float64", (None,)).with_column(Column(underscores=True)) for n in range(200)
    ]
    signature, record = Signature(specs, specs[:1]), {Name(f"f {n}"): n for n in range(200)}
    for inputs in ([record], {name: [value] for name, value in record.items()}):
        assert [array[0] for array in signature.check(inputs).values()] == list(range(200))
    assert len(looks) < 1000

import json
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rowcall
from rowcall import InvalidInput, ModelError
from rowcall.errors import Unavailable
from tests.doubles import WAIT, rows
from tests.graph.harness import assert_same
from tests.graphs import reference, save
from tests.serving import Running, command, until

FORMAT_1 = Path(__file__).with_name("format_1")  # a = 3x in stage0, and y = a + [1, 2] - x in stage1
X = {"x": rows(1, 2, 5)}
ANSWER = {"y": 2 * X["x"] + np.float32([1, 2]), "a": 3 * X["x"]}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "cut")


@pytest.fixture
def serve():
    servers = []
    yield lambda *arguments, **options: servers.append(Running(*arguments, **options)) or servers[-1]
    for server in servers:
        server.stop()


def edit(folder, old, new):
    text = (folder / "plan.json").read_text()
    assert old in text
    (folder / "plan.json").write_text(new.join(text.rsplit(old, 1)))


def split(tmp_path, text, **options):
    path = save(tmp_path, text)
    rowcall.split(path, to=tmp_path / "parts", **options)
    return path, tmp_path / "parts"


def test_a_folder_of_format_1_opens_with_its_fingerprint_and_without_onnx_ir():
    code = f"""import sys, rowcall
model = rowcall.load({str(FORMAT_1)!r})
print(model.run({{"x": [[1, 2]]}})["y"].tolist(), model.fingerprint, "onnx_ir" in sys.modules)"""
    fingerprint = "1c5a1fc38f68012b702971a58ec903e16068f1d18731cd4c8e90a63127643d6a"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True)
        == f"[[3.0, 6.0]] {fingerprint} False\n"
    )


def test_the_jobs_and_the_cache_take_it_as_the_whole(digits, tmp_path):
    rowcall.split(digits.path, to=tmp_path / "cut", stages=3)
    model, whole = rowcall.load(tmp_path / "cut"), rowcall.load(digits.path)
    for fact in ("signature", "classes", "independence"):
        assert getattr(model, fact) == getattr(whole, fact)
    assert model.concurrency >= 3
    report = rowcall.evaluate(tmp_path / "cut", digits.csv, label="label")
    assert report["accuracy"] == (digits.predicted == digits.labels).mean()
    for hits in (0, 40):
        with rowcall.Engine(tmp_path / "cut", cache=tmp_path / "cache") as engine:
            assert_same(engine.predict(digits.rows[:40]), {"output_probability": digits.probabilities[:40]})
            assert engine.stats().cache_hits == hits
    assert model.run({"X": digits.rows[:0]})["output_probability"].shape == (0, 10)


@pytest.mark.parametrize(
    ("body", "batched"),
    [("a = Sin(x) y = Cos(a)", True), ("a = Reshape(x, s) b = Sin(a) y = Transpose(b)", False)],
)
def test_an_export_for_one_row_takes_any_number(body, batched, tmp_path):
    text = f"g (float[1,2] x) => (float[1,2] y) <int64[2] s = {{2, 1}}> {{ {body} }}"
    path, parts = split(tmp_path, text, at="a")
    model = rowcall.load(parts)
    assert (model.signature, model._row_by_row) == (rowcall.load(path).signature, not batched)
    expected = np.concatenate([reference(path, {"x": row[None]})["y"] for row in X["x"]])
    assert_same(model.run(X), {"y": expected})


def test_outputs_choose_the_stages_that_are_loaded(folder, tmp_path):
    whole = rowcall.load(folder)
    (folder / "stage1.onnx").unlink()
    early = rowcall.load(folder, outputs="a")
    assert list(early.run(X)) == ["a"] and early.fingerprint != whole.fingerprint
    with pytest.raises(InvalidInput, match="unknown output 'c'"):
        rowcall.load(folder, outputs="c")
    text = "g (float[N,2] x) => (float[N,2] y) { t = Transpose(x) y = Transpose(t) }"
    crossing = rowcall.load(split(tmp_path, text, at="t")[1], outputs="t")
    assert crossing.independence == "coupled"
    assert_same(crossing.run(X), {"t": X["x"].T})


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("m = ReduceMean(x, first) a = Identity(m) y = Sub(x, a)", "coupled"),
        (
            "s = Shape(x) t = Expand(half, s) u = Mul(t, x) a = Flatten<axis=0>(u) y = Reshape(a, s)",
            "independent",
        ),
        # The last stage looks independent, but `a` has one row or several, as the request decides.
        (
            "c = ReduceMax<keepdims=0>(x) k = Greater(c, half) n = Where(k, first, second) "
            "a = ReduceMean(x, n) y = Sub(x, a)",
            None,
        ),
    ],
)
def test_a_server_never_merges_or_splits_a_stages_tensors_wrongly(body, verdict, serve, tmp_path):
    text = f"""g (float[N,2] x) => (float[N,2] y)
        <int64[1] first = {{0}}, int64[1] second = {{1}}, float half = {{0.5}}> {{ {body} }}"""
    path, parts = split(tmp_path, text, at="a")
    server = serve(parts / "stage1.onnx", max_batch=2)
    model = rowcall.load(parts, place={1: server.urls["http"]})
    assert model.independence == (verdict or rowcall.load(path).independence)
    assert_same(model.run(X), reference(path, X))
    assert server.dispatcher.pool.version.independence.verdict.word == "coupled"


def test_a_stage_whose_rows_are_the_models_is_batched_by_its_server(folder, serve):
    assert serve(folder / "stage1.onnx").dispatcher.pool.version.independence.verdict.word == "independent"


def test_a_bad_row_is_the_callers_fault_and_fails_alone(tmp_path):
    text = """g (int64[N] i) => (float[N] y) <float[3] table = {5, 6, 7}>
        { j = Abs(i) y = Gather(table, j) }"""
    with rowcall.Engine(split(tmp_path, text, stages=2)[1]) as engine:
        bad, good = engine.submit([9]), engine.submit([-2])
        assert good.result()["y"] == [7]
        with pytest.raises(InvalidInput, match=r"^stage1: "):
            bad.result()


@pytest.mark.parametrize("scheme", ["http", "grpc", "graphpipe"])
def test_a_host_needs_only_its_own_stage(scheme, folder, serve, tmp_path):
    fingerprint = rowcall.load(folder).fingerprint
    server = serve([(folder / "stage1.onnx").rename(tmp_path / "stage1.onnx")], grpc=True)
    address = server.grpc_address if scheme == "grpc" else server.address
    edit(folder, '"cpu"', f'"{scheme}://{address}"')
    model = rowcall.load(folder, device="cpu")
    assert model.fingerprint == fingerprint
    assert [path.name for path in model.traits.files] == ["plan.json", "stage0.onnx"]
    sent = pickle.dumps(model)
    shutil.rmtree(folder)
    copy = pickle.loads(sent)
    assert (copy.fingerprint, copy.independence_reason) == (fingerprint, model.independence_reason)
    for each in (model, copy):
        assert_same(each.run(X), ANSWER)


def test_stages_overlap_with_a_bounded_number_of_batches(folder, serve):
    stage, gate, entered = rowcall.load(folder / "stage1.onnx"), threading.Event(), []
    run = stage.run
    stage.run = lambda inputs: (entered.append(1), gate.wait(WAIT), run(inputs))[-1]
    stage.traits = replace(stage.traits, predictable_time=False)
    server = serve(stage, mode="sequential", workers=32)
    model = rowcall.load(folder, place={1: server.urls["http"]})
    with rowcall.Engine(model, max_batch=1) as engine:
        answer = engine.submit(rows(*range(50)))
        until(lambda: len(entered) >= model.concurrency)  # stage0 ran on while stage1 held its first batch
        assert len(entered) == model.concurrency > 2
        gate.set()
        assert_same(answer.result(), {"a": 3 * rows(*range(50))})


def test_a_stage_that_is_not_the_plans_is_refused(folder, serve, tmp_path):
    other = split(tmp_path, "g (float[N,2] x) => (float[N,2] y) { a = Neg(x) y = Sub(a, x) }", at="a")[1]
    wrong = serve(other / "stage1.onnx")
    with pytest.raises(
        ModelError, match=r"^stage1: http.* is not the plan's stage: expected the fingerprint"
    ):
        rowcall.load(folder, place={1: wrong.urls["http"]})

    server = serve(folder / "stage1.onnx")
    with rowcall.Engine(rowcall.load(folder, place={1: server.urls["http"]})) as engine:
        server.dispatcher.swap(other / "stage1.onnx")
        with pytest.raises(Unavailable, match=r"^stage1: .* another fingerprint"):
            engine.predict(X)
        server.dispatcher.swap(folder / "stage1.onnx")
        assert_same(engine.predict(X), ANSWER)

    shutil.copy(other / "stage1.onnx", folder)
    with pytest.raises(ModelError, match=r"^stage1: .*stage1.onnx is not the plan's stage"):
        rowcall.load(folder)


def test_a_stage_that_hangs_or_dies_fails_requests_by_name_until_it_returns(folder, monkeypatch):
    monkeypatch.setattr("rowcall.backends.remote.model._PAUSES", (0.01,))

    def assert_all_fail(message):
        for future in [engine.submit(X) for _ in range(3)]:
            with pytest.raises(Unavailable, match=f"^stage1: .*{message}"):
                future.result()

    with command(folder / "stage1.onnx") as server:
        edit(folder, '"cpu"', f'"http://127.0.0.1:{server.port}", "timeout": 1.5')
        engine = rowcall.Engine(folder)
        server.send_signal(signal.SIGSTOP)
        try:
            assert_all_fail("no answer within 1.5 s")
        finally:
            server.send_signal(signal.SIGCONT)
        assert_same(engine.predict(X), ANSWER)
        server.kill()
    assert_all_fail("refused")
    with pytest.raises(ModelError, match=r"^stage1: cannot load"):
        rowcall.load(folder)
    argv = [sys.executable, "-m", "rowcall", "serve", folder / "stage1.onnx", "--port", str(server.port)]
    with engine, subprocess.Popen(argv, stdout=subprocess.PIPE) as again:
        try:
            assert again.stdout.readline().startswith(b"Serving")
            assert_same(engine.predict(X), ANSWER)
        finally:
            again.terminate()


def test_a_served_folder_is_one_model_and_is_watched(folder, serve, tmp_path):
    url = f"http://{serve([folder], watch=True).address}/v2/models/cut"
    with rowcall.Engine(url) as engine:
        assert_same(engine.predict(X), ANSWER)
        path = save(tmp_path, "g (float[N,2] x) => (float[N,2] y) { a = Neg(x) y = Sub(a, x) }")
        rowcall.split(path, to=folder, at="a")
        until(lambda: (engine.predict(X)["y"] == -2 * X["x"]).all())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"place": {"stage1": "cuda:63"}}, ModelError, "^stage1: .*cuda:63"),
        ({"device": "cuda:63"}, ModelError, "^stage0: .*cuda:63"),
        ({"place": {1: 1337}}, InvalidInput, "^stage1: expected the device .*'1337'"),
        ({"place": {1: "127.0.0.1:8000"}}, InvalidInput, "http://HOST:PORT"),
        ({"place": {2: "cpu"}}, InvalidInput, "expected 'stage0', 'stage1'"),
        ({"place": {1: "cpu", "stage1": "cpu"}}, InvalidInput, "got two"),
        ({"device": ["cpu", "cpu"]}, InvalidInput, "takes one"),
    ],
)
def test_an_absent_device_or_stage_is_an_error(options, error, message):
    with pytest.raises(error, match=message):
        rowcall.load(FORMAT_1, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_as_windows_saves_it(encoding, folder):
    text = (folder / "plan.json").read_text().replace('"cpu"', '" CPU "')
    (folder / "plan.json").write_text(text, encoding, newline="\r\n")
    assert rowcall.load(folder).fingerprint == rowcall.load(FORMAT_1).fingerprint


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"device"', '"devise"', r"unknown field `devise` - at `\$.stages\[1\]`"),
        ('"cpu"', '"cpu", "device": "cuda"', "'device' is given twice"),
        ('"cpu"', "cpu", r"not JSON: .*line \d+.*device"),
        ('"cpu"', '"c pu"', "stage1: expected a device"),
        ('"cpu"', '"cpu", "timeout": 0', "timeout"),
        ('"format": 1', '"format": 2, "new": 0', "format 2, and this rowcall reads format 1"),
        ('"stage1"', '"tail"', "tail: expected tail.onnx"),
        ('"stage1"', '"../stage1"', r"stages\[1\].name"),
        ('"float32"', '"flaot32"', "'flaot32'"),
        ('"name": "x"', '"name": "z"', "stage0 takes 'x', which no earlier stage gives"),
        ('"name": "y"', '"name": "z"', "no stage gives the output 'z'"),
    ],
)
def test_a_typo_in_the_plan_is_named(old, new, message, folder):
    edit(folder, old, new)
    with pytest.raises(ModelError, match=f"plan.json.*{message}"):
        rowcall.load(folder)


def test_a_plan_that_disagrees_with_a_stage_is_refused(folder):
    plan = json.loads((folder / "plan.json").read_text())
    plan["stages"][1]["inputs"].remove("x")
    (folder / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(ModelError, match=r"^stage1: .*disagree on the tensors 'x'"):
        rowcall.load(folder)


def test_its_stages_may_take_any_spelling():
    lenient = rowcall.load(FORMAT_1, check_spelling=False)
    assert lenient.fingerprint != rowcall.load(FORMAT_1).fingerprint
    assert_same(lenient.run(X), {"y": ANSWER["y"]})

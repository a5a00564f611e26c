import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import rowcall
from rowcall import InvalidInput, ModelError
from rowcall.models.model import verdict_of
from rowcall.splitting import job
from tests.graph.harness import assert_same, with_functions
from tests.graphs import parse, reference, save

CHAIN = "g (float[N,2] x) => (float[N,2] y) <float k = {2}> { a = Sin(x) b = Mul(a, k) y = Cos(b) }"
X = {"x": np.float32([[1, 2], [3, 4]])}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def rowcall_command(*arguments):
    return subprocess.run([sys.executable, "-m", "rowcall", *arguments], capture_output=True, text=True)


def test_the_command_reports_each_stage_and_names_stay_text(tmp_path):
    proto, name = parse(CHAIN), "</text><script>alert('é&')</script>\x1b[2J"
    proto.graph.node[0].output[0] = proto.graph.node[1].input[0] = name
    result = rowcall_command("split", save(tmp_path, proto), "--at", name, "b", "-o", tmp_path / "new/cut")
    shown = name.replace("\x1b", "\\x1b")
    assert (result.returncode, result.stderr) == (0, "")
    assert f"crosses {shown}: float32 [4, 2], 32 B" in result.stdout
    for number in range(3):
        size = (tmp_path / f"new/cut/stage{number}.onnx").stat().st_size
        assert f"stage{number}  {size} B (" in result.stdout
    assert result.stdout.count(" ms (") == 3 and "match the whole model exactly" in result.stdout
    drawing = ElementTree.parse(tmp_path / "new/cut/plan.svg")
    assert {shown, "stage2 on cpu", "output y"} <= {element.text for element in drawing.iter()}
    assert not drawing.findall(".//{*}script")
    result = rowcall_command("inspect", tmp_path / "new/cut", "--place", "2=tpu")
    assert result.returncode == 2 and "stage2: expected the device" in result.stderr


@pytest.mark.parametrize("from_file", [False, True])
def test_placed_edges_become_the_plans_devices(from_file, tmp_path):
    model = ir.from_proto(parse(CHAIN))
    rowcall.graph.place(model, {"x": "cpu", "y": "cuda:63"})
    ir.save(model, tmp_path / "placed.onnx")
    rowcall.split(tmp_path / "placed.onnx" if from_file else model, to=tmp_path / "cut")
    plan = json.loads((tmp_path / "cut/plan.json").read_text())
    assert [stage["device"] for stage in plan["stages"]] == ["cpu", "cuda:63"]
    assert_same(rowcall.load(tmp_path / "cut", place={1: "cpu"}).run(X), {"y": np.cos(2 * np.sin(X["x"]))})
    assert len(rowcall.graph.placement(model)) == 2


@pytest.mark.parametrize("host", ["second", "a b", "http://127.0.0.1:1"])
def test_a_device_that_the_plan_cannot_hold_is_refused(host, tmp_path):
    model = ir.from_proto(parse(CHAIN))
    rowcall.graph.place(model, {"y": rowcall.graph.Device("cuda", 1, host)})
    with pytest.raises(InvalidInput, match="a plan cannot hold"):
        rowcall.split(model, to=tmp_path / "cut")
    assert not (tmp_path / "cut").exists()


def test_a_half_precision_model_with_single_precision_edges_can_be_split(tmp_path):
    graph = """g (float[N,2] x) => (float[N,2] y) {
        a = Cast<to=10>(x) b = Mul(a, a) c = Sin(b) y = Cast<to=1>(c) }"""
    rowcall.split(save(tmp_path, graph), to=tmp_path / "cut", at="b")
    np.testing.assert_allclose(rowcall.load(tmp_path / "cut").run(X)["y"], np.sin(X["x"] ** 2), atol=1e-2)


def test_a_loaded_model_is_split_as_it_was_loaded(tmp_path):
    model = rowcall.load(path := save(tmp_path, CHAIN), outputs="b", independence="coupled")
    path.unlink()
    rowcall.split(model, to=tmp_path / "cut", stages=2)
    split = rowcall.load(tmp_path / "cut")
    assert (split.signature, split.independence) == (model.signature, "coupled")
    assert_same(split.run(X), model.run(X))


@pytest.mark.parametrize("product", ["MatMul", "local.Product"])
def test_time_and_size_cut_in_different_places(product, tmp_path):
    """The first two products take nearly all the time, and the others hold the weights."""
    proto = with_functions(f"""g (float[N,384,384] x) => (float[N,384,1] y)
        {{ b = {product}(x, x) c = {product}(b, b) d = MatMul(c, v) e = MatMul(d, w) y = MatMul(e, v2) }}
        <domain: "local", opset_import: ["": 18]> Product (p, q) => (r) {{ r = MatMul(p, q) }}""")
    for name, shape in (("v", (384, 1)), ("w", (1, 192)), ("v2", (192, 1))):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    path = save(tmp_path, proto)
    by_time, by_size = (rowcall.split(path, to=tmp_path / by, stages=2, by=by) for by in ("time", "size"))
    assert by_time.stages[0].crossing == ("b",)
    assert by_size.stages[0].crossing == ("d",)


def test_the_runtime_gives_the_types_that_onnx_cannot_infer(tmp_path):
    proto = parse("g (float[N,2] x) => (float[N,2] y) { a = com.microsoft.Gelu(x) y = Neg(a) }")
    proto.opset_import.add(domain="com.microsoft", version=1)
    path = save(tmp_path, proto)
    rowcall.split(path, to=tmp_path / "cut", stages=2)
    assert_same(rowcall.load(tmp_path / "cut").run(X), reference(path, X))


def test_a_random_model_stays_random_and_is_not_claimed_equal(tmp_path):
    path = save(tmp_path, "g (float[N,2] x) => (float[N,2] y) { a = RandomUniformLike(x) y = Add(x, a) }")
    report = rowcall.split(path, to=tmp_path / "cut", stages=2)
    assert report.difference is None and "not compared" in str(report)
    assert verdict_of(rowcall.load(tmp_path / "cut")).random


def test_a_model_that_runs_no_made_up_input_needs_an_example(tmp_path):
    path = save(
        tmp_path, "g (float[N,7] x, int64[2] s) => (float[?,?] y) { a = Reshape(x, s) y = Expand(a, s) }"
    )
    proto = onnx.load(path)
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute("allowzero", 1))
    save(tmp_path, proto)
    with pytest.raises(InvalidInput, match="example="):
        rowcall.split(path, to=tmp_path / "cut", stages=2)
    example = {"x": np.ones((2, 7), np.float32), "s": np.array([7, 2])}
    assert rowcall.split(path, to=tmp_path / "cut", stages=2, example=example).difference == 0


@pytest.mark.parametrize("exists", [False, True])
def test_stages_that_differ_from_the_whole_are_never_written(exists, tmp_path, monkeypatch):
    def miscut(model, *arguments, **options):
        model.graph.initializers["k"].const_value = ir.tensor(np.float32(2.01), name="k")
        return rowcall.graph.cut(model, *arguments, **options)

    path = save(tmp_path, CHAIN)
    if exists:
        rowcall.split(path, to=tmp_path / "cut", stages=3)
    before = contents(tmp_path)
    monkeypatch.setattr(job, "cut", miscut)
    with pytest.raises(ModelError, match="nothing was written: output 'y' differs by"):
        rowcall.split(path, to=tmp_path / "cut", stages=2)
    assert contents(tmp_path) == before


def test_an_untouched_split_is_replaced(tmp_path):
    (tmp_path / "cut").mkdir()
    for stages in (3, 2):
        rowcall.split(save(tmp_path, CHAIN), to=tmp_path / "cut", stages=stages)
    assert sorted(os.listdir(tmp_path / "cut")) == ["plan.json", "plan.svg", "stage0.onnx", "stage1.onnx"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("notes.txt", lambda _: b"mine", "notes.txt"),
        ("stage1.onnx", lambda data: data + b"tuned", "stage1.onnx"),
        ("plan.json", lambda data: data.replace(b'"cpu"', b'"cuda"'), "places its stages"),
        ("plan.json", lambda _: b'{"my": "holiday"}', "plan.json"),
        ("stage0.onnx", lambda data: data, "would be lost"),
    ],
)
def test_nothing_of_the_users_is_overwritten(name, change, message, tmp_path):
    path, file = save(tmp_path, CHAIN), tmp_path / "cut" / name
    rowcall.split(path, to=tmp_path / "cut", at="b")
    file.touch()
    file.write_bytes(change(file.read_bytes()))
    before = contents(tmp_path)
    with pytest.raises(InvalidInput, match=message):
        rowcall.split(file if name == "stage0.onnx" else path, to=tmp_path / "cut", stages=2)
    with pytest.raises(InvalidInput, match="is a file"):
        rowcall.split(path, to=path, stages=2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CHAIN, {"stages": 2, "by": "weight"}, "'size' or 'time'"),
        (CHAIN, {"at": "a", "by": "time"}, "nothing to balance"),
        (CHAIN, {}, "expected a number of stages"),
        (
            "g (float[N] x) => (float[N] y) { s = SequenceConstruct(x) y = ConcatFromSequence<axis=0>(s) }",
            {"stages": 2},
            "'s' would cross between stages",
        ),
    ],
)
def test_a_wrong_call_says_why_and_leaves_nothing(text, options, message, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        rowcall.split(save(tmp_path, text), to=tmp_path / "cut", **options)
    assert os.listdir(tmp_path) == ["model.onnx"]


def test_only_onnx_models_are_split(tmp_path):
    rowcall.split(save(tmp_path, CHAIN), to=tmp_path / "cut", stages=2)
    with pytest.raises(InvalidInput, match="only an ONNX model can be split, got split model"):
        rowcall.split(tmp_path / "cut", to=tmp_path / "again", stages=2)

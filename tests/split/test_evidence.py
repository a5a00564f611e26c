"""Split folders, loaded as users load them, against plain ONNX Runtime on the whole model.

ROWCALL_TEST_ALL=1 runs every operator case and light CNN instead of a sample, and weights above 2 GB.
"""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import rowcall
from rowcall.models.model import verdict_of
from tests.graph.harness import assert_same, random_graph, run
from tests.graphs import parse, reference, save
from tests.operator_cases import MODULES, cases_of
from tests.serving import Running, command

ALL = os.environ.get("ROWCALL_TEST_ALL") == "1"
LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def files_of(folder):
    return sorted(folder.glob("stage*.onnx"))


def operator_cases():
    return [case for module in MODULES for case in cases_of(module) if len(case.model.graph.node) > 1]


@pytest.mark.timeout(1800)
def test_onnx_operator_cases(tmp_path):
    cases, counts = operator_cases(), Counter()
    if not ALL:
        cases = [cases[index] for index in np.random.default_rng(0).permutation(len(cases))[:60]]
    for number, case in enumerate(cases):
        path, folder = save(tmp_path, case.model), tmp_path / case.name
        names = [value.name for value in case.model.graph.input]
        try:
            whole = rowcall.load(path)
            inputs = whole.signature.check(dict(zip(names, case.data_sets[0][0], strict=True)))
            expected = run(case.model, inputs)
        except Exception:
            counts["the whole does not run"] += 1
            continue
        try:
            rowcall.split(path, to=folder, stages=2, example=inputs)
            if number % 2 and len(case.model.graph.node) > 20:
                rowcall.split(path, to=folder, stages=4, example=inputs)
        except rowcall.InvalidInput as error:
            refusals = [why for why in ("at most 1,", "only tensors of NumPy's types") if why in str(error)]
            assert refusals, (case.name, error)
            counts[f"refused: {refusals[0]}"] += 1
            continue
        split = rowcall.load(folder)
        assert (split.signature, split.independence) == (whole.signature, whole.independence), case.name
        got = split.run(inputs)
        if verdict_of(whole).random:
            assert [a.shape for a in got.values()] == [a.shape for a in expected.values()], case.name
        else:
            assert_same(got, expected)
        counts["random" if verdict_of(whole).random else "equal"] += 1
    print(len(cases), "cases:", dict(counts))
    assert counts["equal"] > len(cases) / 3


@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", [p for p in LIGHT if ALL or "squeezenet" in p.name], ids=lambda p: p.stem)
def test_light_cnns(path, tmp_path):
    """Their weights are all alike, and so are their scores. The tensor before Softmax shows more."""
    graph = onnx.load(path).graph
    names = list(dict.fromkeys([graph.output[0].name, graph.node[-1].input[0]]))
    rowcall.split(path, to=tmp_path / "cut", stages=3, outputs=names)
    model = rowcall.load(tmp_path / "cut")
    (spec,) = model.signature.inputs
    images = np.random.default_rng(0).random((2, *spec.shape[1:]), np.float32)
    got = model.run({spec.name: images})
    published = onnx.numpy_helper.to_array(onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb")))
    assert got[names[0]].shape[1:] == published.shape[1:]
    proto = onnx.load(path)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[1:])
    for row in range(2):
        rows = slice(row, row + 1)
        assert_same({name: got[name][rows] for name in names}, run(proto, {spec.name: images[rows]}))


@pytest.mark.parametrize("seed", range(100, 160 if ALL else 112))
def test_random_graphs_with_a_stage_on_a_server(seed, tmp_path):
    proto, inputs = random_graph(seed)
    path, by = save(tmp_path, proto), "time" if seed % 3 == 0 else "size"
    cuts = {"stages": 3, "by": by} if seed % 2 else {"at": ["t2", "t5"]}
    report = rowcall.split(path, to=tmp_path / "cut", **cuts)
    server = Running(tmp_path / "cut" / f"{report.stages[1].name}.onnx", grpc=True)
    try:
        model = rowcall.load(tmp_path / "cut", place={1: list(server.urls.values())[seed % 3]})
        assert model.independence == rowcall.load(path).independence
        requests = [{name: array[:rows] * rows for name, array in inputs.items()} for rows in (1, 4, 4, 5, 2)]
        with rowcall.Engine(model) as engine:
            for request, future in [(request, engine.submit(request)) for request in requests]:
                for name, array in run(proto, request).items():
                    np.testing.assert_allclose(future.result()[name], array, 1e-3, 1e-3 * np.abs(array).max())
    finally:
        server.stop()


@pytest.fixture(scope="module")
def sentences():
    random = np.random.default_rng(0)
    ids = random.integers(1000, 30_000, (6, 12))
    mask = (np.arange(12) < random.integers(3, 13, (6, 1))).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.mark.parametrize(("stages", "by"), [(2, "size"), (3, "time"), (4, "size")])
def test_minilm(stages, by, minilm, sentences, tmp_path):
    path, folder = minilm("onnx/model.onnx"), tmp_path / "cut"
    report = rowcall.split(path, to=folder, stages=stages, by=by)
    sizes = [file.stat().st_size for file in files_of(folder)]
    assert len(sizes) == stages and sum(sizes) < 1.01 * os.path.getsize(path)
    assert max(len(stage.crossing) for stage in report.stages) <= 2
    expected = reference(path, sentences)
    if by == "size":
        assert max(sizes) < 0.6 * sum(sizes)
        assert_same(rowcall.load(folder).run(sentences), expected)
        return
    for file in files_of(folder):
        onnx.checker.check_model(file)
    with command((folder / "stage1.onnx").rename(tmp_path / "stage1.onnx")) as server:
        model = rowcall.load(folder, place={"stage1": f"http://127.0.0.1:{server.port}"})
        assert model.independence == "independent"
        with rowcall.Engine(model) as engine:
            assert_same(engine.predict(sentences), expected)


def test_quantised_minilm_stays_coupled_and_keeps_its_bits(minilm, sentences, tmp_path):
    path = minilm("onnx/model_quantized.onnx")
    rowcall.split("hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx", to=tmp_path / "cut", stages=3)
    model = rowcall.load(tmp_path / "cut")
    assert (model.independence, model.independence_reason[:24]) == ("coupled", "24 DynamicQuantizeLinear")
    got, expected = model.run(sentences), reference(path, sentences)
    np.testing.assert_array_equal(got["last_hidden_state"], expected["last_hidden_state"])


@pytest.mark.timeout(900)
@pytest.mark.parametrize("rows", [64, 275_000] if ALL else [64])
def test_external_weights(rows, tmp_path):
    """Three tables in one file, reached through a link as in the Hugging Face cache. Two make 2.25 GB."""
    proto = parse("""g (int64[N] i) => (float[N,1024] y) { a = Gather(first, i) b = Gather(second, i)
        c = Sub(a, b) d = Gather(third, i) y = Mul(c, d) }""")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").symlink_to(tmp_path / "blob")
    ids, random, tables = np.array([0, 1, 63, -1]), np.random.default_rng(0), []
    with (tmp_path / "blob").open("wb") as file:
        for name, count in (("first", rows), ("second", rows), ("third", 64)):
            table = random.random((count, 1024), np.float32)
            tensor = proto.graph.initializer.add(name=name, data_type=1, dims=table.shape, data_location=1)
            for key, value in (("location", "weights"), ("offset", file.tell()), ("length", table.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            table.tofile(file)
            tables.append(table[ids])
    (tmp_path / "model/m.onnx").write_bytes(proto.SerializeToString())
    rowcall.split(tmp_path / "model/m.onnx", to=tmp_path / "cut", at="c")
    (tmp_path / "blob").unlink()
    plan = json.loads((tmp_path / "cut/plan.json").read_text())
    held = [(tmp_path / "cut" / list(stage["sha256"])[1]).stat().st_size for stage in plan["stages"]]
    assert held == [2 * rows * 4096, 64 * 4096]
    got = rowcall.load(tmp_path / "cut").run({"i": ids})["y"]
    np.testing.assert_array_equal(got, (tables[0] - tables[1]) * tables[2])
    (tmp_path / "cut/stage0.onnx.data").unlink()

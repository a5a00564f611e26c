"""`--watch`, for a model of several files."""

import numpy as np
import onnx
import pytest

import rowcall
from rowcall.server.repository import repository
from rowcall.server.repository.stamps import refuse_mix, stamp_of
from tests.graphs import parse
from tests.server.repositories import factor_of, index, put
from tests.serving import until


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(repository, "POLL_INTERVAL", 0.02)


def graph_and_weights(folder, in_graph, in_weights):
    model = parse(
        f"g (float[N,2] x) => (float[N,2] y) <float s = {{{in_graph}}}> {{ h = Mul(x, s) y = Mul(h, w) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([in_weights]), "w"))
    folder.mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    return folder


@pytest.mark.parametrize(("first", "second", "touched"), [("m.onnx", "w", 15), ("w", "m.onnx", 14)])
@pytest.mark.parametrize("touch", [False, True])
def test_a_graph_and_its_weights_change_together(serve, tmp_path, first, second, touched, touch):
    live, new = graph_and_weights(tmp_path / "live", 2, 3), graph_and_weights(tmp_path / "new", 5, 7)
    server = serve([live / "m.onnx"], watch=True)
    client = server.connect()
    (new / first).replace(live / first)
    until(lambda: f"but not {live / second}" in index(server)["m", "1"][1])
    assert factor_of(client, "m") == 6
    (live / second).touch() if touch else (new / second).replace(live / second)
    until(lambda: factor_of(client, "m") == (touched if touch else 35))


def test_a_replacement_with_other_inputs_is_pointed_out(serve, tmp_path, caplog):
    serve([put(tmp_path / "m.onnx", 2)], watch=True)
    onnx.save(parse("g (float[N,2] z) => (float[N,2] y) { y = Neg(z) }"), tmp_path / "m.onnx")
    until(lambda: "m, version 1 now takes other inputs: 'z'" in caplog.text)


def test_an_optional_file_joins_only_files_that_have_just_come(tmp_path):
    paths = [put(tmp_path / "m.onnx", 1), tmp_path / "settings.json"]
    old = stamp_of(paths)
    paths[1].touch()
    refuse_mix(old, stamp_of(paths))
    a_day_old = {paths[0]: (1, 1, 1, old[paths[0]][-1] - 86_400 * 10**9)}
    with pytest.raises(rowcall.ModelError, match="a mix of old and new files"):
        refuse_mix(old | a_day_old, stamp_of(paths) | a_day_old)


CODE = """
import rowcall

class Both(rowcall.Model):
    def __init__(self):
        self.parts = [rowcall.load(path) for path in {paths!r}]
        self.signature = self.parts[0].signature

    def run(self, inputs):
        return self.parts[1].run({{"x": self.parts[0].run(inputs)["y"]}})
"""


@pytest.mark.parametrize("name", ["{folder}/watched_a.py:Both", "watched_b:Both"])
def test_the_models_that_code_loaded_are_followed_together(serve, tmp_path, monkeypatch, name):
    paths = [put(tmp_path / "a/m.onnx", 2), put(tmp_path / "b/m.onnx", 3)]
    for file in ("watched_a.py", "watched_b.py"):
        (tmp_path / file).write_text(CODE.format(paths=list(map(str, paths))))
    monkeypatch.syspath_prepend(tmp_path)
    server = serve(["m=" + name.format(folder=tmp_path)], watch=True)
    client = server.connect()
    paths[0].write_text("?")
    until(lambda: index(server)["m", "1"][1])
    put(paths[0], 5)
    until(lambda: f"but not {paths[1]}" in index(server)["m", "1"][1])
    assert factor_of(client, "m") == 6
    put(paths[1], 7)
    until(lambda: factor_of(client, "m") == 35)


def test_a_model_that_an_import_loaded_goes_on_serving_and_says_why(serve, tmp_path, monkeypatch):
    path = put(tmp_path / "m.onnx", 2)
    (tmp_path / "watched_c.py").write_text(f"import rowcall\nmodel = rowcall.load({str(path)!r})")
    monkeypatch.syspath_prepend(tmp_path)
    server = serve(["m=watched_c:model"], watch=True)
    put(path, 3)
    until(lambda: "imported only once" in index(server)["m", "1"][1])
    assert factor_of(server.connect(), "m") == 2

"""What a served folder holds, and Triton's config.pbtxt."""

import logging
import os
import shutil

import joblib
import numpy as np
import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2

import rowcall
from rowcall.server.repository import repository, triton_config
from rowcall.server.repository.catalog import Catalog
from rowcall.server.router import Router
from tests.graphs import save, times
from tests.server.repositories import factor_of, index, put
from tests.serving import get, post, row, until
from tests.text_folder import text_folder


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(repository, "POLL_INTERVAL", 0.05)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.slow
def test_any_model_without_code_has_versions(serve, tmp_path):
    import skops.io
    import xgboost
    from sklearn.linear_model import Ridge

    x = np.random.default_rng(0).normal(size=(50, 2)).astype("f")
    for version in ("trees/1", "trees/2", "linear/3", "graph/1/model.onnx"):
        (tmp_path / version).mkdir(parents=True)
    for rounds, name in ((1, "1/xgboost.json"), (5, "2/model.ubj")):
        booster = xgboost.train({}, xgboost.DMatrix(x, x[:, 0]), rounds)
        booster.save_model(tmp_path / "trees" / name)
    skops.io.dump(Ridge().fit(x, x[:, 0]), tmp_path / "linear/3/model.skops")
    text_folder(tmp_path / "text/4")
    save(tmp_path / "graph/1/model.onnx", times(2))
    server = serve([tmp_path])
    keys = [("trees", "1"), ("trees", "2"), ("linear", "3"), ("text", "4"), ("graph", "1")]
    assert index(server) == dict.fromkeys(keys, ("READY", ""))
    remote = rowcall.load(f"http://{server.address}/v2/models/trees")
    (answer,) = remote.run(remote.signature.check(x)).values()
    np.testing.assert_allclose(answer, booster.predict(xgboost.DMatrix(x)), atol=1e-6)
    assert list(index(serve([tmp_path / "trees"]))) == keys[:2]


def test_a_version_whose_name_is_no_number_is_listed(serve, tmp_path):
    put(tmp_path / "m/1/model.onnx", 2)
    write(tmp_path, {"m/notes/README.md": ""})
    server = serve([tmp_path], watch=True)
    put(tmp_path / "m/v2/model.onnx", 3)
    until(lambda: ("m/v2", "1") in index(server))
    assert "its name is not a number" in index(server)["m/v2", "1"][1]
    assert len(index(server)) == 2


def test_what_is_not_served_is_listed_and_logged_once(serve, tmp_path, caplog):
    put(tmp_path / "good/1/model.onnx", 2)
    put(tmp_path / "python/1/part.onnx", 2)
    names = [
        "python/1/model.py",
        "engine/1/model.plan",
        "ensemble/config.pbtxt",
        "good/2/model.pt",
        "lone.h5",
        "README.md",
    ]
    write(tmp_path, dict.fromkeys(names, ""))
    write(tmp_path, {"disguised.pkl": "CBM1", "two/1/a.onnx": "", "two/1/b.onnx": ""})
    (tmp_path / "pickle/1").mkdir(parents=True)
    joblib.dump(None, tmp_path / "pickle/1/model.joblib")
    server = serve([tmp_path], watch=True, access={"allow_load": True})
    put(tmp_path / "later.onnx", 3)
    until(lambda: "later" in server.repository.defaults)
    expected = {
        ("python", "1"): "model.py, which runs code",
        ("pickle", "1"): "model.joblib, which runs code",
        ("disguised", "1"): "runs code",
        ("engine", "1"): "it has model.plan",
        ("ensemble", "1"): "it has config.pbtxt",
        ("good", "2"): "it has model.pt",
        ("lone", "1"): "no format that rowcall runs",
        ("two", "1"): "several models: a.onnx, b.onnx",
    }
    unavailable = {key: reason for key, (state, reason) in index(server).items() if state != "READY"}
    assert unavailable.keys() == expected.keys()
    for key, reason in unavailable.items():
        assert expected[key] in reason and caplog.text.count(reason) == 1
    assert (factor_of(server.connect(), "good"), factor_of(server.connect(), "pickle")) == (2, 503)
    refusal = server.connect().ask(post(b"", path="/v2/repository/models/pickle/load"))
    assert (refusal.status, "runs code" in refusal.json["error"]) == (400, True)
    shutil.rmtree(tmp_path / "engine")
    until(lambda: ("engine", "1") not in index(server))


def test_what_is_not_served_does_not_count_as_a_model(serve, tmp_path):
    put(tmp_path / "m.onnx", 2)
    write(tmp_path, {"train.py": ""})
    server = serve([tmp_path])
    assert Router(server.repository).only_name("") == "m"
    assert b"train" not in server.connect().ask(get("/metrics")).body


def test_code_that_takes_a_found_models_place_is_not_loaded(serve, tmp_path):
    folder = text_folder(tmp_path / "m")
    served = serve([tmp_path]).repository
    write(folder, {"MLmodel": ""})
    assert "did not name it" in str(served._reload(("m", "1"), served.slots["m", "1"].source))


@pytest.mark.parametrize("highest", ["3/model.onnx", "3/other.onnx", "3/model.onnx/model.onnx"])
def test_the_highest_version_answers_in_any_layout(serve, tmp_path, highest):
    put(tmp_path / "m/2/model.onnx", 2)
    put(tmp_path / "m" / highest, 3)
    assert factor_of(serve([tmp_path]).connect(), "m") == 3


@pytest.mark.parametrize("other", ["a.ort", "a.skops", "a/model.ort", "a/1/model.onnx", "a/1/x.ort"])
def test_a_clash_stops_the_start_and_names_both(tmp_path, other):
    write(tmp_path, {"a.onnx": "", other: ""})
    with pytest.raises(rowcall.InvalidInput, match="two models are named 'a'") as caught:
        Catalog([str(tmp_path)])
    assert str(tmp_path / "a.onnx") in str(caught.value) and str(tmp_path / other) in str(caught.value)


@pytest.mark.parametrize("file", ["model.onnx", "model.ort"])
def test_a_folder_of_versions_is_one_model_and_lists_the_others(tmp_path, file):
    others = ["a.onnx", "b/1/model.onnx", "c/model.ort", file]
    write(tmp_path / "m", dict.fromkeys([f"7/{file}", "notes/a.md", *others], ""))
    catalog = Catalog([str(tmp_path / "m")])
    assert list(catalog.sources()) == [("m", "7")]
    assert {name for name, _ in catalog.skipped} == {"a.onnx", "b", "c", f"m/{file}"}


def test_a_served_model_keeps_its_name_when_a_clash_comes_later(serve, tmp_path):
    put(tmp_path / "m.onnx", 2)
    server = serve([tmp_path], watch=True)
    put(tmp_path / "m/1/model.onnx", 3)
    until(lambda: any("has the name and the version of" in reason for _, reason in index(server).values()))
    assert factor_of(server.connect(), "m") == 2
    (tmp_path / "m.onnx").unlink()
    until(lambda: factor_of(server.connect(), "m") == 3)


def test_file_names_that_are_not_utf_8_stop_nothing(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rowcall"), "propagate", False)  # xdist cannot send such a log
    odd = os.fsdecode(b"mod\xe8le")
    for name in ("good.onnx", f"{odd}.onnx", f"inner/1/{odd}.onnx"):
        put(tmp_path / odd / name, 2)
    write(tmp_path / odd, {"broken.onnx": "?", f"other/{odd}.txt": ""})
    server = serve([tmp_path / odd], watch=True, cache=tmp_path / "cache")
    client = server.connect()
    assert [factor_of(client, name) for name in ("good", "inner", "broken", "other", "none")] == [
        2,
        2,
        503,
        503,
        404,
    ]
    assert "is not UTF-8" in index(server)["mod\\udce8le", "1"][1]
    for path in ("/ui/models", "/metrics", "/v2/models/inner"):
        assert client.ask(get(path)).status == 200
    with pytest.raises(rowcall.InvalidInput, match="give another"):
        Catalog([str(tmp_path / odd / f"{odd}.onnx")])


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", [3]),
        ("version_policy: { all {} }", [1, 2, 3]),
        ("version_policy { latest: { num_versions: 2 } }  # a comment", [2, 3]),
        ("\ufeffversion_policy: { specific: { versions: [1, 2,\r\n 9] } }\r\n", [1, 2]),
    ],
)
def test_a_version_policy_is_followed(serve, tmp_path, caplog, policy, versions):
    for version in (1, 2, 3):
        put(tmp_path / f"m/{version}/model.onnx", version)
    write(tmp_path, {"m/config.pbtxt": f"{policy}\ninstance_group [{{ count: 2, kind: KIND_CPU }}]"})
    server = serve([tmp_path])
    assert [int(key[1]) for key, (state, _) in index(server).items() if state == "READY"] == versions
    assert all("version_policy" in reason for state, reason in index(server).values() if state != "READY")
    assert factor_of(server.connect(), "m") == versions[-1]
    assert "these keys are ignored: instance_group." in caplog.messages[0]


def test_a_leading_zero_is_ignored_only_in_tritons_layout(serve, tmp_path):
    for name in ("triton", "plain"):
        put(tmp_path / name / "1/model.onnx", 1)
        put(tmp_path / name / "02/model.onnx", 2)
    write(tmp_path, {"triton/config.pbtxt": ""})
    server = serve([tmp_path])
    assert [factor_of(server.connect(), name) for name in ("triton", "plain")] == [1, 2]
    assert "leading zero" in index(server)["triton/02", "1"][1]


SHAPES = """max_batch_size: 8
default_model_filename: "other.onnx"
input [ { name: "x", data_type: TYPE_FP32, dims: [ 2, 1 ], reshape: { shape: [ 2 ] } } ]
output [ { name: "y" dims: [ 1, 2 ] reshape { shape: 2 } label_filename: "labels.txt" } ]
"""


@pytest.mark.parametrize("processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_file_name_shapes_and_labels_are_followed_and_watched(serve, tmp_path, processes):
    put(tmp_path / "m/1/model.onnx", 2)
    put(tmp_path / "m/1/other.onnx", 3)
    write(tmp_path, {"m/config.pbtxt": SHAPES, "m/labels.txt": "cat\r\ndog é\r\n"})
    server = serve([tmp_path], watch=True, processes=processes)
    client, inputs = (
        server.connect(),
        [{"name": "x", "datatype": "FP32", "shape": [2, 2, 1], "data": [1, 2, 4, 3]}],
    )

    def answer(**parameters):
        return client.ask(
            post({"inputs": inputs, "outputs": [{"name": "y", "parameters": parameters}]})
        ).json["outputs"][0]

    assert (answer()["shape"], answer()["data"]) == ([2, 1, 2], [3, 6, 12, 9])
    assert answer(classification=1)["data"] == ["6.000000:1:dog é", "12.000000:0:cat"]
    assert client.ask(post(row(1))).status == 400
    write(tmp_path, {"m/labels.txt": "a\nb"})
    until(lambda: "a mix of old and new files" in index(server)["m", "1"][1])
    assert answer(classification=1)["data"][0] == "6.000000:1:dog é"
    (tmp_path / "m/1/other.onnx").touch()
    until(lambda: answer(classification=1)["data"][0] == "6.000000:1:b")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("input [ { name: ", "1:"),
        ("version_policy: 3", "another kind"),
        ("version_policy { newest {} }", "got newest"),
        ('default_model_filename: "../../x.onnx"', "within the model's folder"),
        ('default_model_filename: "model.joblib"', "runs code"),
        ('output { name: "y" label_filename: "/labels.txt" }', "within the model's folder"),
        ('output { name: "y" label_filename: "absent.txt" }', "absent.txt"),
        ('output { name: "y" label_filename: "one.txt" }', "1 labels for the 2 values"),
        ('max_batch_size: 1 input { name: "x" dims: 3 reshape { shape: 2 } }', "differ in size"),
        ('max_batch_size: 1 input { name: "x" dims: 3 reshape { shape: 3 } }', "the model has [?, 2]"),
        ('input { name: "z" dims: 1 reshape {} }', "which the model lacks"),
    ],
)
def test_a_configuration_that_cannot_be_followed_stops_only_its_model(serve, tmp_path, text, reason):
    put(tmp_path / "m/1/model.onnx", 2)
    put(tmp_path / "good.onnx", 2)
    write(tmp_path, {"m/config.pbtxt": text, "m/one.txt": "a", "m/1/model.joblib": ""})
    listed = index(serve([tmp_path]))
    assert (listed["good", "1"][0], listed["m", "1"][0]) == ("READY", "UNAVAILABLE")
    assert reason in listed["m", "1"][1]


AXES = st.lists(st.integers(-1, 9), max_size=3)


@given(st.text(), AXES, AXES, st.sets(st.integers(0, 9)), st.lists(st.booleans(), min_size=3, max_size=3))
def test_what_tritons_own_schema_writes_is_read_back(tmp_path_factory, name, dims, shape, versions, style):
    config = model_config_pb2.ModelConfig(
        input=[{"name": name, "dims": dims, "reshape": {"shape": shape}}],
        version_policy={"specific": {"versions": versions}},
        parameters={name: {"string_value": name}},
        optimization={"cuda": {"graphs": True}},
    )
    options = dict(
        zip(("as_one_line", "pointy_brackets", "use_short_repeated_primitives"), style, strict=True)
    )
    write(
        folder := tmp_path_factory.mktemp("m"),
        {"config.pbtxt": text_format.MessageToString(config, **options)},
    )
    read = triton_config.read(folder)
    assert read.specific == versions
    assert read.tensors.reshapes == (triton_config.Reshape("input", name, tuple(dims), tuple(shape)),)

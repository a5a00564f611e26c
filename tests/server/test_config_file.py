"""Options for each model: from rowcall.toml, and from the command line where they suit."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import rowcall
from rowcall import InvalidInput, cli
from rowcall.models.config import ModelConfig, declarations
from rowcall.server.repository import repository
from rowcall.server.repository.config_file import read_config_file
from tests.graphs import save
from tests.server.repositories import factor_of, index, put, with_catalog
from tests.serving import post, until
from tests.text_folder import text_folder

SCORER = "def f(x):\n    return %d * x\n"


@pytest.fixture
def serve_catalog(serve):
    return partial(with_catalog, serve)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(repository, "POLL_INTERVAL", 0.05)


@pytest.fixture
def toml(tmp_path):
    put(tmp_path / "two.onnx", 2)
    put(tmp_path / "versions/3/model.onnx", 3)
    put(tmp_path / "versions/4/model.onnx", 4)
    (tmp_path / "scorer.py").write_text(SCORER % 5)
    np.save(tmp_path / "rows.npy", np.ones((2, 2), "f"))

    def write(text):
        (tmp_path / "rowcall.toml").write_text(text)
        return tmp_path / "rowcall.toml"

    return write


def test_each_model_has_its_options_and_its_paths_start_at_the_file(serve_catalog, toml, tmp_path):
    path = toml(
        '\ufeff[models.a]\r\nsource = "two.onnx"\r\ncache = "cache"\r\ncache_size = "1MiB"\r\n'
        'outputs = "y"\r\n'
        '[models.b]\nsource = "versions"\nmax_batch = 7\n'
        '[models.code]\nsource = "scorer.py:f"\nexample = "rows.npy"\n'
        "[models.given]\nmax_wait = 0.001\n"
    )
    server = serve_catalog([f"given={tmp_path}/two.onnx"], path, max_batch=9, access={"allow_load": True})
    client, configs = server.connect(), {name: e.config for name, e in server.repository.defaults.items()}
    assert [factor_of(client, name) for name in ("a", "b", "b/versions/3", "code", "given")] == [
        2,
        4,
        3,
        5,
        2,
    ]
    assert {name: config.max_batch for name, config in configs.items()} == {
        "a": 9,
        "b": 7,
        "code": 9,
        "given": 9,
    }
    assert (configs["a"].cache, configs["a"].cache_size, configs["given"].max_wait) == (
        tmp_path / "cache",
        1 << 20,
        0.001,
    )
    for action in ("load", "unload"):
        assert (
            "no request may load"
            in client.ask(post(b"", path=f"/v2/repository/models/code/{action}")).json["error"]
        )


def test_a_table_takes_a_name_over_from_a_served_folder(serve_catalog, toml, tmp_path):
    path = toml('[models.two]\nsource = "versions/3/model.onnx"\n[models.versions]\nsource = "versions"\n')
    server = serve_catalog([tmp_path], path)
    assert [factor_of(server.connect(), name) for name in ("two", "versions")] == [3, 4]
    assert [key for key, (state, _) in index(server).items() if state != "READY"] == [
        ("scorer", "1"),
        ("two.onnx", "1"),
    ]


def test_values_are_written_as_toml_writes_them(toml):
    tensor = '[{ name = "x", dtype = "float32", shape = [-1, 2] }]'
    text = f"signature = {{ inputs = {tensor}, outputs = {tensor} }}\n"
    text += 'place = { 0 = "cpu" }\ndevice = ["cpu"]\ntimeout = 3'
    (table,) = read_config_file(
        toml(f'[models.m]\nsource = "hf://a/b"\n{text}\ncache_size = 1000000')
    ).values()
    spec = rowcall.TensorSpec("x", "float32", (None, 2))
    expected = {"signature": rowcall.Signature([spec], [spec]), "place": {"0": "cpu"}, "device": ["cpu"]}
    assert (table.source, table.options) == ("hf://a/b", expected | {"timeout": 3, "cache_size": 1_000_000})


@pytest.mark.parametrize("name", declarations(ModelConfig))
def test_every_option_is_a_key_with_a_type(toml, name):
    with pytest.raises(InvalidInput, match=rf"\[models.m\]: {name}: Expected .*, got `date`"):
        read_config_file(toml(f"[models.m]\n{name} = 2020-01-01"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("proceses = true", "rowcall.toml, [models.m]: unknown key 'proceses': the nearest is 'processes'"),
        ("max-batch = 1", "the nearest is 'max_batch'"),
        ("[model.n]", "unknown key 'model': the nearest is 'models'"),
        ("[models.mm]", "no model is named 'mm': the nearest is 'm'"),
        ("workers = true", "workers: Expected `int`, got `bool`"),
        ("workers = 0", "[models.m]: workers=: expected a whole number"),
        ("workers =", "line 3"),
        ('pooling = "cls"', "pooling= is for an embedding model"),
    ],
)
def test_a_mistake_is_named_with_its_place(serve_catalog, toml, text, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        serve_catalog([], toml(f'[models.m]\nsource = "two.onnx"\n{text}\n'))


def test_an_edit_fails_no_request_and_a_bad_one_changes_nothing(serve_catalog, toml, caplog):
    table = '[models.m]\nsource = "{}"\nmax_batch = {}\ncache = "cache"\n'.format
    other = '[models.other]\nsource = "{}"\n'.format
    server, stop = (
        serve_catalog([], toml(table("two.onnx", 5) + other("two.onnx")), watch=True),
        threading.Event(),
    )
    client = server.connect()

    def ask(own):
        seen = []
        while not stop.is_set():
            seen.append(factor_of(own, "m"))
        return seen

    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(ask, server.connect())
        try:
            before = dict(server.repository.slots)
            changed = table("versions", 6)
            for number, text in enumerate(
                ["", changed + "[", changed + "wokers = 1", changed + other("absent.onnx")], 1
            ):
                toml(text)
                until(lambda number=number: caplog.text.count("changes nothing") >= number)
                assert server.repository.slots == before
            toml(table("two.onnx", 6) + other("two.onnx"))
            until(lambda: server.repository.defaults["m"].config.max_batch == 6)
            assert server.repository.slots["other", "1"] is before["other", "1"]
            toml(table("versions/3/model.onnx", 6))
            until(lambda: (factor_of(client, "m"), factor_of(client, "other")) == (3, 404))
            toml(changed + other("two.onnx"))
            until(lambda: sorted(server.repository.slots) == [("m", "3"), ("m", "4"), ("other", "1")])
        finally:
            stop.set()
        seen = caller.result()
    assert seen == sorted(seen) and set(seen) <= {2, 3, 4}


def test_after_an_edit_other_code_is_not_answered_from_the_same_namespace(serve_catalog, toml, tmp_path):
    text = (
        '[models.m]\nsource = "{}"\nworkers = {}\nexample = "rows.npy"\nindependence = "independent"\n'.format
    )
    (tmp_path / "other.py").write_text(SCORER % 6)
    server = serve_catalog(
        [], toml(text("scorer.py:f", 1)), watch=True, cache=tmp_path / "cache", cache_namespace="v1"
    )
    assert factor_of(server.connect(), "m") == 5
    server.dispatcher.flush()
    toml(text("other.py:f", 2))
    until(lambda: server.repository.defaults["m"].config.workers == 2)
    assert factor_of(server.connect(), "m") == 6


def test_an_option_of_the_command_applies_to_the_models_that_it_suits(serve, toml, tmp_path):
    wide = save(tmp_path, "g (float[N,3] x) => (float[N,3] y, float[N,3] z) { y = Neg(x) z = Abs(x) }")
    models = [wide, text_folder(tmp_path / "text"), f"{tmp_path}/scorer.py:f"]
    server = serve(models, example=tmp_path / "rows.npy", normalize=False, outputs=["z"])
    loaded = {name: slot.endpoint.engine.current().model for name, slot in server.repository.defaults.items()}
    assert [spec.name for spec in loaded["model"].signature.outputs] == ["z"]
    assert loaded["text"].run({"text": np.array(["cat mat"], object)})["embedding"].max() == 0.5
    assert factor_of(server.connect(), "scorer") == 5
    for option in ({"normalize": False}, {"outputs": ["none"]}):
        with pytest.raises(InvalidInput, match=r"for an embedding model|unknown output"):
            serve([wide, tmp_path / "two.onnx"], **option)


def test_a_model_that_took_an_option_is_not_replaced_by_one_that_refuses_it(serve, toml, tmp_path):
    server = serve([tmp_path / "two.onnx", tmp_path / "versions"], outputs=["y"], watch=True)
    save(tmp_path, "g (float[N,2] x) => (float[N,2] z) { z = Neg(x) }", "two.onnx")
    until(lambda: "unknown output" in index(server)["two", "1"][1])
    assert factor_of(server.connect(), "two") == 2


def test_the_command_passes_its_flags_on(toml, tmp_path, monkeypatch):
    (tmp_path / "versions/config.pbtxt").write_text("version_policy { specific { versions: 3 } }")
    path, started = toml('[models.m]\nsource = "versions"'), []
    monkeypatch.setattr("rowcall.host.bound_heaps", lambda: None)
    monkeypatch.setattr("rowcall.server.app.run", lambda served, config, _: started.extend([served, config]))
    origins = ["--cors", "https://a.example", "--cors", "https://b.example"]
    cli.app(["serve", "--config", str(path), *origins], standalone_mode=False)
    assert (started[0].defaults["m"].version, started[1].access.cors_origins) == ("3", tuple(origins[1::2]))
    with pytest.raises(InvalidInput, match="expected a MODEL to serve"):
        cli.app(["serve"], standalone_mode=False)

"""Versions from a folder of pickles, a mock of S3, and a real MLflow server, all on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import groupby
from unittest import mock

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import rowcall
from rowcall import InvalidInput, ModelError
from rowcall.server.repository import loader, repository
from rowcall.server.repository.catalog import Catalog
from rowcall.server.repository.sources.lister import Place, RemoteLister
from tests.graphs import parse, times
from tests.server.repositories import Bucket, factor_of, held_load, index, put, with_catalog
from tests.server.test_watch import graph_and_weights
from tests.serving import Client, command, get, post, until

ROWS = pd.DataFrame({"a": np.arange(8.0)})
POLL = 0.05


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(repository, "POLL_INTERVAL", 0.02)
    monkeypatch.setattr(loader, "FIRST_RETRY", 0.05)


def regression(factor):
    return LinearRegression().fit(ROWS, ROWS["a"] * factor)


def predicted(client, route="m"):
    reply = client.ask(post({"a": 1}, path=f"/models/{route}/predict"))
    return round(reply.json["prediction"]) if reply.status == 200 else reply.json["error"]


def configured(serve, folder, text, **options):
    (folder / "rowcall.toml").write_text(text)
    return with_catalog(serve, [], folder / "rowcall.toml", poll_interval=POLL, **options)


@pytest.fixture
def bucket():
    with Bucket() as running:
        yield running


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_pickles_have_versions_only_with_allow_code(serve, tmp_path, request, place):
    for version in (1, 2):
        (tmp_path / f"m/{version}").mkdir(parents=True)
        joblib.dump(regression(version), tmp_path / f"m/{version}/model.joblib")
    source = "m" if place == "folder" else request.getfixturevalue("bucket").upload(tmp_path, "m")
    table = f'[models.m]\nsource = "{source}"\n'
    client = configured(serve, tmp_path, table, watch=True).connect()
    assert "m/2 holds model.joblib, which runs code" in predicted(client)
    assert "allow_code = true" in predicted(client) and "rowcall-" not in predicted(client)
    (tmp_path / "rowcall.toml").write_text(table + "allow_code = true\ndefault_version = 1")
    until(lambda: predicted(client) == 1)
    assert predicted(client, "m/versions/2") == 2
    with pytest.raises(InvalidInput, match=r"allow_code: expected .* beside the source"):
        configured(serve, tmp_path, "[models.m]\nallow_code = true")


def test_an_edit_does_not_take_a_served_folder_for_an_mlflow_model(tmp_path):
    put(tmp_path / "models/m.onnx", 2)
    catalog = Catalog([str(tmp_path / "models")])
    (tmp_path / "models/MLmodel").write_text("flavors: {}")
    assert [(each.name, each.named) for each in catalog.edited().sources().values()] == [("m", False)]


@pytest.mark.parametrize("path", ["m.onnx", "m/1/model.onnx", "1/model.onnx"])
def test_nor_does_a_restart(path, bucket, tmp_path):
    put(tmp_path / "models" / path, 2)
    (tmp_path / "models/MLmodel").write_text("flavors: {}")
    for source in str(tmp_path / "models"), bucket.upload(tmp_path, "models"):
        with pytest.raises(rowcall.ModelError, match="MLmodel file, which runs code, beside the model"):
            Catalog([source])


def test_a_bucket_is_read_as_a_folder_is(serve, bucket, tmp_path):
    import lightgbm

    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(ROWS, ROWS["a"]), 1)
    bucket.put("all/trees/4/saved", booster.model_to_string().encode())  # only its bytes say what it is
    for key, factor in {
        "flat.onnx": 2,
        "m/1/model.onnx": 3,
        "m/2/model.onnx": 4,
        "t/1/model.onnx": 5,
    }.items():
        bucket.put(f"all/{key}", parse(times(factor)).SerializeToString())
    bucket.put("all/t/config.pbtxt", b"#" * 999 + b'\noutput { name: "y" label_filename: "labels" }')
    bucket.put("all/t/labels", b"a" * 999 + b"\nb")
    bucket.put("all/notes.txt", b"")
    for key in (f"all/{'../' * 9}{tmp_path}/out.onnx", "all/m/3/../../../../out.onnx", "all/flat.onnx/x"):
        bucket.put(key, parse(times(9)).SerializeToString())
    server = with_catalog(serve, [bucket.uri("all")])
    client, outline = server.connect(), server.repository._catalog.listers[0].outline
    assert [factor_of(client, route) for route in ("flat", "m", "m/versions/1", "t")] == [2, 4, 3, 5]
    assert predicted(client, "trees/versions/4") == round(booster.predict([[1]])[0])
    assert client.ask(get("/v2/models/t")).json["classes"] == ["a" * 999, "b"]
    assert {name for name, _ in index(server)} == {"flat", "m", "t", "trees"}
    assert (outline.parent.stat().st_mode & 0o077, os.listdir(outline.parent)) == (0, ["all"])
    assert not list(tmp_path.iterdir())


def test_an_unfinished_upload_or_an_outage_changes_nothing_and_is_reported(serve, bucket, tmp_path, caplog):
    old, new = graph_and_weights(tmp_path / "old", 2, 3), graph_and_weights(tmp_path / "new", 5, 7)
    for name in ("m.onnx", "w"):
        bucket.put(f"m/1/{name}", (old / name).read_bytes())
    server = configured(serve, tmp_path, f'[models.m]\nsource = "{bucket.uri("m")}"', watch=True)
    client = server.connect()
    bucket.put("m/2/m.onnx", (new / "m.onnx").read_bytes())
    until(lambda: "s3://models/m/2/w" in index(server).get(("m", "2"), "??")[1])
    assert (factor_of(client, "m"), "the upload of s3://models/m/2 is not finished" in caplog.text) == (
        6,
        True,
    )
    bucket.put("m/2/w", (new / "w").read_bytes())
    until(lambda: factor_of(client, "m") == 35)

    time.sleep(1)  # the store's clock counts seconds
    bucket.put("m/2/w", (old / "w").read_bytes())
    until(lambda: "but not s3://models/m/2/m.onnx" in index(server)["m", "2"][1])
    bucket.is_down = True
    until(lambda: "cannot list s3://models/m" in server.repository.troubles.get("m", ""))
    assert b'rowcall_source_trouble{source="m"} 1' in client.ask(get("/metrics")).body
    said = [text for text in caplog.messages if text.startswith("cannot list") and "ACCESS_DENIED" in text]
    assert (factor_of(client, "m"), len(said)) == (35, 1)
    strict = configured(serve, tmp_path, (tmp_path / "rowcall.toml").read_text(), watch=True).connect()
    assert "cannot list" in predicted(strict)
    for each, tone in [(client, "warn"), (strict, "bad")]:  # the second has no version to answer with
        (listed,) = each.ask(get("/ui/models?filter=cannot+list&limit=9")).json["models"]
        assert (listed["tone"], each.ask(get("/ui/models/m")).status) == (tone, 200)
    with pytest.raises(ModelError, match="no model to serve: cannot list"):
        configured(serve, tmp_path, (tmp_path / "rowcall.toml").read_text())
    bucket.is_down = False
    bucket.put("m/2/m.onnx", (old / "m.onnx").read_bytes())
    until(lambda: factor_of(client, "m") == factor_of(strict, "m") == 6 and not server.repository.troubles)
    assert "hidden" not in caplog.text


def test_an_archived_object_holds_up_only_its_version(serve, bucket):
    bucket.put("m/1/model.json", b"{}", "GLACIER")
    bucket.put("m/2/model.onnx", parse(times(2)).SerializeToString())
    server = with_catalog(serve, [bucket.uri("m")])
    assert factor_of(server.connect(), "m") == 2
    assert server.repository.troubles == {"s3://models/m": "s3://models/m/1 is archived, or cannot be read"}


def test_a_freed_version_needs_nothing_from_its_source(serve, bucket, tmp_path, monkeypatch):
    def copies():
        return [path for path in tmp_path.glob("rowcall-*/*") if path.is_file()]

    old, new = graph_and_weights(tmp_path / "old", 2, 3), graph_and_weights(tmp_path / "new", 5, 7)
    for name in ("m.onnx", "w"):
        bucket.put(f"all/m/1/{name}", (old / name).read_bytes())
    for factor, key in enumerate(("named.onnx", "all/other/1/a.onnx", "all/untried.onnx"), 1):
        bucket.put(key, parse(times(factor)).SerializeToString())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    uris = [bucket.uri("all"), bucket.uri("named.onnx")]
    server = with_catalog(serve, uris, poll_interval=POLL, watch=True, max_loaded=1)
    client, names = server.connect(), ("m", "named", "other")
    assert [factor_of(client, name) for name in names] == [6, 1, 2]
    assert {path.parent.stat().st_mode & 0o077 for path in copies()} == {0}

    bucket.is_down = True
    until(lambda: not server.repository.slots["m", "1"].is_listed)
    assert [factor_of(client, name) for name in (*names, "untried")] == [6, 1, 2, 503]
    bucket.is_down = False
    time.sleep(1)  # the store's clock counts seconds
    bucket.put("all/m/1/w", (new / "w").read_bytes())
    until(lambda: "but not s3://models/all/m/1/m.onnx" in index(server)["m", "1"][1])
    assert (index(server)["m", "1"][0], [factor_of(client, name) for name in names]) == ("READY", [6, 1, 2])
    bucket.put("all/m/1/m.onnx", (new / "m.onnx").read_bytes())
    until(lambda: not index(server)["m", "1"][1])
    assert [factor_of(client, name) for name in (*names, "m")] == [35, 1, 2, 35]

    next(path for path in copies() if path.name == "named.onnx").unlink()
    assert factor_of(client, "named") == 1
    bucket.delete("all/other/1/a.onnx")
    until(lambda: "a.onnx" not in [path.name for path in copies()])


def test_the_copies_are_removed_at_exit(bucket, tmp_path):
    for factor in (1, 2):
        bucket.put(f"all/m{factor}.onnx", parse(times(factor)).SerializeToString())
    with command(bucket.uri("all"), "--max-loaded", 1, env=os.environ | {"TMPDIR": str(tmp_path)}) as server:
        with closing(Client(server.port)) as client:
            assert [factor_of(client, name) for name in ("m1", "m2")] == [1, 2]
        assert len(list(tmp_path.glob("rowcall-*/*.onnx"))) == 2
        server.terminate()
        assert (server.wait(), list(tmp_path.glob("rowcall-*"))) == (0, [])


@pytest.mark.parametrize("lost_its_copy", [False, True])
def test_a_download_that_hangs_holds_up_no_local_load(serve, bucket, tmp_path, monkeypatch, lost_its_copy):
    monkeypatch.setattr(loader, "_LOADS_AT_ONCE", 1)
    for factor in (1, 2):
        put(tmp_path / f"m{factor}.onnx", factor)
    bucket.put("all/far.onnx", parse(times(3)).SerializeToString())
    server = with_catalog(serve, [str(tmp_path), bucket.uri("all")], max_loaded=3)
    far = server.repository.defaults["far"]
    if lost_its_copy:
        far.load().result()
        server.repository.loader.evict(far)
        far.copy[1].remove()
    with held_load(monkeypatch, "far") as began:
        loading = far.load()
        until(began.is_set)
        assert [factor_of(server.connect(), name) for name in ("m1", "m2")] == [1, 2]
    loading.result()


def test_a_damaged_copy_keeps_no_place_while_it_waits_for_a_download(serve, bucket, tmp_path):
    put(tmp_path / "near.onnx", 2)
    bucket.put("all/far.onnx", parse(times(3)).SerializeToString())
    server = with_catalog(serve, [str(tmp_path), bucket.uri("all")], max_loaded=1)
    own, far = server.repository.loader, server.repository.defaults["far"]
    far.load().result()
    own.evict(far)
    far.copy[1].path.write_bytes(b"damaged")
    with ExitStack() as stack:
        for _ in range(loader._LOADS_AT_ONCE):
            stack.enter_context(own._turns[True])
        loading = far.load()
        until(lambda: far.copy is None)
        assert factor_of(server.connect(), "near") == 2
    loading.result()
    assert factor_of(server.connect(), "far") == 3


def test_sources_that_hang_hold_up_no_other_kind():
    def lister(listing):
        return type("Kind", (RemoteLister,), {"read": None, "_list": lambda _: (listing(), "")})

    hung, quick = lister((gate := threading.Event()).wait), lister(bool)(Place(None, "quick"))
    try:
        for _ in range(9):
            hung(Place(None, "hung")).state()
        until(lambda: (quick.state(), quick.has_listed)[1])
    finally:
        gate.set()


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    """MLflow's own server. Version N of "fraud" multiplies by N, and version 4 is damaged."""
    folder = tmp_path_factory.mktemp("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    argv += ["--workers", "1", "--backend-store-uri", f"sqlite:///{folder}/db"]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log, ExitStack() as stack:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
        server = stack.enter_context(subprocess.Popen(argv, cwd=folder, stdout=log, stderr=log))
        stack.callback(server.terminate)
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        import mlflow.sklearn

        for factor in (1, 2, 3, 4):
            signature = mlflow.models.infer_signature(ROWS, np.ones(1))
            options = {"signature": signature, "pip_requirements": [], "serialization_format": "cloudpickle"}
            mlflow.sklearn.save_model(regression(factor), folder / f"saved/{factor}", **options)
        (folder / "saved/4/model.pkl").write_text("?")
        deadline = time.monotonic() + 120
        while "Uvicorn running" not in (folder / "log").read_text():
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        (client := mlflow.MlflowClient()).create_registered_model("fraud")
        for factor in (1, 2, 3, 4):
            run = client.create_run("0").info
            client.log_artifacts(run.run_id, str(folder / f"saved/{factor}"), "model")
            client.create_model_version("fraud", f"{run.artifact_uri}/model", run.run_id)
        yield client


@pytest.mark.slow
def test_two_replicas_follow_an_alias_with_no_failed_request(registry, tmp_path):
    registry.set_registered_model_alias("fraud", "champion", "2")
    (config := tmp_path / "rowcall.toml").write_text(
        '[models.m]\nsource = "models:/fraud"\ndefault_version = "champion"'
    )
    options = "--config", config, "--watch", "--poll-interval", 0.1, "--allow-load"
    stop, seen = threading.Event(), ([], [])

    def call(port, answers):
        client = Client(port)
        while not stop.wait(0.005):
            answers.append(predicted(client))
        client.close()

    with command(*options) as one, command(*options) as other, ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call, each.port, own) for each, own in zip((one, other), seen, strict=True)]
        try:
            until(lambda: all(seen))
            for version in (3, 1):
                registry.set_registered_model_alias("fraud", "champion", str(version))
                until(lambda version=version: seen[0][-1] == seen[1][-1] == version)
            registry.set_registered_model_alias("fraud", "champion", "4")  # it does not load
            for client in (Client(one.port), Client(other.port)):
                until(lambda client=client: b"unavailable" in client.ask(get("/models/m/rollout")).body)
                client.close()
            registry.set_registered_model_alias("fraud", "champion", "3")
            until(lambda: seen[0][-1] == seen[1][-1] == 3)
            (client := Client(one.port)).ask(post({"action": "rollback"}, path="/models/m/rollout"))
            client.close()
            until(lambda: seen[0][-1] == seen[1][-1] == 2)
        finally:
            stop.set()
        assert [caller.result() for caller in callers] == [None, None]
    assert [[answer for answer, _ in groupby(answers)] for answers in seen] == [[2, 3, 1, 3, 2]] * 2


@pytest.mark.slow
def test_aliases_give_roles_and_only_those_versions_load(registry, serve, tmp_path, monkeypatch):
    from rowcall.server.repository.sources import registry as source

    def states():
        return [each["state"] for each in client.ask(get("/models/m/rollout")).json["versions"]]

    def in_memory():
        return [slot.version for slot in server.repository.available("m") if slot.endpoint]

    monkeypatch.setattr(source, "_PAGE", 3)
    table = '[models.m]\nsource = "models:/fraud"\ndefault_version = "live"\nshadow = "next"\n'
    with pytest.raises(InvalidInput, match="default_version: no version has the alias 'live'"):
        configured(serve, tmp_path, table)
    registry.set_registered_model_alias("fraud", "live", "1")
    server = configured(serve, tmp_path, table + 'canary = { version = "few", share = 0 }', watch=True)
    client = server.connect()
    assert (states(), in_memory()) == (["default", "standby", "standby", "standby"], ["1"])
    registry.set_registered_model_alias("fraud", "next", "2")
    registry.set_registered_model_alias("fraud", "few", "3")
    until(lambda: states() == ["default", "shadow", "canary", "standby"])
    monkeypatch.setattr(repository, "SPARE_SECONDS", 0)
    for alias in ("live", "next"):
        registry.delete_registered_model_alias("fraud", alias)
    until(lambda: in_memory() == ["1", "3"] and "m" in server.repository.troubles)
    assert (predicted(client), predicted(client, "m/versions/2")) == (1, 2)


@pytest.mark.slow
def test_a_uri_on_the_command_line(registry, serve):
    registry.set_registered_model_alias("fraud", "one", "3")
    uris = ["models:/fraud@one", "two=models:/fraud/2", "all=models:/fraud"]
    server = with_catalog(serve, uris, poll_interval=POLL, watch=True)
    client = server.connect()
    assert [predicted(client, route) for route in ("fraud", "two/versions/2", "all")] == [3, 2, 3]
    registry.set_registered_model_alias("fraud", "one", "1")
    until(lambda: predicted(client, "fraud") == 1)
    assert [key for key in index(server) if key[0] == "fraud"] == [("fraud", "1")]


@pytest.mark.slow
def test_a_freed_version_keeps_its_place_if_its_alias_moves_to_a_damaged_one(registry, serve):
    registry.set_registered_model_alias("fraud", "freed", "3")
    uris = ["m=models:/fraud@freed", "two=models:/fraud/2"]
    server = with_catalog(serve, uris, poll_interval=POLL, watch=True, max_loaded=1)
    client = server.connect()
    assert [predicted(client, name) for name in ("m", "two")] == [3, 2]
    registry.set_registered_model_alias("fraud", "freed", "4")
    until(lambda: index(server).get(("m", "4"), "?")[0] == "UNAVAILABLE")
    assert predicted(client) == 3
    with mock.patch("mlflow.artifacts.download_artifacts", side_effect=OSError):
        assert [predicted(client, name) for name in ("two", "m")] == [2, 3]


@pytest.mark.slow
def test_a_registered_model_is_listed_only_after_a_change(registry, monkeypatch):
    from rowcall.server.repository.sources import lister_for
    from rowcall.server.repository.sources import registry as source

    def polled():
        source._summaries.cache_clear()
        lister.poll()
        return [each.version for each in lister.read(())], lister.aliases, listing.call_count

    monkeypatch.setattr(source, "_PAGE", 1)
    registry.create_registered_model("quiet")
    first = registry.get_model_version("fraud", "1")
    (lister := lister_for(Place(None, "models:/quiet"))).read(())
    monkeypatch.setattr(lister, "_list", listing := mock.Mock(wraps=lister._list))
    assert polled() == ([], {}, 0)
    for _ in range(2):
        registry.create_model_version("quiet", first.source, first.run_id)
    assert polled() == polled() == (["1", "2"], {"latest": 2}, 1)
    registry.set_registered_model_alias("quiet", "a", "2")
    assert polled() == polled() == (["1", "2"], {"a": 2, "latest": 2}, 2)
    registry.delete_model_version("quiet", "1")
    assert polled() == polled() == (["2"], {"a": 2, "latest": 2}, 3)
    for uri in ("models:/quiet@latest", "models:/quiet/Latest"):
        (found,) = lister_for(Place(None, uri)).read(())
        assert found.version == registry.get_model_version_by_alias("quiet", "latest").version


@pytest.mark.slow
@pytest.mark.parametrize("hangs", [False, True])
def test_a_registry_that_is_down_is_named_without_its_password(serve, monkeypatch, caplog, hangs):
    with socket.socket() as registry:
        registry.bind(("127.0.0.1", 0))
        if hangs:
            registry.listen()
            monkeypatch.setattr("rowcall.server.repository.sources.registry.PATIENCE", 0.1)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hidden@127.0.0.1:{registry.getsockname()[1]}")
        client = serve(["m=models:/fraud"], watch=True, strict_readiness=True).connect()
        cause = "the registry gave no answer within 0.1 s" if hangs else "API request to http://127"
        assert f"cannot list models:/fraud: {cause}" in predicted(client)
    assert (client.ask(get("/health")).status, "hidden" in caplog.text) == (503, False)

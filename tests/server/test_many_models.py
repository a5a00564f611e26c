"""`--max-loaded`, `--strict-readiness`, and what an idle server holds."""

import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc as triton

from rowcall.engine.pools import worker_pool
from rowcall.server.repository import loader, repository
from rowcall.server.repository.catalog import Catalog
from tests.doubles import WAIT
from tests.graphs import save
from tests.server.repositories import factor_of, index, put
from tests.serving import get, post, row, until


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The model "mN" multiplies by N."""
    monkeypatch.setattr(repository, "POLL_INTERVAL", 0.02)
    for factor in range(1, 7):
        put(tmp_path / f"models/m{factor}/1/model.onnx", factor)
    return tmp_path / "models"


@pytest.fixture
def loads(monkeypatch):
    """The names of the models in the order of their loads. That of "m2" waits for the gate."""

    class Loads(list):
        gate, models = threading.Event(), weakref.WeakSet()

    def open_model(own, source):
        seen.append(source.name)
        assert source.name != "m2" or seen.gate.wait(WAIT)
        seen.models.add(model := real(own, source))
        return model

    seen, real = Loads(), loader.Loader._open
    monkeypatch.setattr(loader.Loader, "_open", open_model)
    yield seen
    seen.gate.set()


def put_damaged(path):
    path.parent.mkdir(parents=True)
    path.write_text("?")


def in_memory(server):
    return sorted(slot.name for slot in server.repository.slots.values() if slot.endpoint)


def test_the_one_unused_longest_is_freed_and_its_figures_and_metadata_stay(serve, folder, loads):
    server = serve([folder], max_loaded=2, grpc=True)
    client = server.connect()
    gc.disable()  # no cycle may hold a model, or the server must collect it
    try:
        for n in (3, 1, 4, 4, 3):
            assert factor_of(client, f"m{n}") == n
            until(lambda n=n: not server.repository.defaults[f"m{n}"].endpoint.is_busy)
        assert (loads, in_memory(server)) == (["m1", "m3", "m4", "m3"], ["m3", "m4"])
        until(lambda: len(loads.models) == 2)
    finally:
        gc.enable()
    assert client.ask(get("/v2/models/m1")).json["inputs"][0]["shape"] == [-1, 2]
    assert "/models/m1/predict" in client.ask(get("/openapi.json")).json["paths"]
    assert [client.ask(get(f"/v2/{path}/ready")).status for path in ("health", "models/m6")] == [200, 200]
    assert (len(loads), set(index(server).values())) == (4, {("READY", "")})
    metrics = client.ask(get("/metrics")).body.decode()
    for family, name, value in [("requests_total", 3, 2), ("rows_total", 1, 1), ("model_loaded", 1, 0)]:
        assert f'rowcall_{family}{{model="m{name}",version="1"}} {value}\n' in metrics
    # Only a load can tell the signature of one that has never loaded.
    assert client.ask(get("/v2/models/m5/config")).json["input"][0]["dims"] == [2]
    with triton.InferenceServerClient(server.grpc_address) as grpc:
        assert grpc.get_model_metadata("m6").inputs[0].name == "x"


def test_callers_share_one_load_within_their_timeout_while_others_answer(serve, folder, loads):
    server = serve([folder], max_loaded=3, grpc=True)
    waiting, client = [server.connect() for _ in range(4)], server.connect()
    for each in waiting:
        each.send(post(row(1), path="/v2/models/m2/infer"))
    until(lambda: len(server.repository.slots["m2", "1"].callers) == 4)
    late = client.ask(post(row(1, parameters={"timeout": 20_000}), path="/v2/models/m2/infer"))
    assert (late.status, "timeout of 0.02 s" in late.json["error"]) == (503, True)
    with (
        triton.InferenceServerClient(server.grpc_address) as grpc,
        pytest.raises(Exception, match=r"0\.03 s"),
    ):
        grpc.infer("m2", [], timeout=30_000)
    assert [factor_of(client, name) for name in ("m1", "m3", "m4")] == [1, 3, 4]
    loads.gate.set()
    assert [each.read().json["outputs"][0]["data"] for each in waiting] == [[2, 2]] * 4
    assert (loads.count("m2"), server.repository.slots["m2", "1"].stats.errors["timeout"]) == (1, 2)


@pytest.mark.parametrize("limit", [1, 3])
def test_no_good_request_fails_while_models_come_and_go(serve, folder, loads, limit):
    loads.gate.set()
    server = serve([folder], max_loaded=limit)
    large = json.dumps(row(1)).encode() + b" " * (1 << 20)  # it is decoded on another thread

    def call(seed):
        client = server.connect()
        for turn in range(12):
            path = f"/v2/models/m{(factor := (seed + turn * turn) % 6 + 1)}/infer"
            client.send(post(row(1), path=path) + post(row(1, 3), path=path) + post(large, path=path))
            replies = [client.read() for _ in range(3)]
            assert [reply.status for reply in replies] == [200, 400, 200]
            assert (
                replies[0].json["outputs"][0]["data"] == replies[2].json["outputs"][0]["data"] == [factor] * 2
            )
            assert sum(bool(slot.endpoint) for slot in server.repository.loader._resident.copy()) <= limit

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
    until(lambda: len(loads.models) <= limit)


def test_the_default_depends_on_what_can_load_and_not_on_what_is_in_memory(serve, folder):
    put(folder / "m3/2/model.onnx", 30)
    put_damaged(folder / "m4/2/model.onnx")
    server = serve([folder], max_loaded=1, watch=True)
    client = server.connect()
    assert [factor_of(client, r) for r in ("m3/versions/1", "m3", "m3/versions/1", "m4")] == [3, 30, 3, 4]
    put_damaged(folder / "m3/3/model.onnx")  # it is tried before it may replace one that works
    until(lambda: index(server).get(("m3", "3"), "?")[0] == "UNAVAILABLE")
    assert factor_of(client, "m3") == 30
    put(folder / "m3/3/model.onnx", 300)
    until(lambda: factor_of(client, "m3") == 300)


def test_an_evicted_default_that_no_longer_loads_gives_way_to_no_other(serve, folder):
    path = put(folder / "m3/2/model.onnx", 30)
    client = serve([folder], max_loaded=1).connect()
    assert [factor_of(client, name) for name in ("m3", "m1")] == [30, 1]
    path.write_text("?")
    assert [factor_of(client, "m3") for _ in range(2)] == [503, 503]
    put(path, 30)
    assert factor_of(client, "m3") == 30


def test_a_model_that_real_rows_showed_to_be_coupled_comes_back_coupled(serve, folder):
    def independence():
        return client.ask(get("/v2/models/m3")).json["rowcall"]["independence"]

    # Only values above a million reach other rows.
    text = "<float big = {1e6}> { a = Sub(x, big) b = Relu(a) c = ReduceMax(b) y = Add(x, c) }"
    save(folder / "m3/1", f"g (float[N,2] x) => (float[N,2] y) {text}")
    server = serve([folder], max_loaded=1, max_wait=0.02)
    client = server.connect()
    was = independence()
    for step in range(1, 9):
        client.send(b"".join(post(row(v), path="/v2/models/m3/infer") for v in (step, step * 1e7)))
        assert [client.read().status for _ in range(2)] == [200, 200]
    assert (was, independence()) == ("independent", "coupled")
    assert (factor_of(client, "m1"), factor_of(client, "m3"), independence()) == (1, 1, "coupled")


@pytest.mark.parametrize("limit", [None, 2])
def test_strict_readiness_waits_for_every_model_that_was_there(serve, folder, limit):
    (folder / "m5/1/model.onnx").write_text("?")
    lax, strict = (
        serve([folder], max_loaded=limit, watch=True, strict_readiness=each).connect()
        for each in (False, True)
    )
    assert [client.ask(get("/health")).status for client in (lax, strict)] == [200, 503]
    put(folder / "m5/1/model.onnx", 5)
    until(lambda: strict.ask(get("/health")).status == 200)
    put_damaged(folder / "m7/1/model.onnx")
    until(lambda: factor_of(strict, "m7") == 503)
    assert strict.ask(get("/health")).status == 200


def test_an_idle_model_holds_no_thread(serve, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_pool, "IDLE_SECONDS", 0.05)
    before = set(threading.enumerate())
    client = serve([folder], cache=tmp_path / "cache").connect()
    for value in (1, 2):
        for factor in range(1, 7):
            large = json.dumps(row(value)).encode() + b" " * (1 << 20)
            reply = client.ask(post(large, path=f"/v2/models/m{factor}/infer"))
            assert reply.json["outputs"][0]["data"] == [value * factor] * 2
        assert client.ask(post({"x": [1, 2]}, path="/models/m1/predict?explain=true")).status == 400
        until(lambda: not [each for each in set(threading.enumerate()) - before if "rowcall" in each.name])


def test_a_watch_reads_the_folders_only_after_a_change(serve, folder, monkeypatch):
    counts = {"sources": 0, "state": 0}
    for name, real in {name: getattr(Catalog, name) for name in counts}.items():

        def counted(own, name=name, real=real):
            counts[name] += 1
            return real(own)

        monkeypatch.setattr(Catalog, name, counted)
    client = serve([folder], watch=True).connect()
    until(lambda: counts["state"] > 5)
    assert counts["sources"] <= 3
    for path, factor in [("m1/1", 10), ("m1/2", 20)]:
        put(folder / path / "model.onnx", factor)
        until(lambda factor=factor: factor_of(client, "m1") == factor)


def test_one_slow_look_does_not_put_off_the_next(serve, folder, monkeypatch):
    def state(catalog):
        looks.append(real(catalog))
        return looks[-1]

    looks, real = [], Catalog.state
    monkeypatch.setattr(Catalog, "state", state)
    monkeypatch.setattr(repository, "thread_time", lambda: 100.0 * (len(looks) > 9))  # the tenth takes 100 s
    serve([folder], watch=True)
    until(lambda: len(looks) > 11)


def test_a_version_that_loads_while_the_watcher_looks_at_it_is_still_watched(serve, folder, loads):
    server = serve([folder], max_loaded=1, watch=True)
    slot = server.repository.slots["m2", "1"]
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(factor_of, server.connect(), "m2")
        until(lambda: "m2" in loads)
        look = pool.submit(server.repository._reload, ("m2", "1"), slot.source)
        until(look.running)
        loads.gate.set()
    assert answer.result() == 2
    put(folder / "m2/1/model.onnx", 9)
    client = server.connect()
    until(lambda: factor_of(client, "m2") == 9)

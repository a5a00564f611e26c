import json
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton
from graphpipe import remote
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import rowcall
from rowcall.server import app
from rowcall.server.repository import repository
from tests.doubles import Scaler, rows
from tests.graphs import parse, times
from tests.programs import need
from tests.server.repositories import factor_of, index, put
from tests.serving import Client, command, get, post, row, until


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(repository, "POLL_INTERVAL", 0.05)


def test_a_folder_of_models_with_versions(serve, tmp_path):
    for name, factor in {"a.onnx": 1, "b/2/model.onnx": 2, "b/10/model.onnx": 10, "c/model.onnx": 3}.items():
        put(tmp_path / name, factor)
    (tmp_path / "broken.onnx").write_text("?")
    (tmp_path / "notes.txt").write_text("?")
    server = serve([tmp_path])
    routes = ["a", "b", "b/versions/2", "c", "b/versions/3", "broken", "notes"]
    assert [factor_of(server.connect(), route) for route in routes] == [1, 10, 2, 3, 404, 503, 404]
    assert server.connect().ask(get("/v2/models/b")).json["versions"] == ["2", "10"]
    assert "not an ONNX model" in index(server)["broken", "1"][1]
    assert factor_of(serve([tmp_path / "b"]).connect(), "b") == 10


def test_watch_swaps_under_load_and_survives_a_half_written_file(serve, tmp_path):
    path = put(tmp_path / "m/1/model.onnx", 1)
    server, stop = serve([tmp_path], watch=True), threading.Event()
    client = server.connect()

    def ask(own):
        seen = []
        while not stop.is_set():
            seen.append(factor_of(own, "m"))
        return seen

    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(ask, server.connect()) for _ in range(2)]
        try:
            whole = parse(times(2)).SerializeToString()
            path.write_bytes(whole[:30])
            until(lambda: server.repository.slots["m", "1"].reason)
            assert (index(server)["m", "1"][0], factor_of(client, "m")) == ("READY", 1)
            path.write_bytes(whole)
            until(lambda: factor_of(client, "m") == 2)
            put(tmp_path / "m/2/model.onnx", 3)
            shutil.rmtree(path.parent)
            until(lambda: list(server.repository.slots) == [("m", "2")])
            put(tmp_path / "new.onnx", 7)
            until(lambda: factor_of(client, "new") == 7)
        finally:
            stop.set()
        for seen in (caller.result() for caller in callers):
            assert seen == sorted(seen) and set(seen) <= {1, 2, 3}


@pytest.mark.parametrize("module", [triton, triton_grpc], ids=["http", "grpc"])
def test_load_and_unload_reach_only_what_the_operator_named(serve, tmp_path, module):
    path, _ = put(tmp_path / "served/m.onnx", 1), put(tmp_path / "secret.onnx", 9)
    server = serve([path.parent, "code=tests.doubles:Scaler"], grpc=True, access={"allow_load": True})
    plain = server.connect()
    with module.InferenceServerClient(server.address if module is triton else server.grpc_address) as client:
        put(path, 2)
        assert factor_of(plain, "m") == 1
        client.load_model("m")
        path.write_text("?")
        for name, options, message in [
            ("m", {}, "not an ONNX model"),
            ("m", {"config": "{}"}, "no parameters"),
            ("secret", {}, "unknown model"),
            ("..%2Fsecret", {}, "unknown model"),
            ("code", {}, "Python code"),
        ]:
            with pytest.raises(InferenceServerException, match=message):
                client.load_model(name, **options)
        assert factor_of(plain, "m") == 2
        client.unload_model("m")
        assert (factor_of(plain, "m"), index(server)["m", "1"]) == (503, ("UNAVAILABLE", "unloaded"))
        put(path, 4)
        client.load_model("m")
        assert factor_of(plain, "m") == 4


def test_the_watcher_outlives_code_that_exits(serve, tmp_path):
    good = "def f(x):\n    return %d * x\nf.example = [[1.0, 1.0]]\n"
    (path := tmp_path / "m.py").write_text(good % 2)
    server = serve([f"{path}:f"], watch=True)
    path.write_text("raise SystemExit('no weights')")
    until(lambda: "no weights" in server.repository.slots["m", "1"].reason)
    path.write_text(good % 3)
    client = server.connect()
    until(lambda: factor_of(client, "m") == 3)


def test_a_model_with_a_full_queue_holds_no_other_up(serve, tmp_path):
    server = serve(["m=tests.doubles:Scaler", put(tmp_path / "light.onnx", 3)])
    (heavy := server.dispatcher.pool.version.model).gate.clear()
    server.connect().send(post(row(1)) * 50)
    server.accepted(50)
    assert factor_of(server.connect(), "light") == 3
    heavy.gate.set()


def test_a_request_that_would_miss_its_timeout_is_refused_at_once(serve):
    server = serve(model := Scaler(held=True), workers=1)
    client = server.connect()
    client.send(post(row(1)))
    model.wait_until_entered()
    client.send(post(row(2)))
    server.accepted(2)
    (group,) = server.dispatcher.pool._backlog.groups.values()
    group.sizer.record(1, 30)
    refusal = server.connect().ask(post(row(3, parameters={"timeout": 60_000_000})))
    assert (refusal.status, "too much for a timeout of 60 s" in refusal.json["error"]) == (503, True)


def test_metrics_for_prometheus(serve, tmp_path):
    name = 'a"b\\c\nd'
    server = serve([f"{name}=tests.doubles:Scaler"], cache=rowcall.Cache())
    client = server.connect()
    for body in (row(1), row(1), row(-1), {"inputs": []}):
        client.ask(post(body, path="/v2/models/a%22b%5Cc%0Ad/infer"))
    samples = [
        s
        for f in text_string_to_metric_families(client.ask(get("/metrics")).body.decode())
        for s in f.samples
    ]
    assert {sample.labels["model"] for sample in samples if sample.name.startswith("rowcall_")} == {name}
    values = {
        (s.name.removeprefix("rowcall_"), s.labels.get("cause") or s.labels.get("le")): s.value
        for s in samples
    }
    expected = {"requests_total": 4, "rows_total": 3, "cache_hits_total": 1, "queue_rows": 0}
    expected |= {"request_seconds_count": 2, "batch_rows_count": 1, "model_ready": 1}
    assert {family: values[family, None] for family in expected} == expected
    assert [values["errors_total", cause] for cause in ("model", "invalid_input", "timeout")] == [1, 1, 0]
    assert (values["batch_rows_bucket", "1"], values["request_seconds_bucket", "+Inf"]) == (1, 2)


def test_logs_are_json_on_request_and_hold_no_tensor_data(tmp_path):
    (tmp_path / "m.py").write_text("def f(x):\n    return x * {1: 1}[x[0, 0]]\nf.example = [[1.0, 1.0]]\n")
    with command(f"{tmp_path}/m.py:f", "--log-format", "json", stderr=subprocess.PIPE) as server:
        client = Client(server.port)
        assert "86753" in client.ask(post(row(86753))).json["error"]
        client.close()
        server.terminate()
        (line,) = map(json.loads, server.stderr)
    assert (line["level"], "KeyError at" in line["message"], "86753" in line["message"]) == (
        "error",
        True,
        False,
    )


def test_the_key_and_tls_guard_every_transport(tmp_path, monkeypatch):
    need("openssl")
    need("curl")
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    openssl = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*openssl.split(), *names], check=True, capture_output=True)
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.setenv(variable, str(certificate))
    monkeypatch.setenv("ROWCALL_API_KEY", "s3cret")
    options = ["--grpc-port", "0", "--tls-cert", certificate, "--tls-key", key, "--allow-load"]
    with command(put(tmp_path / "m.onnx", 2), *options) as server:
        url = f"https://127.0.0.1:{server.port}"
        assert "s3cret" not in "".join(server.banner)
        assert (
            json.loads(subprocess.run(server.curls[0], shell=True, capture_output=True).stdout)["model_name"]
            == "m"
        )
        assert [
            requests.get(url + path).status_code for path in ("/v2/health/ready", "/control/is_alive")
        ] == [200] * 2
        for path in (
            "/v2",
            "/v2/models/m",
            "/metrics",
            "/ui",
            "/ui/models",
            "/",
            "/v2/repository/models/m/unload",
        ):
            for method in (requests.get, requests.post):
                assert method(url + path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert requests.post(f"{url}/v2/models/m/infer", json=row(1)).status_code == 401
        assert remote.execute(url.replace("//", "//any:s3cret@"), rows(*range(50_000)))[-1, 0] == 99_998
        assert rowcall.load(f"{url}/v2/models/m", api_key="s3cret").run({"x": rows(1)})["y"][0, 0] == 2
        with pytest.raises(rowcall.ModelError, match="api_key"):
            rowcall.load(f"{url}/v2/models/m")
        with triton_grpc.InferenceServerClient(
            server.grpc_address, ssl=True, root_certificates=certificate
        ) as client:
            assert client.is_server_ready()
            assert client.get_model_metadata("m", headers={"authorization": "Bearer s3cret"}).name == "m"
            for call in (
                client.get_server_metadata,
                lambda: client.infer("m", []),
                lambda: client.unload_model("m"),
            ):
                with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                    call()
        with pytest.raises(ssl.SSLError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_socket(
                Client(server.port).socket, server_hostname="127.0.0.1"
            )


@pytest.mark.parametrize("api_key", [None, "k"])
def test_listening_beyond_loopback_without_a_key_is_warned_of(serve, monkeypatch, caplog, api_key):
    assert [app.is_loopback(a) for a in ("127.0.0.1", "::1", "0.0.0.0", "::")] == [
        True,
        True,
        False,
        False,
    ]
    monkeypatch.setattr(app, "is_loopback", lambda _: False)  # a test listens on loopback only
    serve(Scaler(), access={"api_key": api_key})
    assert ("no api_key=" in caplog.text) == (api_key is None)

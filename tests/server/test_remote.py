import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import rowcall
from rowcall import Cache, InvalidInput, ModelError
from rowcall.backends.remote import model as remote_model
from rowcall.errors import Unavailable
from tests.doubles import Scaler, rows
from tests.graphs import save, times
from tests.serving import first_value, post, row, until

PROTOCOLS = pytest.mark.parametrize("protocol", ["http", "grpc", "graphpipe"])


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote_model, "_PAUSES", (0.01, 0.01))


@PROTOCOLS
def test_evaluating_a_live_server(serve, digits, protocol):
    url = serve(digits.path, grpc=True).urls[protocol]
    model, local = rowcall.load(url), rowcall.load(digits.path)
    assert (model.signature, model.independence, list(model.classes)) == (
        local.signature,
        "independent",
        [*range(10)],
    )
    report = rowcall.evaluate(url, digits.csv, label="label")
    assert report["accuracy"] == (digits.predicted == digits.labels).mean()


@PROTOCOLS
def test_gaps_cross_and_a_category_that_looks_like_one_stays(serve, tmp_path, protocol):
    import pandas as pd
    from xgboost import XGBRegressor

    random = np.random.default_rng(0)
    regions = pd.Categorical(random.choice(["EU", "NA", None], 60))
    frame = pd.DataFrame({"region": regions, "size": random.choice([1, 2, np.nan], 60)})
    estimator = XGBRegressor(n_estimators=5, enable_categorical=True).fit(frame, random.normal(size=60))
    frame.to_csv(tmp_path / "rows.csv", index=False, na_rep="NULL")
    url = serve(estimator, grpc=True).urls[protocol]
    for data in (frame, tmp_path / "rows.csv"):
        np.testing.assert_allclose(rowcall.predict(url, data)["prediction"], estimator.predict(frame))


def test_a_gap_that_no_protocol_can_send_is_refused(serve, tmp_path):
    import pandas as pd

    def lengths(rows):
        return rows["text"].str.len().fillna(-1).to_numpy(float)

    url = serve(rowcall.load(lengths, example=pd.DataFrame({"text": ["a", "bc"]}))).urls["http"]
    (tmp_path / "rows.csv").write_text("text\nabc\nNULL\n")
    with pytest.raises(InvalidInput, match=r"row 3.*a missing value cannot be sent"):
        rowcall.predict(url, tmp_path / "rows.csv")
    assert rowcall.predict(url, {"text": ["", "abc"]}).columns[-1].to_pylist() == [0, 3]


@PROTOCOLS
def test_text_bools_and_errors_cross(serve, protocol):
    def shout(text, loud):
        assert "boom" not in text
        return {
            "text": [t.upper() if flag else t for t, flag in zip(text, loud, strict=True)],
            "quiet": ~loud,
        }

    url = serve(rowcall.load(shout, example={"text": ["a"], "loud": [True]}), grpc=True).urls[protocol]
    with rowcall.Engine(url) as engine:
        answer = engine.predict({"text": ["é", "b\0"], "loud": [True, False]})
        assert (answer["text"].tolist(), answer["quiet"].tolist()) == (["É", "b\0"], [False, True])
        with pytest.raises(ModelError, match="AssertionError"):
            engine.predict({"text": ["boom"], "loud": [True]})
    with pytest.raises(ModelError, match="unknown model 'mm'"):
        rowcall.load(url + "m")


@PROTOCOLS
@pytest.mark.parametrize("cached", [True, False])
def test_a_proxy_follows_its_upstream_and_never_answers_for_the_old_model(serve, tmp_path, protocol, cached):
    upstream = serve(save(tmp_path, times(2)), grpc=True)
    proxy = serve(upstream.urls[protocol], cache=Cache(tmp_path / "cache") if cached else None).connect()
    assert [first_value(proxy.ask(post(row(1)))) for _ in range(3)] == [2, 2, 2]
    assert upstream.dispatcher.stats().rows == (1 if cached else 3)
    for factor in (3, 2):
        upstream.dispatcher.swap(save(tmp_path, times(factor)))
        assert first_value(proxy.ask(post(row(1)))) == factor
    assert upstream.dispatcher.stats().rows == (2 if cached else 5)


@pytest.mark.parametrize("options", [{}, {"mode": "inplace"}, {"cache": "cache"}])
def test_an_engine_follows_its_upstream_to_other_outputs_and_inputs(serve, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    upstream = serve(Scaler(2, "y"))
    with rowcall.Engine(upstream.urls["http"], **options) as engine:
        assert engine.predict(rows(1))["y"][0, 0] == 2
        upstream.dispatcher.swap(Scaler(3, "yz"))
        assert {name: a[0, 0] for name, a in engine.predict(rows(1)).items()} == {"y": 3, "z": 2}
        upstream.dispatcher.swap(rowcall.load(lambda x: {"y": -x}, example=rows(1)))
        assert engine.submit(rows(1), outputs="y", timeout=20).result()["y"][0, 0] == -1
        assert engine.stats().requests == 3
        upstream.dispatcher.swap(rowcall.load(lambda x: {"y": -x}, example=rows(1, width=3)))
        with pytest.raises(InvalidInput, match="expected shape"):
            engine.predict(rows(1, width=3))
        until(lambda: engine.replicas[0].signature.inputs[0].shape == (None, 3))


FORKED = """
import multiprocessing, sys, numpy as np, rowcall
model = rowcall.load(sys.argv[1], timeout=5)
def ask(number):
    with rowcall.Engine(model, mode="inplace") as engine:
        return int(engine.predict(np.full((1, 2), number))["y"][0, 0])
with multiprocessing.get_context("fork").Pool(3) as pool:
    print(pool.map(ask, range(300), chunksize=1) + [ask(300)])
"""


@pytest.mark.parametrize("protocol", ["http", "graphpipe"])
def test_forked_children_never_read_each_others_answers(serve, tmp_path, protocol):
    url = serve(save(tmp_path, times(2))).urls[protocol]
    printed = subprocess.check_output([sys.executable, "-c", FORKED, url], timeout=100)
    assert json.loads(printed) == [2 * number for number in range(301)]


def test_a_job_stops_if_its_upstream_changes(serve, tmp_path):
    upstream = serve(save(tmp_path, times(2)))
    model = rowcall.load(upstream.urls["http"])
    upstream.dispatcher.swap(save(tmp_path, times(3)))
    with pytest.raises(Unavailable, match="replaced"):
        rowcall.predict(model, rows(1, 2), to=tmp_path / "out.csv", on_error="keep")


@PROTOCOLS
def test_a_slow_or_absent_upstream_is_an_error_in_bounded_time(serve, protocol):
    upstream = serve(slow := Scaler(held=True), grpc=True)
    with rowcall.Engine(rowcall.load(upstream.urls[protocol], timeout=1)) as engine:
        with pytest.raises(Unavailable, match="no answer within 1 s"):
            engine.predict(rows(1))
        upstream.stop()
        with pytest.raises(Unavailable, match="3 tries"):
            engine.predict(rows(1))
    assert slow.batches == [[1]]


def test_another_server_is_retried_probed_on_real_rows_and_needs_a_namespace(tmp_path):
    """It has JSON only, takes two rows at most, and fails its first inference."""
    seen, connections = [], set()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self, document, status=200):
            self.send_response(status)
            self.send_header("Content-Length", str(len(data := json.dumps(document).encode())))
            self.end_headers()
            self.wfile.write(data)

        def do_GET(self):
            x = {"name": "x", "datatype": "FP32", "shape": [-1, 2]}
            self.answer({"extensions": [], "inputs": [x], "outputs": [x], "max_batch_size": 2})

        def do_POST(self):
            (x,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
            connections.add(self.client_address)
            seen.append(x["data"])
            self.answer({"outputs": [x | {"data": [-v for v in x["data"]]}]}, 200 if len(seen) > 1 else 503)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v2/models/other"
        with pytest.raises(InvalidInput, match="namespace"):
            rowcall.Engine(url, cache=tmp_path)
        with rowcall.Engine(url, workers=1, cache=Cache(tmp_path, namespace="other-1")) as engine:
            np.testing.assert_array_equal(engine.predict(x := rows(1, 2, 3, 4, 5))["x"], -x)
        server.shutdown()
    assert ({v for data in seen for v in data}, max(map(len, seen)), len(connections)) == (
        {1, 2, 3, 4, 5},
        4,
        1,
    )


def test_wrong_urls():
    for url in (
        "ftp://127.0.0.1/m",
        "http://127.0.0.1:1/m",
        "grpc://127.0.0.1:1",
        "http://a:b@127.0.0.1/v2/models/m",
    ):
        with pytest.raises(InvalidInput, match="expected"):
            rowcall.load(url)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(ModelError, match="refused"):
            rowcall.load(f"graphpipe://127.0.0.1:{unheard.getsockname()[1]}")


def test_a_proxy_follows_a_model_without_a_fingerprint_and_a_new_signature(serve, tmp_path):
    upstream = serve(Scaler(2))
    proxy = serve(upstream.urls["http"], cache=Cache(tmp_path))
    client = proxy.connect()
    assert [first_value(client.ask(post(row(1)))) for _ in range(2)] == [2, 2]
    upstream.dispatcher.swap(Scaler(3))
    assert first_value(client.ask(post(row(1)))) == 3
    assert rowcall.load(proxy.urls["http"]).fingerprint is None  # what it knows may be out of date
    for width in (2, 3):
        upstream.dispatcher.swap(rowcall.load(lambda x: -x, example=rows(1, width=width)))
        until(lambda width=width: client.ask(post(row(1, width))).status == 200)

"""`--capture`: what is written, that the jobs read it, and its limits."""

import errno
import json
import os
import threading
from datetime import UTC, datetime
from pathlib import Path

import grpc
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.preprocessing import StandardScaler

import rowcall
from rowcall import Signature, TensorSpec
from rowcall.server.capture import capture, folder
from rowcall.wire.oip.grpc_codec import encode_request
from tests.doubles import WAIT, Scaler, rows
from tests.engine.test_methods import both
from tests.graphs import save, times
from tests.http2 import STREAM
from tests.models.test_float32 import ROWS, trained
from tests.server.test_routes import Embedder
from tests.serving import Client, command, first_value, get, post, row, until

FIXTURE = Path(__file__).parent / "capture_format_1"


@pytest.fixture
def capturing(serve, tmp_path, monkeypatch):
    for name in ("_TICK", "FIRST_INTERVAL", "LAST_INTERVAL"):
        monkeypatch.setattr(capture, name, 0.01)

    def start(model, share=1, max_bytes=1 << 30, **options):
        own = capture.Capture(tmp_path / "capture", share=share, max_bytes=max_bytes)
        return serve(model, server={"capture": own}, **options)

    return start


def files(place):
    return sorted(place.rglob("*.parquet"))


def stored(place):
    tables = [pq.read_table(file) for file in files(place)]
    return pa.concat_tables(tables, promote_options="default").to_pylist()


def settled(server, count):
    until(lambda: server.capture.written.copy().total() + server.capture.dropped.copy().total() == count)


def test_every_protocol_is_captured(capturing, tmp_path):
    began, server = datetime.now(UTC), capturing(Scaler(), grpc=True)
    client = server.connect()
    client.ask(post(row(1, id="ignored"), "X-Request-Id: header"))
    client.ask(post(row(2, 3, id="body", outputs=[{"name": "z"}])))
    client.ask(post([{"x": [3, 3]}, {"x": [4, 4]}], path="/models/m/predict"))
    client.ask(post({"instances": [[5, 5]]}, path="/v1/models/m:predict"))
    client.ask(post({"inputs": [[6, 6]]}, path="/invocations"))
    assert client.ask(post(row(-1))).status == 500
    with grpc.insecure_channel(server.grpc_address) as channel:
        message = encode_request("m", "", {"x": rows(7)}, []).SerializeToString()
        list(channel.stream_stream(STREAM)(iter([message]), metadata=[("x-request-id", "stream")]))
    for value, protocol in [(8, "grpc"), (9, "graphpipe")]:
        rowcall.load(server.urls[protocol]).run({"x": rows(value)})
    server.stop()
    found = {each["x"][0]: each for each in stored(tmp_path / "capture/m/1")}
    assert set(range(1, 10)) <= set(found) and -1 not in found
    for value, each in found.items():
        assert each["served_z"] == [x + 1 for x in each["x"]]
        assert each["served_y"] == (None if value == 2 else [2 * x for x in each["x"]])
        assert each["model_version"] == 1 and began <= each["request_time"] <= datetime.now(UTC)
    ids = [found[value]["request_id"] for value in range(1, 8)]
    assert (ids[0], ids[1], ids[6], len(set(ids)), ids[2]) == ("header", "body", "stream", 6, ids[3])


def test_texts_are_captured(capturing, tmp_path):
    server, texts = capturing(Embedder()), ["é\0=1+1", ""]
    assert server.connect().ask(post({"input": texts}, path="/v1/embeddings")).status == 200
    server.stop()
    assert [each["text"] for each in stored(tmp_path)] == texts


def test_raw_requests_have_a_folder_of_their_own(capturing, tmp_path):
    server = capturing(both())
    for record in ({"text": "abc"}, {"x": [1, 2]}):
        server.connect().ask(post(record, path="/models/m/predict"))
    server.stop()
    assert [each["served_size"] for each in stored(tmp_path / "capture/m+raw")] == [6]
    assert [each["served_y"] for each in stored(tmp_path / "capture/m")] == [3]


def test_json_values_are_read_back_as_they_came(capturing, tmp_path):
    class Echo(rowcall.Model):
        signature = Signature([TensorSpec("doc", "json", (None,))], [TensorSpec("same", "json", (None,))])

        def run(self, inputs):
            return {"same": inputs["doc"]}

    server, values = capturing(Echo()), [{"a": [1, None]}, "7", [], 7]
    server.connect().ask(post([{"doc": value} for value in values], path="/models/m/predict"))
    server.stop()
    found = rowcall.predict(Echo(), tmp_path).to_pydict()
    assert list(map(json.loads, found["same"])) == list(map(json.loads, found["served_same"])) == values


def test_a_share_of_joined_requests_keeps_each_id_with_its_row(capturing, tmp_path):
    server = capturing([f"m={save(tmp_path, times(2))}"], share=0.25)
    client, joined = server.connect(), []
    server.repository.observe(lambda answered: joined.append(len(answered.calls)))
    for start in range(0, 2000, 50):
        requests = b""
        for n in range(start, start + 50, 2):
            requests += post(row(n, id=str(n)))
            requests += post({"x": [n + 1] * 2}, f"X-Request-Id: {n + 1}", path="/models/m/predict")
        client.send(requests)
        assert [client.read().status for _ in range(50)] == [200] * 50
    server.stop()
    found = stored(tmp_path / "capture")
    assert max(joined) > 1 and 370 < len(found) < 630  # over six standard deviations
    assert all(e["x"][0] == int(e["request_id"]) == e["served_y"][0] / 2 for e in found)


@pytest.mark.slow
def test_the_jobs_read_what_the_command_wrote_at_its_stop(digits, tmp_path):
    with command(f"m={digits.path}", "--capture", tmp_path) as server:
        records = [{"X": each} for each in digits.rows[:200].tolist()]
        assert Client(server.port).ask(post(records, path="/models/m/predict")).status == 200
        server.terminate()
        assert server.wait() == 0
    rowcall.predict(digits.path, tmp_path, to=tmp_path / ".again.parquet")
    again = pq.read_table(tmp_path / ".again.parquet").to_pydict()
    assert again["output_label"] == again["served_output_label"] == digits.predicted[:200].tolist()
    assert rowcall.evaluate(digits.path, tmp_path, label="served_output_label")["accuracy"] == 1
    assert rowcall.compare(digits.path, digits.path, tmp_path).agreement == 1
    optimized = rowcall.optimize(digits.path, tmp_path, level="exact").model
    assert optimized.run({"X": digits.rows[:5]})["output_label"].tolist() == digits.predicted[:5].tolist()


class Versioned(rowcall.Model):
    """The model of the fixture: its second version has other outputs, and another type for one."""

    independence = "independent"

    def __init__(self, version):
        self.first = version == 1
        outputs = [("label", "int64"), ("old", "float32")] if self.first else [("label", str), ("new", bool)]
        inputs = [TensorSpec("x", "float32", (None, 2)), TensorSpec("request_id", str, (None,))]
        self.signature = Signature(inputs, [TensorSpec(*output, (None,)) for output in outputs])

    def run(self, inputs):
        x = inputs["x"][:, 0]
        if self.first:
            return {"label": x.astype("int64"), "old": x / 2}
        return {"label": np.full(len(x), "two", object), "new": x > 0}


def test_a_new_version_may_have_other_outputs(capturing, tmp_path, caplog):
    server = capturing(Versioned(1))
    for version in (1, 2):
        server.repository.defaults["m"].endpoint.engine.swap(Versioned(version))
        record = {"x": [version, 0], "request_id": "an input"}
        server.connect().ask(post(record, f"X-Request-Id: r{version}", path="/models/m/predict"))
        settled(server, version)
    for place in (tmp_path / "capture/m", FIXTURE):  # the server still runs
        rowcall.predict(Versioned(1), place, to=(out := tmp_path / f"{place.name}.pq"))
        found = pq.read_table(out).to_pydict()
        assert all(found.pop("request_time"))
        assert found == {
            "request_id_2": ["r1", "r2"],
            "model_version": [1, 1],
            "model_fingerprint": found["model_fingerprint"],
            "request_id": ["an input"] * 2,
            "served_label": ["1", "two"],
            "served_old": [0.5, None],
            "served_new": [None, True],
            "label": [1, 2],
            "old": [0.5, 1],
        }
    assert not caplog.text
    assert [pq.read_schema(f) for f in files(tmp_path)] == [pq.read_schema(f) for f in files(FIXTURE)]
    assert {pq.read_schema(file).metadata[b"rowcall.capture"] for file in files(tmp_path)} == {b"1"}


def test_a_model_with_one_answer_for_all_rows(capturing, tmp_path):
    model = rowcall.load(lambda x: x.sum(0), example=rows(1, 2, 3), independence="coupled")
    server = capturing(model)
    server.connect().ask(post({"inputs": [{**row(0)["inputs"][0], "shape": [3, 2], "data": [1] * 6}]}))
    server.stop()
    assert [(e["x"], len(e)) for e in stored(tmp_path)] == [([1, 1], 5)] * 3


def test_the_folder_stays_within_its_size(capturing, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(folder, "_SCAN_INTERVAL", 0)
    server, noise = capturing(Scaler(), max_bytes=100_000), np.random.default_rng(0).random((50, 5, 100))
    requests = [post({"instances": each}, path="/v1/models/m:predict") for each in noise.tolist()]
    convert, client = server.capture._convert, server.connect()
    # Each round is one write, as a later request might fit the room that is left.
    server.capture._convert = lambda: len(server.capture._waiting) == 50 and convert()
    for sent in (250, 500):
        assert [client.ask(request).status for request in requests] == [200] * 50
        settled(server, sent)
    del server.capture._convert
    assert 50_000 < sum(file.stat().st_size for file in files(tmp_path)) <= 100_000
    assert caplog.text.count("has reached its size limit") == 1
    metrics, kept = server.connect().ask(get("/metrics")).body.decode(), len(stored(tmp_path))
    assert f'rowcall_captured_rows_total{{model="m",version="1"}} {kept}\n' in metrics
    assert f'rowcall_capture_dropped_rows_total{{model="m",version="1"}} {500 - kept}\n' in metrics
    assert kept % 5 == 0  # whole requests
    for file in files(tmp_path):
        file.unlink()
    server.connect().ask(post(row(1)))
    until(lambda: files(tmp_path))


def test_a_full_disk_costs_no_answer_and_leaves_no_broken_file(capturing, tmp_path, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    server = capturing(Scaler())
    with monkeypatch.context() as disk:
        disk.setattr(os, "fsync", full)
        assert first_value(server.connect().ask(post(row(1)))) == 2
        settled(server, 1)
    assert "No space left" in caplog.text and not list((tmp_path / "capture/m/1").iterdir())
    server.connect().ask(post(row(2)))
    server.stop()
    assert [each["x"] for each in stored(tmp_path)] == [[2, 2]]


def test_a_disk_that_hangs_costs_bounded_memory(capturing, tmp_path, monkeypatch):
    entered, gate = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: entered.set() or gate.wait(WAIT))
    monkeypatch.setattr(capture, "MAX_WAITING", 50_000)
    server = capturing(Scaler())
    (client := server.connect()).ask(post(row(1)))
    assert entered.wait(WAIT) and not files(tmp_path)  # a reader does not see the unfinished file
    assert [client.ask(post(row(1, 1000))).status for _ in range(20)] == [200] * 20
    until(lambda: server.capture.dropped["m", "1"] == 17)  # each takes 13,024 bytes
    gate.set()
    settled(server, 21)


@pytest.mark.parametrize(
    ("place", "share", "message"), [("file/below", 1, "cannot make the folder"), ("new", 10, "at most 1")]
)
def test_bad_options(tmp_path, place, share, message):
    (tmp_path / "file").touch()
    with pytest.raises(rowcall.InvalidInput, match=message):
        capture.Capture(tmp_path / place, share=share, max_bytes=1 << 20)


def test_a_replay_gives_what_was_served_in_either_type_of_rows(capturing, tmp_path):
    pipeline, kinds = trained(ROWS, StandardScaler()), [ROWS, ROWS.astype(float)]
    assert (pipeline.predict(kinds[0]) != pipeline.predict(kinds[1])).any()
    server = capturing(pipeline, grpc=True)
    for url in server.urls.values():
        with rowcall.Engine(url) as remote:
            for kind in kinds:
                np.testing.assert_array_equal(remote.predict(kind)["prediction"], pipeline.predict(kind))
    server.stop()
    replayed = rowcall.predict(pipeline, tmp_path / "capture/m")
    assert len(replayed) >= 6 * len(ROWS) and replayed["prediction"] == replayed["served_prediction"]


@pytest.mark.parametrize(("key", "shown"), [(None, False), ("k", True)])
def test_a_public_server_shows_callers_rows_only_behind_a_key(capturing, monkeypatch, key, shown):
    monkeypatch.setattr("rowcall.server.app.is_loopback", lambda _: False)
    assert capturing(Scaler(), access={"api_key": key}).repository.rollouts.keeps_rows == shown

"""A model with a second signature, in the engine, the server and the jobs."""

import os
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import rowcall
from rowcall import InvalidInput, Signature, TensorSpec
from rowcall.models.with_method import WithMethod
from rowcall.tensors.methods import RAW
from tests.serving import Running, get, post, row


class Sum(rowcall.Model):
    signature = Signature([TensorSpec("x", "float32", (None, 2))], [TensorSpec("y", "float32", (None,))])
    thread_safe, closed = True, False

    def __init__(self, scale):
        self.scale, self.fingerprint = scale, f"sum {scale}"

    def run(self, inputs):
        assert not self.closed
        return {"y": self.scale * inputs["x"].sum(axis=1)}

    def close(self):
        self.closed = True


class OfText(rowcall.Model):
    """A text's length, twice, goes through the network."""

    signature = Signature(
        [TensorSpec("text", str, (None,))],
        [TensorSpec("size", "float32", (None,)), TensorSpec("pid", "int64", (None,))],
    )

    def __init__(self, network, broken=False):
        self.network, self.broken, self.fingerprint = network, broken, f"text {network.fingerprint}"
        self.traits = rowcall.Traits(not_warmed=True)

    def run(self, inputs):
        assert not self.broken
        x = np.array([[len(text)] * 2 for text in inputs["text"]], np.float32)
        return {"size": self.network.run({"x": x})["y"], "pid": np.full(len(x), os.getpid())}


def both(scale=1, **options):
    return WithMethod(Sum(scale), RAW, partial(OfText, **options))


def test_the_first_signature_and_its_fingerprint_stay():
    model = both()
    assert model.signatures == {"default": Sum.signature, "raw": OfText.signature}
    assert (model.signature, model.fingerprint) == (Sum.signature, "sum 1")
    assert Sum(1).signatures == {"default": Sum.signature}
    assert [s.name for s in rowcall.load(model, outputs="size").signatures["raw"].outputs] == ["size"]
    assert rowcall.load(model, outputs="y").signatures == model.signatures


@pytest.mark.parametrize("options", [{}, {"mode": "inplace"}, {"processes": True, "workers": 1}])
def test_a_request_picks_its_signature_and_a_swap_replaces_both_or_neither(options):
    with rowcall.Engine(both(), **options) as engine:
        assert engine.predict({"x": [[1, 2]]})["y"] == 3
        for inputs in ({"text": ["abc"]}, [{"text": "abc"}], ["abc"], pa.table({"text": ["abc"]})):
            assert engine.predict(inputs)["size"] == 6
        assert (engine.predict(["a"])["pid"] != os.getpid()) == ("processes" in options)
        with pytest.raises(rowcall.ModelError, match="fails on rows"):
            engine.swap(both(5, broken=True))
        assert engine.predict([[1, 2]])["y"] == 3
        engine.swap(both(10))
        assert (engine.predict([[1, 2]])["y"], engine.predict(["abc"])["size"]) == (30, 60)


def test_the_error_is_that_of_the_signature_that_was_named():
    with rowcall.Engine(both()) as engine:
        for inputs, message in [
            ({"text": [1]}, "^input 'text': expected str"),
            ({"x": [[1, 2, 3]]}, r"^input 'x': expected shape[^.]*$"),
            ({"z": [1]}, "expected the inputs 'x'.*raw signature: expected the inputs 'text'"),
        ]:
            with pytest.raises(InvalidInput, match=message):
                engine.predict(inputs)


def test_raw_rows_are_cached_under_their_own_fingerprint(tmp_path):
    for scale, hits in [(1, 0), (1, 2), (2, 0)]:
        with rowcall.Engine(both(scale), cache=tmp_path) as engine:
            assert engine.predict(["a", "bb"])["size"].tolist() == [2 * scale, 4 * scale]
            assert engine.stats().cache_hits == hits


def test_the_server_answers_both_and_describes_the_first_in_its_metadata():
    server = Running(model := both(), grpc=True)
    try:
        ask = server.connect().ask
        assert ask(post(row(2))).json["outputs"][0]["data"] == [4]
        for text in ("abc", "a" * 300_000):  # a large body is decoded on another thread
            oip = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": [text]}]}
            assert ask(post(oip)).json["outputs"][0]["data"] == [2 * len(text)]
            assert ask(post({"text": text}, path="/models/m/predict")).json["size"] == 2 * len(text)
            remote = rowcall.load(server.urls["grpc"], signature=OfText.signature)
            assert remote.run({"text": np.array([text], object)})["size"] == 2 * len(text)
            remote.close()
        assert [each["name"] for each in ask(get("/v2/models/m")).json["inputs"]] == ["x"]
        described = str(ask(get("/openapi.json")).json["paths"]["/models/m/predict"])
        assert "'x'" in described and "'text'" in described
    finally:
        server.stop()
    assert model.wrapped.closed


def test_a_job_takes_the_first_signature_whenever_it_fits(tmp_path):
    texts, path = {"text": ["a", "bb"]}, tmp_path / "out.parquet"
    for data, options, output, expected in [
        (texts | {"x": [[1, 2], [3, 4]]}, {}, "y", [3, 7]),
        (texts | {"x": [[1, 2], [3, 4]]}, {"inputs": {"text": "text"}}, "size", [2, 4]),
        (texts, {}, "size", [2, 4]),
    ]:
        rowcall.predict(both(), pa.table(data), to=path, **options)
        assert parquet.read_table(path)[output].to_pylist() == expected

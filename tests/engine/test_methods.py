"""A model with several methods, in the engine, the server and the jobs."""

import gc
import io
import json
import os
import pickle
import weakref
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from urllib.request import Request, urlopen

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from graphpipe import remote as graphpipe
from PIL import Image
from pyarrow import parquet

import rowcall
from rowcall import InvalidInput, Signature, TensorSpec
from rowcall.cli.inspect import inspect, lines_of
from rowcall.engine.serving_engine import ServingEngine
from rowcall.models.config import ModelConfig
from rowcall.models.description import describe
from rowcall.models.with_method import WithMethod
from rowcall.models.wrapper import Wrapper
from rowcall.server.repository.triton_config import TensorSettings
from rowcall.server.repository.triton_model import ConfiguredModel
from rowcall.tensors.methods import DEFAULT, RAW
from tests.doubles import WAIT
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


BOTH = both()


class Explained(Wrapper):
    """Its last method has the signature and the fingerprint of the default one, and other answers."""

    def __init__(self, model):
        super().__init__(model)
        self.explain = Sum(-model.wrapped.scale)
        self.explain.fingerprint = model.fingerprint

    @property
    def methods(self):
        return {**super().methods, "explain": self.explain}


def test_the_natural_method_is_first_and_the_tensors_keep_the_signature_and_the_fingerprint():
    model = both()
    assert list(rowcall.load(Explained(model), independence="coupled").methods) == [RAW, DEFAULT, "explain"]
    assert model.signatures == {"default": Sum.signature, "raw": OfText.signature}
    assert (model.signature, model.fingerprint) == (Sum.signature, "sum 1")
    assert Sum(1).signatures == {"default": Sum.signature}
    assert [s.name for s in rowcall.load(model, outputs="size").signatures["raw"].outputs] == ["size"]
    assert rowcall.load(model, outputs="y").signatures == model.signatures


@pytest.mark.parametrize("options", [{}, {"mode": "inplace"}, {"processes": True, "workers": 1}])
def test_a_request_picks_its_method_and_a_swap_replaces_both_or_neither(options):
    with rowcall.Engine(both(), **options) as engine:
        for inputs in ({"x": [[1, 2]]}, [{"x": [1, 2]}], np.array([[1, 2]]), pd.DataFrame([[1, 2]])):
            assert engine.predict(inputs)["y"] == 3
        assert engine.predict(pd.DataFrame({"id": [7], "text": ["abc"]}))["size"] == 6
        assert engine.predict(pd.Series(["abc"]))["size"] == 6
        for inputs in ({"text": ["abc"]}, [{"text": "abc"}], ["abc"], pa.table({"text": ["abc"]})):
            assert engine.predict(inputs)["size"] == 6
        assert (engine.predict(["a"])["pid"] != os.getpid()) == ("processes" in options)
        with pytest.raises(rowcall.ModelError, match="fails on rows"):
            engine.swap(both(5, broken=True))
        assert engine.predict([[1, 2]])["y"] == 3
        engine.swap(both(10))
        assert (engine.predict([[1, 2]])["y"], engine.predict(["abc"])["size"]) == (30, 60)


def test_the_error_is_that_of_the_method_that_was_named():
    with rowcall.Engine(both()) as engine:
        for inputs, message in [
            ({"text": [1]}, "^input 'text': expected str"),
            ({"x": [[1, 2, 3]]}, r"^input 'x': expected shape[^.]*$"),
            ({"z": [1]}, "^expected the inputs 'x', got 'z'"),
            (pd.DataFrame([[1, 2, 3]], columns=["z"] * 3), "^input 'x': expected shape"),
            ({"z": ["a"]}, "^expected the inputs 'text', got 'z'"),
        ]:
            with pytest.raises(InvalidInput, match=message):
                engine.predict(inputs)


def test_methods_whose_inputs_share_a_name_are_told_apart_by_their_kind():
    def of_strings(network):
        return rowcall.load(lambda x: {"size": np.array(list(map(len, x)))}, example={"x": ["a"]})

    with rowcall.Engine(WithMethod(Sum(1), RAW, of_strings)) as engine:
        assert (engine.predict({"x": ["ab"]})["size"], engine.predict({"x": [[1, 2]]})["y"]) == (2, 3)
    with pytest.raises(rowcall.ModelError, match="must come after it"):
        rowcall.Engine(WithMethod(Sum(1), RAW, lambda network: Sum(2)))


@pytest.mark.parametrize("processes", [False, True])
def test_a_method_with_the_same_inputs_is_reached_by_name_and_has_its_own_cached_rows(tmp_path, processes):
    model, answers = Explained(both()), SimpleQueue()
    engine = ServingEngine("m", "1", model, ModelConfig(cache=tmp_path, processes=processes, workers=1))
    handle = engine.current()
    assert list(handle.choices) == [RAW, DEFAULT]
    for method, expected in [(DEFAULT, 3), ("explain", -3)] * 2:
        handle.method(method).submit({"x": np.float32([[1, 2]])}, None, answers.put, None, "")
        engine.dispatch()
        assert answers.get(timeout=WAIT).result["y"] == expected
    assert engine.stats().cache_hits == 2 and not model.wrapped.wrapped.closed
    engine.close(WAIT)
    assert model.wrapped.wrapped.closed


def test_a_triton_config_keeps_the_other_methods_behind_the_tensors():
    model = ConfiguredModel(both(), TensorSettings(has_batch_axis=True, reshapes=(), labels={}))
    assert describe(model).natural.signature == Sum.signature
    with rowcall.Engine(model) as engine:
        assert engine.predict(["abc"])["size"] == 6


def test_a_remote_network_with_a_method_in_front_is_followed_when_it_is_replaced():
    server = Running(Sum(1))
    try:
        with rowcall.Engine(WithMethod(rowcall.load(server.urls["http"]), RAW, OfText)) as engine:
            server.repository.defaults["m"].endpoint.engine.swap(Sum(10))
            assert (engine.predict([[1, 2]])["y"], engine.predict(["abc"])["size"]) == (30, 60)
    finally:
        server.stop()


def test_a_description_outlives_its_model_and_can_be_pickled():
    model = both()
    model.traits = rowcall.Traits(
        **dict.fromkeys(["counters", "count_tokens", "join_rows", "check_hits"], model.run)
    )
    description, alive = describe(model), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    copy = pickle.loads(pickle.dumps(description))
    assert (copy.natural.signature, copy.natural.fingerprint) == (OfText.signature, "text sum 1")
    assert (copy.default.signature, copy.default.fingerprint) == (Sum.signature, "sum 1")
    assert copy.default.row_axis.takes_many_rows


def test_inspect_leads_with_the_natural_method(capsys):
    inspect(model="tests.engine.test_methods:BOTH", as_json=True, config=ModelConfig())
    facts = json.loads(capsys.readouterr().out)
    assert (facts["inputs"][0]["name"], facts["fingerprint"]) == ("text", "sum 1")
    assert facts["methods"][DEFAULT]["inputs"][0]["name"] == "x"
    assert lines_of(describe(BOTH)).split()[:4] == ["method", "raw", "input", "text:"]


def test_raw_rows_are_cached_under_their_own_fingerprint(tmp_path):
    for scale, hits in [(1, 0), (1, 2), (2, 0)]:
        with rowcall.Engine(both(scale), cache=tmp_path) as engine:
            assert engine.predict(["a", "bb"])["size"].tolist() == [2 * scale, 4 * scale]
            assert engine.stats().cache_hits == hits


def test_the_server_answers_both_and_describes_the_natural_method_in_its_metadata():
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
        assert [each["name"] for each in ask(get("/v2/models/m")).json["inputs"]] == ["text"]
        assert [each["name"] for each in ask(get("/v2/models/m/config")).json["input"]] == ["text"]
        for url in server.urls.values():  # as the same model does in this process
            with closing(rowcall.load(url)) as remote:
                assert remote.run({"x": np.float32([[1, 2]])})["y"] == 3
        described = str(ask(get("/openapi.json")).json["paths"]["/models/m/predict"])
        assert "'x'" in described and "'text'" in described
    finally:
        server.stop()
    assert model.wrapped.closed


def test_each_layout_reaches_the_method_of_its_names_or_of_its_kind():
    server = Running(Explained(both()))
    try:
        ask = server.connect().ask
        for name, value, output, expected in [("x", [1, 2], None, 3), ("text", "abc", "size", 6)] * 2:
            for path, body in [
                ("/v1/models/m:predict", {"instances": [value]}),
                ("/v1/models/m:predict", {"instances": [{name: value}]}),
                ("/invocations", {"inputs": {name: [value]}}),
                ("/invocations", {"dataframe_records": [{name: value}]}),
                ("/invocations", {"dataframe_split": {"columns": [name], "data": [[value]]}}),
                ("/invocations", {"dataframe_split": {"data": [value]}}),
            ]:
                (answer,) = ask(post(body, path=path)).json["predictions"]
                assert (answer[output] if output else answer) == expected
        address = f"http://{server.address}"
        assert graphpipe.execute(address, np.float32([[1, 2]])) == 3
        assert graphpipe.execute(address, np.array([b"abc"]))[0] == 6
        for body, expected in [(np.float32([1, 2]).tobytes(), 3), (b"abc", 6)]:
            headers = {"Inference-Header-Content-Length": "0"}
            with urlopen(Request(f"{address}/v2/models/m/infer", body, headers), timeout=WAIT) as reply:
                values = reply.read()[int(reply.headers["Inference-Header-Content-Length"]) :]
            assert np.frombuffer(values[:4], "f4") == expected
    finally:
        server.stop()


def test_a_job_takes_the_natural_method_unless_the_tensors_are_named(tmp_path):
    texts, path = {"text": ["a", "bb"]}, tmp_path / "out.parquet"
    for data, options, output, expected in [
        (texts | {"x": [[1, 2], [3, 4]]}, {}, "size", [2, 4]),
        (texts | {"x": [[1, 2], [3, 4]]}, {"inputs": {"x": "x"}}, "y", [3, 7]),
        (texts | {"a": [1, 3], "b": [2, 4]}, {"inputs": "a,b"}, "y", [3, 7]),
        ({"id": ["a", "b"], "X": [[1, 2], [3, 4]]}, {}, "y", [3, 7]),
        ({"a": [1, 3], "b": [2, 4]}, {}, "y", [3, 7]),
        ({"review": ["a", "bb"], "a": [1, 3], "b": [2, 4]}, {}, "size", [2, 4]),
        (texts, {}, "size", [2, 4]),
    ]:
        rowcall.predict(both(), pa.table(data), to=path, **options)
        assert parquet.read_table(path)[output].to_pylist() == expected


@pytest.mark.parametrize(
    ("columns", "is_file"),
    [
        (["id", "x"], False),
        (["image as names", "pixels"], False),
        (["image as numbers"], False),
        (["id", "count", "photo"], True),
        (["image", "pixels"], True),
    ],
)
def test_only_files_take_a_job_from_the_tensors_of_an_image_model(columns, is_file):
    def colours(pixels):
        return pixels.mean(axis=(2, 3))

    Image.new("RGB", (4, 4), "red").save(file := io.BytesIO(), "png")
    model = rowcall.load(colours, example=np.ones((2, 3, 2, 2), np.float32), image_size=2, image_mean=0)
    grey, red = [[0.5] * 12], [file.getvalue()]
    values = {"id": ["a"], "names": ["a.png"], "count": [1], "photo": red, "image": red}
    table = pa.table({name.split()[0]: values.get(name.split()[-1], grey) for name in columns})
    assert rowcall.predict(model, table)["output"].to_pylist() == [[1, 0, 0] if is_file else [0.5] * 3]


def test_an_empty_list_goes_to_the_natural_method():
    with rowcall.Engine(both()) as engine:
        assert engine.predict([])["size"].shape == (0,)

"""The type `json`: a list or a dict for each row, on every way through the engine and the server."""

import asyncio
import itertools
import json
import time

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton

import rowcall
from rowcall import InvalidInput, ModelError, Signature, TensorSpec
from rowcall.checks.closeness import OTHER_BATCH, differing_rows
from rowcall.tensors.json_values import object_array
from tests.serving import Running, get, post

TEXTS = ["no names", "Ada met Émile", "", "Ada"]


def names_in(text):
    words = [[word for word in each.split() if word.istitle()] for each in text]
    return {"names": [[{"word": w, "score": np.float32(1 / len(w))} for w in row] for row in words]}


NAMES = [[{"word": n["word"], "score": float(n["score"])} for n in row] for row in names_in(TEXTS)["names"]]


def finder():
    return rowcall.load(names_in, example={"text": ["Bob and Eve"]})


def echo(value):
    return {"same": value}


def echoing():
    sides = ([TensorSpec(name, "json", (None,))] for name in ("value", "same"))
    return rowcall.load(echo, signature=Signature(*sides))


VALUES = [None, "text", '"quoted"', 1, 1.0, True, [1, 2], [3, 4], {}, {"a": {"b": [2**63, "\0é"]}}]


@pytest.mark.parametrize("processes", [False, True])
def test_rows_are_batched_and_cached(processes, tmp_path):
    model = finder()
    assert str(model.signature.outputs[0]) == "names: json [?]"
    with rowcall.Engine(model, cache=rowcall.Cache(tmp_path, namespace="1"), processes=processes) as engine:
        first = engine.predict(TEXTS)["names"]
        assert (first.dtype, first.shape, first.tolist()) == (object, (4,), NAMES)
        first[1][0]["word"] = "changed by the caller"
        assert engine.predict(TEXTS[::-1])["names"].tolist() == NAMES[::-1]
        assert engine.replicas[0].independence == "independent"
        assert engine.predict([])["names"].shape == (0,)
    with rowcall.Engine(model, cache=rowcall.Cache(tmp_path, namespace="1")) as engine:
        assert engine.predict(TEXTS)["names"].tolist() == NAMES
        assert engine.stats().cache_hits == 4


def test_values_that_python_calls_equal_stay_apart_in_the_cache(tmp_path):
    with rowcall.Engine(echoing(), cache=rowcall.Cache(tmp_path, namespace="1")) as engine:
        for _ in range(2):
            assert repr(engine.predict({"value": VALUES})["same"].tolist()) == repr(VALUES)
        assert engine.predict({"value": [[1, 2], [3, 4]]})["same"].shape == (2,)


def test_a_function_that_changes_its_input_changes_only_a_copy():
    def pop(order):
        return [{"last": each["items"].pop()} for each in order]

    orders = [{"items": [1, 2]}, {"items": [3, 4]}]
    with rowcall.Engine(rowcall.load(pop, example={"order": orders})) as engine:
        assert engine.predict({"order": orders})["output"].tolist() == [{"last": 2}, {"last": 4}]
        assert engine.replicas[0].independence == "independent"
    assert orders == [{"items": [1, 2]}, {"items": [3, 4]}]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (lambda x: [[v, v] for v in x], ["output: float64 [?, 2]"]),
        (lambda x: [["a", "b"] for _ in x], ["output: str [?, 2]"]),
        (lambda x: {"a": x, "b": list(x)}, ["a: float64 [?]", "b: float64 [?]"]),
        (lambda x: [{"a": v} for v in x], ["output: json [?]"]),
        (lambda x: [np.zeros((int(v), 4)) for v in x], ["output: json [?]"]),
        (lambda x: ([None if v < 2 else [v] for v in x], x), ["output_0: json [?]", "output_1: float64 [?]"]),
        (lambda x: pd.DataFrame({"a": [[v] for v in x], "b": x}), ["a: json [?]", "b: float64 [?]"]),
    ],
)
def test_only_what_makes_no_array_is_json(result, expected):
    assert list(map(str, rowcall.load(result, example=[1.0, 2.0]).signature.outputs)) == expected


def test_an_example_that_hides_the_structure_gets_advice():
    model = rowcall.load(names_in, example={"text": ["none"]})
    with rowcall.Engine(model) as engine, pytest.raises(ModelError, match=r"example.* type is 'json'"):
        engine.predict(["Ada"])
    boxes = rowcall.load(lambda x: [np.ones((int(count), 4)) for count in x], example=[1.0])
    with rowcall.Engine(boxes) as engine, pytest.raises(ModelError, match=r"example.* type is 'json'"):
        engine.predict([1.0, 2.0])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({1: 2}, "key must be a string"),
        ([float("inf")], "no infinity"),
        ({"a": b"x"}, "got the bytes"),
        ([2**64], "64 bits"),
        (["\ud800"], "surrogates"),
        ([np.datetime64("2024-01-01", "ns")], "as text"),
        (json.loads("[" * 40 + "]" * 40), "32 deep"),
    ],
)
def test_what_json_cannot_hold_is_refused(value, message):
    with pytest.raises(InvalidInput, match=message):
        echoing().signature.check({"value": [value]})


async def later(x):
    return x


class Later:
    async def __call__(self, x):
        return x


@pytest.mark.parametrize("function", [later, Later(), lambda x: later(x)])
def test_an_async_function_is_told_what_to_do(function):
    with pytest.raises(rowcall.RowcallError, match=r"coroutine.*asyncio\.run"):
        rowcall.load(function, example=[1.0])
    with rowcall.Engine(rowcall.load(lambda x: asyncio.run(function(x)), example=[1.0])) as engine:
        assert engine.predict([2.0])["output"].tolist() == [2.0]


def test_floats_inside_compare_to_rounding_each_field_on_its_own_scale():
    def box(score, x=600.0, label="cat"):
        return [{"label": label, "score": float(np.float32(score)), "box": [x, 2.0]}]

    got = [box(0.500001), box(0.501), box(0.5, label="dog"), box(0.5) * 2, box(0.5, x=600.001), []]
    differing = differing_rows({"y": object_array([box(0.5)] * 6)}, {"y": object_array(got)}, OTHER_BATCH)
    assert differing.tolist() == [False, True, True, True, False, True]


ticks = itertools.count()


@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        (lambda x: [{"v": v * (1 + 1e-9 * len(x))} for v in x], "independent"),
        (lambda x: [{"v": v - x.mean()} for v in x], "coupled"),
        (lambda x: [{"v": v, "rank": int((x < v).sum())} for v in x], "coupled"),
        (lambda x: [{"v": v, "at": time.time() + next(ticks)} for v in x], "coupled"),
    ],
)
def test_the_probe_looks_inside(function, verdict):
    with rowcall.Engine(rowcall.load(function, example=[1.0])) as engine:
        engine.predict([1.0, 2.0, 40.0, 7.0])
        assert engine.replicas[0].independence == verdict


@pytest.fixture(scope="module")
def server():
    running = Running(echoing(), grpc=True)
    yield running
    running.stop()


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_remote_model_keeps_the_type(server, protocol):
    with rowcall.Engine(server.urls[protocol]) as engine:
        assert engine.replicas[0].signature == echoing().signature
        assert repr(engine.predict({"value": VALUES})["same"].tolist()) == repr(VALUES)


@pytest.mark.parametrize("binary", [False, True])
def test_a_tensor_holds_json_text(server, binary):
    with triton.InferenceServerClient(server.address) as client:
        assert client.get_model_metadata("m")["outputs"][0]["datatype"] == "BYTES"

        def ask(texts):
            tensor = triton.InferInput("value", [len(texts)], "BYTES")
            tensor.set_data_from_numpy(np.array(texts, object), binary)
            wanted = [triton.InferRequestedOutput("same", binary)]
            return client.infer("m", [tensor], outputs=wanted).as_numpy("same")

        assert list(map(json.loads, ask(list(map(json.dumps, VALUES))))) == VALUES
        with pytest.raises(triton.InferenceServerException, match="'value': expected JSON text"):
            ask(["{broken"])


def test_a_record_holds_the_value_itself(server):
    client, records = server.connect(), [{"value": value} for value in [*VALUES, ["long"] * 400]]
    reply = client.ask(post(records, path="/models/m/predict"))
    assert reply.json == [{"same": record["value"]} for record in records]
    assert client.ask(post({"value": [1, 2]}, path="/models/m/predict")).json == {"same": [1, 2]}
    assert b"Any JSON value" in client.ask(get("/openapi.json")).body

"""The fast path gives the main path's replies, for every kind of small request."""

import json
import random
import threading
import time
from contextlib import closing
from itertools import count

import numpy as np
import pytest

import rowcall
from rowcall.engine.dispatcher import Dispatcher
from rowcall.wire.oip import grpc_codec, http_body
from rowcall.wire.oip.grpc_messages import parse
from tests import http2
from tests.doubles import Scaler
from tests.serving import WAIT, first_value, post, until

RECORDS, INSTANCES = "/models/m/predict", "/v1/models/m:predict"
SPECS = {"plan": (str, ()), "paid": (bool, ()), "visits": ("int32", ()), "spend": ("float32", (2,))}
ODD_VALUES = [None, "7", 1.5, True, -(2**40), [], [1], [[1, 2]], {"a": 1}, 1e39]


class Shop(rowcall.Model):
    """Python code, with one input and one output of each kind. It fails for a plan that it does not know."""

    independence = "independent"
    signature = rowcall.Signature(
        [rowcall.TensorSpec(name, dtype, (None, *shape)) for name, (dtype, shape) in SPECS.items()],
        [
            rowcall.TensorSpec("offer", str, (None,)),
            rowcall.TensorSpec("worth", "float32", (None, 2)),
            rowcall.TensorSpec("why", "json", (None,)),
        ],
    )

    def __init__(self):
        self.gate, self.seen = threading.Event(), []
        self.gate.set()

    def run(self, inputs):
        self.seen += inputs["visits"].tolist()
        assert self.gate.wait(WAIT)
        if "gold" in inputs["plan"]:
            raise ValueError("no such plan")
        return {
            "offer": inputs["plan"] + np.where(inputs["paid"], ' "+"', "").astype(object),
            "why": [{"paid": [1]} if paid else "no" for paid in inputs["paid"]],
            "worth": inputs["spend"] * inputs["visits"][:, None],
        }


def record(chooser):
    plan = chooser.choice(["free", "pro]", "é,", ""])
    return {
        "plan": plan,
        "paid": chooser.random() < 0.5,
        "visits": chooser.randrange(99),
        "spend": [chooser.random(), 2],
    }


def as_tensors(records, **more):
    kinds = {"plan": "BYTES", "paid": "BOOL", "visits": "INT32", "spend": "FP32"}
    inputs = [
        {
            "name": name,
            "datatype": kind,
            "shape": [len(records), *SPECS[name][1]],
            "data": [r[name] for r in records],
        }
        for name, kind in kinds.items()
    ]
    return {"inputs": inputs, **more}


def as_arrays(records):
    return {
        name: np.array([r[name] for r in records], object if t is str else t)
        for name, (t, _) in SPECS.items()
    }


def as_binary(records, *headers):
    text, blobs = http_body.encode_request(as_arrays(records), ["worth", "why", "offer"], binary=True)
    return post(b"".join([text, *blobs]), f"Inference-Header-Content-Length: {len(text)}", *headers)


FORMS = {
    "a record": lambda records, *headers: post(records[0], *headers, path=RECORDS),
    "records": lambda records, *headers: post(records, *headers, path=RECORDS),
    "top_k": lambda records, *headers: post(records, *headers, path=RECORDS + "?top_k=1"),
    "instances": lambda records, *headers: post({"instances": records}, *headers, path=INSTANCES),
    "tensors": lambda records, *headers: post(as_tensors(records), *headers),
    "an id and a timeout": lambda records, *headers: post(
        as_tensors(records, id=str(records[0]["visits"]), parameters={"timeout": 98_765_432}), *headers
    ),
    "binary": as_binary,
}


def start(serve, monkeypatch, **options):
    """A server whose model counts as cheap however busy the machine is, and the sizes of its groups."""
    monkeypatch.setattr("rowcall.engine.version._CHEAP_ROW", 1e9)
    server, joined = serve(Shop(), **options), []
    engine = server.repository.defaults["m"].endpoint.engine
    engine.count_joined = lambda _, requests: joined.append(requests)
    assert server.connect().ask(FORMS["records"]([record(random.Random(-1))])).status == 200
    assert engine.current().cheap_rows
    return server, joined


def burst(client, requests):
    client.send(b"".join(requests))
    return [(reply.status, reply.body) for reply in (client.read() for _ in requests)]


@pytest.mark.parametrize("cached", [False, True])
def test_both_paths_give_the_same_answers_and_errors(serve, monkeypatch, tmp_path, cached):
    server, joined = start(
        serve, monkeypatch, **{"cache": tmp_path, "cache_namespace": "shop"} if cached else {}
    )
    client, chooser, statuses = server.connect(), random.Random(0), set()
    # A request that names a fingerprint always takes the main path.
    pin = f"Rowcall-Fingerprint: {server.repository.defaults['m'].endpoint.engine.current().fingerprint}"
    for name, form in FORMS.items():
        for trial in range(12):
            rows = chooser.choice([1, 1, 3])
            requests = [[record(chooser) for _ in range(rows)] for _ in range(6)]
            if trial:
                field = "plan" if name == "binary" or trial == 1 else chooser.choice(list(SPECS))
                chooser.choice(requests)[0][field] = (
                    "gold"
                    if field == "plan" and (name == "binary" or trial == 1)
                    else chooser.choice(ODD_VALUES)
                )
            joined.clear()
            fast = burst(client, [form(records) for records in requests])
            assert fast == burst(client, [form(records, pin) for records in requests]), (name, requests)
            assert trial or (sum(joined) == 6 and {status for status, _ in fast} == {200}), name
            statuses |= {status for status, _ in fast}
    assert statuses == {200, 400, 500}


def test_the_groups_of_one_dispatch_share_its_time_on_the_event_loop(serve, monkeypatch):
    def slowly(*arguments):
        budgets.append(arguments[-1])
        time.sleep(0.005)
        return offer(*arguments)

    (server, _), budgets, offer = start(serve, monkeypatch), [], Dispatcher.offer_joined
    monkeypatch.setattr(Dispatcher, "offer_joined", slowly)
    requests = [FORMS["tensors"]([record(random.Random(0))] * rows) for rows in (2, 3, 4)]
    assert [status for status, _ in burst(server.connect(), requests)] == [200] * 3
    assert [budget > 0 for budget in budgets[1:]] == [False, False]


def as_message(records, typed):
    arrays = as_arrays(records)
    message = grpc_codec.encode_request("m", "", arrays, ["why", "worth", "offer"])
    message.id = str(records[0]["visits"]) * records[0]["paid"]
    if typed:
        del message.raw_input_contents[:]
        plan, paid, visits, spend = (tensor.contents for tensor in message.inputs)
        plan.bytes_contents.extend(map(str.encode, arrays["plan"]))
        paid.bool_contents.extend(arrays["paid"].tolist())
        visits.int_contents.extend(arrays["visits"].tolist())
        spend.fp32_contents.extend(arrays["spend"].ravel().tolist())
    return message


def spoil_values(message, index, raw, typed):
    if message.raw_input_contents:
        message.raw_input_contents[index] = raw(message.raw_input_contents[index])
    else:
        typed(message.inputs[index].contents.ListFields()[0][1])


GRPC_FAULTS = [
    lambda m: None,
    lambda m: spoil_values(m, 0, lambda raw: b"\1\0\0\0\xff", lambda each: each.__setitem__(0, b"\xff")),
    lambda m: spoil_values(m, 0, lambda raw: b"\4\0\0\0gold", lambda each: each.__setitem__(0, b"gold")),
    lambda m: spoil_values(m, 0, lambda raw: raw + b"\0", lambda each: each.append(b"")),
    lambda m: spoil_values(m, 1, lambda raw: b"\2" + raw[1:], lambda each: each.pop()),
    lambda m: spoil_values(m, 3, lambda raw: raw[4:], lambda each: each.pop()),
    lambda m: m.inputs[2].contents.int64_contents.append(1),
    lambda m: m.raw_input_contents.append(b""),
    lambda m: setattr(m.inputs[2], "datatype", "INT8"),
    lambda m: setattr(m.inputs[2], "datatype", "UINT32"),
    lambda m: setattr(m.inputs[2], "name", "paid"),
    lambda m: m.inputs[3].shape.append(1),
    lambda m: m.inputs.pop(),
    lambda m: m.outputs.pop(),
    lambda m: m.outputs.add(name="other"),
    lambda m: setattr(m.outputs[1].parameters["classification"], "int64_param", 1),
    lambda m: setattr(m.inputs[3].parameters["shared_memory_region"], "string_param", "a"),
    lambda m: setattr(m.parameters["timeout"], "int64_param", 98_765_432),
    lambda m: setattr(m.parameters["timeout"], "string_param", "1"),
]


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("rows", [1, 3])
def test_both_paths_agree_over_grpc(serve, monkeypatch, rows, typed):
    server, joined = start(serve, monkeypatch, grpc=True)
    chooser, streams, statuses = random.Random(0), count(1, 2), set()
    pin = {"rowcall-fingerprint": server.repository.defaults["m"].endpoint.engine.current().fingerprint}

    def ask(messages, fields):
        sent = dict(zip(streams, messages, strict=False))
        client.send(b"".join(http2.call(n, m.SerializeToString(), fields=fields) for n, m in sent.items()))
        statuses.update(map(client.status, sent))
        return [
            (client.streams[n].fields, [parse("ModelInferResponse", m) for m in client.messages(n)])
            for n in sent
        ]

    with closing(http2.Client(server.grpc_port)) as client:
        for number, spoil in enumerate(GRPC_FAULTS):
            messages = [as_message([record(chooser) for _ in range(rows)], typed) for _ in range(5)]
            spoil(chooser.choice(messages))
            joined.clear()
            assert ask(messages, {}) == ask(messages, pin), number
            assert number or sum(joined) == 5
    assert {0, 3} <= statuses


def test_a_joined_request_ends_at_its_own_timeout_and_no_other(serve, monkeypatch):
    server, _ = start(serve, monkeypatch)
    server.model.gate.clear()
    hasty, patient, one = server.connect(), server.connect(), [record(random.Random(0))]
    patient.send(post(as_tensors(one)))
    until(lambda: len(server.model.seen) == 2)
    for status, body in burst(hasty, [post(as_tensors(one, parameters={"timeout": 50_000}))] * 3):
        assert (status, json.loads(body)) == (503, {"error": "no answer within the timeout of 0.05 s"})
    server.model.gate.set()
    assert patient.read().status == 200


def test_joined_requests_are_dropped_when_their_clients_have_left(serve, monkeypatch):
    server, _ = start(serve, monkeypatch)
    model, endpoint, one = server.model, server.repository.defaults["m"].endpoint, record(random.Random(0))
    model.gate.clear()
    staying, leaving = server.connect(), server.connect()
    staying.send(FORMS["a record"]([one | {"visits": 100}]))
    until(lambda: 100 in model.seen)
    leaving.send(FORMS["a record"]([one | {"visits": 200}]) * 4)
    until(lambda: endpoint.engine.waiting_rows == 4)
    leaving.close()
    until(lambda: endpoint.engine.waiting_rows == 0)
    model.gate.set()
    assert staying.read().status == 200
    assert 200 not in model.seen and endpoint.stats.errors["cancelled"] == 4


@pytest.mark.parametrize(("seconds", "moves"), [(0.001, True), (0.006, False)])
def test_a_short_batch_moves_to_the_event_loop_where_workers_are_slow(serve, seconds, moves):
    class SlowToWake(Scaler):
        def run(self, inputs):
            on_loop.append(threading.current_thread().name != "rowcall-worker")
            time.sleep(0 if on_loop[-1] else 0.01)
            end = time.thread_time() + seconds
            while time.thread_time() < end:
                pass
            return super().run(inputs)

    on_loop, model = [], SlowToWake()
    model.traits = rowcall.Traits(predictable_time=True)
    client = serve(model).connect()
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [32, 1], "data": [3] * 32}]}
    on_loop.clear()
    assert [first_value(client.ask(post(body))) for _ in range(20)] == [6] * 20
    assert any(on_loop) == moves

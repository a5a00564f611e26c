"""A canary's share, over every protocol, and its withdrawal."""

import queue
import re
import socket
import struct
from collections import Counter

import numpy as np
import pytest
import tritonclient.grpc as triton
from graphpipe import convert

import rowcall
from rowcall.server.rollout import policy
from tests.doubles import WAIT, Scaler
from tests.server.rollout.test_shadow import Double
from tests.server.test_routes import Embedder
from tests.serving import first_value, get, post, row, until

CANARY = "default_version = 2\ncanary = {{ version = 3, share = {} }}".format


def rows_of(value):
    return np.full((1, 2), value, np.float32)


def _graphpipe(value):
    return bytes(convert.serialize_infer_request(convert.InferReq(None, [rows_of(value)], None, None)))


# Each route's body for a row, and where its reply has the answer.
OVER_HTTP = {
    "/v2/models/m/infer": (row, first_value),
    "/models/m/predict": (lambda v: {"x": [v, v]}, lambda r: r.json["y"][0]),
    "/v1/models/m:predict": (lambda v: {"instances": [[v, v]]}, lambda r: r.json["predictions"][0][0]),
    "/invocations": (lambda v: {"inputs": [[v, v]]}, lambda r: np.ravel(r.json["predictions"])[0]),
    "/graphpipe/m": (_graphpipe, lambda r: convert.deserialize_infer_response(r.body)[0][0][0, 0]),
}


def ask(site, protocol, values, headers):
    """For each value, the version that the reply names. Each version multiplies by its number."""
    if protocol in OVER_HTTP:
        (body, read), lines = OVER_HTTP[protocol], [f"{name}: {text}" for name, text in headers.items()]
        responses = [site.client.ask(post(body(value), *lines, path=protocol)) for value in values]
        answers = [(response.getheader("Rowcall-Version"), read(response)) for response in responses]
    else:
        inputs = [[triton.InferInput("x", [1, 2], "FP32").set_data_from_numpy(rows_of(v))] for v in values]
        with triton.InferenceServerClient(site.server.grpc_address) as client:
            if protocol == "grpc":
                results = [client.infer("m", each, headers=headers) for each in inputs]
            else:
                ended = queue.Queue()
                client.start_stream(lambda result, error: ended.put(result), headers=headers)
                for each in inputs:
                    client.async_stream_infer("m", each)
                results = [ended.get(timeout=WAIT) for _ in inputs]
        answers = [(result.get_response().model_version, result.as_numpy("y")[0, 0]) for result in results]
    assert [answer for _, answer in answers] == [
        int(v) * x for (v, _), x in zip(answers, values, strict=True)
    ]
    return [int(version) for version, _ in answers]


@pytest.mark.parametrize("protocol", [*OVER_HTTP, "grpc", "stream"])
def test_every_protocol_is_divided_named_and_mirrored(site, protocol):
    site.start(CANARY(0.5) + "\nshadow = 4", {2: 2, 3: 3, 4: 4}, grpc=True)
    counts = Counter(ask(site, protocol, range(1, 51), {}))
    assert counts.keys() == {2, 3}
    assert site.figures(4, rows=counts[2])["disagreements"] == counts[2]
    assert [(site.status(v)["requests"], site.status(v)["share"]) for v in (2, 3, 4)] == [
        *((counts[v], 0.5) for v in (2, 3)),
        (0, 0),
    ]
    for user, version in [("ann", 2), ("eve", 3)]:
        assert set(ask(site, protocol, range(1, 21), {"rowcall-sticky": user})) == {version}
    pin = {"rowcall-fingerprint": site.client.ask(get("/v2/models/m")).json["rowcall"]["fingerprint"]}
    assert set(ask(site, protocol, range(1, 21), pin | {"rowcall-sticky": "eve"})) == {2}


def test_embeddings_too(site):
    class Other(Embedder):
        def run(self, inputs):
            return {"embedding": -super().run(inputs)["embedding"]}

    site.start(CANARY(0.5) + "\nshadow = 3", {2: Embedder(), 3: Other()})
    responses = [
        site.client.ask(post({"input": str(n), "model": "m"}, path="/v1/embeddings")) for n in range(50)
    ]
    counts = Counter((r.getheader("Rowcall-Version"), r.json["data"][0]["embedding"][0]) for r in responses)
    assert counts.keys() == {("2", 1), ("3", -1)}
    assert site.figures(3, rows=counts["2", 1])["max_difference"] == 2


def test_a_named_version_or_a_remote_model_is_never_diverted(site):
    site.start(CANARY(1), {2: 2, 3: 3}, grpc=True)
    assert site.answering() == 3
    response = site.client.ask(post({"x": [1, 1]}, path="/models/m/versions/2/predict"))
    assert (response.json["y"], response.getheader("Rowcall-Version")) == ([2, 2], "2")
    for url in site.server.urls.values():
        with rowcall.Engine(url) as engine:
            assert engine.predict(rows_of(1))["y"].tolist() == [[2, 2]]


def test_a_larger_share_keeps_the_keys_that_it_had(site):
    def diverted(share):
        site.start(CANARY(f'{share}, header = "X-User"'), {2: 2, 3: 3})
        return {user for user in range(400) if site.answering(f"x-user: {user}") == 3}

    few, more = diverted(0.1), diverted(0.3)
    assert few < more and (25 < len(few) < 55) and (95 < len(more) < 145)


@pytest.mark.parametrize("share", [0.2, 1])
@pytest.mark.parametrize("broken", [Double(lambda x: 1 / 0), Double(lambda x: x, name="other")])
def test_one_that_fails_more_is_withdrawn_for_good(site, share, broken, caplog):
    site.start(CANARY(share), {2: 2, 3: broken})
    until(lambda: site.client.ask(post(row(1))) and site.states() == {2: "default", 3: "withdrawn"})
    assert 0 < int(re.search(r"version 3 is withdrawn: (\d+) of its", caplog.text)[1]) < 40
    assert (site.restart().states()[3], site.status(2)["share"]) == ("withdrawn", 1)
    assert site.act("promote").json["default_version"] == "3"


def test_one_that_hangs_is_withdrawn_as_its_callers_leave(site):
    site.start(CANARY(1), {2: Scaler(), 3: (hanging := Scaler(held=True))})
    canary = site.server.repository.slots["m", "3"].endpoint.engine
    try:
        for number in range(1, 8):
            (client := site.server.connect()).send(post(row(number)))
            # It may be withdrawn before the last of them comes.
            until(lambda n=number: canary.stats().requests == n or site.states()[3] == "withdrawn")
            client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.close()
        until(lambda: site.states()[3] == "withdrawn")
        assert site.answering() == 2
    finally:
        hanging.gate.set()


def test_bad_requests_that_fail_anywhere_or_name_the_canary_withdraw_nothing(site):
    site.start(CANARY(0.5), {2: Scaler(), 3: Scaler()})
    for user in range(100):
        assert (
            site.client.ask(post(row(-(user % 2)), f"Rowcall-Sticky: {user}")).status == (200, 500)[user % 2]
        )
        assert site.client.ask(post(row(-1), path="/v2/models/m/versions/3/infer")).status == 500
    assert (site.status(3)["state"], site.status(3)["share"]) == ("canary", 0.5)


@pytest.mark.parametrize("body", [b"{not json", row(-1)], ids=["malformed", "both models fail"])
def test_requests_that_both_versions_refuse_count_for_neither(site, body):
    site.start(CANARY(0.5), {2: Scaler(), 3: Scaler()})
    assert [site.answering(f"Rowcall-Sticky: {user}") for user in ["ann"] * 30 + ["eve"]] == [2] * 30 + [3]
    canary = site.server.repository.rollouts.by_name["m"].canary
    for user, side, answered in [("eve", canary._own, 1), ("ann", canary._default, 30)]:
        for _ in range(40):
            assert site.client.ask(post(body, f"Rowcall-Sticky: {user}")).status >= 400
        until(lambda side=side, answered=answered: (side.failures, side.requests) == (0, answered))
    assert site.states()[3] == "canary"


def test_a_rollback_withdraws_the_canary_first_and_a_promotion_takes_it_first(site):
    site.start(CANARY(0.5), {1: 1, 2: 2, 3: 3, 4: 4})
    assert site.act("rollback").status == 200
    assert site.states() == {1: "standby", 2: "default", 3: "withdrawn", 4: "standby"}
    site.decisions.unlink()
    assert site.restart().act("promote").status == 200
    assert site.states() == {1: "standby", 2: "standby", 3: "default", 4: "standby"}


@pytest.mark.parametrize(
    ("rate", "canary_rate", "withdrawn"), [(0.05, 0.05, 0), (0.3, 0.2, 0), (0.01, 0.05, 20), (0, 0.02, 20)]
)
def test_chance_withdraws_no_canary_and_a_worse_rate_does(rate, canary_rate, withdrawn):
    def is_withdrawn(random):
        diverted = random.random(20_000) < 0.1
        failed = random.random(20_000) < np.where(diverted, canary_rate, rate)
        counts = np.cumsum([failed & diverted, diverted, failed & ~diverted, ~diverted], axis=1)
        return any(policy.fails_more(c[:2], c[2:]) for c in counts.T[failed & diverted].tolist())

    assert sum(is_withdrawn(np.random.default_rng(seed)) for seed in range(20)) == withdrawn

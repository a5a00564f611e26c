"""A few seconds of the soak, and proof that its checks can fail."""

import sys
from contextlib import ExitStack

import numpy as np
import pytest

from tests.serving import post
from tests.soak import actors, rollout, rounds
from tests.soak.protocols import Refused, connect
from tests.soak.server import started
from tests.soak.versions import COUNT, model_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def test_faults_together(tmp_path):
    slack = rounds.SLACK | {"MiB": 100, "threads": 16}  # one short round does not warm it fully
    results = rounds.soak(tmp_path, rounds=2, seconds=1, seed=1, slack=slack, with_registry=False)
    assert results["processes"]["workers killed"] >= 1
    assert (
        results["replica 1"]["decisions followed"] >= 4 and results["replica 1"]["uploads and outages"] >= 2
    )
    for counts in map(results.get, rounds.SERVERS):
        assert counts["answers checked"] > 100 and counts["captured requests checked"] > 3
        assert counts["edits of the rollout"] >= 2 and counts["answers checked in a rollout"] > 20
        assert counts["cache generations"] > 4  # so the oldest have been evicted


def test_the_checks_notice_a_server_that_does_not_hold_up(tmp_path):
    random = np.random.default_rng(0)
    with started(tmp_path / "server", tmp_path / "cache") as server, ExitStack() as leaked:

        def order(action, model="m"):
            with connect(server) as client:
                assert client.ask(post(b"", path=f"/v2/repository/models/{model}/{action}")).status == 200

        actors.ask(server, random)
        warm = server.holdings()
        for _ in range(3 * rounds.SLACK["descriptors"]):
            leaked.enter_context(connect(server)).ask(post(b""))
        with pytest.raises(AssertionError, match="it grew"):
            rounds.check_flat(server, warm, patience=0)
        for model, complaint in [
            (model_bytes(0, flaw=1), "a wrong answer"),
            (model_bytes(1), "in the time of"),
        ]:
            server.versions.write(model)
            order("load")
            with pytest.raises(AssertionError, match=complaint):
                actors.ask(server, random)
        for number in range(2, COUNT):  # the default, version 1, cannot be replaced under promote
            (tmp_path / f"server/r/{number}/model.onnx").write_bytes(model_bytes(number % 4 + 1, ballast=1))
        order("load", "r")
        with pytest.raises(AssertionError, match="in the time of"):
            for _ in range(20):  # until a request reaches the canary, or names a version
                rollout.call(server, random, None)
        order("unload")
        with pytest.raises(Refused, match="503"):
            actors.ask(server, random)

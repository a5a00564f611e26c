"""What the status page is told of a model: its trouble, its rates, and a held version's evidence."""

import numpy as np
import pytest

import rowcall
from rowcall.server import app
from rowcall.server.capture.capture import Capture
from rowcall.server.request_stats import RequestStats, quantile
from rowcall.server.ui import history
from tests.doubles import Scaler
from tests.serving import get, post, row, until

CANARY = "default_version = 1\ncanary = { version = 2, share = 0.5 }"
PROMOTE = "default_version = 1\npromote = { rows = 1 }"


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock of the server's history on, by whole steps."""
    now, made = [0.0], []
    monkeypatch.setattr(history, "monotonic", lambda: now[0])
    monkeypatch.setattr(history, "STEP", 1e6)
    monkeypatch.setattr(app, "History", lambda each: made.append(history.History(each)) or made[-1])

    def move(seconds):
        for _ in range(seconds // 5):
            now[0] += 5
            made[-1].begin_step()

    return move


def failing(error):
    def run(x):
        if (x > 0).any():
            raise error(f"a secret: {x.max()}")
        return {"y": x * 2, "z": x + 1}

    return rowcall.load(run, signature=Scaler().signature, independence="independent")


def view(site):
    return site.client.ask(get("/ui/models/m")).json


def told(site):
    model = view(site)
    return model["tone"], " ".join(each["text"] for each in model["troubles"])


def send(site, body, times=1):
    return {site.client.ask(post(body)).status for _ in range(times)}


def test_failures_count_until_answers_come_and_typos_do_not(site, wait):
    site.start("", {1: Scaler()})
    assert send(site, b"{", 5) == {400}
    assert told(site) == ("good", "")
    assert send(site, row(-1), 3) == {500}
    for seconds, span in [(0, "minute"), (20, "minute"), (200, "5 minutes")]:
        wait(seconds)
        assert told(site) == ("bad", f"Version 1 failed 3 of 3 requests in the last {span}")
    wait(100)
    assert told(site) == ("warn", "Version 1 has answered no request since it last failed")
    send(site, row(-1)), wait(60), send(site, row(1))
    assert told(site) == ("warn", "Version 1 failed 1 of 2 requests in the last 5 minutes")
    wait(300)
    assert (told(site), view(site)["traffic"]["answered"]) == (("good", ""), 0)
    send(site, b"{", 20)
    assert told(site) == ("warn", "Version 1 refused most of its recent requests, 20 of 20")


def test_a_model_that_hangs_is_in_trouble(site, wait):
    site.start("", {1: (model := Scaler())}, workers=1)
    model.gate.clear()
    for _ in range(2):
        site.server.connect().socket.sendall(post(row(1)))
        until(lambda: model.batches)
    until(lambda: view(site)["queued"])
    before, _, after = told(site), wait(15), told(site)
    model.gate.set()
    assert (before[0], after) == ("good", ("warn", "Version 1 has requests that wait, and answers none"))


def test_rates_are_current_and_over_one_window(site, wait):
    site.start(CANARY, {1: 2}, watch=True)
    assert told(site) == ("warn", "Version 2 is named in rowcall.toml, but is not there")
    site.server.repository.slots["m", "1"].stats.answered(5000, 0.1)
    wait(200)
    site.put(2, 2)
    until(lambda: told(site) == ("good", ""))
    for _ in range(3):
        for slot in site.server.repository.versions["m"].values():
            slot.stats.answered(35, 0.1)
        wait(5)
    assert [each["traffic"]["rate"] for each in view(site)["versions"]] == [7, 7]
    assert view(site)["traffic"]["answered"] == 5210


@pytest.mark.parametrize("error", [KeyError, rowcall.InvalidInput])
def test_a_canary_that_fails_callers_shows_before_and_after_it_is_withdrawn(site, wait, error):
    site.start(CANARY, {1: Scaler(), 2: failing(error)})
    until(lambda: send(site, row(1)) != {200})
    until(lambda: told(site)[0] == "bad")
    until(lambda: send(site, row(1)) and site.states()[2] == "withdrawn")
    wait(400)
    assert told(site)[0] == "warn"
    assert ("KeyError at" if error is KeyError else "invalid_input") in told(site)[1]
    assert [each["version"] for each in view(site)["errors"]] == ["2"]
    assert "secret" not in str(view(site))


def test_a_failed_reload_and_a_refused_edit_show(site):
    site.start("", {1: 2}, watch=True)
    (site.folder / "m/1/model.onnx").write_text("no model")
    until(lambda: "Version 1 failed to reload" in told(site)[1])
    site.write("default_versoin = 1")
    until(lambda: "default_versoin" in str(site.client.ask(get("/ui/models")).json["notices"]))


@pytest.mark.parametrize("captures", [False, True])
def test_a_held_version_keeps_its_evidence_and_its_error(site, captures):
    capture = Capture(site.folder / "capture", share=1, max_bytes=1 << 20) if captures else None
    site.start(PROMOTE, {1: Scaler(), 2: failing(KeyError)}, watch=True, server={"capture": capture})
    until(lambda: site.answering() and site.states()[2] == "held")
    assert "Version 2 is held" in told(site)[1]
    site.put(3, Scaler())
    until(lambda: site.answering() == 3)
    figures = view(site)["versions"][1]["shadow"]
    assert (figures["against"], figures["errors"] > 0, "KeyError at" in figures["error"]) == ("1", True, True)
    assert ("a secret" in str(view(site))) == captures
    assert told(site) == ("good", "")


def test_large_answers_that_differ_do_not_look_the_same(site):
    capture = Capture(site.folder / "capture", share=1, max_bytes=1 << 20)
    site.start(PROMOTE, {1: Scaler(2), 2: Scaler(3)}, server={"capture": capture})
    site.client.ask(post({"x": [0] * 1500 + [5]}, path="/models/m/predict"))
    (differing,) = site.figures(2, disagreements=1)["differing_rows"]
    assert differing["default"]["y"].endswith("with 10.0 at place 1,500>")
    assert differing["shadow"]["y"].endswith("with 15.0 at place 1,500>")
    assert differing["default"]["z"] == differing["shadow"]["z"]


@pytest.mark.parametrize(
    "times",
    [np.random.default_rng(0).lognormal(mean, 1.5, 5000) for mean in (-6, 2)]
    + [[25.01], [25.01] * 99, [4000]],
)
def test_quantiles_are_near_the_true_ones(times):
    stats = RequestStats()
    assert quantile(stats.latencies, stats.sums, 0.5) is None
    for seconds in times:
        stats.answered(1, seconds)
    for share in (0.5, 0.99):
        assert quantile(stats.latencies, stats.sums, share) == pytest.approx(
            np.quantile(times, share), rel=0.05
        )

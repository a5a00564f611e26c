"""`default_version`, decisions by hand, and the file that keeps them."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import pytest

from rowcall import InvalidInput
from rowcall.server.rollout import decisions_file
from tests.server.repositories import factor_of, index, with_catalog
from tests.serving import get, post, row, until

VERSIONS = {2: 2, 7: 7, 10: 10}


def test_with_no_keys_the_highest_answers_and_nothing_is_added(site):
    site.start("", VERSIONS)
    response = site.client.ask(post(row(1)))
    assert (response.json["model_version"], response.getheader("Rowcall-Version")) == ("10", None)
    assert list(site.states().items()) == [(2, "standby"), (7, "standby"), (10, "default")]
    assert not any(endpoint.observers for endpoint in site.server.repository.available())
    assert (site.act("rollback").status, site.decisions.exists()) == (409, False)
    assert site.client.ask(get("/models/other/rollout")).status == 404


def test_an_edit_rolls_forward_and_back_with_no_failed_request_and_no_load(site, caplog):
    site.start("default_version = 7", VERSIONS, watch=True)
    models = [e.endpoint.engine.current().model for e in site.server.repository.available()]
    seen, stop = [], threading.Event()

    def ask(client):
        while not stop.is_set():
            seen.append(factor_of(client, "m"))

    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(ask, site.server.connect())
        try:
            assert site.client.ask(get("/v2/models/m/config")).status == 200
            until(lambda: seen)
            for version in (10, 2):
                site.write(f"default_version = {version}")
                until(lambda version=version: site.answering() == seen[-1] == version)
            assert models == [e.endpoint.engine.current().model for e in site.server.repository.available()]
            site.write("default_version = 11")  # it applies once that version has come
            until(lambda: "changes nothing" in caplog.text)
            assert site.answering() == 2
            site.put(11, 11)
            until(lambda: site.answering() == 11)
        finally:
            stop.set()
    caller.result()
    assert [factor for factor, _ in groupby(seen)][:3] == [7, 10, 2]
    assert set(seen) <= {7, 10, 2, 11}


def test_a_new_version_or_lost_files_do_not_move_a_pinned_default(site, caplog):
    site.start("default_version = 7", VERSIONS, watch=True)
    for version in (7, 2):
        shutil.rmtree(site.folder / f"m/{version}")
    site.put(11, 11)
    until(lambda: site.states() == {7: "default", 10: "standby", 11: "standby"})
    assert site.client.ask(post(b"", path="/v2/repository/models/m/load")).status == 200
    assert (factor_of(site.client, "m"), caplog.text.count("its files are gone")) == (7, 1)
    with pytest.raises(InvalidInput, match=r"expected the default_version, 7, to have loaded.*'10', '11'"):
        site.restart()


def test_a_shadow_or_a_canary_is_not_the_default_for_being_the_highest(site):
    site.start("shadow = 10\ncanary = { version = 7, share = 0 }", VERSIONS | {3: 3}, watch=True)
    assert (site.answering(), site.states()) == (3, {2: "standby", 3: "default", 7: "canary", 10: "shadow"})
    shutil.rmtree(site.folder / "m/3")
    until(lambda: site.answering() == 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("promote = { rows = 5 }", "[models.m]: promote needs default_version"),
        ('default_version = "7"', "default_version: expected a number: only a registered model has aliases"),
        ("canary = { version = 7, share = 10 }", "canary.share: Expected `float` <= 1.0"),
        ("canary = { version = 7, share = nan }", "canary.share: Expected `float`"),
        ("canary = { version = 7 }", "canary: Object missing required field `share`"),
        ('canary = { version = 7, share = 1, header = "a b" }', "canary.header: Expected `str` matching"),
        ("default_version = 7\npromote = { row = 5 }", "promote: Object contains unknown field `row`"),
        ("shadwo = 7", "the nearest is 'shadow'"),
        ("shadow = 7", "expected a version besides the shadow and the canary"),
    ],
)
def test_a_mistake_is_named(site, text, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        site.start(text, {7: 7})


def test_decisions_by_hand_last_until_default_version_is_edited(site):
    site.start("default_version = 7", VERSIONS, allow_load=False)
    assert (site.act("promote").status, site.answering()) == (403, 7)
    site.restart()
    assert site.act("undo").status == 400
    assert (site.act("promote").json["default_version"], site.answering()) == ("10", 10)
    assert "no version above 10" in site.act("promote").json["error"]
    assert site.restart().answering() == 10
    assert [site.act("rollback").json["default_version"] for _ in range(2)] == ["7", "2"]
    assert "no version below 2" in site.act("rollback").json["error"]
    assert site.restart().states() == {2: "default", 7: "held", 10: "held"}
    assert (site.status(10)["reason"], factor_of(site.client, "m/versions/10")) == ("rolled back by hand", 10)
    assert site.restart("default_version = 10").states() == {2: "standby", 7: "standby", 10: "default"}
    assert (site.decisions.exists(), site.restart("default_version = 7").answering()) == (False, 7)


def test_a_decision_that_cannot_be_written_is_refused(site, caplog):
    site.start("default_version = 7", VERSIONS)
    site.decisions.mkdir()  # root may write anywhere, but no file replaces a folder
    for action in ("promote", "rollback"):
        assert "a restart would undo it" in site.act(action).json["error"]
        assert site.answering() == 7
    assert caplog.text.count(f"decisions in {site.decisions}") == 1
    assert sorted(path.name for path in site.folder.glob("[!.]*")) == [
        "m",
        site.decisions.name,
        "rowcall.toml",
    ]


def test_format_1_is_read_and_written_as_it_was(site):
    stored = Path(__file__).with_name("format_1.rollout.json").read_bytes()
    site.decisions.write_bytes(stored)
    site.start("default_version = 2", VERSIONS)
    assert site.states() == {2: "standby", 7: "default", 10: "held"}
    assert [site.act(action).status for action in ("promote", "rollback")] == [200, 200]
    assert site.decisions.read_bytes() == stored
    site.decisions.write_bytes(b"\xef\xbb\xbf" + stored.replace(b"\n", b"\r\n"))
    assert site.restart().answering() == 7


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("?")])
def test_a_restart_does_not_go_back_from_a_promoted_version_that_does_not_load(site, damage):
    assert site.start("default_version = 7", VERSIONS).act("promote").status == 200
    damage(site.folder / "m/10/model.onnx")
    with pytest.raises(InvalidInput, match=r"expected version 10, the default by .*go back to 7"):
        site.restart()
    site.decisions.unlink()
    assert site.start().answering() == 7


def test_under_promote_the_defaults_files_are_not_replaced(site, caplog):
    site.start("default_version = 7\npromote = {}", {7: 7}, watch=True).put(7, -1)
    until(lambda: "needs a trial" in index(site.server)["m", "7"][1])
    assert site.client.ask(post(b"", path="/v2/repository/models/m/load")).status != 200
    assert factor_of(site.client, "m") == 7
    site.put(7, 7)
    until(lambda: index(site.server)["m", "7"] == ("READY", ""))
    site.server.stop()
    site.put(7, -1)
    caplog.clear()
    with pytest.raises(InvalidInput, match="expected the default_version, 7, to have loaded"):
        site.start()
    assert "start once without promote" in caplog.text
    site.start("default_version = 7").restart("default_version = 7\npromote = {}")
    assert factor_of(site.client, "m") == -1


def test_promote_needs_a_place_for_its_decisions(site, monkeypatch):
    def refuse(*_):
        raise PermissionError

    site.start("default_version = 7\npromote = { rows = 1 }", {7: 7, 8: 7})
    monkeypatch.setattr(decisions_file, "write", refuse)
    site.answering()
    until(lambda: site.states() == {7: "default", 8: "held"})
    site.decisions.unlink()
    with pytest.raises(InvalidInput, match="which cannot be written"):
        site.restart()


@pytest.mark.parametrize("text", ["", "{", '{"format": 2}', '{"format": 1, "models": {"m": 1}}'])
def test_decisions_that_cannot_be_read_stop_the_start(site, text):
    site.decisions.write_text(text)
    with pytest.raises(InvalidInput, match="cannot read the rollout's decisions"):
        site.start("default_version = 7", {7: 7})


def test_the_decisions_file_in_a_served_folder_is_not_taken_for_a_model(site, serve):
    assert site.start("default_version = 7", VERSIONS).act("promote").status == 200
    assert {name for name, _ in index(with_catalog(serve, [site.folder], site.config))} == {"m"}

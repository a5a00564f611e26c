"""Servers that share a decisions file."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rowcall import InvalidInput
from rowcall.server.repository import loader
from rowcall.server.rollout import decisions_file
from tests.server.repositories import factor_of, held_load, put, with_catalog
from tests.server.rollout.test_canary import CANARY
from tests.server.rollout.test_shadow import Double
from tests.serving import post, row, until


@pytest.fixture
def replica(site, serve):
    """Starts one with a config of its own, which pins each of the names, and gives its client."""

    def start(pinned, names="m", **options):
        config = site.folder / f"{len(list(site.folder.glob('*.toml')))}.toml"
        config.write_text("".join(f'[models.{n}]\nsource = "m"\ndefault_version = {pinned}\n' for n in names))
        access = {"allow_load": True}
        return with_catalog(serve, [], config, access=access, decisions=site.decisions, **options).connect()

    for version in (1, 2, 3):
        put(site.folder / f"m/{version}/model.onnx", version)
    return start


def act(client, action, name="m"):
    return client.ask(post({"action": action}, path=f"/models/{name}/rollout")).json["default_version"]


@pytest.mark.parametrize("limit", [None, 1])
def test_each_follows_the_others_decisions(replica, limit):
    one, other = replica(2, max_loaded=limit), replica(2, max_loaded=limit)
    for client, action, version in [(one, "promote", 3), (other, "rollback", 2), (one, "rollback", 1)]:
        assert act(client, action) == str(version)
        until(lambda version=version: factor_of(one, "m") == factor_of(other, "m") == version)


def test_a_rollback_is_followed_while_another_model_loads(replica, site, monkeypatch):
    one, other = replica(2), replica(2, ["m", "slow"], watch=True)
    with held_load(monkeypatch, "slow") as began:
        put(site.folder / "m/4/model.onnx", 4)
        until(began.is_set)
        assert act(one, "rollback") == "1"
        until(lambda: factor_of(other, "m") == 1)


def test_decisions_made_at_once_are_all_kept(replica, site):
    names = "abcdefgh"
    clients = [replica(2, names, max_loaded=4) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: [act(clients[n], "promote", name) for name in names[n::2]], range(2)))
    assert sorted(json.loads(site.decisions.read_text())["models"]) == list(names)
    until(lambda: {factor_of(client, name) for client in clients for name in names} == {3})


def test_while_an_edit_spreads_neither_undoes_the_others_decisions(replica):
    old = replica(3)
    assert act(old, "rollback") == "2"
    new = replica(2)  # its start ends the decisions for 3
    assert (act(new, "promote"), act(old, "rollback"), act(new, "rollback")) == ("3", "1", "2")
    assert (factor_of(old, "m"), act(new, "rollback"), factor_of(old, "m")) == (1, "1", 1)


def test_a_damaged_file_undoes_nothing_and_is_not_overwritten(replica, site, caplog):
    assert act(client := replica(2), "rollback") == "1"
    site.decisions.write_text("{")
    until(lambda: "cannot read the rollout's decisions" in caplog.text)
    assert client.ask(post({"action": "promote"}, path="/models/m/rollout")).status == 409
    assert (factor_of(client, "m"), site.decisions.read_text()) == (1, "{")


def test_a_withdrawal_is_written_late_and_outlasts_new_options_and_a_new_default(site, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    site.start(CANARY(1), {1: 1, 2: 2, 3: Double(lambda x: 1 / 0)})
    with monkeypatch.context() as patch:
        patch.setattr(decisions_file, "write", refuse)
        until(lambda: site.client.ask(post(row(1))) and site.states()[3] == "withdrawn")
        assert not site.decisions.exists()
    until(site.decisions.exists)
    del site.doubles["3"]  # the same files now give another fingerprint
    assert site.restart().states()[3] == "withdrawn"
    assert site.restart(CANARY(1).replace("= 2", "= 1")).states() == {
        1: "default",
        2: "standby",
        3: "withdrawn",
    }
    site.put(3, 3)
    assert site.restart().answering() == 3


def test_a_canary_needs_a_place_for_its_withdrawal(site):
    with pytest.raises(InvalidInput, match="cannot be written: name another file with decisions="):
        site.start(CANARY(0.5), {2: 2, 3: 3}, decisions=site.folder / "absent/decisions.json")


def test_a_shadow_is_promoted_though_only_one_version_fits_in_memory(site):
    site.start("default_version = 1\npromote = { rows = 3 }", {1: 2, 2: 2}, max_loaded=1)
    until(lambda: site.status(2)["state"] == "shadow")
    assert [site.answering() for _ in range(3)] == [1] * 3
    until(lambda: site.states() == {1: "standby", 2: "default"})


def test_an_evicted_canary_that_cannot_load_is_passed_over_and_not_withdrawn(site, monkeypatch):
    monkeypatch.setattr(loader, "FIRST_RETRY", 0.01)
    site.start(CANARY(1), {2: 2, 3: 3}, max_loaded=1)
    until(lambda: site.answering() == 3)
    assert factor_of(site.client, "m/versions/2") == 2
    (site.folder / "m/3/model.onnx").write_text("?")
    assert [factor_of(site.client, "m") for _ in range(30)] == [503] + [2] * 29
    site.put(3, 3)
    until(lambda: site.answering() == 3)


def test_a_stored_file_of_replicas_that_differ_is_read(site):
    site.decisions.write_bytes(Path(__file__).with_name("format_1_replicas.rollout.json").read_bytes())
    site.put(3, Double(lambda x: x))
    (site.folder / "m/3/model.onnx").write_bytes(b"x")  # the files that it was withdrawn with
    assert site.start(CANARY(1), {1: 1, 2: 2}).states() == {1: "standby", 2: "default", 3: "withdrawn"}

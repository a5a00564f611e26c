import math
from pathlib import Path

import pytest

from rowcall.server.repository import loader, repository
from rowcall.server.rollout import shadow
from tests.server.repositories import put, with_catalog
from tests.serving import get, post, row, until


class Site:
    """A rowcall.toml for "m", and its folder of versions. Each is a graph that multiplies, or a double."""

    def __init__(self, folder, serve, monkeypatch):
        self.folder, self.config, self._serve, self.doubles = folder, folder / "rowcall.toml", serve, {}
        self.decisions, self._sent, real = folder / "rowcall.rollout.json", 0, loader.Loader._open

        def open_model(own, source):
            return self.doubles.get(Path(source.location).parent.name) or real(own, source)

        monkeypatch.setattr(loader.Loader, "_open", open_model)

    def put(self, version, model):
        """`model` is a factor or a double."""
        if not isinstance(model, int | float):
            self.doubles[str(version)], model = model, 1
        put(self.folder / f"m/{version}/.draft", model).replace(self.folder / f"m/{version}/model.onnx")

    def write(self, keys):
        self.config.write_text(f'[models.m]\nsource = "m"\n{keys}\n')

    def start(self, keys=None, versions=None, allow_load=True, **options):
        for version, model in (versions or {}).items():
            self.put(version, model)
        if keys is not None:
            self.write(keys)
        self.server = with_catalog(self._serve, [], self.config, access={"allow_load": allow_load}, **options)
        self.client = self.server.connect()
        return self

    def restart(self, keys=None, **options):
        self.server.stop()
        return self.start(keys, **options)

    def status(self, version=None):
        document = self.client.ask(get("/models/m/rollout")).json
        return (
            document
            if version is None
            else next(v for v in document["versions"] if v["version"] == str(version))
        )

    def states(self):
        return {int(each["version"]): each["state"] for each in self.status()["versions"]}

    def figures(self, version, **least):
        """Once they have reached these counts."""
        until(lambda: all(self.status(version)["shadow"][name] >= count for name, count in least.items()))
        return self.status(version)["shadow"]

    def act(self, action):
        return self.client.ask(post({"action": action}, path="/models/m/rollout"))

    def answering(self, *headers, value=None):
        """The version that answers a row, which is a new one unless it is given."""
        self._sent += 1
        response = self.client.ask(post(row(self._sent if value is None else value), *headers))
        assert response.status == 200, response.body
        return int(response.json["model_version"])


@pytest.fixture
def site(tmp_path, serve, monkeypatch):
    monkeypatch.setattr(repository, "POLL_INTERVAL", 0.02)
    monkeypatch.setattr(shadow, "PAUSE", 0.005)
    monkeypatch.setattr(shadow, "_LONGEST_REST", 0.05)  # rests grow with the run time, so with a slow host
    monkeypatch.setattr(shadow, "MAX_LOAD", math.inf)  # the test's own client shares the server's process
    return Site(tmp_path, serve, monkeypatch)

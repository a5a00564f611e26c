"""Two replicas with room for two versions each. "f" is in a folder, "b" in a bucket and "g" in a registry."""

import os
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pandas as pd

from tests.server.repositories import Bucket
from tests.serving import post
from tests.soak.protocols import FORMS, PATIENCE, client_for, connect
from tests.soak.server import Server, running
from tests.soak.versions import COUNT, Versions, model_bytes, some_rows


class Model:
    """One thread moves its default. A request that is sent now may get any version in `history[settled:]`."""

    def __init__(self, name, version):
        self.name, self.history, self.settled = name, [version], 0

    @contextmanager
    def moving_to(self, version, replicas, random):
        self.history.append(version)
        yield
        await_version(replicas, self, random)
        self.settled = len(self.history) - 1


def ask(server, model, random):
    """The version that answers, once its answer is checked."""
    since = model.settled
    if model.name == "g":
        with connect(server) as client:
            reply = client.ask(post({"a": 1}, path="/models/g/predict"))
        assert reply.status == 200, reply.body
        version = int(reply.getheader("Rowcall-Version"))
        assert round(reply.json["prediction"]) == version
    else:
        form, inputs = random.choice([form for form in FORMS if form != "graphpipe"]), some_rows(random, 3)
        with client_for(server, form, model.name) as client:
            client.send(inputs)
            outputs = client.receive()
        server.versions.check([(version := int(outputs["version"])) % COUNT], inputs, outputs)
    assert version in model.history[since:], f"{model.name}: {version} answered in the time of others"
    server.count("answers checked")
    return version


def await_version(replicas, model, random):
    deadline = time.monotonic() + PATIENCE
    for server in replicas:
        while ask(server, model, random) != model.history[-1]:
            assert time.monotonic() < deadline, f"a replica does not follow {model.name}"
            time.sleep(0.05)


def call(server, random, _):
    ask(server, random.choice(list(server.fleet.models.values())), random)
    with client_for(server, "binary", "f", str(version := random.integers(COUNT))) as client:
        client.send(inputs := some_rows(random, 1))
        server.versions.check([version], inputs, client.receive())


def decide(server, random, _):
    """Promote on one replica, and roll back on the other."""
    fleet = server.fleet
    for replica, action, version in zip(
        random.permutation(fleet.replicas), ("promote", "rollback"), (COUNT - 1, 1), strict=True
    ):
        with fleet.models["f"].moving_to(version, fleet.replicas, random), connect(replica) as client:
            assert client.ask(post({"action": action}, path="/models/f/rollout")).status == 200
        server.count("decisions followed")


def upload(server, random, over):
    fleet, model = server.fleet, server.fleet.models["b"]
    with model.moving_to(version := model.history[-1] + 1, fleet.replicas, random):
        fleet.bucket.put(f"b/{version}/model.onnx", model_bytes(version % COUNT))
    fleet.bucket.delete(f"b/{version - 3}/model.onnx")
    fleet.bucket.is_down = True
    over.wait(random.random() / 2)
    fleet.bucket.is_down = False
    server.count("uploads and outages")


def move_alias(server, random, _):
    if model := server.fleet.models.get("g"):
        with model.moving_to(version := model.history[-1] % 3 + 1, server.fleet.replicas, random):
            server.fleet.registry.set_registered_model_alias("g", "champion", str(version))
        server.count("aliases followed")


def _registry(folder):
    """Version N multiplies by N."""
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db")
    import mlflow.sklearn
    from sklearn.linear_model import LinearRegression

    rows, client = pd.DataFrame({"a": np.arange(8.0)}), mlflow.MlflowClient()
    client.create_registered_model("g")
    for factor in (1, 2, 3):
        model, path = LinearRegression().fit(rows, rows["a"] * factor), folder / f"g/{factor}"
        options = {"pip_requirements": [], "serialization_format": "cloudpickle"}
        mlflow.sklearn.save_model(
            model, path, signature=mlflow.models.infer_signature(rows, np.ones(1)), **options
        )
        client.create_model_version("g", path.as_uri())
    client.set_registered_model_alias("g", "champion", "1")
    return client


@contextmanager
def started(folder, with_registry):
    """Gives the replicas by name. The first has the actors that change things."""
    for number in range(COUNT):
        (folder / f"f/{number}").mkdir(parents=True)
        (folder / f"f/{number}/model.onnx").write_bytes(model_bytes(number))
    with ExitStack() as stack:
        fleet = SimpleNamespace(bucket=stack.enter_context(Bucket()), replicas=[])
        fleet.bucket.put("b/1/model.onnx", model_bytes(1))
        fleet.models = {name: Model(name, 1) for name in "fbg"[: 2 + with_registry]}
        tables = (
            f'[models.f]\nsource = "f"\ndefault_version = 1\n[models.b]\nsource = "{fleet.bucket.uri("b")}"\n'
        )
        if with_registry:
            fleet.registry = _registry(folder)
            tables += '[models.g]\nsource = "models:/g"\ndefault_version = "champion"'
        (config := folder / "rowcall.toml").write_text(tables)
        options = "--config", config, "--watch", "--allow-load", "--grpc-port", 0, "--poll-interval", 0.1
        versions = Versions(folder / "unused.onnx")
        for number in range(2):
            log = folder.with_name(f"replica {number + 1}") / "server.log"
            log.parent.mkdir()
            server = Server(stack.enter_context(running(log, *options, "--max-loaded", 2)), versions, None)
            server.fleet, server.cast = fleet, {call: (2, 0.05)}
            fleet.replicas.append(server)
        fleet.replicas[0].cast |= dict.fromkeys((decide, upload, move_alias), (1, 0.2))
        yield {f"replica {number + 1}": server for number, server in enumerate(fleet.replicas)}

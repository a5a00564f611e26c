"""Infinity, the peer for served hub models, and the model folders that it and fastembed read."""

import os
import shutil

from huggingface_hub import snapshot_download

from bench import WORK, servers

OFFLINE = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def copy_of(repository, weights):
    """Peers write into a model's folder, so they get their own."""
    source = snapshot_download(repository, allow_patterns=["*.json", "*.txt", weights])
    folder = WORK / "peer-models" / repository.rpartition("/")[2]
    shutil.rmtree(folder, ignore_errors=True)
    for name in [weights, *(name for name in os.listdir(source) if name.endswith((".json", ".txt")))]:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(f"{source}/{name}", folder / os.path.basename(name))
    return folder


def running(folder, engine, batch, client, row):
    """It serves the folder as "model", at the client's port."""
    packages = [
        "infinity-emb[server,optimum,torch]==0.0.78",
        "optimum==1.24.0",
        "transformers<4.49",
        "numpy<2",
        "pyarrow<21",  # later ones need NumPy 2
    ]
    environment = servers._environment("infinity", ["torch==2.13.0"], packages)
    command = [environment / "bin/infinity_emb", "v2", "--model-id", folder, "--served-model-name", "model"]
    command += ["--engine", engine, "--batch-size", batch, "--device", "cpu", "--no-model-warmup"]
    command += [
        "--no-bettertransformer",
        "--host",
        "127.0.0.1",
        "--port",
        client.port,
        "--log-level",
        "warning",
    ]
    variables = OFFLINE | {"INFINITY_ANONYMOUS_USAGE_STATS": "0", "INFINITY_HOME": str(WORK / "infinity")}
    variables |= {"HF_HOME": str(WORK / "infinity"), "PYTHONDONTWRITEBYTECODE": ""}
    return servers._running(command, variables, client, row)

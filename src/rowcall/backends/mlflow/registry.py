"""A model that MLflow's own client finds: `models:/NAME@ALIAS`, `models:/NAME/3` or `runs:/ID/PATH`."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import mlflow

from rowcall.backends.copies import new_copy
from rowcall.backends.mlflow.saved import from_uri
from rowcall.errors import ModelError
from rowcall.models.model import Model


def client() -> mlflow.MlflowClient:
    # MLflow would make an empty store in the current folder, and then miss the model there.
    default = Path("mlflow.db").absolute()
    if mlflow.get_registry_uri() == f"sqlite:///{default}" and not default.exists():
        raise ModelError("set MLFLOW_TRACKING_URI to MLflow's server or database")
    return mlflow.MlflowClient()


def download(uri: str, folder: Path) -> Path:
    """Copies the model's files into `folder`, and gives their place. An alias is looked up once."""
    try:
        client()
        return Path(mlflow.artifacts.download_artifacts(uri, dst_path=os.fspath(folder)))
    except Exception as error:  # each kind of artifact store has errors of its own
        unversioned = re.fullmatch(r"models:/(?!m-)[^/@]+", uri)
        remedy = f". Name a version or an alias, as in {uri}/1 or {uri}@champion" * bool(unversioned)
        raise ModelError(f"cannot read {uri}: {str(error).rstrip('.')}{remedy}") from error


def load(uri: str, open_model: Callable[[object], Model]) -> Model:
    token = from_uri.set(uri)
    try:
        with new_copy(uri) as copy:
            return copy.open(download(uri, copy.folder), open_model)
    finally:
        from_uri.reset(token)

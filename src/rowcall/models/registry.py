"""The backends: how each is recognised, and whether loading it runs code. None is imported until needed."""

import os
import pkgutil
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowcall.errors import InvalidInput
from rowcall.models.booster_files import library_of
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.names import (
    COLUMN,
    HUB_ADDRESS,
    MLMODEL,
    PLAN,
    STORAGE_URI,
    URL,
    is_hub_folder,
    python_name,
)

Recognise = Callable[[Any], object]
Open = Callable[[object], Model]  # loads a model with every option


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    """What such a model is called in messages."""
    recognises: Recognise
    """Gets a `Path` for a file or a folder, a `str` for a URL or a Python name, or the user's object."""
    load: str | Callable[[Any, Any], Model]
    """The function that makes the model, or "module:name" for one in `rowcall.backends`."""
    runs_code: bool
    """Whether loading runs its author's code, as a pickle does. Only the local user may name such a model:
    it is not picked up from a served folder, and no request can load it."""
    options: Collection[str] = ()
    """The options that it applies. `load` applies `outputs`, `independence` and `example` for a backend that
    does not list them, and refuses those that are only for other models."""
    delegates: bool = False
    """It only finds the model. In place of the config, `load` gets an `Open` to call with what it found."""

    def open(self, source: object, config: ModelConfig | Open) -> Model:
        load = (
            pkgutil.resolve_name(f"rowcall.backends.{self.load}") if isinstance(self.load, str) else self.load
        )
        return load(source, config)


def suffix(*suffixes: str) -> Recognise:
    return lambda path: isinstance(path, Path) and path.suffix.lower() in suffixes and not path.is_dir()


def instance(module: str, name: str) -> Recognise:
    """Whoever made such an object has imported its library, so it is not imported here."""
    return lambda model: module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def is_booster(model: object) -> bool:
    """XGBoost's and LightGBM's scikit-learn wrappers are not: they know more than their boosters do."""
    classes = ("xgboost", "Booster"), ("lightgbm", "Booster"), ("catboost", "CatBoost")
    return any(instance(*each)(model) for each in classes)


def _is_own_model(model: object) -> bool:
    return isinstance(model, Model) or (isinstance(model, type) and issubclass(model, Model))


def _needs_data(name: str, config: ModelConfig) -> Model:
    """`jobs/stored_predictions.py` makes the model, once it has seen the columns."""
    raise InvalidInput(f"{name} names stored predictions, which only evaluate and compare can read")


ONNX = Backend(
    name="an ONNX file",
    recognises=suffix(".onnx", ".ort"),
    load="onnx.model:load",
    runs_code=False,
    options=("device", "outputs", "independence"),
)

# The first row that recognises a model loads it.
BACKENDS = [
    Backend(
        name="a model on the hub",
        recognises=lambda address: isinstance(address, str) and HUB_ADDRESS.match(address),
        load="huggingface.download:load",
        runs_code=False,
        options=("device", "pooling", "normalize"),
    ),
    Backend(
        name="a model under a URI",
        recognises=lambda address: isinstance(address, str) and STORAGE_URI.match(address),
        load="stored:load",
        runs_code=True,  # what lies there is not known before it is read
        delegates=True,
    ),
    Backend(
        name="stored predictions",
        recognises=lambda name: isinstance(name, str) and name.startswith(COLUMN),
        load=_needs_data,
        runs_code=False,
    ),
    Backend(
        name="a remote model",
        recognises=lambda address: isinstance(address, str) and URL.match(address),
        load="remote.model:load",
        runs_code=False,
        options=("api_key", "timeout", "signature"),
    ),
    Backend(
        name="Python code",
        recognises=lambda name: isinstance(name, str) and python_name(name),
        load="python:load_name",
        runs_code=True,
        delegates=True,
    ),
    Backend(
        name="a split model",
        recognises=lambda path: isinstance(path, Path) and (path / PLAN).is_file(),
        load="pipeline.model:PipelineModel",
        runs_code=False,
        options=("device", "outputs", "independence", "place", "api_key", "timeout"),
    ),
    Backend(
        name="an MLflow folder",
        recognises=lambda path: isinstance(path, Path) and (path / MLMODEL).is_file(),
        load="mlflow:load",
        runs_code=True,
        options=("example",),
    ),
    Backend(
        name="a Hugging Face folder",
        recognises=lambda path: isinstance(path, Path) and is_hub_folder(path),
        load="huggingface.folder:load",
        runs_code=False,
        options=("device", "pooling", "normalize"),
    ),
    ONNX,
    Backend(
        name="an exported program",
        recognises=lambda model: suffix(".pt2")(model) or instance("torch.export", "ExportedProgram")(model),
        load="torch.program:load",
        runs_code=True,  # a .pt2 file holds pickles
        options=("device",),
    ),
    Backend(
        name="a skops file",
        recognises=suffix(".skops"),
        load="sklearn.model:load",
        runs_code=False,
        options=("signature", "example"),
    ),
    Backend(
        name="a booster",
        recognises=lambda model: is_booster(model) or library_of(model),
        load="boosters.model:load",
        runs_code=False,
        options=("outputs", "example"),
    ),
    Backend(name="a rowcall.Model", recognises=_is_own_model, load="python:load_model", runs_code=True),
    Backend(
        name="a scikit-learn estimator",
        recognises=lambda model: (
            suffix(".joblib", ".pkl")(model) or instance("sklearn.base", "BaseEstimator")(model)
        ),
        load="sklearn.model:load",
        runs_code=True,
        options=("signature", "example"),
    ),
    Backend(
        name="a PyTorch module",
        recognises=instance("torch.nn", "Module"),
        load="torch.module:load",
        runs_code=True,
        options=("device", "signature", "example"),
    ),
    Backend(
        name="a function",
        recognises=callable,
        load="function:load",
        runs_code=True,
        options=("signature", "example"),
    ),
]


def register(backend: Backend) -> None:
    """Add a backend from outside the package. It is asked before the others."""
    BACKENDS.insert(0, backend)


def as_source(model: object) -> object:
    """What `recognises` and `load` get: text that names a file or a folder becomes a `Path`."""
    if isinstance(model, str) and (URL.match(model) or python_name(model)):
        return model
    return Path(model).expanduser() if isinstance(model, str | os.PathLike) else model


def backend_for(source: object) -> Backend | None:
    return next((backend for backend in BACKENDS if backend.recognises(source)), None)


def runs_code(model: object) -> bool:
    backend = backend_for(as_source(model))
    return backend is not None and backend.runs_code

"""The backends that come with rowcall, and which one loads a model. None is imported until needed."""

import os
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rowcall.errors import InvalidInput
from rowcall.models.booster_files import library_of
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.names import (
    COLUMN,
    HUB_ADDRESS,
    MLFLOW_URI,
    MLMODEL,
    PLAN,
    STORAGE_URI,
    URL,
    is_hub_folder,
    python_name,
)
from rowcall.models.registry import REGISTERED, Backend, instance, is_booster, suffix


def _lazy(name: str) -> Callable[[Any, Any], Model]:
    """The function "module:name" of this package."""
    return lambda source, config: pkgutil.resolve_name(f"{__package__}.{name}")(source, config)


def _is_own_model(model: object) -> bool:
    return isinstance(model, Model) or (isinstance(model, type) and issubclass(model, Model))


def _needs_data(name: str, config: ModelConfig) -> Model:
    """`jobs/stored_predictions.py` makes the model, once it has seen the columns."""
    raise InvalidInput(f"{name} names stored predictions, which only evaluate and compare can read")


ONNX = Backend(
    name="an ONNX file",
    recognises=suffix(".onnx", ".ort"),
    load=_lazy("onnx.model:load"),
    runs_code=False,
    options=("device", "outputs", "independence", "check_spelling"),
)

# The first row that recognises a model loads it.
BACKENDS = [
    Backend(
        name="a model on the hub",
        recognises=lambda address: isinstance(address, str) and HUB_ADDRESS.match(address),
        load=_lazy("huggingface.download:load"),
        runs_code=False,
        options=("device", "pooling", "normalize", "truncate"),
    ),
    Backend(
        name="a model under a URI",
        recognises=lambda address: isinstance(address, str) and STORAGE_URI.match(address),
        load=_lazy("stored:load"),
        runs_code=True,  # what lies there is not known before it is read
        delegates=True,
    ),
    Backend(
        name="a model that MLflow keeps",
        recognises=lambda address: isinstance(address, str) and MLFLOW_URI.match(address),
        load=_lazy("mlflow.registry:load"),
        runs_code=True,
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
        load=_lazy("remote.model:load"),
        runs_code=False,
        options=("api_key", "timeout", "signature"),
    ),
    Backend(
        name="Python code",
        recognises=lambda name: isinstance(name, str) and python_name(name),
        load=_lazy("python:load_name"),
        runs_code=True,
        delegates=True,
    ),
    Backend(
        name="a split model",
        recognises=lambda path: isinstance(path, Path) and (path / PLAN).is_file(),
        load=_lazy("pipeline.model:PipelineModel"),
        runs_code=False,
        options=("device", "outputs", "independence", "place", "api_key", "timeout", "check_spelling"),
    ),
    Backend(
        name="an MLflow model",
        recognises=lambda model: (
            (isinstance(model, Path) and (model / MLMODEL).is_file())
            or instance("mlflow.pyfunc", "PyFuncModel")(model)
        ),
        load=_lazy("mlflow.model:load"),
        runs_code=True,
        options=("example", "check_spelling"),
    ),
    Backend(
        name="a Hugging Face folder",
        recognises=lambda path: isinstance(path, Path) and is_hub_folder(path),
        load=_lazy("huggingface.folder:load"),
        runs_code=False,
        options=("device", "pooling", "normalize", "truncate"),
    ),
    ONNX,
    Backend(
        name="an exported program",
        recognises=lambda model: suffix(".pt2")(model) or instance("torch.export", "ExportedProgram")(model),
        load=_lazy("torch.program:load"),
        runs_code=True,  # a .pt2 file holds pickles
        options=("device",),
    ),
    Backend(
        name="a skops file",
        recognises=suffix(".skops"),
        load=_lazy("sklearn.model:load"),
        runs_code=False,
        options=("signature", "example", "check_spelling"),
    ),
    Backend(
        name="a booster",
        recognises=lambda model: is_booster(model) or library_of(model),
        load=_lazy("boosters.model:load"),
        runs_code=False,
        options=("outputs", "example", "check_spelling"),
    ),
    Backend(
        name="a rowcall.Model", recognises=_is_own_model, load=_lazy("python:load_model"), runs_code=True
    ),
    Backend(
        name="a scikit-learn estimator",
        recognises=lambda model: (
            suffix(".joblib", ".pkl")(model) or instance("sklearn.base", "BaseEstimator")(model)
        ),
        load=_lazy("sklearn.model:load"),
        runs_code=True,
        options=("signature", "example", "check_spelling"),
    ),
    Backend(
        name="a PyTorch module",
        recognises=instance("torch.nn", "Module"),
        load=_lazy("torch.module:load"),
        runs_code=True,
        options=("device", "signature", "example"),
    ),
    Backend(
        name="a function",
        recognises=callable,
        load=_lazy("function:load"),
        runs_code=True,
        options=("signature", "example"),
    ),
]


def as_source(model: object) -> object:
    """What `recognises` and `load` get: text that names a file or a folder becomes a `Path`."""
    if isinstance(model, str) and (URL.match(model) or python_name(model)):
        return model
    return Path(model).expanduser() if isinstance(model, str | os.PathLike) else model


def all_backends() -> list[Backend]:
    return [*REGISTERED, *BACKENDS]


def backend_for(source: object) -> Backend | None:
    return next((backend for backend in all_backends() if backend.recognises(source)), None)


def runs_code(model: object) -> bool:
    backend = backend_for(as_source(model))
    return backend is not None and backend.runs_code

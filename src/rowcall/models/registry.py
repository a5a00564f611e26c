"""What a backend is: how its models are recognised, and whether loading one runs code."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowcall.models.model import Model

Recognise = Callable[[Any], object]


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    """What such a model is called in messages."""
    recognises: Recognise
    """Gets a `Path` for a file or a folder, a `str` for a URL or a Python name, or the user's object."""
    load: Callable[[Any, Any], Model]
    """Makes the model from its source and a `ModelConfig`."""
    runs_code: bool
    """Whether loading runs its author's code, as a pickle does. Only the local user may name such a model:
    it is not picked up from a served folder, and no request can load it."""
    options: Collection[str] = ()
    """The options that it applies. `load` applies `outputs`, `independence` and `example` for a backend that
    does not list them, and refuses those that are only for other models."""
    delegates: bool = False
    """It only finds the model. In place of the config, `load` gets a function that loads what it found."""


def suffix(*suffixes: str) -> Recognise:
    return lambda path: isinstance(path, Path) and path.suffix.lower() in suffixes and not path.is_dir()


def instance(module: str, name: str) -> Recognise:
    """Whoever made such an object has imported its library, so it is not imported here."""
    return lambda model: module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def is_booster(model: object) -> bool:
    """XGBoost's and LightGBM's scikit-learn wrappers are not: they know more than their boosters do."""
    classes = ("xgboost", "Booster"), ("lightgbm", "Booster"), ("catboost", "CatBoost")
    return any(instance(*each)(model) for each in classes)


REGISTERED: list[Backend] = []


def register(backend: Backend) -> None:
    """Add a backend from outside the package. It is asked before the others."""
    REGISTERED.insert(0, backend)

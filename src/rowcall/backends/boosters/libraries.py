"""The libraries, and which of them an object is from."""

from typing import Any

from rowcall.backends.boosters.booster import Booster, Categories, cause_of
from rowcall.backends.boosters.catboost import CatBoost
from rowcall.backends.boosters.lightgbm import LightGBM
from rowcall.backends.boosters.xgboost import XGBoost
from rowcall.errors import ModelError
from rowcall.models.registry import instance

LIBRARIES: dict[str, type[Booster]] = {kind.library: kind for kind in (XGBoost, LightGBM, CatBoost)}
_CLASSES = [
    ("xgboost", "Booster"),
    ("xgboost", "XGBModel"),
    ("lightgbm", "Booster"),
    ("lightgbm", "LGBMModel"),
    ("catboost", "CatBoost"),
]


def kind_of(model: object) -> type[Booster] | None:
    """For a booster object, or a scikit-learn wrapper of one."""
    return next((LIBRARIES[module] for module, name in _CLASSES if instance(module, name)(model)), None)


def booster_of(model: Any, categories: Categories | None = None, name: str | None = None) -> Booster:
    """What a wrapper adds is not in it: its class names, and XGBoost's `missing`."""
    kind, name = kind_of(model), name or type(model).__name__
    assert kind is not None
    try:
        data = kind.bytes_of(model)
    except Exception as error:
        raise ModelError(f"cannot use {name} as a fitted model: {cause_of(error)}") from error
    return kind(data, name, categories)

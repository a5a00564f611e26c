"""An MLflow folder or a `PyFuncModel`: as its library's own model if it can be, or else through pyfunc."""

from pathlib import Path
from typing import Any

from rowcall.backends.boosters.libraries import booster_of, kind_of
from rowcall.backends.mlflow import native, pyfunc
from rowcall.backends.mlflow.saved import Saved, SavedFolder
from rowcall.errors import RowcallError
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model


def load(source: Any, config: ModelConfig) -> Model:
    saved = SavedFolder(source) if isinstance(source, Path) else Saved(source)
    if saved.flavor["loader_module"] not in native.LOADERS:
        return pyfunc.load(saved, config)
    raw = saved.model.get_raw_model()
    try:
        return native.load(saved, raw, config)
    except RowcallError as error:
        if _has_categories(raw):  # pyfunc would hand it plain values, which it may take for codes
            raise
        return pyfunc.load(saved, config, not_native_because=str(error))


def _has_categories(raw: Any) -> bool:
    if not kind_of(raw):
        return False
    booster = booster_of(raw)
    return bool(booster.maybe_codes) or any(f.kind in ("category", "unknown") for f in booster.features)

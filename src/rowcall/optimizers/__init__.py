"""Faster forms of a model, checked against it. None is imported until a model needs it."""

import logging

from rowcall import host
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model
from rowcall.models.registry import instance

log = logging.getLogger("rowcall")

_TABULAR = (
    instance("rowcall.backends.sklearn.model", "SklearnModel"),
    instance("rowcall.backends.boosters.model", "BoosterModel"),
)


def is_tabular(model: Model) -> bool:
    return any(recognises(model) for recognises in _TABULAR)


def optimized(model: Model, config: ModelConfig) -> Model:
    """What `config.optimize` makes of a model that a backend has just loaded."""
    if not is_tabular(model):
        return model
    with host.collector_paused():  # it would scan the libraries' objects several times as Numba is imported
        try:
            from rowcall.optimizers.tabular import faster_model
        except ImportError as error:
            log.warning("%r runs in its own library, since its kernel needs Numba: %s", model, error)
            return model
        faster = faster_model(model)
    if isinstance(faster, str):
        log.debug("%r runs in its own library: %s", model, faster)
        return model
    return faster

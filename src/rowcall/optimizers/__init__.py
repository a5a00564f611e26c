"""Faster forms of a model, checked against it. None is imported until a model needs it."""

import logging

from rowcall import host
from rowcall.backends.kinds import TabularModel
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model

log = logging.getLogger("rowcall")


def optimized(model: Model, config: ModelConfig) -> Model:
    """What `config.optimize` makes of a model that a backend has just loaded."""
    if not isinstance(model, TabularModel):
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

"""Faster forms of a model, checked against it. None is imported until a model needs it."""

import logging
from dataclasses import replace

from rowcall import host
from rowcall.backends.kinds import TabularModel, TabularWrapper
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model

log = logging.getLogger("rowcall")


def optimized(model: Model, config: ModelConfig) -> Model:
    """What `config.optimize` makes of a model that a backend has just loaded."""
    if isinstance(model, TabularWrapper):
        return model.around(lambda inner: optimized(inner, config))
    if not isinstance(model, TabularModel):
        return model
    faster = "optimize is off" if config.optimize == "off" else on_kernel(model)
    if not isinstance(faster, str):
        return faster
    model.traits = replace(model.traits, form=f"its library, since {faster}")
    return model


def on_kernel(model: Model) -> Model | str:
    """A tabular model on its kernel, or the reason why it stays in its library."""
    with host.collector_paused():  # it would scan the libraries' objects several times as Numba is imported
        try:
            from rowcall.optimizers.tabular import faster_model
        except ImportError as error:
            log.warning("%r runs in its own library, since its kernel needs Numba: %s", model, error)
            return "its kernel needs Numba"
        return faster_model(model)

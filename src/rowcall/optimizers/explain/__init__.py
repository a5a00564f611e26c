"""The method `explain` of a tabular model. It is made when it is first asked for, which may take seconds."""

import warnings

from rowcall.backends.kinds import TabularModel
from rowcall.errors import InvalidInput, needs_extra
from rowcall.models.model import Model, title_of
from rowcall.models.wrapper import layers_of


def explaining(model: Model) -> Model:
    """A model that adds `base_value` and `contributions` to the outputs of `model`, or `InvalidInput`."""
    refusal = f"{title_of(model)} cannot be explained exactly"
    if not isinstance(layers_of(model)[-1], TabularModel):
        raise InvalidInput(f"{refusal}: it is not a tree model or a linear model that rowcall can read here")
    with needs_extra("sklearn", "An explanation"):
        from rowcall.optimizers.explain.model import Explaining
        from rowcall.optimizers.tabular.signals import Unsupported

    try:
        with warnings.catch_warnings(action="ignore"):  # they would be about rows that nobody sent
            return Explaining(model)
    except Unsupported as reason:
        raise InvalidInput(f"{refusal}: {reason}") from None

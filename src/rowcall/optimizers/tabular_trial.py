"""The faster form of a tabular model, measured as a network's candidates are, for the report."""

from collections.abc import Sequence

from rowcall.checks.made_up_rows import usual_rows
from rowcall.models.model import Model
from rowcall.models.optimization_record import Trial
from rowcall.optimizers import on_kernel
from rowcall.optimizers.bounds import Agreement
from rowcall.optimizers.network import network_of, with_network
from rowcall.optimizers.trial import compare, sample_of, timed
from rowcall.tensors import Tensors

_NAME, _LEVEL = "tabular", "auto"


def tabular_trial(model: Model, groups: Sequence[Tensors]) -> tuple[Trial, Model | None]:
    """It is kept however fast it is here, since `auto` runs it in any case."""
    made = on_kernel(network_of(model))
    if isinstance(made, str):
        return Trial(candidate=_NAME, level=_LEVEL, status="unavailable", reason=made), None
    faster, agreement = with_network(model, lambda _: made), Agreement(model, None)
    groups = groups or usual_rows(model)
    rows, problem = compare(model, faster, groups, agreement), agreement.problem()
    trial = Trial(
        candidate=_NAME,
        level=_LEVEL,
        status="rejected" if problem else "kept",
        reason=problem or "",
        rows=rows,
        differences=agreement.differences(),
    )
    return timed(trial, model, faster, sample_of(model, groups)) if rows else trial, faster

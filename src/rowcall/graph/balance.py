"""Which steps go into which stage."""

import difflib
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from rowcall.errors import InvalidInput, Option
from rowcall.graph.flow import Flow, ancestry
from rowcall.graph.markers import is_marker, values_of
from rowcall.tensors import listed

_NODE = 64  # bytes that one takes, so that a long graph is not balanced on a few shared scalars
_BY_COUNT = 0.02  # the share of the load that is spread evenly, which settles where weightless steps go


def balanced(
    flow: Flow, stages: int, penalties: NDArray[np.float64], seconds: Mapping[str, float] | None
) -> list[list[ir.Node]]:
    """The runs of steps with the least sum of squared loads and penalties, none on two devices."""
    steps = flow.steps
    if stages > max(1, len(steps)):
        raise InvalidInput(
            Option("stages"), f": expected at most {max(1, len(steps))}, one for each node, got {stages}"
        )
    if stages == 1:
        return [steps]
    loads = [_load(flow, step, seconds) for step in steps]
    total = sum({key: amount for load in loads for key, amount in load.items()}.values())
    scale = stages * (1 - _BY_COUNT) / total if total else 0.0
    each = stages * (_BY_COUNT if total else 1) / max(1, sum(not is_marker(step) for step in steps))

    # best[s, p]: the cost of the first p steps as s stages; start[s, p]: where the last of those begins.
    best = np.full((stages + 1, len(steps) + 1), np.inf)
    start = np.zeros(best.shape, int)
    best[0, 0] = 0
    load = np.zeros(len(steps))  # of a stage from each step up to the present one
    last_use: dict[object, int] = {}
    earliest, tied = 0, None
    for here, step in enumerate(steps):
        stop = here + 1
        load[:stop] += 0 if is_marker(step) else each
        for key, amount in loads[here].items():  # a shared weight counts once in every stage that uses it
            load[last_use.get(key, -1) + 1 : stop] += amount * scale
            last_use[key] = here
        if step in flow.devices:
            if tied is not None and flow.devices[tied] != flow.devices[step]:
                earliest = flow.position[tied] + 1
            tied = step
        costs = best[:-1, earliest:stop] + load[earliest:stop] ** 2
        start[1:, stop] = earliest + costs.argmin(axis=1)
        best[1:, stop] = costs.min(axis=1) + penalties[stop]

    groups, stop = [], len(steps)
    for stage in range(stages, 0, -1):
        groups.append(steps[start[stage, stop] : stop])
        stop = start[stage, stop]
    return groups[::-1]


def at_tensors(flow: Flow, names: Sequence[str]) -> list[list[ir.Node]]:
    """Each tensor ends a stage, which holds what is needed to make it and is in no earlier one."""
    known = {value.name: value for value in values_of(flow.model.graph) if value.name}
    if unknown := [name for name in names if name not in known]:
        near = [match for name in unknown for match in difflib.get_close_matches(name, list(known))]
        hint = f"; the nearest names are {listed(near)}" if near else ""
        raise InvalidInput(f"cannot cut at {listed(unknown)}: the graph has no such tensor{hint}")
    makers = {}
    for name in names:
        maker = known[name].producer()
        if maker is None or maker not in flow.position or is_marker(maker):
            raise InvalidInput(f"cannot cut at {name!r}: it is an input, a constant or of use to no output")
        makers[maker] = name
    stage_of: dict[ir.Node, int] = {}
    ends = sorted(makers, key=flow.position.__getitem__)
    for stage, end in enumerate(ends):
        own = ancestry([end], lambda node: [s for s in flow.sources(node) if s not in stage_of])
        stage_of.update(dict.fromkeys(own, stage))
    for export in flow.exports:  # an output leaves from the stage that makes it
        stage_of[export] = min((stage_of.get(s, len(ends)) for s in flow.sources(export)), default=len(ends))
    groups: list[list[ir.Node]] = [[] for _ in range(len(ends) + 1)]
    for step in flow.steps:
        groups[stage_of.get(step, -1)].append(step)
    if not groups[-1]:
        raise InvalidInput(f"cannot cut at {makers[ends[-1]]!r}: nothing is left to compute after it")
    return groups


def _load(flow: Flow, step: ir.Node, seconds: Mapping[str, float] | None) -> Mapping[object, float]:
    if seconds is None:
        return flow.weights(step) | {(step, "itself"): 0 if is_marker(step) else _NODE}
    return {step: sum(seconds.get(value.name or "", 0.0) for value in step.outputs)}

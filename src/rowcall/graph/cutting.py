"""One graph into stages that run one after another."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from numbers import Integral
from typing import TypeVar

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from rowcall.device import Device
from rowcall.errors import InvalidInput, Option
from rowcall.graph import balance, seams
from rowcall.graph.flow import Flow, ancestry, reads_of
from rowcall.graph.markers import (
    edge_names,
    graph_of,
    is_marker,
    mark_edges,
    name_of,
    set_device,
    value_of,
)
from rowcall.graph.shapes import Shapes, infer
from rowcall.tensors import listed

G = TypeVar("G", ir.Graph, ir.Model)

_IR_VERSION = 10  # for a bare graph, whose stages are bare too
_WEIGHTS_APART = 4  # the first IR version in which a weight need not be an input


def cut(
    graph: G,
    stages: int | None = None,
    *,
    at: Iterable[str] | str | None = None,
    seconds: Mapping[str, float] | None = None,
) -> list[G]:
    """Marked stages, in the order in which they run. The graph is unchanged, and shares their weights.

    Give the number of `stages`, or the tensors to cut `at`, each of which ends a stage. With neither, the
    graph is cut between the devices that its edges are placed on. Stages are balanced by their weights'
    bytes, or by the `seconds` that it takes to make each named tensor.
    """
    names = [at] if isinstance(at, str) else list(at or ())
    if names and stages is not None:
        raise InvalidInput("expected a number of stages or the tensors to cut at, got both")
    if stages is not None and (not isinstance(stages, Integral) or stages < 1):
        raise InvalidInput(Option("stages"), f": expected a whole number from 1 up, got {stages!r}")
    flow = Flow(_marked_copy(graph))
    if not flow.exports:
        raise InvalidInput("expected a graph with an output, got none")
    if not (names or stages or flow.devices):
        raise InvalidInput("expected a number of stages, the tensors to cut at, or a graph with placed edges")
    shapes = infer(flow)
    if names:
        groups = balance.at_tensors(flow, names)
    else:
        least = len(list(groupby(flow.devices[step] for step in flow.steps if step in flow.devices))) or 1
        if stages and stages < least:
            raise InvalidInput(
                Option("stages"), f": expected at least {least}, for the edges' devices, got {stages}"
            )
        groups = balance.balanced(flow, stages or least, seams.penalties(flow, shapes), seconds)
    graphs = _stages(flow, groups, shapes)
    if isinstance(graph, ir.Graph):
        return graphs
    return [_model_like(graph, stage) for stage in graphs]


def _marked_copy(source: ir.Graph | ir.Model) -> ir.Model:
    graph = graph_of(source)
    edge_names(graph)
    known = {*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)}
    used = (*graph.outputs, *(value for node in graph for value in node.inputs if value is not None))
    if loose := dict.fromkeys(value.name for value in used if value not in known):
        raise InvalidInput(
            f"nothing in the graph makes {listed(loose)}: it is no input, dense weight or result"
        )
    nodes = ancestry(graph, lambda node: [s for value in reads_of(node) if (s := value.producer())])
    copy = _copy(graph, graph.inputs, graph.outputs, nodes, graph.initializers.values())
    mark_edges(copy)
    if isinstance(source, ir.Graph):
        return ir.Model(copy, ir_version=_IR_VERSION)
    return ir.Model(copy, ir_version=source.ir_version, functions=list(source.functions.values()))


def _stages(flow: Flow, groups: list[list[ir.Node]], shapes: Shapes) -> list[ir.Graph]:
    stage_of = {step: stage for stage, group in enumerate(groups) for step in group}
    # An output leaves from the stage that makes it, and from the last if none does.
    exports: list[list[ir.Node]] = [[] for _ in groups]
    for export in flow.exports:
        home = next((stage_of[n] for n in (export, *flow.sources(export)) if n in stage_of), len(groups) - 1)
        exports[home].append(export)
    last_read = {v: stage for stage, group in enumerate(groups) for n in group for v in flow.reads[n]}
    fed = {node.outputs[0]: name_of(node) for node in flow.declares if node.outputs}
    edges = fed | {value_of(node): name_of(node) for node in flow.exports}
    given = {value_of(node) for node in flow.exports}
    devices = _devices(flow, groups)

    graphs = []
    for stage, group in enumerate(groups):
        users = [*group, *exports[stage]]
        nodes = [*flow.constants_for(users), *(step for step in group if not is_marker(step))]
        read = dict.fromkeys(value for node in (*nodes, *users) for value in flow.reads[node])
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        declared = [value for step in group for value in step.outputs if value in fed]
        # An input that nothing reads is still the model's, so the first stage takes it.
        idle = [v for v in fed if not (stage or v in last_read or v in given or v.producer() in stage_of)]
        inputs = [v for v in fed if v in read or v in declared or v in idle]
        inputs += [v for v in read if not (v in made or v in fed or v.is_initializer())]
        leaving = [value_of(export) for export in exports[stage]]
        onward = [v for step in group for v in step.outputs if last_read.get(v, 0) > stage]
        outputs = list(dict.fromkeys([*leaving, *onward]))
        graph = _copy(flow.model.graph, inputs, outputs, nodes, [v for v in read if v.is_initializer()])
        for value, copy in zip((*inputs, *outputs), (*graph.inputs, *graph.outputs), strict=True):
            copy.type = copy.type or (shapes[value].type if value in shapes else None)
            if value in shapes and (value not in leaving or value in inputs or value.shape is None):
                copy.shape = shapes[value].shape
        graph.name = f"stage{stage}"
        mark_edges(graph)
        for value, marker in zip((*inputs, *outputs), filter(is_marker, graph), strict=True):
            # An inner tensor goes by its unique name, also if the graph wrote that name twice.
            marker.attributes["name"] = ir.AttrString("name", edges.get(value) or value.name or "")
            if value not in edges:
                value_of(marker).metadata_props.clear()
            if (device := devices[stage]) is not None:
                set_device(marker, device)
        graphs.append(graph)
    return graphs


def _devices(flow: Flow, groups: list[list[ir.Node]]) -> list[Device | None]:
    """A stage that holds no placed edge stays on the device of the one before it."""
    in_order = [flow.devices[step] for group in groups for step in group if step in flow.devices]
    devices, device = [], next(iter([*in_order, *flow.devices.values()]), None)
    for group in groups:
        own = {flow.devices[step]: name_of(step) for step in group if step in flow.devices}
        if len(own) > 1:
            raise InvalidInput(
                f"the edges {listed(own.values())} lie on different devices, with no cut between"
            )
        devices.append(device := next(iter(own), device))
    return devices


def _copy(
    graph: ir.Graph,
    inputs: Iterable[ir.Value],
    outputs: Iterable[ir.Value],
    nodes: Iterable[ir.Node],
    weights: Iterable[ir.Value],
) -> ir.Graph:
    return ir.GraphView(
        list(inputs),
        list(outputs),
        nodes=nodes,
        initializers=list(weights),
        opset_imports=graph.opset_imports,
        name=graph.name,
    ).clone()


def _model_like(model: ir.Model, graph: ir.Graph) -> ir.Model:
    stage = ir.Model(
        graph,
        ir_version=max(model.ir_version, _WEIGHTS_APART),
        producer_name="rowcall",
        functions=[function.clone() for function in model.functions.values()],
    )
    RemoveUnusedFunctionsPass()(stage)  # type: ignore[no-untyped-call]
    return stage

"""A graph's inputs and outputs as nodes, which can carry a device.

ONNX Runtime refuses a marked graph, and a dead-code pass would delete all of it: unmark before either.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from itertools import count
from numbers import Integral

import onnx_ir as ir

from rowcall.device import Device
from rowcall.errors import InvalidInput
from rowcall.tensors import listed

DOMAIN = "rowcall"
DECLARE, EXPORT = "Declare", "Export"
_DEVICE = "device_"  # starts the name of an attribute for each field of a `Device`
_FORMER_NAME = "rowcall.name"  # in the metadata of a value that marking renamed


def mark_edges(graph: ir.Graph | ir.Model) -> None:
    """Turn each input into a `Declare` node and each output into an `Export` node, in place."""
    graph = graph_of(graph)
    if unnamed := [value for value in (*graph.inputs, *graph.outputs) if not value.name]:
        raise InvalidInput(f"expected every input and output to have a name, got {len(unnamed)} without")
    inputs, outputs = list(graph.inputs), list(graph.outputs)
    graph.inputs.clear()
    graph.outputs.clear()
    declares = []
    for index, value in enumerate(inputs, len(markers(graph, DECLARE))):
        # An input that a weight backs has its value already, so its marker reads it instead of making it.
        makes = not value.is_initializer() and value.producer() is None
        reads, made = ([], [value]) if makes else ([value], [])
        declares.append(ir.Node(DOMAIN, DECLARE, reads, _attributes(value, index), outputs=made))
    if len(graph):
        graph.insert_before(graph[0], declares)
    else:
        graph.extend(declares)
    for index, value in enumerate(outputs, len(markers(graph, EXPORT))):
        graph.append(ir.Node(DOMAIN, EXPORT, [value], _attributes(value, index), outputs=[]))
    graph.opset_imports[DOMAIN] = 1
    _make_names_unique(graph)


def unmark_edges(graph: ir.Graph | ir.Model) -> None:
    """Give the graph its inputs and outputs back, in their order and with their names. Devices are lost."""
    graph = graph_of(graph)
    for node in markers(graph, DECLARE):
        value = value_of(node)
        if node.outputs:  # a value cannot lose its producer
            made, value = value, ir.Value(name=value.name, type=value.type, shape=value.shape)
            value.doc_string = made.doc_string
            value.metadata_props.update(made.metadata_props)
            made.replace_all_uses_with(value, replace_graph_outputs=True)
        value.name = name_of(node)
        graph.inputs.append(value)
        graph.remove(node, safe=True)
    for node in markers(graph, EXPORT):
        value = value_of(node)
        value.name = name_of(node)
        graph.outputs.append(value)
        graph.remove(node, safe=True)
    for value in values_of(graph):
        value.name = value.metadata_props.pop(_FORMER_NAME, value.name)
    graph.opset_imports.pop(DOMAIN, None)


def place(graph: ir.Graph | ir.Model, devices: Mapping[str, Device | str | int]) -> None:
    """Put a device on each named edge, marking the graph if need be. After an error it is unchanged."""
    graph = graph_of(graph)
    if not isinstance(devices, Mapping):
        raise InvalidInput(f"expected a dict from edges to devices, got {devices!r}")
    edges = edge_names(graph)
    if unknown := [name for name in devices if name not in edges]:
        raise InvalidInput(f"cannot place {listed(unknown)}: the graph's edges are {listed(edges)}")
    parsed = {name: _storable(Device.parse(device)) for name, device in devices.items()}
    mark_edges(graph)
    for node in filter(is_marker, graph):
        if name_of(node) in parsed:
            set_device(node, parsed[name_of(node)])


def placement(graph: ir.Graph | ir.Model) -> dict[str, Device]:
    """The device of each edge that has one."""
    nodes = filter(is_marker, graph_of(graph))
    return {name_of(node): device for node in nodes if (device := device_of(node)) is not None}


def graph_of(graph: ir.Graph | ir.Model) -> ir.Graph:
    if not isinstance(graph, ir.Graph | ir.Model):
        kind = type(graph).__name__
        raise InvalidInput(f"expected an onnx_ir Graph or Model, as onnx_ir.load gives, got a {kind}")
    return graph.graph if isinstance(graph, ir.Model) else graph


def edge_names(graph: ir.Graph) -> list[str]:
    """The names of the inputs and outputs, marked or not, each of which must mean one thing on its side."""
    edges: list[str] = []
    for side, kind, values in (("inputs", DECLARE, graph.inputs), ("outputs", EXPORT, graph.outputs)):
        names = [*map(name_of, markers(graph, kind)), *(value.name for value in values if value.name)]
        if repeated := [name for name, times in Counter(names).items() if times > 1]:
            raise InvalidInput(f"ambiguous: the graph's {side} list {listed(repeated)} more than once")
        edges += names
    return list(dict.fromkeys(edges))


def is_marker(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in (DECLARE, EXPORT)


def markers(graph: ir.Graph, kind: str) -> list[ir.Node]:
    """In the order of their edges, which sorting the nodes does not change."""
    nodes = (node for node in graph if node.domain == DOMAIN and node.op_type == kind)
    return sorted(nodes, key=lambda node: node.attributes["index"].as_int())


def name_of(marker: ir.Node) -> str:
    return marker.attributes["name"].as_string()


def value_of(marker: ir.Node) -> ir.Value:
    value = (*marker.outputs, *marker.inputs)[0]
    assert value is not None
    return value


def device_of(marker: ir.Node) -> Device | None:
    fields = {key.removeprefix(_DEVICE): a.value for key, a in marker.attributes.items() if _DEVICE in key}
    return Device(**fields) if fields else None


def set_device(marker: ir.Node, device: Device) -> None:
    for field, value in asdict(device).items():
        marker.attributes.pop(key := _DEVICE + field, None)
        if value is not None:
            marker.attributes[key] = ir.convenience.convert_attribute(key, value)


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """Each value of the graph's own scope, in the order in which they come to be."""
    made = (value for node in graph for value in node.outputs)
    return list(dict.fromkeys([*graph.initializers.values(), *graph.inputs, *made]))


def _storable(device: Device) -> Device:
    """With fields that a node's attributes can hold, which are text and 64-bit numbers."""
    fields = asdict(device)
    for key, value in fields.items():
        if isinstance(value, Integral) and abs(int(value)) < 1 << 63:
            fields[key] = int(value)
        elif not isinstance(value, str | None):
            raise InvalidInput(f"expected a device whose {key} is text or a 64-bit integer, got {value!r}")
    return Device(**fields)


def _attributes(value: ir.Value, index: int) -> list[ir.Attr]:
    return [
        ir.AttrString("name", value.metadata_props.get(_FORMER_NAME, value.name or "")),
        ir.AttrInt64("index", index),
    ]


def _make_names_unique(graph: ir.Graph) -> None:
    """A file cannot write one name twice."""
    taken = {value.name for scope in (graph, *graph.subgraphs()) for value in values_of(scope)}
    seen = set()
    for value in values_of(graph):
        if (name := value.name) and name in seen:
            value.name = next(new for n in count(1) if (new := f"{name}_{n}") not in taken)
            value.metadata_props[_FORMER_NAME] = name
            taken.add(value.name)
        seen.add(name)

"""A marked graph as a line of steps, in an order that keeps few tensors alive at a time."""

import math
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from rowcall.errors import InvalidInput
from rowcall.graph.markers import DECLARE, EXPORT, device_of, is_marker, markers

# Given the same inputs, these may give other outputs, so no two stages may each run a copy.
_UNREPEATABLE = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Multinomial", "Bernoulli", "Dropout", "If", "Loop", "Scan", "SequenceMap"),
}


class Flow:
    """Each of `steps` goes into one stage. Other nodes are copied to where they are needed, or are dead.

    Those are the nodes that compute constants, and the markers. But where the edges lie on several
    devices, a placed marker is a step too: it ties the stage that holds it to its device.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model, graph = model, model.graph
        self.declares, self.exports = markers(graph, DECLARE), markers(graph, EXPORT)
        self.reads = {node: reads_of(node) for node in graph}
        self.devices = {n: d for n in (*self.declares, *self.exports) if (d := device_of(n)) is not None}
        tied = self.devices.keys() if len(set(self.devices.values())) > 1 else set()

        depth: dict[ir.Node, int] = {}
        self.constant: set[ir.Node] = set()
        for node in ancestry(self.exports, self.sources):
            sources = self.sources(node)
            if node.domain == "" and node.op_type not in _UNREPEATABLE and self.constant.issuperset(sources):
                self.constant.add(node)
            depth[node] = 0 if node in self.constant else 1 + max((depth[s] for s in sources), default=0)

        # The longest branch goes first, so that a short one is computed just before it is needed.
        line = ancestry(
            sorted(self.exports, key=depth.__getitem__),
            lambda node: sorted(self.sources(node), key=lambda source: -depth[source]),
        )
        line = [*(node for node in self.declares if node not in depth), *line]
        self.steps = [n for n in line if n in tied or not (n in self.constant or is_marker(n))]
        self.position = {node: index for index, node in enumerate(self.steps)}
        self.readers: dict[ir.Value, list[ir.Node]] = {}  # the steps that read a value, in order
        for node in self.steps:
            for value in self.reads[node]:
                self.readers.setdefault(value, []).append(node)

    def sources(self, node: ir.Node) -> list[ir.Node]:
        return [source for value in self.reads[node] if (source := value.producer()) is not None]

    def constants_for(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """The nodes that compute the constants which these read, in an order in which they can run."""

        def constant_sources(node: ir.Node) -> list[ir.Node]:
            return [source for source in self.sources(node) if source in self.constant]

        return ancestry([source for node in nodes for source in constant_sources(node)], constant_sources)

    def weights(self, step: ir.Node) -> dict[object, int]:
        """The bytes of each weight that a stage must hold to run the step."""
        found: dict[object, int] = {}
        for node in (step, *self.constants_for([step])):
            found |= {value: _bytes(value) for value in self.reads[node] if value.is_initializer()}
            found |= self._held(node)
            if node in self.constant and node.op_type == "ConstantOfShape":  # the runtime makes it at load
                shape = ir.convenience.get_const_tensor(self.reads[node][0])
                found[node] = 0 if shape is None else 4 * math.prod(shape.numpy().tolist())
        return found

    def _held(self, node: ir.Node) -> dict[object, int]:
        """The weights in a node's attributes, its bodies and the functions that it calls."""
        found: dict[object, int] = {}
        for inner in nodes_within(node):
            found[inner] = sum(_attribute_bytes(a) for a in inner.attributes.values() if not a.is_ref())
            found |= {v: _bytes(v) for body in _bodies(inner) for v in body.initializers.values()}
            for called in self.model.functions.get(inner.op_identifier(), ()):
                found |= self._held(called)
        return found


def ancestry(ends: Iterable[ir.Node], sources: Callable[[ir.Node], list[ir.Node]]) -> list[ir.Node]:
    """The `ends` and all that they depend on, each after its sources. Chains may be too long to recurse."""
    done: dict[ir.Node, None] = {}
    for end in ends:
        path = {} if end in done else {end: iter(sources(end))}
        while path:
            node = next(reversed(path))
            source = next((source for source in path[node] if source not in done), None)
            if source is None:
                done[path.popitem()[0]] = None
            elif source in path:
                raise InvalidInput(f"the graph has a cycle through {source.outputs[0].name!r}")
            else:
                path[source] = iter(sources(source))
    return list(done)


def reads_of(node: ir.Node) -> list[ir.Value]:
    """The values of its own graph that a node uses, those that its bodies capture included."""
    values = (value for inner in nodes_within(node) for value in inner.inputs if value is not None)
    return list(dict.fromkeys(value for value in values if value.graph is node.graph))


def nodes_within(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for body in _bodies(node):
        yield from body.all_nodes()


def _bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.as_graphs()


def _attribute_bytes(attribute: ir.Attr) -> int:
    """Trees and linear models keep their weights in lists."""
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.as_tensor().nbytes
    return (
        4 * len(attribute.value) if attribute.type in (ir.AttributeType.FLOATS, ir.AttributeType.INTS) else 0
    )


def _bytes(weight: ir.Value) -> int:
    return 0 if weight.const_value is None else weight.const_value.nbytes

"""What an ONNX graph says about the model. Nothing here changes it."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import onnx

from rowcall.models.verdict import Verdict

_RANDOM = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
}
_PASS_ON = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}  # these change no string
_PASS_ON |= {"Gather", "Slice", "ArrayFeatureExtractor", "Concat", "Where"}
_CONTROL_FLOW = {"If", "Loop", "Scan", "SequenceMap"}
# Operators whose work follows the values in their inputs, from the given input on.
_SIZED_BY_VALUE = {
    **dict.fromkeys(("Range", "ConstantOfShape", "NonZero", "NonMaxSuppression", "Unique"), 0),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), 0),
    **dict.fromkeys(("Expand", "Tile", "Resize", "Upsample", "Pad", "OneHot", "Reshape", "Slice"), 1),
    **dict.fromkeys(("Compress", "TopK", "DFT", "STFT", "Col2Im", "CenterCropPad", "AffineGrid"), 1),
    **dict.fromkeys(("RoiAlign", "MaxRoiPool", "MaxUnpool", "Split", "SplitToSequence"), 1),
}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def _walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _walk(graph.node)


def all_nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the main graph, of the bodies within it, and of local functions."""
    for body in (proto.graph, *proto.functions):
        yield from _walk(body.node)


def reads(node: onnx.NodeProto) -> set[str]:
    """The names that a node uses, those that its bodies capture included."""
    names = {name for inner in _walk([node]) for name in inner.input}
    return names | {o.name for inner in _walk([node]) for g in subgraphs(inner) for o in g.output}


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must give. Old exporters list their weights as inputs too."""
    weights = {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in weights]


def nearest_names(graph: onnx.GraphProto, name: str) -> list[str]:
    """The graph's outputs, after the inner tensors whose names resemble `name`."""
    inner = difflib.get_close_matches(name, [output for node in graph.node for output in node.output])
    return list(dict.fromkeys([*inner, *(output.name for output in graph.output)]))


def coupling(proto: onnx.ModelProto) -> Verdict | None:
    """The verdict that the operators force, whatever a probe would find."""
    kinds = Counter(node.op_type for node in all_nodes(proto))
    if random := sorted(_RANDOM & kinds.keys()):
        return Verdict("coupled", f"it is random: the graph holds {random[0]}", random=True)
    if any(_drops_out(proto.graph, node) for node in all_nodes(proto)):
        return Verdict("coupled", "it is random: the graph holds Dropout in training mode", random=True)
    for node in all_nodes(proto):
        # No made-up text is likely to be among them.
        if node.op_type == "StringNormalizer" and any(
            a.name == "stopwords" and a.strings for a in node.attribute
        ):
            return Verdict("coupled", "a StringNormalizer node drops the rows that are stop words")
    for kind, count in kinds.items():
        if kind.startswith("DynamicQuantize"):
            return Verdict("coupled", f"{count} {kind} nodes take their scale from the whole batch")
    return None


def _drops_out(graph: onnx.GraphProto, node: onnx.NodeProto) -> bool:
    if node.op_type != "Dropout" or len(node.input) < 3 or not node.input[2]:
        return False
    training = _constant(graph, node.input[2])
    return training is None or any(training)


def _constant(graph: onnx.GraphProto, name: str) -> list[Any] | None:
    tensors = [tensor for tensor in graph.initializer if tensor.name == name]
    for node in graph.node:
        if node.op_type == "Constant" and name in node.output and node.attribute[0].HasField("t"):
            tensors.append(node.attribute[0].t)
    if not tensors or tensors[0].data_location == onnx.TensorProto.EXTERNAL:
        return None
    return list(onnx.numpy_helper.to_array(tensors[0]).ravel().tolist())


def has_predictable_time(proto: onnx.ModelProto) -> bool:
    """Whether the input's shape alone decides how long a run takes."""
    inputs = fed_inputs(proto.graph)
    if any(value.type.tensor_type.elem_type == onnx.TensorProto.STRING for value in inputs):
        return False
    from_values = {value.name for value in inputs}
    for node in proto.graph.node:
        if node.op_type in _CONTROL_FLOW or node.domain not in ("", "ai.onnx", "ai.onnx.ml"):
            return False
        if from_values.intersection(node.input[_SIZED_BY_VALUE.get(node.op_type, len(node.input)) :]):
            return False
        if node.op_type not in ("Shape", "Size") and from_values.intersection(node.input):
            from_values.update(node.output)
    return True


def class_labels(graph: onnx.GraphProto) -> tuple[Any, ...] | None:
    """The labels that a classic classifier stores, in the order of its scores."""
    argmax = {node.output[0] for node in graph.node if node.op_type == "ArgMax"}
    for node in reversed(graph.node):
        labels = [
            v for a in node.attribute if a.name.startswith("classlabels_") for v in (*a.ints, *a.strings)
        ]
        if node.op_type == "ArrayFeatureExtractor" and node.input[1] in argmax:
            labels = _constant(graph, node.input[0]) or []
        if labels:
            return tuple(label.decode() if isinstance(label, bytes) else label for label in labels)
    return None


def categories(graph: onnx.GraphProto) -> dict[str, list[list[Any]]]:
    """For each input that is one-hot encoded, the values that each of its encoders knows, in graph order."""
    sources = {value.name: {value.name} for value in fed_inputs(graph)}
    known: dict[str, list[list[Any]]] = {}
    if any(node.op_type == "OneHotEncoder" for node in graph.node):
        for node in graph.node:
            upstream = {source for name in node.input for source in sources.get(name, ())}
            sources |= dict.fromkeys(node.output, upstream)
            if node.op_type == "OneHotEncoder" and len(upstream) == 1:
                values = [v for a in node.attribute for v in (*a.ints, *map(bytes.decode, a.strings))]
                known.setdefault(min(upstream), []).append(values)
    return known


def known_strings(graph: onnx.GraphProto) -> dict[str, set[str]]:
    """For each input of strings: the categories of the encoders that may get its values as they are."""
    strings = [v.name for v in fed_inputs(graph) if v.type.tensor_type.elem_type == onnx.TensorProto.STRING]
    sources, known = {name: {name} for name in strings}, {name: set[str]() for name in strings}
    for node in graph.node if strings else ():
        upstream = {source for name in node.input for source in sources.get(name, ())}
        sources |= dict.fromkeys(node.output if node.op_type in _PASS_ON else (), upstream)
        for attribute in node.attribute:
            for source in upstream if attribute.name in ("cats_strings", "keys_strings") else ():
                known[source].update(map(bytes.decode, attribute.strings))
    return {name: categories for name, categories in known.items() if any(categories)}

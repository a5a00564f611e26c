"""Changes that make an ordinary export fit the contract. Each mutates the graph in memory, never a file."""

from collections.abc import Sequence

import onnx

from rowcall.backends.onnx.graph import fed_inputs, nearest_names, reads
from rowcall.errors import UnsuitedOption
from rowcall.tensors import listed


def adapt(proto: onnx.ModelProto, outputs: Sequence[str] | None, *, any_batch: bool = False) -> None:
    """The edits that loading makes. With `any_batch`, an export for one row takes any number of them."""
    # A graph of classic ML operators alone may not import the domain that Identity is in.
    if all(opset.domain not in ("", "ai.onnx") for opset in proto.opset_import):
        proto.opset_import.append(onnx.helper.make_opsetid("", 13))
    _unzip_maps(proto.graph)
    if outputs is not None:
        _keep_outputs(proto.graph, outputs)
    if any_batch and has_batch_of_one(proto.graph):
        free_batch_axis(proto.graph)


def _unzip_maps(graph: onnx.GraphProto) -> None:
    """Turn each ZipMap output, a dict a row, back into the [rows, classes] tensor that it is made from."""
    outputs = {value.name: value for value in graph.output}
    for node in graph.node:
        if node.op_type != "ZipMap":
            continue
        names = set(node.output)
        for later in graph.node:
            if later.op_type == "Identity" and later.input[0] in names:
                names.update(later.output)
        classes = sum(len(attribute.ints) + len(attribute.strings) for attribute in node.attribute)
        node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
        for value in (*outputs.values(), *graph.value_info):
            if value.name in names:
                value.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, classes])
                )


def _keep_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """Make `names`, outputs or inner tensors, the graph's outputs, and drop the nodes that none needs."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    known = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    for name in names:
        if name not in makers and name not in known:
            raise UnsuitedOption(
                f"unknown output {name!r}: the model has {listed(nearest_names(graph, name))}",
                option="outputs",
            )
    kept = [
        onnx.ValueInfoProto(name=name, type=known[name].type if name in known else None) for name in names
    ]
    graph.ClearField("output")
    graph.output.extend(kept)

    needed: set[int] = set()
    waiting = list(names)
    while waiting:
        index = makers.get(waiting.pop())
        if index is not None and index not in needed:
            needed.add(index)
            waiting.extend(reads(graph.node[index]))
    for index in sorted(set(range(len(graph.node))) - needed, reverse=True):
        del graph.node[index]


def has_batch_of_one(graph: onnx.GraphProto) -> bool:
    """Whether the model was exported for exactly one row."""

    def first_axis(value: onnx.ValueInfoProto) -> int | None:
        tensor = value.type.tensor_type
        if tensor.HasField("shape") and not tensor.shape.dim:
            return None
        return max(0, tensor.shape.dim[0].dim_value) if tensor.shape.dim else 0  # 0: free or unknown

    inputs, outputs = ({first_axis(v) for v in values} for values in (fed_inputs(graph), graph.output))
    return inputs == {1} and outputs <= {0, 1}


def free_batch_axis(graph: onnx.GraphProto) -> None:
    """Let axis 0 be any length. Constants within may still assume 1: only running it can tell."""
    graph.ClearField("value_info")
    for value in (*fed_inputs(graph), *graph.output):
        for axis in value.type.tensor_type.shape.dim[:1]:
            axis.dim_param = "rows"

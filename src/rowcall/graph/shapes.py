"""The types and shapes that a stage may declare for the tensors which cross into it."""

from contextlib import suppress

import onnx
import onnx_ir as ir

from rowcall.graph.flow import Flow, ancestry
from rowcall.graph.markers import is_marker, value_of

Shapes = dict[ir.Value, ir.TypeAndShape]

_SMALL = 1024  # bytes: inference reads the values of shapes and axes, never of real weights
_RANKED_RESHAPE = 14  # the first opset in which inference finds the rank that Reshape gives


def infer(flow: Flow) -> Shapes:
    """The type and shape of each value, for a stage's edges only: the runtime does not always agree.

    The shapes follow from the inputs alone. Exporters often leave their example's sizes on inner tensors, and
    the runtime, which overlooks them there, would enforce them on a stage's input.
    """
    nodes = [node for node in ancestry(flow.exports, flow.sources) if not is_marker(node)]
    proto = _outline(flow, nodes)
    found = _inferred(proto)
    opset = flow.model.opset_imports.get("", _RANKED_RESHAPE)
    if opset < _RANKED_RESHAPE and any(node.op_type == "Reshape" for node in nodes):
        with suppress(RuntimeError, onnx.shape_inference.InferenceError, onnx.version_converter.ConvertError):
            newer = _inferred(onnx.version_converter.convert_version(proto, _RANKED_RESHAPE))
            found = newer | {name: kind for name, kind in found.items() if kind.tensor_type.HasField("shape")}

    fed = [value_of(node) for node in flow.declares]
    shapes = {value: ir.TypeAndShape(value.type, value.shape) for value in fed}
    named = {axis for value in fed for axis in value.shape or ()}
    for value in (value for node in nodes for value in node.outputs):
        kind, shape = value.type, None
        with suppress(KeyError, ir.serde.SerdeError):  # onnx_ir has no form for a map
            kind = kind or ir.serde.deserialize_type_proto_for_type(found[value.name or ""])
            shape = ir.serde.deserialize_type_proto_for_shape(found[value.name or ""])
        if shape is not None:
            shape = ir.Shape([n if isinstance(n, int) or n in named else None for n in shape])
        elif value.shape is not None:
            shape = ir.Shape([None] * len(value.shape))
        shapes[value] = ir.TypeAndShape(kind, shape)
    return shapes


def _outline(flow: Flow, nodes: list[ir.Node]) -> onnx.ModelProto:
    """The model without its large weights, which may not fit in a message, and without inner shapes."""
    graph = flow.model.graph
    proto = onnx.ModelProto(ir_version=max(flow.model.ir_version, 4))
    proto.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in graph.opset_imports.items())
    proto.functions.extend(map(ir.serde.serialize_function, flow.model.functions.values()))
    proto.graph.input.extend(ir.serde.serialize_value(n.outputs[0]) for n in flow.declares if n.outputs)
    for name, weight in graph.initializers.items():
        tensor = weight.const_value
        if tensor is None:
            proto.graph.input.append(ir.serde.serialize_value(weight))
        elif tensor.nbytes > _SMALL or isinstance(tensor, ir.ExternalTensor):
            proto.graph.input.append(
                onnx.helper.make_tensor_value_info(name, tensor.dtype, tensor.shape.numpy())
            )
        else:
            proto.graph.initializer.append(ir.serde.serialize_tensor(tensor))
            proto.graph.initializer[-1].name = name
    for node in nodes:
        proto.graph.node.append(ir.serde.serialize_node(node))
        for value in node.outputs:
            if value.name and isinstance(value.type, ir.TensorType):
                proto.graph.value_info.append(
                    onnx.helper.make_tensor_value_info(value.name, value.type.dtype, None)
                )
    return proto


def _inferred(proto: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    try:
        return {value.name: value.type for value in onnx.shape_inference.infer_shapes(proto).graph.value_info}
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}  # an operator whose domain the graph does not import, say

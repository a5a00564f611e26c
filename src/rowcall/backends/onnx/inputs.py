"""What an ONNX graph shows of its inputs, beyond their types and shapes."""

import math
import re

import onnx

from rowcall.backends.onnx.graph import fed_inputs, reads

_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_BATCH = re.compile(r"batch|^(bs|bsz)$", re.IGNORECASE)
_TIME = re.compile(r"time|seq|^[lst]$", re.IGNORECASE)


def batch_axis_warnings(graph: onnx.GraphProto) -> dict[str, str]:
    """For each input whose first axis is free while a later one is named as the batch, a sentence."""
    warnings = {}
    for value in fed_inputs(graph):
        axes = value.type.tensor_type.shape.dim
        if not axes or axes[0].dim_value > 0 or _BATCH.search(first := axes[0].dim_param):
            continue
        for number, axis in enumerate(axes):
            if _BATCH.search(axis.dim_param) or (axis.dim_param in ("B", "b") and _TIME.search(first)):
                warnings[value.name] = (
                    f"input {value.name!r} has its 'batch' axis at position {number} (named "
                    f"{axis.dim_param!r}), but rows are fed along axis 0: export it with the batch axis first"
                )
    return warnings


def inputs_that_take_nan(graph: onnx.GraphProto) -> set[str]:
    """The float inputs whose NaNs meet a node that handles them, on every way to an output."""
    if not any(_handles_nan(node) or _finds_nan(node) for node in graph.node):
        return set()
    floats = [v.name for v in fed_inputs(graph) if v.type.tensor_type.elem_type in _FLOATS]
    carries = {name: {name} for name in floats}  # for each tensor, the inputs whose NaNs may spoil it
    marks: dict[str, set[str]] = {}  # for each tensor, the inputs whose NaNs it may point out
    handled: set[str] = set()
    for node in graph.node:
        names = reads(node)
        carried, marked = ({s for name in names for s in known.get(name, ())} for known in (carries, marks))
        if _finds_nan(node):
            carried, marked = set(), carried
        elif _handles_nan(node):
            handled, carried = handled | carried, set()
        elif node.op_type == "Where":
            replaced = carried & marks.get(node.input[0], set())
            handled, carried, marked = handled | replaced, carried - replaced, set()
        elif node.op_type in ("Shape", "Size"):
            carried, marked = set(), set()
        carries |= dict.fromkeys(node.output, carried)
        marks |= dict.fromkeys(node.output, marked)
    for output in graph.output:
        handled |= marks.get(output.name, set())
    return handled.difference(*(carries.get(output.name, ()) for output in graph.output))


def _finds_nan(node: onnx.NodeProto) -> bool:
    return node.op_type == "IsNaN" or (node.op_type == "Equal" and len(set(node.input)) == 1)


def _handles_nan(node: onnx.NodeProto) -> bool:
    """Exporters write a tree's tracks as zeros also for a library that refuses NaN, so those show nothing."""
    return any(
        (node.op_type == "Imputer" and a.name == "replaced_value_float" and math.isnan(a.f))
        or (a.name == "nodes_missing_value_tracks_true" and any(a.ints))
        for a in node.attribute
    )

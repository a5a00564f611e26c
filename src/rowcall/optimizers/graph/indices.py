"""Makes a graph report its indices that are out of range.

PyTorch refuses a negative token id. ONNX counts it from the end, and OpenVINO answers zeros for one that is
too large. Either would turn an error into a plausible answer.
"""

from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rowcall.backends.onnx.graph import all_nodes, fed_inputs, reads
from rowcall.errors import ModelError

_LOOKUPS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")


def count_bad_indices(proto: onnx.ModelProto) -> None:
    """Add an output for each lookup whose indices follow from the inputs: how many are out of range."""
    graph = proto.graph
    lookups = [node for node in graph.node if node.op_type in _LOOKUPS]
    if sum(node.op_type in _LOOKUPS for node in all_nodes(proto)) > len(lookups):
        raise ModelError("its graph looks up values inside a branch, a loop or a function")
    variable = {value.name for value in fed_inputs(graph)}
    for node in graph.node:
        if variable & reads(node):
            variable.update(node.output)
    names = (f"rowcall/indices/{number}" for number in count())

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        graph.node.append(helper.make_node(operator, inputs, [name := next(names)], **attributes))  # type: ignore[arg-type]
        return name

    def constant(value: int) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array([value], np.int64)))

    for node in lookups:
        table, indices, *_ = node.input
        if indices not in variable:
            continue
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type.endswith("ND"):  # the last axis holds an index for each of several axes
            first = constant(settings.get("batch_dims", 0))
            last = add("Add", first, add("Gather", add("Shape", indices), constant(-1)))
            limits = add("Slice", add("Shape", table), first, last)
        else:
            limits = add("Gather", add("Shape", table), constant(settings.get("axis", 0)))
        indices = add("Cast", indices, to=TensorProto.INT64)
        least = add("Neg", limits) if node.op_type == "ScatterND" else constant(0)  # as in `x[:, -1] = 0`
        bad = add("Or", add("Less", indices, least), add("Not", add("Less", indices, limits)))
        total = add("ReduceSum", add("Cast", bad, to=TensorProto.INT64), keepdims=0)
        graph.output.append(helper.make_tensor_value_info(total, TensorProto.INT64, []))

"""A PyTorch network as an ONNX graph."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from rowcall.backends.onnx import file as onnx_file
from rowcall.models.model_files import ModelFiles
from rowcall.optimizers.graph.shapes import Expression, from_sympy
from rowcall.tensors import Tensors, take_rows

_REFUSALS: dict[str, Callable[[Any, Any], Any]] = {
    "one_hot": lambda _, result: result.sum(-1) == 0,
    "_assert_async": lambda args, _: args[0].logical_not(),
}


def export(network: Any, batch: Tensors) -> tuple[onnx_file.OnnxFile, list[Expression]]:
    """The graph, and the conditions on shapes under which it is the network."""
    program = None
    with suppress(Exception):
        program = _traced(network, take_rows(batch, [0] * 3))
    # Some code works for one batch size only, and `len(x)` fixes it too. The graph then runs row by row.
    if program is None or is_concrete_int(_inputs(program)[0].shape[0]):
        program = _traced(network, take_rows(batch, [0]))
    conditions = _conditions(program)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(program, dynamo=True, verbose=False).save(path, external_data=True)
        return onnx_file.read(ModelFiles(path)), conditions


def _traced(network: Any, rows: Tensors) -> Any:
    """`torch.export` refuses a branch on a tensor's values, where the older tracer would keep one side."""
    specs = network.signature.inputs
    tensors = tuple(torch.from_numpy(rows[spec.name]) for spec in specs)
    free = tuple(
        {axis: torch.export.Dim.AUTO for axis, n in enumerate(spec.shape or [None] * t.ndim) if n is None}
        for spec, t in zip(specs, tensors, strict=True)
    )
    module = network.as_module()
    module.forward = partial(_with_refusals, module.forward)
    with torch.no_grad():
        return torch.export.export(module, tensors, dynamic_shapes=(free,), strict=False)


def _with_refusals(forward: Any, *tensors: Any) -> tuple[Any, ...]:
    """The exporter drops PyTorch's checks of values. Each becomes an output, true where it fails."""
    refusals = []

    class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **kwargs or {})
            if refused := _REFUSALS.get(function.__name__.partition(".")[0]):
                refusals.append(refused(args, result))
            return result

    with Recorder():
        return *forward(*tensors), *refusals


def _inputs(program: Any) -> list[Any]:
    nodes = program.graph.find_nodes(op="placeholder")
    return [node.meta["val"] for node in nodes if node.name in program.graph_signature.user_inputs]


def _conditions(program: Any) -> list[Expression]:
    inputs = _inputs(program)
    sizes = {
        (place, axis): n if isinstance(n, int) else n.node.expr
        for place, tensor in enumerate(inputs)
        for axis, n in enumerate(tensor.shape)
    }
    axes: dict[Any, Expression] = {}
    for where, size in sizes.items():
        if getattr(size, "is_Symbol", False):
            axes.setdefault(size, ["size", *where])
    conditions = [
        ["Equality", ["size", *where], size if isinstance(size, int) else from_sympy(size, axes)]
        for where, size in sizes.items()
    ]
    # PyTorch takes a free axis to be 2 or more. One row runs in the graph too, since the trial checks that.
    symbols = {symbol: ["Max", 2, size] if size[2] == 0 else size for symbol, size in axes.items()}
    for symbol, size in symbols.items():
        limits = program.range_constraints[symbol]
        conditions.append(["GreaterThan", size, max(2, int(limits.lower))])
        if limits.upper < 1 << 31:
            conditions.append(["LessThan", size, int(limits.upper)])
    known = inputs[0].fake_mode.shape_env
    guards = [*known.guards, *known.deferred_runtime_asserts.get(None, ())]
    return conditions + [from_sympy(known.replace(guard.expr), symbols) for guard in guards]

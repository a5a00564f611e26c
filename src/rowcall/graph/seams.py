"""How bad each place in a line of steps is for a cut.

The unit is the balancer's: a cut that moves a tenth of one stage's load to its neighbour costs 0.02.
"""

import math

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from rowcall.graph.flow import Flow
from rowcall.graph.shapes import Shapes

_TENSOR = 0.02  # for each that crosses, and as much again if it is of the usual size
_UNTYPED = 0.1
_AWKWARD = 1.0  # a shape tensor crosses, or a fused pattern is torn
_ASTRAY = 1e3  # an output is made on another device than its own, which only passes it on
_UNSENDABLE = 1e6
_FREE_AXIS = 16  # stands for a length that only the input decides

_SENDABLE = {
    ir.DataType[name]
    for name in (
        *("BOOL", "STRING", "FLOAT16", "FLOAT", "DOUBLE"),
        *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    )
}
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Sum", "Cast", "Where", "BatchNormalization"),
    *("Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu", "Softmax"),
}
_KERNELS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger", "ConvInteger", "Gather", "ReduceMean"}
_NORMS = {"ReduceMean", "LayerNormalization", "RMSNormalization"}
_PROLOGUES = {"DequantizeLinear", "DynamicQuantizeLinear", "Transpose", "Pad", "Softmax"}


def penalties(flow: Flow, shapes: Shapes) -> NDArray[np.float64]:
    """Element `p` is for a cut just before step `p`."""
    count = len(flow.steps) + 1
    plain, torn, rowless = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
    moving = {value: readers for value, readers in flow.readers.items() if _moves(flow, value)}
    sizes = {value: _size(shapes[value]) for value in moving}
    usual = float(np.median([size for size in sizes.values() if size] or [1]))
    of_shapes = _shape_tensors(flow)
    for value, readers in moving.items():
        maker = value.producer()
        assert maker is not None
        start = flow.position.get(maker, -1) + 1
        alive = slice(start, flow.position[readers[-1]] + 1)
        plain[alive] += _TENSOR * (1 + math.log2(1 + (sizes[value] or usual) / usual))
        if shapes[value].type is None:
            plain[alive] += _UNTYPED
        elif start and not is_sendable(shapes[value].type):
            plain[alive] += _UNSENDABLE
        rowless[alive] |= value in of_shapes
        if maker.op_type in _PROLOGUES:
            torn[alive] = True
        elif start and _fuses(maker.op_type, {reader.op_type for reader in readers}):
            torn[start : flow.position[readers[0]] + 1] = True
    plain[[flow.position[export] for export in flow.exports if export in flow.position]] += _ASTRAY
    return plain + _AWKWARD * torn + _AWKWARD * rowless


def is_sendable(kind: ir.TypeProtocol | None) -> bool:
    """Whether NumPy and the wire have a form for it."""
    return isinstance(kind, ir.TensorType) and kind.dtype in _SENDABLE


def _moves(flow: Flow, value: ir.Value) -> bool:
    return value.producer() is not None and value.producer() not in flow.constant


def _fuses(maker: str, readers: set[str]) -> bool:
    """Runtimes fold biases, scales, activations, norms and quantisation into the kernel before them."""
    if "QuantizeLinear" in readers or (maker in ("Add", "Sub", "Pow", "Mul") and readers & _NORMS):
        return True
    return maker in _KERNELS | _ELEMENTWISE and readers <= _ELEMENTWISE


def _shape_tensors(flow: Flow) -> set[ir.Value]:
    """Those that are computed from shapes and constants alone, and so have no rows."""
    found: set[ir.Value] = set()
    for node in flow.steps:
        moving = [value for value in flow.reads[node] if _moves(flow, value)]
        if node.op_type in ("Shape", "Size") or (moving and found.issuperset(moving)):
            found.update(node.outputs)
    return found


def _size(tensor: ir.TypeAndShape) -> float | None:
    dtype = None if tensor.type is None else tensor.type.dtype
    if tensor.shape is None or dtype is None:
        return None
    width = 8 if dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED) else dtype.itemsize
    return width * math.prod(n if isinstance(n, int) and n >= 0 else _FREE_AXIS for n in tensor.shape)

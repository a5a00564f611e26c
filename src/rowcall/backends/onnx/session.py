"""An ONNX Runtime session on the device that was asked for, or an error."""

import ctypes
import math
import os
import re
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from rowcall.device import Device
from rowcall.errors import ModelError
from rowcall.tensors import Array

_HUGE = 1 << 31  # the runtime takes no tensor this large from a file in memory
_CUDA = "CUDAExecutionProvider"
_with_threads: weakref.WeakSet[Any] = weakref.WeakSet()


def open_session(path: Path, proto: bytes, weights: dict[str, bytes], device: Device, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors reach the caller as exceptions
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    held = attach_weights(options, proto, weights)
    provider = "CPUExecutionProvider" if device.kind == "cpu" else _cuda(device)
    try:
        session = onnxruntime.InferenceSession(proto, options, [provider], enable_fallback=0)
    except Exception as error:
        where = "" if device.kind == "cpu" else f" on {device}"
        raise ModelError(f"ONNX Runtime cannot load {path}{where}: {plain(error)}") from error
    del held
    # Where CUDA's libraries are missing, the runtime only logs that and carries on with the CPU.
    if device.kind == "cuda" and _CUDA not in session.get_providers():
        raise ModelError(f"{device} is absent: ONNX Runtime could not start its CUDA provider")
    session._model_bytes = None  # a second copy of the weights, kept only for changing providers
    if threads > 1:
        _with_threads.add(session)
    return session


def ort_as_onnx(path: Path, data: bytes) -> bytes:
    """The graph of an .ort file, which the runtime writes out with the same nodes and weights."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = os.path.join(folder, "model.onnx")
        try:
            onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=0)
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot load {path}: {plain(error)}") from error
        return Path(options.optimized_model_filepath).read_bytes()


def _keep_for_ever() -> None:
    """A session still runs after a fork, but freeing it would join threads that are gone, and crash."""
    for session in _with_threads:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # a list would be freed at exit


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_ever)


def attach_weights(options: Any, proto: bytes, weights: dict[str, bytes]) -> object:
    """Hold on to the result until the session has been made, which copies them."""
    sizes = [len(data) for data in weights.values()]
    if max(sizes, default=0) >= _HUGE:
        tensors = onnx.load_model_from_string(proto).graph.initializer
        external = [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]
        if any(math.prod(tensor.dims) * _width(tensor) >= _HUGE for tensor in external):
            values = [_value_of(tensor, weights) for tensor in external]
            options.add_external_initializers([tensor.name for tensor in external], values)
            return values
    if weights:
        options.add_external_initializers_from_files_in_memory(list(weights), list(weights.values()), sizes)
    return weights


def _width(tensor: onnx.TensorProto) -> int:
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _value_of(tensor: onnx.TensorProto, weights: dict[str, bytes]) -> Any:
    entry = {item.key: item.value for item in tensor.external_data}
    data, start = weights[entry["location"]], int(entry.get("offset", 0))
    array: Array = np.ndarray(tuple(tensor.dims), f"u{_width(tensor)}", data, start)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, tensor.data_type)


def _cuda(device: Device) -> tuple[str, dict[str, object]]:
    if _CUDA not in onnxruntime.get_available_providers():
        raise ModelError(
            f"{device} is absent: this ONNX Runtime has no CUDA provider. Install onnxruntime-gpu in the "
            "place of onnxruntime"
        )
    onnxruntime.preload_dlls()  # finds CUDA's libraries where pip puts them
    # TF32 keeps 10 bits of a float32. The default search for kernels would run again for each batch size.
    return _CUDA, {"device_id": device.index or 0, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}


def plain(error: Exception) -> str:
    """The runtime's message without its status code and its place in the runtime's source."""
    noise = r"^\[ONNXRuntimeError\] : \d+ : \w+ : |/onnxruntime_src/\S+:\d+ [^(]*\([^()]*\)(?: const)? "
    return re.sub(noise, "", str(error)).strip()

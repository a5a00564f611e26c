"""An ONNX graph, or a PyTorch network exported to one, run by OpenVINO in bfloat16."""

import importlib
import sys
import tempfile
import threading
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rowcall import host
from rowcall.backends.kinds import OnnxNetwork, TorchNetwork
from rowcall.backends.onnx import file as onnx_file
from rowcall.errors import MissingExtra, ModelError, needs_extra
from rowcall.models.model import Model
from rowcall.models.model_files import ModelFiles
from rowcall.optimizers.candidates.candidate import ON_GPU, Runner
from rowcall.optimizers.graph.candidate import GRAPH, GraphCandidate, GraphRunner
from rowcall.tensors import Array, Tensors

# OpenVINO's names for a precision: as a type, and as something that a CPU can do.
_PRECISIONS = {"bfloat16": ("bf16", "BF16"), "float32": ("f32", "FP32")}
_KERNELS = 256  # it compiles some for each new shape, and keeps thousands by default


@cache
def _core() -> Any:
    # Importing OpenVINO sends a usage event, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    with needs_extra("openvino", "it"):
        openvino = importlib.import_module("openvino")

    core = openvino.Core()
    core.set_property({"ENABLE_MMAP": False})  # the files that it reads are temporary
    return core


class OpenVino(GraphCandidate):
    level = "fast"

    def __init__(self, precision: str) -> None:
        self.name, self._precision = f"openvino-{precision}", precision

    def applies(self, network: Model) -> bool:
        specs = (*network.signature.inputs, *network.signature.outputs)
        return isinstance(network, TorchNetwork | OnnxNetwork) and not any(spec.is_string for spec in specs)

    def unavailable(self, network: Model) -> str | None:
        if network.traits.on_gpu:
            return ON_GPU
        try:
            core = _core()
        except MissingExtra as error:
            return str(error)
        if _PRECISIONS[self._precision][1] not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            name = core.get_property("CPU", "FULL_DEVICE_NAME").strip()
            return f"this CPU ({name}) has no {self._precision} instructions"
        return None

    def runtime_version(self) -> str:
        return version("openvino")

    def open(self, network: Model, files: ModelFiles, workers: int | None) -> Runner:
        return _Compiled(network, files, workers, self._precision)


class _Compiled(GraphRunner):
    def __init__(self, network: Model, files: ModelFiles, workers: int | None, precision: str) -> None:
        super().__init__(network, files, workers)
        file, wanted = onnx_file.read(files), _PRECISIONS[precision][0]
        streams = min(workers or self.concurrency, self.concurrency)  # each runs one batch at a time
        settings = {
            "INFERENCE_PRECISION_HINT": wanted,
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": streams * max(1, host.usable_cpus() // (workers or streams)),
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,  # the usable CPUs count each thread of a core
            "CPU_RUNTIME_CACHE_CAPACITY": str(_KERNELS),
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        }
        with tempfile.TemporaryDirectory() as folder:
            for name, data in {GRAPH: file.proto.SerializeToString(), **file.weights}.items():
                Path(folder, name).write_bytes(data)
            try:
                self._model = _core().compile_model(_core().read_model(Path(folder, GRAPH)), "CPU", settings)
            except RuntimeError as error:
                raise ModelError(f"OpenVINO cannot load the graph: {error}") from error
        # Where it cannot use a precision, it takes another and says nothing.
        if (used := self._model.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != wanted:
            raise ModelError(f"OpenVINO would compute in {used}, not in {precision}")
        self._names = {name for port in self._model.inputs for name in port.get_names()}
        self._of_thread = threading.local()

    def compute(self, inputs: Tensors) -> list[Array]:
        if not all(map(_fits_float32, inputs.values())):
            raise OverflowError("OpenVINO would round an integer")
        if not hasattr(self._of_thread, "request"):
            self._of_thread.request = self._model.create_infer_request()
        used = {name: array for name, array in inputs.items() if name in self._names}
        return list(self._of_thread.request.infer(used, share_inputs=False).to_tuple())

    def close(self) -> None:
        self._model, self._of_thread = None, threading.local()


def _fits_float32(array: Array) -> bool:
    """OpenVINO narrows integers to 32 bits, and computes operators such as Mod in float32."""
    return array.dtype.kind not in "iu" or max(-int(array.min()), int(array.max())) <= 1 << 24

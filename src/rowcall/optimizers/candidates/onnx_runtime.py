"""A PyTorch network, exported to ONNX and run by ONNX Runtime."""

from pathlib import Path

import onnxruntime

from rowcall.backends.kinds import TorchNetwork
from rowcall.backends.onnx import file as onnx_file
from rowcall.backends.onnx.session import open_session
from rowcall.device import Device
from rowcall.models.model import GPU_CALLS, Model
from rowcall.models.model_files import ModelFiles
from rowcall.optimizers.candidates.candidate import ON_GPU, Runner
from rowcall.optimizers.graph.candidate import GraphCandidate, GraphRunner
from rowcall.tensors import Array, Tensors


class OnnxRuntime(GraphCandidate):
    name, level = "onnxruntime", "exact"

    def applies(self, network: Model) -> bool:
        return isinstance(network, TorchNetwork)

    def unavailable(self, network: Model) -> str | None:
        return ON_GPU if network.traits.on_gpu else None

    def runtime_version(self) -> str:
        return str(onnxruntime.__version__)

    def open(self, network: Model, files: ModelFiles, workers: int | None) -> Runner:
        return SessionRunner(network, files, workers, Device())


class SessionRunner(GraphRunner):
    def __init__(self, network: Model, files: ModelFiles, workers: int | None, device: Device) -> None:
        super().__init__(network, files, workers)
        if device.kind != "cpu":
            self.concurrency, self.threads = GPU_CALLS, 1
        file = onnx_file.read(files)
        proto = file.proto.SerializeToString()
        self._session = open_session(Path(files.path.name), proto, file.weights, device, self.threads)

    def compute(self, inputs: Tensors) -> list[Array]:
        return list(self._session.run(None, inputs))

    def close(self) -> None:
        self._session = None

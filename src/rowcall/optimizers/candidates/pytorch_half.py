"""A PyTorch network on a GPU, under autocast: products in half precision, sums and norms in float32."""

from importlib.metadata import version

from rowcall.backends.kinds import TorchNetwork
from rowcall.models.model import Model
from rowcall.models.model_files import ModelFiles
from rowcall.optimizers.candidates.candidate import ON_CPU, Candidate, Runner
from rowcall.tensors import Tensors


class PytorchHalf(Candidate):
    level = "fast"

    def __init__(self, precision: str) -> None:
        self.name, self._precision = f"pytorch-{precision}", precision

    def applies(self, network: Model) -> bool:
        return isinstance(network, TorchNetwork)

    def unavailable(self, network: Model) -> str | None:
        return None if network.traits.on_gpu else ON_CPU

    def runtime_version(self) -> str:
        return version("torch")

    def open(self, network: Model, files: ModelFiles, workers: int | None) -> Runner:
        return _Autocast(network, self._precision)


class _Autocast(Runner):
    def __init__(self, network: Model, precision: str) -> None:
        self._network, self._precision = network, precision
        self.concurrency, self.thread_safe = network.concurrency, network.thread_safe

    def run(self, inputs: Tensors) -> Tensors:
        import torch

        device = "cuda" if self._network.traits.on_gpu else "cpu"
        with torch.autocast(device, getattr(torch, self._precision)):  # it holds for this thread alone
            outputs = self._network.run(inputs)
        return {s.name: outputs[s.name].astype(s.dtype, copy=False) for s in self._network.signature.outputs}

"""An ONNX graph in float16, on a GPU."""

from pathlib import Path
from typing import Any

import onnx

from rowcall.backends.kinds import OnnxNetwork
from rowcall.models.model import Model
from rowcall.models.model_files import ModelFiles
from rowcall.optimizers.candidates.candidate import ON_CPU, Runner
from rowcall.optimizers.candidates.onnx_runtime import OnnxRuntime, SessionRunner
from rowcall.optimizers.graph.candidate import GRAPH
from rowcall.tensors import Tensors


class OnnxHalf(OnnxRuntime):
    name, level = "onnxruntime-float16", "fast"

    def applies(self, network: Model) -> bool:
        return isinstance(network, OnnxNetwork)

    def unavailable(self, network: Model) -> str | None:
        return None if network.traits.on_gpu else ON_CPU

    def build(self, network: Model, batch: Tensors, folder: Path) -> None:
        from onnxruntime.transformers.float16 import convert_float_to_float16

        super().build(network, batch, folder)
        proto = convert_float_to_float16(onnx.load(folder / GRAPH), keep_io_types=True)
        for weights in folder.glob("weights*"):
            weights.unlink()
        # ONNX refuses a name that the working directory has, such as "weights".
        onnx.save(proto, folder / GRAPH, save_as_external_data=True, location=f"{self.name}.weights")

    def open(self, network: Any, files: ModelFiles, workers: int | None) -> Runner:
        return SessionRunner(network, files, workers, network.options.one_device)

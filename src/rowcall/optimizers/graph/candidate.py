"""What the candidates that run a graph share: its files, and how it is called."""

import json
import shutil
import tempfile
from abc import abstractmethod
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx

from rowcall.backends.kinds import TorchNetwork
from rowcall.backends.onnx import edits
from rowcall.backends.onnx import file as onnx_file
from rowcall.backends.onnx.graph import fed_inputs
from rowcall.backends.onnx.model import cpu_budget
from rowcall.errors import missing_extra
from rowcall.models.model import Model
from rowcall.models.model_files import ModelFiles
from rowcall.optimizers.candidates.candidate import Candidate, Runner
from rowcall.optimizers.graph import shapes
from rowcall.optimizers.graph.indices import count_bad_indices
from rowcall.tensors import Array, Tensors

GRAPH = "model.onnx"
_CALLING = "calling.json"  # the graph's names for the inputs, and the conditions on their shapes


def files_in(folder: Path) -> ModelFiles:
    """A candidate's files. Those that it reads stay open, so the folder may then be removed."""
    return ModelFiles(folder / GRAPH)


class GraphCandidate(Candidate):
    def cannot_build(self, network: Model) -> str | None:
        if isinstance(network, TorchNetwork) and not find_spec("onnxscript"):
            return str(missing_extra("torch", "the export", "onnxscript"))
        return None

    def build(self, network: Model, batch: Tensors, folder: Path) -> None:
        """The graph is made once, beside the candidates' folders."""
        shared = folder.with_name("graph")
        if not shared.exists():
            _write(network, batch, draft := Path(tempfile.mkdtemp(dir=folder.parent)))
            draft.rename(shared)
        shutil.copytree(shared, folder, dirs_exist_ok=True)


class GraphRunner(Runner):
    thread_safe = True

    def __init__(self, network: Model, files: ModelFiles, workers: int | None) -> None:
        self.concurrency, self.threads = cpu_budget(workers)
        self._outputs, calling = network.signature.outputs, files.json(_CALLING)
        self._inputs = dict(
            zip((spec.name for spec in network.signature.inputs), calling["inputs"], strict=True)
        )
        self._hold = lru_cache(4096)(partial(shapes.hold, calling["conditions"]))

    @abstractmethod
    def compute(self, inputs: Tensors) -> list[Array]:
        """The graph's outputs in order, for inputs by the graph's names."""

    def takes_shapes(self, inputs: Tensors) -> bool:
        return self._hold(tuple([inputs[name].shape for name in self._inputs]))

    def run(self, inputs: Tensors) -> Tensors | None:
        arrays = self.compute({theirs: inputs[ours] for ours, theirs in self._inputs.items()})
        if any(count.any() for count in arrays[len(self._outputs) :]):
            return None
        return {s.name: a.astype(s.dtype) for s, a in zip(self._outputs, arrays, strict=False)}


def _write(network: Any, batch: Tensors, folder: Path) -> None:
    if isinstance(network, TorchNetwork):
        from rowcall.optimizers.graph.export import export

        file, conditions = export(network, batch)
    else:
        file, conditions = onnx_file.read(network.source), [shapes.ONE_ROW] if network.row_by_row else []
        outputs = [spec.name for spec in network.signature.outputs]
        edits.adapt(file.proto, outputs, any_batch=not network.row_by_row)
    count_bad_indices(file.proto)
    names = {old: f"weights-{number}" for number, old in enumerate(file.weights)}
    for old, new in names.items():
        (folder / new).write_bytes(file.weights[old])
    for entry in (entry for tensor in file.proto.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = names[entry.value]
    onnx.save(file.proto, folder / GRAPH)
    inputs = [value.name for value in fed_inputs(file.proto.graph)]
    (folder / _CALLING).write_text(json.dumps({"inputs": inputs, "conditions": conditions}))

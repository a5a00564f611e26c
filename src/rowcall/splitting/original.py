"""The model that is to be cut: what is known of it, its answers to a few inputs, and its graph."""

import json
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from google.protobuf.message import DecodeError

from rowcall import host
from rowcall.backends.onnx import edits as onnx_edits
from rowcall.backends.onnx import file as onnx_file
from rowcall.backends.onnx import graph as onnx_graph
from rowcall.backends.onnx.model import OnnxModel
from rowcall.backends.onnx.session import attach_weights
from rowcall.backends.pipeline.plan import Whole
from rowcall.checks.made_up_rows import made_up_requests
from rowcall.device import Device
from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.graph import place, placement, unmark_edges
from rowcall.graph.markers import DOMAIN
from rowcall.loading import open_model
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, call, title_of, verdict_of
from rowcall.models.model_files import ModelFiles
from rowcall.models.names import HUB
from rowcall.tensors import Tensors, take_rows

_PROFILED_RUNS = 5


class Original:
    """Its session is closed before any stage is loaded, so that the two never share the memory."""

    def __init__(self, model: object, scratch: Path, *, example: object, **options: Any) -> None:
        model, self._devices = _unmarked(model, scratch)
        if isinstance(model, OnnxModel):  # the caller's own stays open
            options["outputs"] = options["outputs"] or model.options.outputs
            if options["independence"] == "auto" and verdict_of(model).declared:
                options["independence"] = model.independence
            whole: Model = OnnxModel(model.source, ModelConfig(**options))
        elif isinstance(model, str) and model.startswith(HUB):
            whole = OnnxModel(_downloaded(model), ModelConfig(**options))
        else:
            whole = open_model(model, ModelConfig(**options))
        if not isinstance(whole, OnnxModel):
            raise InvalidInput(f"only an ONNX model can be split, got {title_of(whole)}")
        with closing(whole):
            self._source, self._outputs, self.path = whole.source, whole.options.outputs, whole.source.path
            self.facts = Whole.of(whole, row_by_row=whole.row_by_row)
            #: Inputs that it runs. The last is the most like real work.
            self.samples = made_up_requests(whole, whole.categories)
            self.samples += [] if example is None else [whole.signature.check(example)]
            if not self.samples:
                raise InvalidInput(
                    f"{self.path} runs none of the inputs that were made up to check its stages: give real "
                    "ones with ",
                    Option("example"),
                )
            self.answers = [call(whole, sample) for sample in self.samples]
        host.release_memory()

    def batches(self) -> list[Tensors]:
        """The samples as the graph gets them."""
        return [take_rows(s, slice(1)) if self.facts.row_by_row else dict(s) for s in self.samples]

    def graph(self) -> ir.Model:
        """As it is run. External weights stay in their files, and are copied from there to their stage's."""
        proto = self._read().proto
        if proto.graph.sparse_initializer:
            raise InvalidInput(f"{self.path} has sparse weights, which cannot be split: make them dense")
        model = _in_ir(proto, self.path)
        for value in model.graph.initializers.values():
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                # onnx_ir follows no link out of a folder, and the Hugging Face cache is made of those.
                file = (self.path.parent / tensor.location).resolve()
                value.const_value = ir.ExternalTensor(
                    *(file.name, tensor.offset, tensor.length, tensor.dtype),
                    shape=tensor.shape,
                    name=tensor.name,
                    base_dir=file.parent,
                )
        if self._devices:
            edges = {value.name for value in (*model.graph.inputs, *model.graph.outputs)}
            place(model, {name: device for name, device in self._devices.items() if name in edges})
        return model

    def types_of(self, names: Sequence[str]) -> dict[str, ir.DataType]:
        with closing(OnnxModel(self._source, ModelConfig(outputs=list(names)))) as model:
            return {
                spec.name: ir.DataType.STRING if spec.is_string else ir.DataType.from_numpy(spec.dtype)
                for spec in model.signature.outputs
            }

    def seconds_by_tensor(self, scratch: Path) -> dict[str, float]:
        """What the runtime's profiler measures for each node, under the name of its first output."""
        file = self._read()
        for number, node in enumerate(onnx_graph.all_nodes(file.proto)):
            node.name = f"inner {number}"
        tensors = {}
        for number, node in enumerate(file.proto.graph.node):
            node.name = f"node {number}"
            if node.op_type != "Constant":
                tensors[f"{node.name}_kernel_time"] = next(filter(None, node.output), "")

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        # Fused nodes would have new names.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling, options.profile_file_prefix = True, str(scratch / "profile")
        proto = file.proto.SerializeToString()
        held = attach_weights(options, proto, file.weights)
        try:
            session = onnxruntime.InferenceSession(proto, options, ["CPUExecutionProvider"])
            del held
            for _ in range(_PROFILED_RUNS):
                session.run(None, self.batches()[-1])
        except Exception as error:
            raise ModelError(f"cannot time the nodes of {self.path}: {error}") from error

        times: dict[str, list[float]] = {}
        for event in json.loads(Path(session.end_profiling()).read_bytes()):
            times.setdefault(event["name"], []).append(event["dur"] / 1e6)
        # The least of the runs, since whatever else the machine does only adds.
        seconds = {tensors[name]: min(times[name]) for name in tensors.keys() & times.keys()}
        # The runtime replaces the call of a function by its body, so the calls share the time that is left.
        calls = [tensors[name] for name in tensors.keys() - times.keys()]
        left = sum(min(each) for name, each in times.items() if name.startswith("_inlfunc_"))
        return {**seconds, **{name: left / len(calls) for name in calls}}

    def _read(self) -> onnx_file.OnnxFile:
        """With the edits that loading makes."""
        file = onnx_file.read(self._source)
        onnx_edits.adapt(file.proto, self._outputs, any_batch=not self.facts.row_by_row)
        return file


def _unmarked(model: object, scratch: Path) -> tuple[object, dict[str, Device]]:
    """What `load` can take, and the devices of its edges."""
    if isinstance(model, str | os.PathLike) and (proto := _marked(path := Path(model).expanduser())):
        model = _in_ir(proto, path)
        ir.external_data.set_base_dir(model.graph, path.parent)
    if not isinstance(model, ir.Model):
        return model, {}
    devices, copy = placement(model), model.clone()
    unmark_edges(copy)
    tensors = (value.const_value for graph in copy.graphs() for value in graph.initializers.values())
    apart = any(isinstance(t, ir.ExternalTensor) or (t and t.nbytes > 1 << 20) for t in tensors)
    ir.save(copy, scratch / "model.onnx", external_data="model.onnx.data" if apart else None)
    return scratch / "model.onnx", devices


def _downloaded(address: str) -> ModelFiles:
    """The graph alone, where `load` would put the repository's tokenizer before it."""
    from rowcall.backends.huggingface.download import Repository

    hub = Repository(address)
    if not (hub.file or "").lower().endswith(".onnx"):
        raise InvalidInput(f"expected an ONNX file, as in hf://owner/repo/onnx/model.onnx, got {address}")
    return ModelFiles(hub.folder / str(hub.file), fetch=hub.fetch)


def _in_ir(proto: onnx.ModelProto, path: Path) -> ir.Model:
    try:
        return ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidInput(f"{path} cannot be split, since onnx_ir cannot read it: {cause}") from None


def _marked(path: Path) -> onnx.ModelProto | None:
    with suppress(OSError, DecodeError):  # `load` will say what is wrong with it
        if path.suffix.lower() == ".onnx":
            proto = onnx.load_model_from_string(path.read_bytes())
            return proto if any(opset.domain == DOMAIN for opset in proto.opset_import) else None
    return None

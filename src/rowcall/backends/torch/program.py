"""A program that `torch.export` made, as an object or a .pt2 file."""

import io
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_unflatten

from rowcall.backends.torch.conversion import Tensor, named, numpy_type
from rowcall.backends.torch.model import TorchModel
from rowcall.errors import ModelError
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, fingerprint_of, set_verdict, verdict_of
from rowcall.models.model_files import ModelFiles
from rowcall.models.multi_device import on_each_device
from rowcall.models.verdict import Verdict
from rowcall.tensors import Signature, Tensors, TensorSpec, join_rows, row_count, take_rows


def load(program: object, config: ModelConfig) -> Model:
    source = ModelFiles(program) if isinstance(program, Path) else _saved(program)
    return on_each_device(partial(ProgramModel, source), config)


class ProgramModel(TorchModel):
    """Its graph has no state, unless it was exported while training: the probe then finds it coupled."""

    thread_safe = True

    def __init__(self, source: ModelFiles, options: ModelConfig) -> None:
        super().__init__(str(source.path), options.one_device)
        self._recipe = source, options.for_other_process()
        data = source.read(source.path.name)
        source.release()
        self.traits = replace(self.traits, size_bytes=len(data), files=source.paths())
        self.fingerprint = fingerprint_of(source.digest(source.path.name), "pt2", self._device.kind)
        program = _loaded(data, source.path)
        if program.graph_signature.buffers_to_mutate:
            self.thread_safe = False
        placeholders = {
            node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
        }
        # An argument that was no tensor is a constant of the graph, which still wants to be given it.
        self._arguments = {
            spec.arg.name: getattr(spec.arg, "value", placeholders[spec.arg.name])
            for spec in program.graph_signature.input_specs
            if spec.kind.name == "USER_INPUT"
        }
        self._nesting = program.call_spec.in_spec
        inputs = {name: value for name, value in self._arguments.items() if torch.is_tensor(value)}
        self._types = {name: value.dtype for name, value in inputs.items()}
        outputs = _outputs(program)
        self._most_rows = _most_rows(program, inputs, outputs)
        self.signature = Signature(*(self._specs(side) for side in (inputs, outputs)))
        self._arguments = {name: None if name in inputs else v for name, v in self._arguments.items()}
        self._module = move_to_device_pass(program, self._runner.target).module()
        self._examine()
        if chance := _random_operator(program):
            reason = f"it is random: its graph holds {chance}. Was it exported without eval()?"
            set_verdict(self, Verdict("coupled", reason, random=True, row_for_row=True))
        elif not all(spec.has_rows for spec in self.signature.inputs):
            reason = f"{verdict_of(self).reason}; export it with dynamic_shapes for batches"
            set_verdict(self, Verdict("coupled", reason))

    def run(self, inputs: Tensors) -> Tensors:
        """A limit on the rows is met in several runs. That would change a coupled model's answers."""
        step = self._most_rows
        if not step or (step > 1 and self.independence == "coupled") or row_count(inputs) <= step:
            return super().run(inputs)
        return join_rows(
            [self.run(take_rows(inputs, slice(n, n + step))) for n in range(0, row_count(inputs), step)]
        )

    def _apply(self, tensors: dict[str, Tensor]) -> object:
        given = self._arguments | {name: tensor.to(self._types[name]) for name, tensor in tensors.items()}
        positional, keywords = tree_unflatten(list(given.values()), self._nesting)
        return self._module(*positional, **keywords)

    def _specs(self, tensors: dict[str, Tensor]) -> list[TensorSpec]:
        specs = []
        for name, tensor in tensors.items():
            shape = [n if isinstance(n, int) else None for n in tensor.shape]
            shape = [None, *shape[1:]] if self._most_rows == 1 else shape
            specs.append(TensorSpec(name, numpy_type(tensor.dtype), shape))
        return specs

    def close(self) -> None:
        """The graph's module refers to itself, so only the collector would free its weights."""
        if self._module is not None:
            self._module.to("meta")
        super().close()

    def __reduce__(self) -> tuple[object, ...]:
        return ProgramModel, self._recipe


def _saved(program: Any) -> ModelFiles:
    """An object is saved, which gives it a fingerprint and a way to other processes."""
    torch.export.save(program, file := io.BytesIO())
    return ModelFiles(Path("program.pt2"), {"program.pt2": file.getvalue()}, keep=True)


def _loaded(data: bytes, path: Path) -> Any:
    try:
        return torch.export.load(io.BytesIO(data))
    except Exception as error:
        raise ModelError(f"{path} is not a program from torch.export.save: {error}") from error


def _outputs(program: Any) -> dict[str, Tensor]:
    (node,) = program.graph.find_nodes(op="output")
    specs = program.graph_signature.output_specs
    values = [
        getattr(value, "meta", {}).get("val")
        for value, spec in zip(node.args[0], specs, strict=True)
        if spec.kind.name == "USER_OUTPUT"
    ]
    return named(tree_unflatten(values, program.call_spec.out_spec))


def _random_operator(program: Any) -> str | None:
    for node in (n for m in program.graph_module.modules() if hasattr(m, "graph") for n in m.graph.nodes):
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            names = node.target._schema.arguments
            given = {a.name: a.default_value for a in names if a.has_default_value()} | node.kwargs
            given |= dict(zip((a.name for a in names), node.args, strict=False))
            # Dropout, attention and recurrent layers carry the tag even where these switch chance off.
            if all(given.get(switch, True) for switch in ("train", "training", "p", "dropout", "dropout_p")):
                return str(node.target)
    return None


def _most_rows(program: Any, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> int:
    """The rows that one run may have, or 0 if the program names no limit."""
    lengths = [tensor.shape[0] if tensor.ndim else 0 for tensor in (*inputs.values(), *outputs.values())]
    if all(isinstance(length, int) for length in lengths):
        return int(set(lengths) == {1})
    ranges = program.range_constraints
    bounds = [ranges[n.node.expr] for n in lengths if not isinstance(n, int) and n.node.expr in ranges]
    if any(bound.lower > 2 for bound in bounds):  # no row runs alone, so nothing shows that rows may be split
        return 0
    return min((int(bound.upper) for bound in bounds if bound.upper < 1 << 31), default=0)

"""A `torch.nn.Module` of the user's."""

import copy
import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch

from rowcall.backends.torch import guess_inputs
from rowcall.backends.torch.conversion import Tensor, as_array, named, numpy_type, widened
from rowcall.backends.torch.model import TorchModel
from rowcall.errors import InvalidInput, ModelError, Option
from rowcall.models.config import ModelConfig
from rowcall.models.model import Model, try_example
from rowcall.models.multi_device import on_each_device
from rowcall.models.wrapper import Adapter
from rowcall.tensors import Signature, Tensors, TensorSpec, listed, take_rows


def load(module: Any, config: ModelConfig) -> Model:
    model = on_each_device(partial(ModuleModel, module), config)
    return try_example(model, config.example) if config.signature else model  # otherwise it has been run


class ModuleModel(TorchModel, Adapter):
    """It runs a copy, so the caller's module keeps its mode and its device, and may go on training."""

    def __init__(self, module: Any, options: ModelConfig, *, own: bool = False) -> None:
        weights = [*module.parameters(), *module.buffers()]
        if not options.devices:
            options = replace(options, device=[str(w.device) for w in weights[:1]] or None)
        super().__init__(type(module).__name__, options.one_device)
        self._module = (module if own else _copied(module)).eval().to(self._runner.target)
        self._floats = next((w.dtype for w in weights if w.is_floating_point()), None)
        self._declared = options.signature
        self.classes = guess_inputs.classes(module)
        if self.traits.on_gpu:
            for layer in self._module.modules():
                if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag):
                    layer.register_forward_pre_hook(_check_indices, with_kwargs=True)
        self._describe(options.example)
        self._examine()

    def replicate(self) -> "ModuleModel":
        replica = object.__new__(type(self))  # `copy` would use a subclass's `__reduce__`, and load it again
        vars(replica).update(vars(self), _module=_copied(self._module))
        return replica

    @property
    def wrapped(self) -> object:  # type: ignore[override]
        return self._module

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_runner": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TorchModel.__init__(self, state["_title"], state["_device"])
        vars(self).update(state, _runner=self._runner)

    def _apply(self, tensors: dict[str, Tensor]) -> object:
        if self._floats is not None and self._floats != widened(self._floats):
            tensors = {n: t.to(self._floats) if t.is_floating_point() else t for n, t in tensors.items()}
        if self._by_name:
            result = self._module(**tensors)
        else:
            result = self._module(*(tensors[name] for name in self._names))
        return result if self._declared is None else _as_declared(named(result), self._declared)

    def _describe(self, example: object) -> None:
        parameters = _parameters(self._module)
        if self._declared is not None:
            inputs, samples = list(self._declared.inputs), []
        elif example is not None:
            rows = self._rows_of(example, [n for n, p in parameters.items() if p.kind != p.VAR_POSITIONAL])
            inputs = [TensorSpec(name, a.dtype, (None, *a.shape[1:])) for name, a in rows.items()]
            samples = [take_rows(rows, [0]), take_rows(rows, [0, -1])]
        else:
            first = next((n for n, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD), "x")
            inputs = guess_inputs.inputs(self._module, first, numpy_type(self._floats or torch.float32))
            samples = guess_inputs.trial_batches(self._module, inputs)
        self._names = [spec.name for spec in inputs]
        open_ended = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        self._by_name = set(self._names) <= set(parameters) or (open_ended and isinstance(example, Mapping))
        if not self._by_name and len(inputs) > 1 and isinstance(example, Mapping):
            raise InvalidInput(
                Option("example"),
                f": expected the names of forward's parameters, {listed(parameters)}, "
                f"got {listed(self._names)}",
            )
        if any(spec.is_string for spec in inputs):
            raise InvalidInput("a PyTorch module takes numbers, not strings")
        if self._declared is not None:
            self.signature = self._declared
            return
        try:
            if not inputs:
                raise ModelError("its first layer does not tell")
            self._learn(inputs, samples)
        except ModelError as error:
            if example is not None:
                raise
            raise InvalidInput(
                f"{self._title} cannot describe its tensors: load it with ",
                Option("example"),
                f", a few real rows, or with a signature ({error})",
            ) from None

    def _rows_of(self, example: object, parameters: list[str]) -> Tensors:
        """A tuple is forward's arguments. Floats take the weights' type, as NumPy's are wider by default."""
        if not isinstance(example, Mapping):
            values = example if isinstance(example, tuple) else (example,)
            names = [*parameters, *(f"input_{index}" for index in range(len(parameters), len(values)))]
            example = dict(zip(names, values, strict=False))
        rows = {name: np.asarray(as_array(value)) for name, value in example.items()}
        if not rows or not all(array.ndim and len(array) for array in rows.values()):
            raise InvalidInput(Option("example"), ": expected at least one row of each input")
        if self._floats is None:
            return rows
        return {n: a.astype(numpy_type(self._floats)) if a.dtype.kind == "f" else a for n, a in rows.items()}


def _parameters(module: Any) -> Mapping[str, inspect.Parameter]:
    if isinstance(module, torch.jit.ScriptModule):
        names = [argument.name for argument in module.forward.schema.arguments[1:]]
        return {name: inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names}
    return inspect.signature(getattr(module, "_orig_mod", module).forward).parameters


def _copied(module: Any) -> Any:
    # A tensor that training computed and left on a layer refuses to be copied with its history.
    left = (v for layer in module.modules() for v in vars(layer).values() if torch.is_tensor(v))
    copies: dict[int, Any] = {id(t): t.detach().clone() for t in left if not t.is_leaf}
    try:
        copied = copy.deepcopy(module, copies)
    except Exception as error:
        raise ModelError(f"cannot copy {type(module).__name__}, which must stay as it is: {error}") from error
    for layer in copied.modules():
        own = vars(layer)
        own.update({name: _rebound(f, copies) for name, f in own.items() if inspect.isfunction(f)})
    return copied


def _rebound(function: Any, copies: dict[int, Any]) -> Any:
    """`deepcopy` leaves a lambda as it is, so it would go on using the original's layers."""
    cells = function.__closure__ or ()
    with suppress(ValueError):  # a cell is empty
        if any(id(cell.cell_contents) in copies for cell in cells):
            cells = tuple(CellType(copies.get(id(c.cell_contents), c.cell_contents)) for c in cells)
            made = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
            made.__kwdefaults__ = function.__kwdefaults__
            return made
    return function


def _as_declared(outputs: dict[str, Tensor], signature: Signature) -> dict[str, Tensor]:
    names = [spec.name for spec in signature.outputs]
    if set(names) <= set(outputs):
        return {name: outputs[name] for name in names}
    if len(names) != len(outputs) or (len(names) > 1 and "output_0" not in outputs):
        raise ModelError(f"expected the module to return {listed(names)}, got {listed(outputs)}")
    return dict(zip(names, outputs.values(), strict=True))


def _check_indices(layer: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
    """On a GPU an index out of range is an assertion, after which no request of this process would run."""
    if type(layer).forward not in (torch.nn.Embedding.forward, torch.nn.EmbeddingBag.forward):
        return  # a subclass may take anything
    indices = arguments[0] if arguments else keywords["input"]
    if ((indices < 0) | (indices >= layer.num_embeddings)).any():
        raise IndexError(f"expected indices from 0 to {layer.num_embeddings - 1}")

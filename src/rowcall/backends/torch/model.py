"""What the PyTorch backends share: running in inference mode, sorting errors, and the probe."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from rowcall.backends.kinds import TorchNetwork
from rowcall.backends.onnx.output_shapes import true_outputs
from rowcall.backends.torch.conversion import Tensor, named
from rowcall.backends.torch.devices import Cpu, Gpu, join_pinned
from rowcall.checks.closeness import OTHER_BATCH
from rowcall.checks.made_up_rows import made_up_rows
from rowcall.checks.probe import probe
from rowcall.device import Device
from rowcall.errors import InvalidInput, ModelError, OutOfMemory, RowcallError
from rowcall.models.model import GPU_CALLS, call, set_verdict
from rowcall.models.traits import Traits
from rowcall.models.verdict import UNDECIDED, from_inputs, without_rows
from rowcall.tensors import Signature, Tensors, TensorSpec, row_count, shape_text, take_rows


class TorchModel(TorchNetwork):
    """A subclass sets `_module` and `signature`, and then calls `_examine`."""

    _module: Any
    _squeezed: Sequence[str] = ()  # the outputs that lose their row axis in a batch of one row

    def __init__(self, title: str, device: Device) -> None:
        self._title, self._device, self._runner = (
            title,
            device,
            Cpu() if device.kind == "cpu" else Gpu(device),
        )
        # On the CPU, PyTorch shares each run among the cores itself.
        on_gpu = device.kind == "cuda"
        self.concurrency = GPU_CALLS if on_gpu else 1
        self.traits = Traits(
            platform="pytorch", on_gpu=on_gpu, not_warmed=True, join_rows=join_pinned if on_gpu else None
        )

    @abstractmethod
    def _apply(self, tensors: dict[str, Tensor]) -> object:
        """Call the module."""

    def run(self, inputs: Tensors) -> Tensors:
        if self._module is None:
            raise ModelError(f"{self._title} has been closed")
        try:
            with torch.inference_mode():
                outputs = self._runner.run(lambda tensors: named(self._apply(tensors)), inputs)
            if self._squeezed and row_count(inputs) == 1:
                outputs |= {name: outputs[name][None] for name in self._squeezed}
            return outputs
        except RowcallError:
            raise
        except Exception as error:
            failure = self._classify_error(error, inputs)
        raise failure  # with no context, whose frames would keep the batch's tensors on the device

    def as_module(self) -> Any:
        """A module from the signature's inputs to its outputs, both in order, for an exporter."""
        names = [spec.name for spec in self.signature.inputs]

        def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = named(self._apply(dict(zip(names, tensors, strict=True))))
            return tuple(outputs[spec.name] for spec in self.signature.outputs)

        module = torch.nn.Module()
        module.inner, module.forward, module.training = self._module, forward, False
        return module

    def close(self) -> None:
        self._module = None
        if self.traits.on_gpu:
            torch.cuda.empty_cache()

    def __repr__(self) -> str:
        return f"<PyTorch model {self._title}>"

    def _learn(self, inputs: Sequence[TensorSpec], samples: Sequence[Tensors]) -> None:
        """Set the signature. An output's axis is free if it differs between the samples."""
        answers = [self.run(sample) for sample in samples]
        outputs = []
        for name, array in answers[0].items():
            shapes = [answer[name].shape for answer in answers]
            axes = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False)]
            outputs.append(TensorSpec(name, array.dtype, axes if len(set(map(len, shapes))) == 1 else None))
        self.signature, self.traits = Signature(inputs, outputs), replace(self.traits, loose_shapes=True)

    def _examine(self) -> None:
        """Decide on independence. Running made-up rows also warms the module."""
        found = from_inputs(self.signature) or without_rows(self.signature.outputs, "output")
        run = partial(call, self)
        if found is None and (rows := self._made_up_rows()):
            with suppress(RowcallError):
                # On a GPU, PyTorch computes in TF32 by default, which is about as precise as float16.
                tolerance = OTHER_BATCH.no_finer_than(2) if self.traits.on_gpu else OTHER_BATCH
                found = probe(run, *rows, kind="made-up", tolerance=tolerance)
            example = {name: array[:1].copy() for name, array in rows[0].items()}
            self.traits = replace(self.traits, example=example, not_warmed=False)
        set_verdict(self, found or UNDECIDED)
        self.traits = replace(self.traits, trusted_io=self.independence == "independent")

    def _made_up_rows(self) -> tuple[Tensors, Tensors] | None:
        """They also show which outputs end in `squeeze()`. Until that is known, no shape is an error."""
        run, traits = partial(call, self), self.traits
        self.traits = replace(traits, loose_shapes=True)
        if rows := made_up_rows(run, self.signature, {}):
            with suppress(RowcallError):
                outputs, self._squeezed = true_outputs(run, self.signature, rows[0])
                if self._squeezed:
                    self.signature = Signature(self.signature.inputs, outputs)
        self.traits = traits
        try:
            if rows and not traits.loose_shapes:
                run(take_rows(rows[0], [0]))
        except RowcallError:
            return None
        return rows

    def _classify_error(self, error: Exception, inputs: Tensors) -> RowcallError:
        shapes = ", ".join(f"{name!r} of shape {shape_text(a.shape)}" for name, a in inputs.items())
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, MemoryError) or re.search("out of memory|can't allocate|ALLOC_FAILED", cause):
            return OutOfMemory(f"{self._device} has too little memory for {shapes}")
        # It has run other rows, so what its own checks raise is about these.
        is_a_check = isinstance(error, IndexError | ValueError | AssertionError | RuntimeError)
        if is_a_check and not self.traits.not_warmed and not re.search("(?i)cuda|cudnn|cublas", cause):
            return InvalidInput(f"the model refused the input {shapes}: {cause}")
        return ModelError(f"{self._title} failed on {shapes}: {cause}")

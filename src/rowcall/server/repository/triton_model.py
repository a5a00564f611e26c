"""A model with the shapes and the labels that its config.pbtxt gives it."""

import math
from collections.abc import Mapping
from dataclasses import astuple, replace

from rowcall.errors import ModelError
from rowcall.models.model import Model, fingerprint_of, set_verdict
from rowcall.models.verdict import Verdict
from rowcall.models.wrapper import Wrapper
from rowcall.server.repository.triton_config import FILE, Reshape, TensorSettings
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, listed, shape_text
from rowcall.tensors.methods import DEFAULT


class ConfiguredModel(Wrapper):
    def __init__(self, model: Model, settings: TensorSettings) -> None:
        super().__init__(model, settings)
        self._settings, self._batch = settings, int(settings.has_batch_axis)
        self._inputs, self._outputs = (
            {each.name: each for each in settings.reshapes if each.side == side}
            for side in ("input", "output")
        )
        if unknown := self._inputs.keys() - {spec.name for spec in model.signature.inputs}:
            raise ModelError(f"{FILE} reshapes the input {listed(sorted(unknown))}, which the model lacks")
        self.signature = Signature(
            [self._as_seen(spec, self._inputs.get(spec.name)) for spec in model.signature.inputs],
            [self._as_seen(spec, self._outputs.get(spec.name)) for spec in model.signature.outputs],
        )
        self.traits = replace(model.traits, join_rows=None)
        if self._inputs:
            self.traits = replace(self.traits, example=None, check_hits=None)
        self.classes = self._labels() or model.classes
        if settings.reshapes and not settings.has_batch_axis:
            set_verdict(self, Verdict("coupled", f"{FILE} reshapes its tensors, and has no max_batch_size"))
        if model.fingerprint and (settings.reshapes or settings.labels):
            self.fingerprint = fingerprint_of(b"", model.fingerprint, astuple(settings))

    @property
    def methods(self) -> Mapping[str, Model]:
        """The tensors come first, since Triton's clients expect the metadata to match the config."""
        return {DEFAULT: self, **super().methods}

    def run(self, inputs: Tensors, **config: str) -> Tensors:
        fed = {name: self._reshaped(inputs[name], r.dims, r.shape) for name, r in self._inputs.items()}
        outputs = self.wrapped.run(inputs | fed, **config)
        given = (r for r in self._outputs.values() if r.name in outputs)
        return outputs | {r.name: self._reshaped(outputs[r.name], r.shape, r.dims) for r in given}

    def _reshaped(self, array: Array, old: tuple[int, ...], new: tuple[int, ...]) -> Array:
        rows, rest = array.shape[: self._batch], array.shape[self._batch :]
        free = iter([length for length, axis in zip(rest, old, strict=True) if axis < 0])
        return array.reshape((*rows, *(next(free) if axis < 0 else axis for axis in new)))

    def _as_seen(self, spec: TensorSpec, reshape: Reshape | None) -> TensorSpec:
        if reshape is None:
            return spec
        dims, shape = reshape.dims, reshape.shape
        problem = f"{FILE} reshapes the {reshape.side} {spec.name!r} between {list(dims)} and {list(shape)}"
        if (math.prod(dims), dims.count(-1)) != (math.prod(shape), shape.count(-1)):
            raise ModelError(f"{problem}, which differ in size")
        own = (-1,) * (self._batch + len(shape)) if spec.shape is None else spec.shape
        rows, rest = own[: self._batch], own[self._batch :]
        if len(rest) != len(shape) or any(
            a not in (None, -1, b) and b >= 0 for a, b in zip(rest, shape, strict=True)
        ):
            raise ModelError(f"{problem}, but the model has {shape_text(spec.shape)}")
        return TensorSpec(spec.name, spec.dtype, (*rows, *dims)).with_column(spec.column)

    def _labels(self) -> tuple[str, ...] | None:
        """A model has one list of classes, for whichever output has that many values a row."""
        found = set()
        for spec in self.signature.outputs:
            if labels := self._settings.labels.get(spec.name):
                axes = (spec.shape or (None,))[int(spec.has_rows and len(spec.shape or ()) > 1) :]
                count = math.prod(axis or 0 for axis in axes) or len(labels)
                if len(labels) < count:
                    raise ModelError(
                        f"{FILE} gives {len(labels)} labels for the {count} values of {spec.name!r}"
                    )
                found.add(labels[:count])
        if len(found) > 1:
            raise ModelError(
                f"{FILE} gives its outputs different labels, and a model has one list of classes"
            )
        return found.pop() if found else None

"""Inputs that a Triton model declares as optional."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rowcall.tensors import Signature, Tensors
from rowcall.tensors.rows import loose_row_count
from rowcall.tensors.signature import column_names


class WithOptionalInputs(Signature):
    """An input that a request leaves out has no values in any row: its shape is [rows, 0].

    Requests are batched and cached by their rows' shapes, so those with and without it are never mixed.
    """

    optional: frozenset[str]

    def __init__(self, signature: Signature, optional: Collection[str]) -> None:
        super().__init__(signature.inputs, signature.outputs)
        object.__setattr__(self, "optional", frozenset(optional))

    def check(self, inputs: object) -> Tensors:
        if isinstance(inputs, Mapping):
            inputs = given = self.without_absent(inputs)
        elif isinstance(inputs, list | tuple):
            given = {name: None for record in inputs if isinstance(record, Mapping) for name in record}
        else:
            given = dict.fromkeys(column_names(inputs) or ())
        specs = [spec for spec in self.inputs if spec.name in given or spec.name not in self.optional]
        checked = Signature(specs, self.outputs).check(inputs)
        shape = loose_row_count(checked), 0
        absent = {
            spec.name: np.empty(shape, object if spec.is_string else spec.dtype) for spec in self.inputs
        }
        return absent | checked

    def without_absent(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in inputs.items()
            if name not in self.optional or getattr(value, "shape", ())[1:] != (0,)
        }

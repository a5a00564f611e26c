"""What a model takes and gives, and the check of a request against it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput, UnsuitedOption, WrongInputs
from rowcall.tensors.records import RecordReader
from rowcall.tensors.spec import Tensors, TensorSpec, names_for


def listed(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names)) or "none"


def column_names(data: object) -> list[Any] | None:
    """Those of an Arrow table or of a pandas or Polars frame, and None for anything else."""
    names = getattr(data, "column_names" if hasattr(type(data), "column_names") else "columns", None)
    return None if names is None else list(names)


def _with_rank_and_row(spec: TensorSpec) -> tuple[TensorSpec, int | None, tuple[int | None, ...]]:
    """The rank is None unless type and shape alone show that an array is good."""
    is_plain = spec.dtype.kind in "biuf" and spec.shape and spec.has_rows
    return spec, len(spec.shape or ()) if is_plain else None, (spec.shape or ())[1:]


@dataclass(frozen=True, init=False)
class Signature:
    """A model's inputs and outputs, each in order."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def __init__(self, inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]) -> None:
        for side, specs in (("inputs", tuple(inputs)), ("outputs", tuple(outputs))):
            if not all(isinstance(spec, TensorSpec) for spec in specs):
                raise InvalidInput(f"a signature's {side} must be TensorSpec objects, got {listed(specs)}")
            if len({spec.name for spec in specs}) < len(specs):
                raise InvalidInput(f"a signature's {side} repeat a name: {listed(s.name for s in specs)}")
            object.__setattr__(self, side, specs)
        if not self.outputs:
            raise InvalidInput("a signature needs at least one output")
        self._expected: list[tuple[TensorSpec, int | None, tuple[int | None, ...]]]
        object.__setattr__(self, "_expected", list(map(_with_rank_and_row, self.inputs)))
        self._from_records: RecordReader
        object.__setattr__(self, "_from_records", RecordReader(self.inputs))

    @cached_property
    def takes_whole(self) -> bool:
        """Whether some input has no axis for rows. One record then holds each input whole."""
        return any(spec.is_whole for spec in self.inputs)

    def check(self, inputs: object) -> Tensors:
        """A request's inputs in signature order, each checked.

        A bare array serves a one-input model. A data frame gives each input the column of its name.
        A list of dicts holds a row in each.
        """
        specs = self.inputs
        if type(inputs) is np.ndarray and len(specs) == 1:
            return {specs[0].name: specs[0].check(inputs)}
        if type(inputs) is list and inputs and type(inputs[0]) is dict:  # tests for a `Mapping` are slow
            return self._from_records(inputs)
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            if isinstance(inputs, list | tuple) and self._are_records(inputs):
                return self._from_records(inputs)
            if (columns := column_names(inputs)) is not None and self._takes_columns(columns):
                return self._from_frame(inputs, columns)
            if len(specs) != 1:
                raise WrongInputs(
                    "expected a data frame, a list of records or a dict of arrays with the inputs "
                    f"{listed(s.name for s in specs)}, got {type(inputs).__name__}"
                )
            if columns and (order := specs[0].column.matrix_order(columns)):
                inputs = np.column_stack([inputs[name] for name in order])  # type: ignore[index]
            return {specs[0].name: specs[0].check(inputs)}
        checked: Tensors = {}
        if type(inputs) is dict and len(inputs) == len(specs):
            # A table's row has dozens of inputs, and a call for each would take longer than its model.
            for spec, rank, row in self._expected:
                if (value := inputs.get(spec.name)) is None:
                    break
                is_ready = type(value) is np.ndarray and value.ndim == rank and value.dtype == spec.dtype
                checked[spec.name] = (
                    value if is_ready and (not row or value.shape[1:] == row) else spec.check(value)
                )
            else:
                return checked
        for spec, name in zip(specs, names_for(specs, inputs), strict=True):
            if name is None or len(inputs) != len(specs):
                raise WrongInputs(
                    f"expected the inputs {listed(s.name for s in specs)}, got {listed(inputs)}"
                )
            checked[spec.name] = spec.check(inputs[name])
        return checked

    def _are_records(self, rows: Sequence[object]) -> bool:
        return isinstance(rows[0], Mapping) if rows else len(self.inputs) > 1

    def _takes_columns(self, columns: list[Any]) -> bool:
        """Otherwise the frame is one matrix."""
        if len(self.inputs) != 1:
            return True
        (spec,) = self.inputs
        return spec.column.by_name or (spec.shape in ((None,), (None, 1)) and spec.name in columns)

    def _from_frame(self, frame: Any, columns: list[Any]) -> Tensors:
        named = list(zip(self.inputs, names_for(self.inputs, columns), strict=True))
        if absent := [spec.name for spec, name in named if name is None]:
            raise WrongInputs(f"the data frame lacks {listed(absent)}; its columns are {listed(columns)}")
        return {spec.name: spec.check(frame[name]) for spec, name in named}

    def select(self, outputs: Iterable[str] | str | None) -> tuple[str, ...]:
        """The names of the outputs that a request asks for, each once. Naming none means all."""
        known = tuple(spec.name for spec in self.outputs)
        names = (outputs,) if isinstance(outputs, str) else tuple(dict.fromkeys(outputs or ()))
        for name in names:
            if name not in known:
                raise UnsuitedOption(
                    f"unknown output {name!r}: the model has {listed(known)}", option="outputs"
                )
        return names or known

"""An estimator's inputs as tensors, and those tensors as the table that it was trained on."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rowcall.backends.fingerprint_texts import table_text
from rowcall.backends.frames import data_frame
from rowcall.backends.sklearn.columns import NUMBER, Inferred
from rowcall.backends.sklearn.input_schema import InputSchema, is_table
from rowcall.errors import BadCategory
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, listed
from rowcall.tensors.casting import is_missing
from rowcall.tensors.column import SMALL_FLOATS, Column
from rowcall.tensors.spec import small_types

_MOST_LISTED = 10  # categories in an error
_INTEGER_ARITHMETIC = np.negative, np.reciprocal, np.square  # they truncate or overflow, where floats do not
_MAGNITUDES = np.array([1.0, 3.0, 0.1, 30.0, 1000.0, 0.001, 100.0])


class InputTable:
    def __init__(self, schema: InputSchema, functions: list[Any]) -> None:
        """`functions` are those that the estimator's steps apply."""
        ufuncs = {function for function in functions if isinstance(function, np.ufunc)}
        self._keeps_integers = not ufuncs.isdisjoint(_INTEGER_ARITHMETIC)
        # With no float32 beside them, small integers give float64. But the log of an int8 is a float16.
        self._small = Column(keeps_integers=self._keeps_integers).kept_types if ufuncs else SMALL_FLOATS
        self._form, self.names, self._packed = schema.form, schema.names, schema.packed
        self._columns = columns = schema.used
        self._read = {name: column for name, column in columns.items() if not column.is_dropped}
        self._labels = pd.Index(self.names)  # making it takes longer than making a small frame
        specs = [TensorSpec(name, column.dtype, (None,)) for name, column in columns.items()]
        numbers = all(
            c.kind == "number" and not c.as_objects and c.pandas_dtype is None for c in columns.values()
        )
        # Numbers of one type make one block, which pandas takes many times as fast as its columns.
        alike = len(specs) == len(self.names) and len({spec.dtype for spec in specs}) == 1
        self._is_block = numbers and alike and self._form != "flat"
        if self._packed:
            specs = [TensorSpec(self._packed, specs[0].dtype, (None, len(specs)))]
        self.specs = [spec.with_column(self._column_of(spec, schema.underscores)) for spec in specs]
        self._keeping: list[str] = []  # the inputs that keep small types
        #: The categories of the columns that have a fixed set of them.
        self.known = {name: c.known for name, c in self._columns.items() if c.known is not None}
        self.spellers = {name: c.speller for name, c in columns.items() if c.speller and c.is_text}

    @property
    def fingerprint_text(self) -> str:
        return table_text(self.specs, self._form, self.names, self._columns)

    @property
    def is_plain(self) -> bool:
        """Whether it is columns of numbers and categories, with no dates and no pandas type to restore."""
        return self._form != "flat" and not any(
            c.time or (c.pandas_dtype is not None and not c.unseen_is_missing) for c in self._read.values()
        )

    def columns(self, inputs: Tensors) -> Tensors:
        return dict(zip(self.names, inputs[self._packed].T, strict=True)) if self._packed else inputs

    def small_types(self, inputs: Tensors) -> str:
        """The letters of the inputs' types, or "" if the estimator computes as it does for float64."""
        return "" if self._small.isdisjoint(types := small_types(inputs, self._keeping)) else types

    def build(self, inputs: Tensors) -> Any:
        """A new frame or array: some estimators work in place."""
        if not (types := self.small_types(inputs)):
            inputs = inputs | {name: inputs[name].astype(float, copy=False) for name in self._keeping}
        if self._is_block and (not types or len({array.dtype for array in inputs.values()}) == 1):
            columns = () if self._packed else [inputs[name] for name in self.names]
            matrix = inputs[self._packed].copy() if self._packed else np.stack(columns).T
            return pd.DataFrame(matrix, columns=self._labels, copy=False) if self._form == "frame" else matrix
        inputs = self.columns(inputs)
        unused = np.full(len(next(iter(inputs.values()))), np.nan)
        convert = Column.to_pandas if self._form == "frame" else Column.to_numpy
        arrays = {
            n: convert(self._read[n], inputs[n], f"input {n!r}") if n in self._read else unused
            for n in self.names
        }
        if self._form == "frame":
            return data_frame(self._labels, list(arrays.values()))
        return (
            arrays[self.names[0]].copy() if self._form == "flat" else np.stack(list(arrays.values()), axis=1)
        )

    def refuse_unseen(self, inputs: Tensors) -> None:
        """For rows that the estimator has refused. An encoder only numbers the columns of its own branch."""
        for place, (name, values) in enumerate(self.columns(inputs).items()):
            if name in self.known and self._columns[name].refuses_unseen:
                known = self.known[name]
                if new := [v for v in values.tolist() if v not in known and v != "" and not is_missing(v)]:
                    what = f"{self._packed!r}, column {place}" if self._packed else repr(name)
                    some = listed(sorted(known, key=str)[:_MOST_LISTED]) + ", ..." * (
                        len(known) > _MOST_LISTED
                    )
                    raise BadCategory(
                        f"input {what}: expected one of {some}, got {new[0]!r:.80}", column=name
                    )

    def rows_of(self, example: Any) -> Tensors:
        """The example as checked inputs. It may hold other columns too."""
        self.allow_missing(self.missing_row())
        if isinstance(example, Mapping):
            example = {s.name: example[s.name] for s in self.specs if s.name in example} or example
        elif not is_table(example) and not self._packed and self._form != "flat":
            example = dict(zip(self.names, np.asarray(example, object).T, strict=False))
        return Signature(self.specs, self.specs).check(example)

    def made_up_rows(self, style: int) -> Tensors:
        """Seven rows. Each later `style`, of three, keeps to numbers that more estimators accept."""
        random, columns = np.random.default_rng(0), []
        for place, column in enumerate(self._columns.values()):
            if column.values:
                picks = [column.values[(place + row) % len(column.values)] for row in range(len(_MAGNITUDES))]
                columns.append(np.array(picks, object))
            else:
                signed = random.integers(-20, 21, len(_MAGNITUDES)) * _MAGNITUDES / 8
                columns.append([signed, np.abs(signed) + 1, signed > 0][style])
        return self._as_inputs(columns)

    def typical_row(self) -> Tensors:
        """One to show to people: a known category, or a number such as a scaler's mean."""
        row = [
            (c.values or [float(f"{np.nan_to_num(c.typical or 1):.4g}")])[0] for c in self._columns.values()
        ]
        return self._as_inputs([np.array([value], object) for value in row])

    def _as_inputs(self, columns: list[Array]) -> Tensors:
        pairs = zip(self.specs, [np.stack(columns, axis=1)] if self._packed else columns, strict=True)
        return {spec.name: array.astype(object if spec.is_string else spec.dtype) for spec, array in pairs}

    def missing_row(self) -> Tensors:
        """A row of missing values, for the inputs that have a way to hold one."""
        shape = (1, len(self.names)) if self._packed else (1,)
        gaps = {s.name: np.full(shape, np.nan, s.dtype) for s in self.specs if s.dtype.kind == "f"}
        texts = (
            s
            for s in self.specs
            if s.is_string and all(c.kind != "text" or c.feeds_vectorizer for c in self._within(s))
        )
        return gaps | {spec.name: np.full(shape, None, object) for spec in texts}

    def allow_missing(self, names: Collection[str]) -> None:
        # Those that are ambiguous get as far as `build`, which says why it refuses them.
        names = {
            *names,
            *(name for name in self.missing_row() if len(self._columns.get(name, NUMBER).missing_values) > 1),
        }
        self.specs = [s.with_column(replace(s.column, takes_missing=s.name in names)) for s in self.specs]

    def computed_on(self) -> list[str]:
        """The inputs of float64 whose steps would give other values for float32."""
        return [
            spec.name
            for spec in self.specs
            if spec.dtype == float
            and any(
                c.is_computed_on and not c.as_objects and c.pandas_dtype is None for c in self._within(spec)
            )
        ]

    def keep_small_types(self, names: list[str]) -> None:
        """These inputs reach the estimator in the type that they come in, as they would without rowcall."""
        self._keeping = names
        self.specs = [
            s.with_column(
                replace(s.column, keeps_small_types=s.name in names, keeps_integers=self._keeps_integers)
            )
            for s in self.specs
        ]

    def narrow(self) -> None:
        """Take float32, as some estimators that were trained on it insist."""
        self.specs = [
            TensorSpec(s.name, np.float32, s.shape).with_column(s.column) if s.dtype == float else s
            for s in self.specs
        ]

    def _within(self, spec: TensorSpec) -> list[Inferred]:
        return list(self._columns.values()) if self._packed else [self._columns[spec.name]]

    def _column_of(self, spec: TensorSpec, underscores: bool) -> Column:
        """What a caller may send for an input, which may hold several columns."""
        columns = self._within(spec)
        return Column(
            kind=columns[0].kind if len({column.kind for column in columns}) == 1 else "unknown",
            categories=tuple(dict.fromkeys(value for column in columns for value in column.categories)),
            by_name=self._form == "frame",
            underscores=underscores,
            takes_integers=spec.is_string and all(column.example_decides for column in columns),
            is_quantity=not spec.is_string and all(column.is_quantity for column in columns),
            is_category=all(column.is_category for column in columns),
            time=columns[0].time,
        )

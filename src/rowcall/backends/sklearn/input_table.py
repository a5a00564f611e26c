"""An estimator's inputs as tensors, and those tensors as the table that it was trained on."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from rowcall.backends.boosters.booster import booleans_as_digits
from rowcall.backends.sklearn.columns import NUMBER, Column
from rowcall.backends.sklearn.input_schema import InputSchema, is_table
from rowcall.errors import InvalidInput
from rowcall.tensors import Array, Signature, Tensors, TensorSpec
from rowcall.tensors.column import Column as Hints

_MAGNITUDES = np.array([1.0, 3.0, 0.1, 30.0, 1000.0, 0.001, 100.0])


class InputTable:
    def __init__(self, schema: InputSchema) -> None:
        self._form, self.names, self._packed = schema.form, schema.names, schema.packed
        self._columns = {name: typed.column for name, typed in schema.used.items()}
        self._restored = {name: t.restored for name, t in schema.used.items() if t.restored is not None}
        specs = [TensorSpec(name, typed.dtype, (None,)) for name, typed in schema.used.items()]
        numbers = all(c.kind == "number" and not c.boxed and c.coded is None for c in self._columns.values())
        # Numbers of one type make one block, which pandas takes many times as fast as its columns.
        alike = len(specs) == len(self.names) and len({spec.dtype for spec in specs}) == 1
        self._is_block = numbers and alike and not self._restored and self._form != "flat"
        if self._packed:
            specs = [TensorSpec(self._packed, specs[0].dtype, (None, len(specs)))]
        self.specs = [spec.with_column(self._hints_of(spec, schema.underscores)) for spec in specs]
        #: The categories of the columns that have a fixed set of them.
        self.known = {name: c.known for name, c in self._columns.items() if c.known is not None}

    def __repr__(self) -> str:
        """All that decides what the estimator is handed, beyond the estimator itself."""
        restored = {name: list(getattr(kind, "categories", [kind])) for name, kind in self._restored.items()}
        ways = [(c.kind, c.boxed, *(c.gaps or [c.gap]), _empty_is_missing(c)) for c in self._columns.values()]
        times = [(name, column.time) for name, column in self._columns.items() if column.time]
        return repr((self.specs, self._form, self.names, ways, restored, *times))

    @property
    def is_plain(self) -> bool:
        """Whether it is columns of numbers and categories, with no dates and no pandas type to restore."""
        return self._form != "flat" and not self._restored and not any(c.time for c in self._columns.values())

    def columns(self, inputs: Tensors) -> Tensors:
        return dict(zip(self.names, inputs[self._packed].T, strict=True)) if self._packed else inputs

    def build(self, inputs: Tensors) -> Any:
        """A new frame or array: some estimators work in place."""
        if self._is_block:
            columns = () if self._packed else [inputs[name] for name in self.names]
            matrix = inputs[self._packed].copy() if self._packed else np.stack(columns).T
            return pd.DataFrame(matrix, columns=self.names, copy=False) if self._form == "frame" else matrix
        inputs = self.columns(inputs)
        unused = np.full(len(next(iter(inputs.values()))), np.nan)
        arrays = {
            n: _as_trained(n, inputs[n], self._columns[n]) if n in inputs else unused for n in self.names
        }
        if self._form == "frame":
            return pd.DataFrame({name: self._series(name, array) for name, array in arrays.items()})
        for name, column in self._columns.items():
            if column.time:
                arrays[name] = column.time.as_numpy(arrays[name], f"input {name!r}")
        return arrays[self.names[0]] if self._form == "flat" else np.stack(list(arrays.values()), axis=1)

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
        texts = (spec for spec in self.specs if all(map(_empty_is_missing, self._within(spec))))
        return gaps | {spec.name: np.full(shape, "", object) for spec in texts}

    def allow_missing(self, names: Collection[str]) -> None:
        # Those that are ambiguous get as far as `build`, which says why it refuses them.
        names = {
            *names,
            *(name for name in self.missing_row() if len(self._columns.get(name, NUMBER).gaps) > 1),
        }
        self.specs = [s.with_column(replace(s.column, takes_missing=s.name in names)) for s in self.specs]

    def narrow(self) -> None:
        """Take float32, as some estimators that were trained on it insist."""
        self.specs = [
            TensorSpec(s.name, np.float32, s.shape).with_column(s.column) if s.dtype == float else s
            for s in self.specs
        ]

    def _series(self, name: str, array: Array) -> Any:
        column = self._columns.get(name, NUMBER)
        if column.time:
            return column.time.as_pandas(array, f"input {name!r}")
        if column.coded is not None:  # a category that it never saw becomes a missing value
            codes = column.coded.categories.astype(object).get_indexer(pd.Index(array, dtype=object))
            return pd.Categorical.from_codes(codes, dtype=column.coded)
        if (kind := self._restored.get(name)) is None:
            # Left to itself, pandas would infer a string type, and turn None into NaN.
            return pd.Series(array, dtype=object) if array.dtype.hasobject else array
        values = pd.Series(array)
        if hasattr(kind, "categories") and len(odd := values[~values.isin(kind.categories)].dropna()):
            raise InvalidInput(f"input {name!r}: {odd.tolist()[0]!r} is not among the example's categories")
        try:
            return values.astype(kind)
        except TypeError as error:
            raise InvalidInput(f"input {name!r}: expected {kind}, as in the example: {error}") from None

    def _within(self, spec: TensorSpec) -> list[Column]:
        return list(self._columns.values()) if self._packed else [self._columns[spec.name]]

    def _hints_of(self, spec: TensorSpec, underscores: bool) -> Hints:
        columns = self._within(spec)
        return Hints(
            by_name=self._form == "frame",
            categories=frozenset(v for c in columns if c.kind == "category" for v in c.values),
            takes_integers=spec.is_string and all(column.loose for column in columns),
            underscores=underscores,
            is_category=all(column.kind == "category" for column in columns),
            time=columns[0].time,
        )


def _empty_is_missing(column: Column) -> bool:
    return column.kind in ("category", "time") and "" not in column.values


def _as_trained(name: str, array: Array, column: Column) -> Array:
    if column.time or (not column.is_text and not column.boxed):
        return array.copy()
    boxed = booleans_as_digits(array) if column.booleans else array.astype(object)
    if column.kind == "boolean":
        boxed[array == 0], boxed[array == 1] = False, True
    if not column.is_text or _empty_is_missing(column):
        gaps = array == "" if column.is_text else array != array
        if len(column.gaps) > 1 and gaps.any():
            raise InvalidInput(
                f"input {name!r}: a missing value is ambiguous, since the estimator learned "
                f"{' and '.join(map(repr, column.gaps))} as different things: train it with one of them"
            )
        boxed[gaps] = column.missing
    return boxed

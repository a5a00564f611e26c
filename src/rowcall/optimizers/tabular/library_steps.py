"""The steps that are not converted run in their library, and hand what they make to the kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from rowcall.optimizers.tabular.plan import Done, LibraryFeatures, Select, Steps, dtypes_of
from rowcall.optimizers.tabular.signals import require
from rowcall.optimizers.tabular.tracing import Trace
from rowcall.optimizers.tabular.walk import is_numeric
from rowcall.tensors import Array, Tensors, row_count


class LibraryRun:
    """Runs steps, and raises `Unsupported` if their columns or types are not those for the example."""

    def __init__(self, steps: Steps, types_of: Callable[[Any], object]) -> None:
        self._steps, self._types_of, self.sample = steps, types_of, steps.transform(steps.example)
        self._usual = self._layout(self.sample)

    def __call__(self, inputs: Tensors, done: Done) -> Any:
        table = self._steps.transform(inputs, done)
        is_usual = self._layout(table) == self._usual and table.shape[0] == row_count(inputs)
        require(is_usual, "its steps give another kind of table for other rows")
        return table

    def _layout(self, table: Any) -> tuple[Any, ...]:
        names = isinstance(table, pd.DataFrame) and table.columns.tolist()
        return type(table), table.shape[1:], names, self._types_of(table)


def library_features(steps: Steps) -> LibraryFeatures:
    """No step follows on the kernel, so numbers of any type will do."""
    run = LibraryRun(steps, is_numeric)
    require(is_numeric(run.sample), "its steps give no table of numbers")
    return LibraryFeatures(run)


class LibraryTable:
    """The table that some steps make, as the kernel's inputs. A column of another kind has no input."""

    def __init__(self, steps: Steps) -> None:
        self._run = LibraryRun(steps, _type_names)
        self.sample, self._is_frame = self._run.sample, isinstance(self._run.sample, pd.DataFrame)
        require(
            self._is_frame or (is_numeric(self.sample) and not sparse.issparse(self.sample)),
            "its steps give a sparse matrix, or no table of numbers",
        )
        kinds = [_kind_of(column) for _, column in self.sample.items()] if self._is_frame else []
        self._kinds = {place: kind for place, kind in enumerate(kinds) if kind}
        self.example = self._inputs_of(self.sample)
        sources = {place: Trace(n, kind == "text") for n, (place, kind) in enumerate(self._kinds.items())}
        self.traces = [
            sources.get(place, Trace(-1, False)) if self._is_frame else Trace(place, False)
            for place in range(self.sample.shape[1])
        ]

    def __call__(self, inputs: Tensors, done: Done) -> Tensors:
        return self._inputs_of(self._run(inputs, done))

    def _inputs_of(self, table: Any) -> Tensors:
        if not self._is_frame:
            return {"table": table}
        columns = [column for _, column in table.items()]
        return {
            f"table {n}": _texts(columns[n]) if kind == "text" else columns[n].to_numpy()
            for n, kind in self._kinds.items()
        }

    def table_of(self, inputs: Tensors) -> Any:
        """The other way, for the rows with which the later steps are tabulated."""
        if not self._is_frame:
            return inputs["table"].copy()
        table = self.sample.iloc[[0] * row_count(inputs)].reset_index(drop=True)
        for place, kind in self._kinds.items():
            values = inputs[f"table {place}"]
            table.isetitem(
                place, pd.Series(values, dtype=object).fillna(np.nan) if kind == "text" else values
            )
        return table


class Handover:
    """The kernel's inputs: the model's own or a `LibraryTable`'s, and the outputs of some branches."""

    def __init__(
        self, steps: Steps, table: LibraryTable | None, branches: Sequence[tuple[Select, Any]]
    ) -> None:
        self._table = table
        self._branches = [
            LibraryRun(replace(steps, steps=[*steps.steps, *branch]), _type_names) for branch in branches
        ]

    def __call__(self, inputs: Tensors, done: Done) -> Tensors:
        handed = dict(self._table(inputs, done) if self._table else inputs)
        for number, branch in enumerate(self._branches):
            table = branch(inputs, done)
            handed[f"branch {number}"] = np.asarray(table, np.result_type(*dtypes_of(table)))
        return handed


def _kind_of(column: Any) -> str | None:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        return "number"
    return "text" if isinstance(column.iloc[0], str) else None


def _texts(column: Any) -> Array:
    """Strings, with None for NaN. The later steps treat other objects, and None itself, in other ways."""
    values = column.to_numpy(object)
    gaps = pd.isna(values)
    are_strings = pd.api.types.infer_dtype(values[~gaps]) in ("string", "empty")
    require(are_strings and {*map(type, values[gaps])} <= {float}, "it gives objects that are not strings")
    return np.where(gaps, np.array(None), values)


def _type_names(table: Any) -> list[str]:
    return [dtype.name for dtype in dtypes_of(table)]

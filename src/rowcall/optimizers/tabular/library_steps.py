"""The steps that are not converted run in their library, and hand what they make to the kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from rowcall.optimizers.tabular.columns import zeros_as_gaps
from rowcall.optimizers.tabular.plan import MAX_FLOAT, MAX_INTEGER, Done, Predictor, Steps
from rowcall.optimizers.tabular.signals import require
from rowcall.optimizers.tabular.tracing import Trace
from rowcall.optimizers.tabular.walk import Select, dtypes_of, is_numeric
from rowcall.tensors import Array, Tensors, TensorSpec, row_count


class LibraryTable:
    """The table that some steps make, as the kernel's inputs. A column of another kind has no input."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._sample = steps, steps.transform(steps.example)
        self._is_frame, self._layout = isinstance(self._sample, pd.DataFrame), _layout(self._sample)
        require(
            self._is_frame or (is_numeric(self._sample) and not sparse.issparse(self._sample)),
            "its steps give a sparse matrix, or no table of numbers",
        )
        kinds = [_kind_of(column) for _, column in self._sample.items()] if self._is_frame else []
        self._kinds = {place: kind for place, kind in enumerate(kinds) if kind}
        self.example = self._inputs_of(self._sample)
        sources = {place: Trace(n, kind == "text") for n, (place, kind) in enumerate(self._kinds.items())}
        self.traces = [
            sources.get(place, Trace(-1, False)) if self._is_frame else Trace(place, False)
            for place in range(self._sample.shape[1])
        ]

    def __call__(self, inputs: Tensors, done: Done) -> Tensors:
        table = self._steps.transform(inputs, done)
        require(_layout(table) == self._layout and len(table) == row_count(inputs), "another table")
        return self._inputs_of(table)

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
        table = self._sample.iloc[[0] * row_count(inputs)].reset_index(drop=True)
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
        self._branches = {
            f"branch {n}": replace(steps, steps=[*steps.steps, *b]) for n, b in enumerate(branches)
        }
        self._layouts = {
            name: _layout(each.transform(steps.example)) for name, each in self._branches.items()
        }

    def __call__(self, inputs: Tensors, done: Done) -> Tensors | None:
        """None if the library has to give the answer, or the error."""
        try:
            handed = dict(self._table(inputs, done) if self._table else inputs)
            for name, branch in self._branches.items():
                table = branch.transform(inputs, done)
                require(
                    _layout(table) == self._layouts[name] and len(table) == row_count(inputs), "another table"
                )
                handed[name] = np.asarray(table, np.result_type(*dtypes_of(table)))
        except Exception:
            return None
        return handed


class LibraryColumns:
    """Stands in for `Columns` where the library makes all the features, as a sparse matrix too."""

    one_hots = ()

    def __init__(self, steps: Steps, predictor: Predictor, wanted: Sequence[int]) -> None:
        self._steps, self._layout = steps, _layout(steps.transform(steps.example))[:3]
        self._wanted, self._takes_missing = np.array(wanted, int), predictor.takes_missing
        self._absent = np.nan if predictor.sparse_gaps else 0.0
        self._zeros = np.array([predictor.zero_gaps.get(feature, -1) for feature in wanted])
        self.slots, self.width = {feature: slot for slot, feature in enumerate(wanted)}, len(wanted)

    def library(self, inputs: Tensors, done: Done) -> Any:
        """None if the library has to give the answer, or the error."""
        try:
            table = self._steps.transform(inputs, done)
        except Exception:
            return None
        usable = (
            is_numeric(table) and _layout(table)[:3] == self._layout and table.shape[0] == row_count(inputs)
        )
        return table if usable else None

    def blocks(self, table: Any, most_rows: int) -> Iterator[tuple[Array, Array]]:
        limit = MAX_FLOAT if all(dtype.kind in "fb" for dtype in dtypes_of(table)) else MAX_INTEGER
        table = table.tocsr() if sparse.issparse(table) else np.asarray(table, float)
        for start in range(0, table.shape[0], most_rows):
            yield self._slots_of(table[start : start + most_rows], limit)

    def _slots_of(self, matrix: Any, limit: float) -> tuple[Array, Array]:
        values = matrix.data if sparse.issparse(matrix) else matrix
        refused = np.abs(values) > limit if self._takes_missing else ~(np.abs(values) <= limit)
        if sparse.issparse(matrix):
            doubtful = np.zeros(matrix.shape[0], bool)
            doubtful[matrix.tocoo().row[refused]] = True
            slots, cells = np.full((self.width, len(doubtful)), self._absent), matrix[:, self._wanted].tocoo()
            cells.sum_duplicates()
            slots[cells.col, cells.row] = cells.data
        else:
            doubtful, slots = np.asarray(refused.any(axis=1)), np.ascontiguousarray(matrix.T[self._wanted])
        return zeros_as_gaps(slots, self._zeros[:, None]) if (self._zeros >= 0).any() else slots, doubtful


def specs_of(inputs: Tensors) -> list[TensorSpec]:
    return [
        TensorSpec(n, str if a.dtype.hasobject else a.dtype, (None, *a.shape[1:])) for n, a in inputs.items()
    ]


def _kind_of(column: Any) -> str | None:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        return "number"
    return "text" if isinstance(column.iloc[0], str) else None


def _texts(column: Any) -> Array:
    """Strings, with None for NaN. The later steps treat other objects, and None itself, in other ways."""
    values = column.to_numpy(object)
    gaps = pd.isna(values)
    is_plain = pd.api.types.infer_dtype(values[~gaps]) in ("string", "empty") and {
        *map(type, values[gaps])
    } <= {float}
    require(is_plain, "it gives objects that are not strings")
    return np.where(gaps, np.array(None), values)


def _layout(table: Any) -> tuple[Any, ...]:
    """A user's step may give other columns for other rows, or other types."""
    names = isinstance(table, pd.DataFrame) and table.columns.tolist()
    return type(table), table.shape[1:], names, [dtype.name for dtype in dtypes_of(table)]

"""The steps before a pipeline's trees, where their library has to run them."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from rowcall.backends.sklearn.columns import steps_of
from rowcall.backends.sklearn.outputs import EstimatorOutputs
from rowcall.optimizers.tabular.columns import zeros_as_gaps
from rowcall.optimizers.tabular.plan import MAX_FLOAT, MAX_INTEGER, Predictor, Steps
from rowcall.tensors import Array, Tensors, row_count


class LibraryColumns:
    """Stands in for `Columns`."""

    one_hots = ()

    def __init__(self, steps: Steps, predictor: Predictor, wanted: Sequence[int]) -> None:
        self._steps, self._layout = steps, _layout(steps.transform(steps.example))
        self._wanted, self._takes_missing = np.array(wanted, int), predictor.takes_missing
        self._absent = np.nan if predictor.sparse_gaps else 0.0
        self._zeros = np.array([predictor.zero_gaps.get(feature, -1) for feature in wanted])
        self.slots, self.width = {feature: slot for slot, feature in enumerate(wanted)}, len(wanted)

    def blocks(self, inputs: Tensors, most_rows: int) -> Iterator[tuple[Array, Array]]:
        rows = row_count(inputs)
        try:
            table = self._steps.transform(inputs)
            kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in dtypes_of(table)}
            usable = kinds <= set("fiub") and _layout(table) == self._layout and table.shape[0] == rows
        except Exception:
            usable = False
        if not usable:  # the library gives the answer or the error
            table, kinds = sparse.csr_array((rows, *self._layout[1])), set()
        table = table.tocsr() if sparse.issparse(table) else np.asarray(table, float)
        for start in range(0, rows, most_rows):
            limit = MAX_FLOAT if kinds <= set("fb") else MAX_INTEGER
            slots, doubtful = self.slots_of(table[start : start + most_rows], limit)
            yield slots, doubtful | (not usable)

    def slots_of(self, matrix: Any, limit: float = MAX_FLOAT) -> tuple[Array, Array]:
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


def last_step_of(model: Any) -> EstimatorOutputs:
    """The library's answers for features. Rows on thresholds cannot be traced back through its steps."""
    last = copy.copy(steps_of(model.estimator)[-1])
    if vars(last).get("_preprocessor"):
        last._preprocessor = None
    outputs = EstimatorOutputs(last, [])
    outputs.wanted = model.signature.select(None)
    return outputs


def dtypes_of(table: Any) -> list[Any]:
    return list(table.dtypes) if isinstance(table, pd.DataFrame) else [table.dtype]


def _layout(table: Any) -> tuple[Any, ...]:
    """A user's step may give other columns for other rows, which the last step would refuse."""
    return type(table), table.shape[1:], isinstance(table, pd.DataFrame) and table.columns.tolist()

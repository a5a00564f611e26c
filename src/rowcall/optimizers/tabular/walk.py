"""Follows a row through a pipeline's steps and branches, and traces each column on the way.

The row is the library's own, so it shows in which type each step computes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from rowcall.backends.sklearn.columns import steps_of
from rowcall.kernels.columns import TO_FLOAT32
from rowcall.optimizers.tabular.plan import Select, dtypes_of
from rowcall.optimizers.tabular.signals import Unsupported, name_of, require
from rowcall.optimizers.tabular.steps import STEPS, TAKE_SPARSE, Traces
from rowcall.optimizers.tabular.tracing import Trace


class Walk:
    """The first step's branches that are not converted give new sources, numbered from `sources`."""

    def __init__(self, sources: int) -> None:
        self.dropped: Traces = []  # nothing reads them, but a step may have refused them
        self.library_branches: list[tuple[Select, Any]] = []
        self.library_steps: list[str] = []
        self._sources = sources

    def through(self, steps: Sequence[Any], columns: Traces, table: Any, *, is_first: bool = False) -> Traces:
        """`table` is the row as the first of the steps gets it."""
        for step in steps:
            try:
                columns, table = self._step(step, columns, table, is_first)
            except Unsupported as reason:
                reason.step = reason.step or title_of(step)
                raise
            self.dropped += [column for column in columns if column.is_dropped]
            columns, is_first = [column for column in columns if not column.is_dropped], False
        return columns

    def _step(self, step: Any, columns: Traces, table: Any, is_first: bool) -> tuple[Traces, Any]:
        name, is_sparse = name_of(step, "sklearn"), sparse.issparse(table)
        require(name in STEPS or name in ("ColumnTransformer", "FeatureUnion"), f"{name} is not converted")
        is_identity = name == "FunctionTransformer" and step.func is None
        require(name in TAKE_SPARSE or is_identity or not is_sparse, f"{name} gets a sparse matrix")
        result = step.transform(table.copy())
        if name not in STEPS:
            return self._branches(step, columns, table, is_first), result
        types = dtypes_of(result)
        if getattr(step, "func", None) or name == "PowerTransformer":
            require(set(types) <= {np.dtype("f4"), np.dtype("f8")}, f"{name} does not give floats")
        require(np.float16 not in types, f"{name} computes in float16")
        if len(types) != len(columns):  # a selector with pandas output leaves each column its own type
            types = dtypes_of(table) if len(set(types)) > 1 else types[:1] * len(columns)
        columns = [
            _given_to(column, dtype == np.float32 and "Encoder" not in name, is_sparse)
            for column, dtype in zip(columns, types, strict=True)
        ]
        return STEPS[name](step, columns), result

    def _branches(self, step: Any, columns: Traces, table: Any, is_first: bool) -> Traces:
        require(not step.transformer_weights, f"its {title_of(step)} has weights")
        features: Traces = []
        unused = set(range(len(columns)))
        for name, branch, *chosen in getattr(step, "transformers_", None) or step.transformer_list:
            places = step._transformer_to_input_indices[name] if chosen else range(len(columns))
            if not places or branch == "drop":
                continue
            select, dropped = Select(chosen[0] if chosen else None), len(self.dropped)
            unused -= set(places)
            try:
                own = [columns[place] for place in places]
                require(all(column.source >= 0 for column in own), "it takes dates or pandas types")
                features += self.through(
                    [] if branch == "passthrough" else steps_of(branch), own, select.transform(table)
                )
            except Unsupported as reason:
                if not is_first:
                    raise
                del self.dropped[dropped:]
                features += self._in_library(select, branch, table, reason)
        self.dropped += [
            replace(c, is_dropped=True) for n in unused if (c := columns[n]).operations or c.encoded
        ]
        return features

    def _in_library(self, select: Select, branch: Any, table: Any, reason: Unsupported) -> Traces:
        result = branch.transform(select.transform(table))
        if sparse.issparse(result) or not is_numeric(result):
            raise reason
        self.library_branches.append((select, branch))
        self.library_steps.append(reason.step or title_of(steps_of(branch)[-1]))
        self._sources += (width := result.shape[1])
        return [Trace(n, False, from_library=True) for n in range(self._sources - width, self._sources)]


def _given_to(column: Trace, is_float32: bool, is_sparse: bool) -> Trace:
    operations = (*column.operations, *[(TO_FLOAT32, 0)] * (is_float32 and not column.is_float32))
    return replace(column, operations=operations, is_float32=is_float32, is_sparse=is_sparse)


def is_numeric(table: Any) -> bool:
    is_table = isinstance(table, np.ndarray | pd.DataFrame) or sparse.issparse(table)
    return (
        is_table
        and table.ndim == 2
        and all(isinstance(t, np.dtype) and t.kind in "fiub" for t in dtypes_of(table))
    )


def title_of(step: Any) -> str:
    function = getattr(getattr(step, "func", None), "__name__", None)
    return type(step).__name__ + (f"({function})" if function else "")

"""The input column behind each feature of a pipeline whose steps run in their library."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rowcall.optimizers.tabular.pipelines import input_traces
from rowcall.optimizers.tabular.plan import Steps
from rowcall.optimizers.tabular.signals import Unsupported, name_of, require
from rowcall.optimizers.tabular.tracing import Trace
from rowcall.optimizers.tabular.walk import Walk

#: Even if not converted, they make the same number of features from each column, in the columns' order.
_KEEP_COLUMNS_APART = "QuantileTransformer", "SimpleImputer", "SplineTransformer"


def traces_of(model: Any, library: Steps) -> Sequence[Trace]:
    """Only their `source` and `mean` hold."""
    try:
        traces = _SourceWalk(0).through(library.steps, input_traces(model), library.first(library.example))
    except Unsupported as reason:
        raise Unsupported(f"its step {reason.step} may mix columns") from None
    require(all(trace.source >= 0 for trace in traces), "it takes a column that is not an input")
    return traces


class _SourceWalk(Walk):
    def _step(self, step: Any, columns: list[Trace], table: Any, is_first: bool) -> tuple[list[Trace], Any]:
        try:
            return super()._step(step, [replace(column, operations=()) for column in columns], table, False)
        except Unsupported:
            if (
                len({column.source for column in columns}) == 1
            ):  # whatever the step does, it has nothing to mix
                columns = columns[:1]
            elif name_of(step, "sklearn") not in _KEEP_COLUMNS_APART or getattr(step, "add_indicator", False):
                raise
        result = step.transform(table.copy())
        each = (*getattr(result, "shape", [1]), 1)[1] // len(columns)
        require(each, "it drops columns")
        return [Trace(column.source, False) for column in columns for _ in range(each)], result

"""A job's explanations, which speak of the data's columns."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowcall.data.columns.arrow_types import decoded, from_numpy
from rowcall.data.columns.mapping import ColumnMap, boolean_rows
from rowcall.data.output.results import ArrowOutput
from rowcall.jobs.scorer import Scored, ScoredGroup, Scorer
from rowcall.metrics.accumulators.tallies import RowValues, ValuesByNumber
from rowcall.metrics.task.threshold import Threshold
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, take_rows
from rowcall.tensors.explanations import REASONS, Explanations, column_names
from rowcall.tensors.spec import json_spec

_LISTED_REASONS = 3


def explanations_of(
    scorer: Scorer, columns: ColumnMap, threshold: Threshold | None, positive: int = 1
) -> Explanations:
    signature, classes = scorer.signature, scorer.classes
    own = column_names(signature.inputs)
    names = [name for spec in signature.inputs for name in columns.inputs[spec.name]]
    if len(names) == 1 < len(own):  # a column of lists
        names = [f"{names[0]}_{place}" for place in range(len(own))]
    if not len(own) == len(names) == len(set(names)):
        names = own
    if threshold:
        signature = Signature(signature.inputs, threshold.outputs)
        classes, positive = threshold.classes.tolist(), threshold.positive
    return Explanations(signature, classes, scorer.model.traits.scale, positive, names)


class ExplainedColumns:
    """What `predict` adds. In a `typed` file the reasons' values are text, unless all are numbers."""

    def __init__(
        self, why: Explanations, schema: pa.Schema, explain: bool, reasons: int | None, *, typed: bool
    ) -> None:
        self._why, self._explain, self._most, self._typed = why, explain, reasons, typed
        inputs, came = why.signature.inputs, {field.name for field in schema if field.type == pa.bool_()}
        self._are_numbers = came.isdisjoint(why.names) and all(
            spec.dtype.kind == "f" and spec.column.kind != "boolean" for spec in inputs
        )
        others = {name for name, spec in zip(why.names, inputs, strict=False) if spec.is_string}
        self._numbers = set(why.names) - others
        self.specs = [TensorSpec(name, float, (None,)) for name in why.added if explain]
        if reasons:
            sample = {"column": "", "value": 0.5 if self._are_numbers else "", "contribution": 0.5}
            listed = json_spec(REASONS, [[sample]])
            self.specs.append(listed.with_column(replace(listed.column, is_arrow=typed)))

    def __call__(self, scored: Scored, rows: Array, outputs: Tensors) -> Tensors:
        own = self._why.as_columns({}, outputs, self._explain, None, ())
        if not self._most:
            return own
        table = scored.batch.columns
        booleans = [
            n for n in self._numbers.intersection(table.schema.names) if boolean_rows(decoded(table[n]))
        ]
        reasons: Any = self._arrow_reasons if self._typed else self._why.reasons
        return own | {REASONS: reasons(scored.inputs_of(rows), outputs, self._most, booleans)}

    def _arrow_reasons(
        self, inputs: Tensors, outputs: Tensors, most: int, booleans: list[str]
    ) -> ArrowOutput:
        """As `Explanations.reasons`, with no Python object for each reason."""
        (rows, columns, sizes), cells = self._why.ranked(outputs, most), self._why.cells(inputs)
        names, order = self._why.names, columns.argsort()
        parts = [
            pa.array(cells[n][own], pa.float64(), from_pandas=True)
            if self._are_numbers
            else _as_text(cells[n][own], names[n] in booleans)
            for n, own in enumerate(np.split(rows[order], np.bincount(columns).cumsum()[:-1]))
        ]
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        fields = pa.array(names).take(columns), pa.concat_arrays(parts).take(places), pa.array(sizes)
        starts = rows.searchsorted(np.arange(len(cells[0]) + 1))
        return ArrowOutput(
            pa.ListArray.from_arrays(
                starts, pa.StructArray.from_arrays(fields, ["column", "value", "contribution"])
            )
        )


def _as_text(cells: Array, are_booleans: bool) -> pa.Array:
    if cells.dtype.kind != "f":
        return from_numpy(cells).cast(pa.string())
    is_whole = np.isin(cells, (0, 1)) if are_booleans else (cells == np.trunc(cells)) & (abs(cells) < 2.0**53)
    whole = pa.array(np.where(is_whole, cells, 0).astype(bool if are_booleans else int))
    others = pa.array(cells, mask=is_whole | np.isnan(cells))
    return pc.if_else(is_whole, whole.cast(pa.string()), others.cast(pa.string()))


def with_reasons(
    values: ValuesByNumber,
    why: Explanations,
    threshold: Threshold | None,
    scored: Scored,
    group: ScoredGroup,
    number: int,
) -> RowValues:
    """What `values` gives for the listed row with this number, and the reasons for its answer."""
    place = np.flatnonzero(scored.batch.numbers_of(group.rows) == number)[:1]
    outputs = take_rows(group.outputs, place)
    outputs = threshold.apply(outputs) if threshold else outputs
    (reasons,) = why.reasons(scored.inputs_of(group.rows[place]), outputs, _LISTED_REASONS)
    return values(number)._replace(
        reasons=", ".join(f"{r['column']} {r['contribution']:+.3g}" for r in reasons)
    )

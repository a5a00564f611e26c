"""A job's explanations, which speak of the data's columns."""

import numpy as np
import pyarrow as pa

from rowcall.data.columns.mapping import ColumnMap
from rowcall.jobs.scorer import Scored, ScoredGroup, Scorer
from rowcall.metrics.accumulators.tallies import RowValues, ValuesByNumber
from rowcall.metrics.task.threshold import Threshold
from rowcall.tensors import Signature, take_rows
from rowcall.tensors.explanations import Explanations, column_names

_LISTED_REASONS = 3


def explanations_of(
    scorer: Scorer, schema: pa.Schema, columns: ColumnMap, threshold: Threshold | None
) -> Explanations:
    signature, classes, positive = scorer.signature, scorer.classes, 1
    own = column_names(signature.inputs)
    names = [name for spec in signature.inputs for name in columns.inputs[spec.name]]
    if len(names) == 1 < len(own):  # a column of lists
        names = [f"{names[0]}_{place}" for place in range(len(own))]
    if not len(own) == len(names) == len(set(names)):
        names = own
    if threshold:
        signature = Signature(signature.inputs, threshold.outputs)
        classes, positive = threshold.classes.tolist(), threshold.positive
    booleans = {field.name for field in schema if field.type == pa.bool_()}
    return Explanations(signature, classes, scorer.model.traits.scale, positive, names, booleans)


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

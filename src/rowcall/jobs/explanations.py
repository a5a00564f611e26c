"""A job's explanations, which speak of the data's columns."""

import numpy as np

from rowcall.data.columns.mapping import ColumnMap
from rowcall.jobs.scorer import Scored, ScoredGroup, Scorer
from rowcall.metrics.accumulators.tallies import RowValues, ValuesByNumber
from rowcall.metrics.task.threshold import Threshold
from rowcall.tensors import Signature, take_rows
from rowcall.tensors.explanations import Explanations, column_names

_LISTED_REASONS = 3


def explanations_of(scorer: Scorer, columns: ColumnMap, threshold: Threshold | None) -> Explanations:
    names: list[str] | None = [name for spec in scorer.signature.inputs for name in columns.inputs[spec.name]]
    width = len(column_names(scorer.signature.inputs))
    if names and len(names) == 1 < width:  # a column of lists
        names = [f"{names[0]}_{place}" for place in range(width)]
    if not width == len(names or ()) == len(set(names or ())):
        names = None
    if threshold is None:
        return Explanations(scorer.signature, scorer.classes, scorer.model.traits.scale, names=names)
    signature = Signature(scorer.signature.inputs, threshold.outputs)
    return Explanations(
        signature, threshold.classes.tolist(), scorer.model.traits.scale, threshold.positive, names
    )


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

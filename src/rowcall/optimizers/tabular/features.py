"""The features of a pipeline: as many of its steps on the kernel as can be, and the others in the library."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import OneHotEncoder

from rowcall.backends.sklearn.files import parts_of
from rowcall.optimizers.tabular.columns import Columns
from rowcall.optimizers.tabular.hard_rows import hard_inputs
from rowcall.optimizers.tabular.library_steps import Handover, LibraryTable
from rowcall.optimizers.tabular.plan import Features, Plan, Predictor, Steps, columns_in
from rowcall.optimizers.tabular.signals import Unsupported, require
from rowcall.optimizers.tabular.steps import Traces
from rowcall.optimizers.tabular.tracing import features_of, with_categories
from rowcall.optimizers.tabular.walk import Walk, title_of
from rowcall.tensors import Tensors, take_rows
from rowcall.tensors.spec import specs_of

_WIDE = 1000  # features
_MOST_COMPARED = 1 << 20  # cells


@dataclass(frozen=True)
class Source:
    """The steps before an estimator, and the table that the first of them gets."""

    library: Steps
    columns: Traces | None  # None unless that table holds just the inputs, as they are
    rows: Tensors  # a few that the steps take
    takes_unseen: bool = True  # for a booster that encodes a data frame's categories itself

    def then(self, steps: Sequence[Any]) -> "Source":
        return replace(self, library=replace(self.library, steps=[*self.library.steps, *steps]))


def plan_for(source: Source, predictor: Predictor) -> Plan:
    """Raises `Unsupported` with the last reason, if the kernel cannot take over after any of the steps."""
    steps, reason = source.library.steps, Unsupported("it takes text, dates or pandas types")
    # How many steps run in the library. With None, the kernel reads the model's own inputs.
    for cut in 0 if source.columns is None else None, *range(1, len(steps) + 1):
        try:
            features, branches = _traced(source, cut, predictor)
            rows = (
                source.rows if features.library else hard_inputs(features, predictor, source.library.example)
            )
            _require_same_bits(features, source.library, predictor, rows)
        except Unsupported as found:
            reason = found if found.step or not cut else reason
            continue
        before = None if cut is None else reason.step or (title_of(steps[cut - 1]) if cut else "a data frame")
        return Plan(features, predictor, source.library, rows, ", ".join(dict.fromkeys(branches)) or before)
    raise reason


def _traced(source: Source, cut: int | None, predictor: Predictor) -> tuple[Features, list[str]]:
    """With the features come the names of the branches that stay in the library."""
    whole, table, columns = source.library, None, source.columns or []
    before, after = replace(whole, steps=whole.steps[: cut or 0]), whole
    if cut is not None:
        table = LibraryTable(before)
        after = replace(whole, first=table.table_of, steps=whole.steps[cut:], example=table.example)
        columns = table.traces
    walk = Walk(len(columns_in([*specs_of(after.example).values()])))
    row = table.sample.copy() if table else whole.first(whole.example)
    traces = walk.through(after.steps, columns, row, is_first=True)
    require(len(traces) == predictor.width, "its steps do not give the features that it takes")
    if whole.booster_features:
        coded = [t for t, f in zip(traces, whole.booster_features, strict=True) if f.kind == "category"]
        require(
            not any(t.operations or t.encoded or t.from_library for t in coded), "it computes its categories"
        )
        traces = with_categories(traces, whole.booster_features, source.takes_unseen)
    handover = Handover(before, table, walk.library_branches) if table or walk.library_branches else None
    example = handover(whole.example, {}) if handover else whole.example
    tabulated = _with_sparse_one_hots(after, columns) if predictor.width > _WIDE else after
    features = features_of([*specs_of(example).values()], traces + walk.dropped, tabulated)
    return replace(features, library=handover), walk.library_steps


def _require_same_bits(features: Features, steps: Steps, predictor: Predictor, rows: Tensors) -> None:
    """Releases of the library differ in their arithmetic, mostly in float32."""
    numbers = [f for f, number in features.numbers.items() if f >= 0 and number.operations]
    if not numbers:
        return
    rows = take_rows(rows, slice(-max(8, _MOST_COMPARED // predictor.width), None))
    try:
        handed = features.library(rows, {}) if features.library else rows
    except Exception as error:
        raise Unsupported("its steps refuse the rows that were made up for them") from error
    columns = Columns(features, replace(predictor, zero_gaps={}), numbers)
    ((slots, doubtful),) = columns.blocks(handed, _MOST_COMPARED)
    if len(kept := np.flatnonzero(~doubtful)):
        right = steps.matrix(take_rows(rows, kept))[:, numbers]
        right = right.toarray() if sparse.issparse(right) else right
        same = np.array_equal(slots[: len(numbers), kept].T, right, equal_nan=True)
        require(same, "its steps round otherwise in this release of scikit-learn")


def _with_sparse_one_hots(library: Steps, columns: Traces) -> Steps:
    """Steps that give the same features, if possible without a cell for each pair of categories."""
    own = replace(library, steps=copy.deepcopy(library.steps))
    for part in parts_of(own.steps):
        if type(part) in (OneHotEncoder, ColumnTransformer):
            part.sparse_output = part.sparse_output_ = True
            part._sklearn_output_config = {"transform": "default"}
    try:
        traces = Walk(len(columns)).through(own.steps, columns, own.first(own.example), is_first=True)
    except Exception:  # a later step needs the dense matrix, or its columns' names
        return library
    return library if any(trace.is_sparse for trace in traces) else own

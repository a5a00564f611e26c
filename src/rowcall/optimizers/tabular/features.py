"""The features of a pipeline: as many of its steps on the kernel as can be, and the others in the library."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import OneHotEncoder

from rowcall.backends.sklearn.files import parts_of
from rowcall.optimizers.tabular.columns import Columns
from rowcall.optimizers.tabular.hard_rows import hard_inputs
from rowcall.optimizers.tabular.library_steps import Handover, LibraryTable, specs_of
from rowcall.optimizers.tabular.plan import Features, Predictor, Steps, columns_in
from rowcall.optimizers.tabular.signals import Unsupported, require
from rowcall.optimizers.tabular.steps import Traces
from rowcall.optimizers.tabular.tracing import features_of, with_categories
from rowcall.optimizers.tabular.walk import Walk, title_of
from rowcall.tensors import Tensors, take_rows

_WIDE = 1000  # features
_MOST_COMPARED = 1 << 20  # cells


@dataclass(frozen=True)
class Source:
    """The steps before an estimator, and the table that the first of them gets."""

    library: Steps
    columns: Traces | None  # None unless that table holds just the inputs, as they are
    rows: Tensors  # a few that the steps take

    def then(self, steps: Sequence[Any]) -> "Source":
        return replace(self, library=replace(self.library, steps=[*self.library.steps, *steps]))


@dataclass(frozen=True)
class Categories:
    """The features of a booster that encodes a data frame's categories itself."""

    features: Sequence[Any] = ()
    takes_unseen: bool = True


def features_for(source: Source, predictor: Predictor, categories: Categories) -> tuple[Features, str | None]:
    """With them comes the name of the steps that stay in the library. Raises the last reason for those."""
    steps, reason = source.library.steps, Unsupported("it takes text, dates or pandas types")
    # How many steps run in the library. With None, the kernel reads the model's own inputs.
    for cut in 0 if source.columns is None else None, *range(1, len(steps) + 1):
        try:
            features, branches = _traced(source, cut, predictor, categories)
        except Unsupported as found:
            reason = found if found.step or not cut else reason
            continue
        before = None if cut is None else reason.step or (title_of(steps[cut - 1]) if cut else "a data frame")
        return features, ", ".join(dict.fromkeys(branches)) or before
    raise reason


def _traced(
    source: Source, cut: int | None, predictor: Predictor, categories: Categories
) -> tuple[Features, list[str]]:
    whole, table, columns = source.library, None, source.columns or []
    before, after = replace(whole, steps=whole.steps[: cut or 0]), whole
    if cut is not None:
        table = LibraryTable(before)
        after, columns = Steps(table.table_of, whole.steps[cut:], table.example), table.traces
    walk = Walk(len(columns_in(specs_of(after.example))))
    traces = walk.through(after.steps, columns, before.transform(whole.example), is_first=True)
    require(len(traces) == predictor.width, "its steps do not give the features that it takes")
    if categories.features:
        coded = [t for t, f in zip(traces, categories.features, strict=True) if f.kind == "category"]
        require(
            not any(t.operations or t.encoded or t.from_library for t in coded), "it computes its categories"
        )
        traces = with_categories(traces, list(categories.features), categories.takes_unseen)
    handover = Handover(before, table, walk.library_branches) if table or walk.library_branches else None
    example = handover(whole.example, {}) if handover else whole.example
    assert example is not None
    tabulated = _with_sparse_one_hots(after, columns) if predictor.width > _WIDE else after
    library = partial(matrix_of, tabulated, categories)
    features = features_of(specs_of(example), traces + walk.dropped, library, after.example)
    features = replace(features, library=handover)
    _require_same_bits(features, source, predictor, categories)
    return features, walk.library_steps


def rows_to_check(features: Features | Steps, source: Source, predictor: Predictor) -> Tensors:
    if isinstance(features, Steps) or features.library:
        return source.rows
    return hard_inputs(features, predictor, source.library.example)


def _require_same_bits(
    features: Features, source: Source, predictor: Predictor, categories: Categories
) -> None:
    """Releases of the library differ in their arithmetic, mostly in float32."""
    numbers = [f for f, number in features.numbers.items() if f >= 0 and number.operations]
    if not numbers:
        return
    rows = rows_to_check(features, source, predictor)
    rows = take_rows(rows, slice(-max(8, _MOST_COMPARED // predictor.width), None))
    columns = Columns(features, replace(predictor, zero_gaps={}), numbers)
    handed = features.library(rows, {}) if features.library else rows
    require(handed, "its steps refuse the rows that were made up for them")
    ((slots, doubtful),) = columns.blocks(handed or {}, _MOST_COMPARED)
    if len(kept := np.flatnonzero(~doubtful)):
        right = matrix_of(source.library, categories, take_rows(rows, kept))[:, numbers]
        right = right.toarray() if sparse.issparse(right) else right
        same = np.array_equal(slots[: len(numbers), kept].T, right, equal_nan=True)
        require(same, "its steps round otherwise in this release of scikit-learn")


def matrix_of(library: Steps, categories: Categories, inputs: Tensors) -> Any:
    """The library's features as an array or a sparse matrix, with a booster's category as its code."""
    table = library.transform(inputs)
    for place, feature in enumerate(categories.features):
        if feature.kind == "category":
            codes = pd.Index(feature.categories).get_indexer(table.iloc[:, place].astype(object))
            table.isetitem(place, np.where(codes < 0, np.nan, codes))
    return table.tocsr() if sparse.issparse(table) else np.asarray(table, float)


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

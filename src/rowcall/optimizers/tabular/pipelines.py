"""A scikit-learn estimator or pipeline, converted whole, or else only in its last step."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from rowcall.backends.boosters.libraries import booster_of, kind_of
from rowcall.backends.sklearn.columns import steps_of
from rowcall.backends.sklearn.outputs import EstimatorOutputs
from rowcall.optimizers.tabular import boosters
from rowcall.optimizers.tabular.checks import check_rows
from rowcall.optimizers.tabular.conversion import Conversion, with_categories
from rowcall.optimizers.tabular.estimators import ESTIMATORS
from rowcall.optimizers.tabular.features import MAX_FLOAT, MAX_INTEGER, Features, Trace, columns_in
from rowcall.optimizers.tabular.predictor import Layers
from rowcall.optimizers.tabular.signals import Deferred, Unsupported, name_of, require
from rowcall.optimizers.tabular.steps import by_branch, traced
from rowcall.tensors import Array, Tensors


def convert_estimator(model: Any) -> Conversion:
    *steps, last = steps_of(model.estimator)
    require(model.independence == "independent", "its rows are not known to be independent")
    categories = []
    if kind := kind_of(last):
        boosters.require_plain(last, kind.library)
        booster = booster_of(last)
        predictor = boosters.predictor_of(booster, hasattr(last, "predict_proba"))
        categories = booster.features if any(f.kind == "category" for f in booster.features) else []
        require(not (steps and categories), "its booster takes categories from another step")
    else:
        require((name := name_of(last, "sklearn")) in ESTIMATORS, f"{name} is not converted")
        predictor = ESTIMATORS[name](last)
    encoder = vars(last).get("_preprocessor")  # histogram boosting's own, for categories
    library = LibrarySteps(model.table, [*steps, encoder] if encoder else steps, bool(categories))
    sample = library.transform(model.traits.example)
    if sparse.issparse(sample) and not kind:
        predictor = replace(predictor, takes_missing=False)
    if isinstance(predictor.raw, Layers):
        require(np.float32 not in _dtypes(sample), "it computes in float32")
    absent_is_missing = predictor.sparse_gaps and sparse.issparse(sample)

    try:
        traces = traced(steps, _columns(model))
        traces = by_branch(encoder, traces, unchanged="numerical") if encoder else traces
        traces = with_categories(traces, categories) if categories else traces
        require(len(traces) == predictor.raw.width, "its steps do not give the features that it takes")
        specs, example = model.signature.inputs, model.traits.example
        return Conversion(
            model, Features(specs, traces, library.dense, example, absent_is_missing), predictor
        )
    except Unsupported:
        if isinstance(predictor.raw, Layers) or categories:  # the steps take the time, or tell the categories
            raise
    library.absent, library.layout = np.nan if absent_is_missing else 0.0, _layout(sample)
    return _LastStep(model, library, predictor)


class LibrarySteps:
    """The steps before the last, run by their library."""

    absent = 0.0  # the value of what a sparse matrix leaves out
    layout: object = None  # of a table that the last step has taken

    def __init__(self, table: Any, steps: list[Any], coded: bool) -> None:
        self._table, self._steps, self._coded = table, steps, coded

    def __call__(self, inputs: Tensors) -> Array:
        table = self.transform(inputs)
        kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in _dtypes(table)}
        if _layout(table) != self.layout or not kinds <= set("fiub"):
            raise Deferred
        matrix = self._matrix(table)
        if np.count_nonzero(np.abs(matrix) > (MAX_FLOAT if kinds <= set("fb") else MAX_INTEGER)):
            raise Deferred
        return matrix

    def transform(self, inputs: Tensors) -> Any:
        table = self._table.build(inputs)
        for step in self._steps:
            table = step.transform(table)
        return table

    def dense(self, inputs: Tensors) -> Array:
        table = self.transform(inputs)
        if self._coded:
            codes = {name: table[name].cat.codes for name in table.select_dtypes("category")}
            table = table.assign(**{name: each.where(each >= 0) for name, each in codes.items()})
        return self._matrix(table)

    def _matrix(self, table: Any) -> Array:
        if not sparse.issparse(table):
            return np.asarray(table, float)
        matrix, cells = np.full(table.shape, self.absent), table.tocoo()
        cells.sum_duplicates()
        matrix[cells.row, cells.col] = cells.data
        return matrix


class _LastStep(Conversion):
    def check(self) -> Tensors:
        """The steps cannot be undone, so the rows on thresholds go straight to the last one."""
        last = copy.copy(steps_of(self._model.estimator)[-1])
        if vars(last).get("_preprocessor"):
            last._preprocessor = None
        library, rows = EstimatorOutputs(last, []), {"X": self.hard_rows(np.random.default_rng(0))}
        library.wanted = self._model.signature.select(None)
        check_rows(lambda rows: self.outputs(rows["X"]), lambda rows: library(rows["X"]), rows)
        return check_rows(self.run, self.library, self._model.traits.example)


def _columns(model: Any) -> list[Trace]:
    """Those of the table that the estimator gets. One that it does not use has no input."""
    table, specs = model.table, columns_in(model.signature.inputs)
    require(table.is_plain, "it takes text, dates or pandas types")
    if len(model.signature.inputs[0].shape) == 2:
        return [Trace(n, spec.is_string) for n, spec in enumerate(specs)]
    used = {spec.name: Trace(n, spec.is_string) for n, spec in enumerate(specs)}
    return [used.get(name, Trace(-1, False)) for name in table.names]


def _layout(table: Any) -> object:
    """A user's step may give other columns for other rows, which the last step would refuse."""
    return type(table), table.shape[1:], isinstance(table, pd.DataFrame) and table.columns.tolist()


def _dtypes(table: Any) -> list[Any]:
    return list(table.dtypes) if isinstance(table, pd.DataFrame) else [table.dtype]

"""The plan of a scikit-learn estimator or pipeline: all of it, or else only its last step."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.preprocessing import OneHotEncoder

from rowcall.backends.boosters.libraries import booster_of, kind_of
from rowcall.backends.sklearn.columns import steps_of
from rowcall.backends.sklearn.files import is_known_code, parts_of
from rowcall.optimizers.tabular import boosters
from rowcall.optimizers.tabular.estimators import ESTIMATORS
from rowcall.optimizers.tabular.library_steps import dtypes_of
from rowcall.optimizers.tabular.plan import Layers, Plan, Steps, columns_in
from rowcall.optimizers.tabular.signals import Unsupported, name_of, require
from rowcall.optimizers.tabular.steps import by_branch, traced
from rowcall.optimizers.tabular.tracing import Trace, features_of, with_categories
from rowcall.tensors import Tensors

_WIDE = 1000  # features
_MOST_FEATURES = 20_000  # from the library's steps. Its own trees are faster on a wider, sparse matrix


def plan_of(model: Any) -> Plan:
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
    are_known = all(map(is_known_code, parts_of(steps)))
    library = Steps(
        model.table.build, [*steps, encoder] if encoder else steps, model.traits.example, are_known
    )
    sample = library.transform(library.example)
    is_sparse, is_linear = sparse.issparse(sample), isinstance(predictor.scorer, Layers)
    if is_sparse and not kind:
        predictor = replace(predictor, takes_missing=False)
    require(not (is_linear and np.float32 in dtypes_of(sample)), "it computes in float32")
    require(sample.shape[1] == predictor.width, "its steps do not give the features that it takes")

    try:
        traces = traced(steps, _columns(model))
        traces = by_branch(encoder, traces, unchanged="numerical") if encoder else traces
        traces = with_categories(traces, categories) if categories else traces
        require(len(traces) == predictor.width, "its steps do not give the features that it takes")
        tabulated = _with_sparse_one_hots(library) if predictor.width > _WIDE else library
        features = features_of(model.signature.inputs, traces, partial(_matrix, tabulated), library.example)
    except Unsupported:
        # A linear model's steps take the time, and a booster's categories are known only to its library.
        if is_linear or categories or predictor.width > _MOST_FEATURES:
            raise
        return Plan(library, predictor)
    if is_sparse and predictor.sparse_gaps:
        predictor = replace(predictor, zero_gaps=dict.fromkeys(range(predictor.width), 0.0))
    return Plan(features, predictor)


def _with_sparse_one_hots(library: Steps) -> Steps:
    """Steps that give the same features, if possible without a cell for each pair of categories."""
    own = replace(library, steps=copy.deepcopy(library.steps))
    for part in parts_of(own.steps):
        if type(part) in (OneHotEncoder, ColumnTransformer):
            part.sparse_output = part.sparse_output_ = True
            part._sklearn_output_config = {"transform": "default"}
    try:
        traced(own.steps, [Trace(n, True) for n in range(own.first(own.example).shape[1])])
        own.transform(own.example)
    except Exception:  # a later step needs the dense matrix, or its columns' names
        return library
    return own


def _matrix(library: Steps, inputs: Tensors) -> Any:
    """The library's features as an array or a sparse matrix, with a pandas category as its code."""
    table = library.transform(inputs)
    if isinstance(table, pd.DataFrame):
        codes = {name: table[name].cat.codes for name in table.select_dtypes("category")}
        table = table.assign(**{name: each.where(each >= 0) for name, each in codes.items()})
    return table.tocsr() if sparse.issparse(table) else np.asarray(table, float)


def _columns(model: Any) -> list[Trace]:
    """Those of the table that the estimator gets. One that it does not use has no input."""
    table, specs = model.table, columns_in(model.signature.inputs)
    require(table.is_plain, "it takes text, dates or pandas types")
    if len(model.signature.inputs[0].shape) == 2:
        return [Trace(n, spec.is_string) for n, spec in enumerate(specs)]
    used = {spec.name: Trace(n, spec.is_string) for n, spec in enumerate(specs)}
    return [used.get(name, Trace(-1, False)) for name in table.names]

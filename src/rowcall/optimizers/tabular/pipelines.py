"""The plan of a scikit-learn estimator or pipeline."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from rowcall.backends.boosters.libraries import booster_of, kind_of
from rowcall.backends.sklearn.columns import steps_of
from rowcall.optimizers.tabular import boosters
from rowcall.optimizers.tabular.columns import has_calls
from rowcall.optimizers.tabular.estimators import ESTIMATORS
from rowcall.optimizers.tabular.features import Source, plan_for
from rowcall.optimizers.tabular.library_steps import library_features
from rowcall.optimizers.tabular.meta_estimators import META_ESTIMATORS
from rowcall.optimizers.tabular.plan import (
    Combined,
    Features,
    Layers,
    Link,
    Plan,
    Predictor,
    Steps,
    columns_in,
    dtypes_of,
)
from rowcall.optimizers.tabular.signals import Unsupported, name_of, require
from rowcall.optimizers.tabular.tracing import Trace
from rowcall.optimizers.tabular.walk import title_of
from rowcall.tensors import Array, Tensors

_MOST_FEATURES = 20_000  # from the library's steps. Its own trees are faster on a wider, sparse matrix

_METHODS = {"probabilities": "predict_proba", "scores": "decision_function", "prediction": "predict"}


def plan_of(model: Any, example: Tensors) -> Plan | Combined:
    plan = _read(model.estimator, _source_of(model, example))
    require(
        model.independence == "independent" or not plan.library_steps(),
        f"the rows of {', '.join(plan.library_steps())} are not known to be independent",
    )
    return plan


def input_traces(model: Any) -> list[Trace]:
    """The columns that the first step gets. One that the estimator does not use has no input."""
    specs = columns_in(model.signature.inputs)
    columns = [Trace(n, spec.is_string) for n, spec in enumerate(specs)]
    if len(model.signature.inputs[0].shape) > 1:
        return columns
    used = {spec.name: column for spec, column in zip(specs, columns, strict=True)}
    return [used.get(name, Trace(-1, False)) for name in model.table.names]


def _source_of(model: Any, example: Tensors) -> Source:
    table = model.table
    example = {spec.name: example[spec.name] for spec in model.signature.inputs}
    rows = {name: model.trial_rows[name].astype(array.dtype) for name, array in example.items()}
    return Source(Steps(table.build, [], example), input_traces(model) if table.is_plain else None, rows)


def _read(estimator: Any, source: Source, *, raw: bool = False) -> Plan | Combined:
    """With `raw`, its values are those of `decision_function`."""
    *steps, last = steps_of(estimator)
    source, name = source.then(steps), name_of(last, "sklearn")
    if name in META_ESTIMATORS:
        return META_ESTIMATORS[name](last, source, raw, _read)
    if kind := kind_of(last):
        boosters.require_plain(last, kind.library)
        booster = booster_of(last)
        predictor = boosters.predictor_of(booster, hasattr(last, "predict_proba"))
        if any(feature.kind == "category" for feature in booster.features):
            # XGBoost refuses a new category, unless rowcall's own table has made a gap of it.
            takes_unseen = kind.library != "xgboost" or not source.library.steps
            library = replace(source.library, booster_features=booster.features)
            source = replace(source, library=library, takes_unseen=takes_unseen)
    else:
        require(name in ESTIMATORS, f"{name} is not converted")
        predictor = ESTIMATORS[name](last)
    if raw and predictor.output != "scores":
        # LightGBM's raw score is not the log-odds if a link multiplies or divides it first.
        scale = "score" if any(isinstance(link, partial) for link in predictor.links) else predictor.scale
        predictor = replace(predictor, links=(), output="scores", scale=scale, exact_ties=False)
    if encoder := vars(last).get("_preprocessor"):  # histogram boosting's own, for categories
        source, last = source.then([encoder]), copy.copy(last)
        last._preprocessor = None
    return _with_features(last, source, predictor)


def _with_features(last: Any, source: Source, predictor: Predictor) -> Plan:
    library, scorer = source.library, predictor.scorer
    sample = library.transform(library.example)
    require(not type(sample).__module__.startswith("polars"), "its steps give a Polars frame")
    require(sample.shape[1] == predictor.width, "its steps do not give the features that it takes")
    if (is_sparse := sparse.issparse(sample)) and kind_of(last):
        predictor = boosters.for_sparse_matrix(predictor)
    elif is_sparse:
        predictor = replace(predictor, takes_missing=False)
    if isinstance(scorer, Layers):  # its steps take the time, so it is converted only with some of them
        is_float32 = np.result_type(*dtypes_of(sample), scorer.weights[0]) == np.float32
        return plan_for(source, replace(predictor, scorer=replace(scorer, is_float32=is_float32)))
    try:
        plan = plan_for(source, predictor)
    except Unsupported as reason:
        # A booster's categories are known only to its library.
        if library.booster_features or predictor.width > _MOST_FEATURES:
            raise
        step = reason.step or title_of([last, *library.steps][-1])
        plan = Plan(library_features(library), predictor, library, source.rows, step)
    numbers = plan.features.numbers.values() if isinstance(plan.features, Features) else ()
    if not plan.library_step and not any(map(has_calls, numbers)):
        return plan
    method = getattr(last, _METHODS[predictor.output])
    return replace(plan, last_step=partial(_run, method, is_sparse and not predictor.sparse_gaps))


def _run(method: Link, as_sparse: bool, matrix: Array) -> Array:
    return method(sparse.csr_matrix(matrix) if as_sparse else matrix)

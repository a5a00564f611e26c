"""The pipeline steps that are converted. Each makes a feature from one column alone, which is traced here."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rowcall.kernels.columns import ADD, AT_LEAST, AT_MOST, DIVIDE, FILL, IS_GAP, MULTIPLY
from rowcall.optimizers.tabular.signals import name_of, require
from rowcall.optimizers.tabular.tracing import Trace
from rowcall.tensors.casting import is_missing

Traces = list[Trace]


def traced(steps: Sequence[Any], columns: Traces) -> Traces:
    for step in steps:
        if step is not None and not (isinstance(step, str) and step == "passthrough"):
            require((name := name_of(step, "sklearn")) in STEPS, f"{name} is not converted")
            # On a sparse matrix the steps use other arithmetic.
            require(not any(column.sparse for column in columns), f"{name} gets a sparse matrix")
            columns = STEPS[name](step, columns)
    return columns


def by_branch(transformer: Any, columns: Traces, unchanged: str | None = None) -> Traces:
    """A `ColumnTransformer`. The branch that is named `unchanged` only checks its columns."""
    require(not transformer.transformer_weights, "its ColumnTransformer has weights")
    features: Traces = []
    dropped = set(range(len(columns)))
    for name, branch, _ in transformer.transformers_:
        own = [columns[place] for place in transformer._transformer_to_input_indices[name]]
        if own and not (isinstance(branch, str) and branch == "drop"):
            features += own if name == unchanged else traced([branch], own)
            dropped -= set(transformer._transformer_to_input_indices[name])
    # Such a column would not be looked at, but its encoder may refuse it.
    require(not any(columns[place].encoded for place in dropped), "it drops a column that it has encoded")
    return [replace(feature, sparse=transformer.sparse_output_) for feature in features]


def _apply(columns: Traces, operation: int, operands: Any) -> Traces:
    if operands is None:
        return columns
    pairs = zip(columns, np.broadcast_to(operands, len(columns)).tolist(), strict=True)
    return [replace(column, operations=(*column.operations, (operation, x))) for column, x in pairs]


def _clip(scaler: Any, columns: Traces, low: float, high: float) -> Traces:
    clips = getattr(scaler, "clip", False)
    return _apply(_apply(columns, AT_LEAST, low), AT_MOST, high) if clips else columns


def _standard(scaler: Any, columns: Traces) -> Traces:
    columns = _apply(columns, ADD, -scaler.mean_ if scaler.with_mean else None)
    return _apply(columns, DIVIDE, scaler.scale_ if scaler.with_std else None)


def _robust(scaler: Any, columns: Traces) -> Traces:
    columns = _apply(columns, ADD, -scaler.center_ if scaler.with_centering else None)
    return _apply(columns, DIVIDE, scaler.scale_ if scaler.with_scaling else None)


def _min_max(scaler: Any, columns: Traces) -> Traces:
    columns = _apply(_apply(columns, MULTIPLY, scaler.scale_), ADD, scaler.min_)
    return _clip(scaler, columns, *scaler.feature_range)


def _max_abs(scaler: Any, columns: Traces) -> Traces:
    return _clip(scaler, _apply(columns, DIVIDE, scaler.scale_), -1, 1)


def _imputer(imputer: Any, columns: Traces) -> Traces:
    marker, fills = imputer.missing_values, imputer.statistics_
    if not (isinstance(marker, float) and marker != marker):
        require(all(column.text for column in columns), f"its SimpleImputer takes {marker!r} for a gap")
        columns = [replace(column, keys=(*column.keys, marker)) for column in columns]
    kept = [n for n, value in enumerate(fills) if imputer.keep_empty_features or not is_missing(value)]
    fills = fills[kept].astype(getattr(imputer, "_fill_dtype", fills.dtype))
    marked = imputer.indicator_.features_ if imputer.add_indicator else []
    return _apply([columns[n] for n in kept], FILL, fills) + _apply([columns[n] for n in marked], IS_GAP, 0)


def _encoded(encoder: Any, columns: Traces, lenient: bool) -> Traces:
    """What the encoder makes of each category is not worked out here: `Features` asks the library."""
    features = []
    for column, categories in zip(columns, encoder.categories_, strict=True):
        if not column.encoded:
            operations = {operation for operation, _ in column.operations}
            require(operations <= {FILL, IS_GAP}, "it encodes a column that it has scaled")
            known = categories.tolist()
            takes_gaps = lenient or bool(operations) or any(map(is_missing, known))
            column = replace(column, keys=(*column.keys, *known), encoded=True, takes_gaps=takes_gaps)
        features.append(replace(column, takes_unseen=column.takes_unseen and lenient))
    return features


def _one_hot(encoder: Any, columns: Traces) -> Traces:
    silent = encoder.handle_unknown in ("ignore", "infrequent_if_exist") and encoder.drop is None
    features = [
        replace(c, one_hot=True, sparse=encoder.sparse_output) for c in _encoded(encoder, columns, silent)
    ]
    require(all(encoder._n_features_outs), "it drops a column that it has encoded")
    return [f for f, count in zip(features, encoder._n_features_outs, strict=True) for _ in range(count)]


def _ordinal(encoder: Any, columns: Traces) -> Traces:
    return _encoded(encoder, columns, encoder.handle_unknown == "use_encoded_value")


def _passthrough(step: Any, columns: Traces) -> Traces:
    require(step.func is None and not step.validate, "its FunctionTransformer applies a function")
    return columns


STEPS: dict[str, Callable[[Any, Traces], Traces]] = {
    "Pipeline": lambda pipeline, columns: traced([step for _, step in pipeline.steps], columns),
    "ColumnTransformer": by_branch,
    "FunctionTransformer": _passthrough,
    "StandardScaler": _standard,
    "RobustScaler": _robust,
    "MinMaxScaler": _min_max,
    "MaxAbsScaler": _max_abs,
    "SimpleImputer": _imputer,
    "OneHotEncoder": _one_hot,
    "OrdinalEncoder": _ordinal,
}

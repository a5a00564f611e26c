"""The pipeline steps that are converted. Each makes a feature from one column alone, which is traced here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import special
from sklearn.utils import check_array, get_tags

from rowcall.kernels import columns as kernel
from rowcall.kernels.columns import Call
from rowcall.optimizers.tabular.plan import MAX_FLOAT
from rowcall.optimizers.tabular.signals import require
from rowcall.optimizers.tabular.tracing import Trace
from rowcall.tensors import Array
from rowcall.tensors.casting import is_missing

Traces = list[Trace]

_CHECKS = {kernel.REFUSE_GAP, kernel.BOUND}
_TO_FLOAT64 = {"dtype": [np.float64], "ensure_all_finite": False}
_ROUNDED = (kernel.TO_FLOAT32, 0)
_SELECTORS = ["VarianceThreshold", "GenericUnivariateSelect", "RFE", "RFECV", "SequentialFeatureSelector"]
_SELECTORS += [f"Select{way}" for way in ("KBest", "Percentile", "Fpr", "Fdr", "Fwe", "FromModel")]


def _apply(columns: Traces, code: int | Call, operands: Any = 0) -> Traces:
    """Arithmetic in float64 that is then rounded gives the bits of arithmetic in float32."""
    traces = []
    for column, operand in zip(columns, np.broadcast_to(operands, len(columns)), strict=True):
        operations = (*column.operations, (code, operand), *[_ROUNDED] * column.is_float32)
        traces.append(replace(column, operations=operations, mean=column.mean * (code in _CHECKS)))
    return traces


def _call(columns: Traces, function: Callable[..., Any], operands: Any = None) -> Traces:
    """The function may turn an infinity that the library refuses into a number, or give one."""
    pairs = zip(
        _apply(columns, kernel.BOUND, MAX_FLOAT), np.broadcast_to(operands, len(columns)), strict=True
    )
    called = [_apply([column], Call(function, _type_of(column)), operand)[0] for column, operand in pairs]
    return _apply(called, kernel.BOUND, MAX_FLOAT)


def _type_of(column: Trace) -> Any:
    return np.float32 if column.is_float32 else np.float64


def _without_gaps(columns: Traces) -> Traces:
    return _apply(_apply(columns, kernel.BOUND, MAX_FLOAT), kernel.REFUSE_GAP)


def _clip(scaler: Any, columns: Traces, low: float, high: float) -> Traces:
    clips = getattr(scaler, "clip", False)
    return _apply(_apply(columns, kernel.AT_LEAST, low), kernel.AT_MOST, high) if clips else columns


def _divide(columns: Traces, scale: Array) -> Traces:
    if columns[0].is_sparse:
        return _apply(columns, kernel.MULTIPLY, 1 / scale)
    return _apply(columns, kernel.DIVIDE, scale)


def _standard(scaler: Any, columns: Traces) -> Traces:
    own_type = np.float64 if columns[0].is_sparse else _type_of(columns[0])
    columns = _apply(columns, kernel.ADD, -scaler.mean_.astype(own_type)) if scaler.with_mean else columns
    columns = _divide(columns, scaler.scale_.astype(own_type)) if scaler.with_std else columns
    if scaler.with_mean or not scaler.with_std:
        return columns
    return [replace(c, mean=mean) for c, mean in zip(columns, scaler.mean_ / scaler.scale_, strict=True)]


def _robust(scaler: Any, columns: Traces) -> Traces:
    columns = _apply(columns, kernel.ADD, -scaler.center_) if scaler.with_centering else columns
    return _divide(columns, scaler.scale_) if scaler.with_scaling else columns


def _min_max(scaler: Any, columns: Traces) -> Traces:
    columns = _apply(_apply(columns, kernel.MULTIPLY, scaler.scale_), kernel.ADD, scaler.min_)
    return _clip(scaler, columns, *scaler.feature_range)


def _max_abs(scaler: Any, columns: Traces) -> Traces:
    return _clip(scaler, _divide(columns, scaler.scale_), -1, 1)


def _power(transformer: Any, columns: Traces) -> Traces:
    columns = _call(
        columns, _box_cox if transformer.method == "box-cox" else _yeo_johnson, transformer.lambdas_
    )
    return _standard(transformer._scaler, columns) if transformer.standardize else columns


def _box_cox(values: Array, powers: Array) -> Array:
    """The library refuses a value that is not positive, so that gives an infinity."""
    return np.where(values <= 0, np.inf, special.boxcox(values, powers))


def _yeo_johnson(values: Array, powers: Array) -> Array:
    logs, powers = np.log1p(np.abs(values)), np.where(values >= 0, powers, 2 - powers)
    sizes = np.where(np.abs(powers) < np.finfo(powers.dtype).eps, logs, np.expm1(powers * logs) / powers)
    return np.asarray(np.copysign(sizes, values))


def _function(step: Any, columns: Traces) -> Traces:
    columns = _without_gaps(columns) if step.validate else columns
    # Histogram boosting's own step before its trees only makes float64 of its numbers.
    if step.func is None or (
        getattr(step.func, "func", None) is check_array and step.func.keywords == _TO_FLOAT64
    ):
        return columns
    is_ufunc = isinstance(step.func, np.ufunc) and step.func.nin == step.func.nout == 1
    require(is_ufunc and not step.kw_args, "its function is not one of NumPy's ufuncs")
    return _call(columns, step.func)


def _binarizer(step: Any, columns: Traces) -> Traces:
    threshold = np.result_type(_type_of(columns[0]), step.threshold).type(step.threshold)
    return _apply(_without_gaps(columns), kernel.IS_ABOVE, threshold)


def _bins(step: Any, columns: Traces) -> Traces:
    features = []
    for column, edges in zip(_without_gaps(columns), step.bin_edges_, strict=True):
        if step.encode == "ordinal":
            features += _call([column], partial(np.searchsorted, edges[1:-1], side="right"))
        else:
            inner, bins = edges[1:-1].astype(float), [column] * (len(edges) - 1)
            below = _apply(bins, kernel.GAP_FROM, [*inner, np.inf])
            features += _apply(below, kernel.IS_ABOVE, np.nextafter([-np.inf, *inner], -np.inf))
    return features


def _selector(step: Any, columns: Traces) -> Traces:
    columns = columns if get_tags(step).input_tags.allow_nan else _without_gaps(columns)
    return [replace(c, is_dropped=not kept) for c, kept in zip(columns, step.get_support(), strict=True)]


def _imputer(imputer: Any, columns: Traces) -> Traces:
    marker, fills = imputer.missing_values, imputer.statistics_
    if not (isinstance(marker, float) and marker != marker):
        require(all(column.text for column in columns), f"its SimpleImputer takes {marker!r} for a gap")
        columns = [replace(column, keys=(*column.keys, marker)) for column in columns]
    kept = [n for n, value in enumerate(fills) if imputer.keep_empty_features or not is_missing(value)]
    fills = fills[kept].astype(getattr(imputer, "_fill_dtype", fills.dtype))
    marked = [columns[n] for n in imputer.indicator_.features_] if imputer.add_indicator else []
    empty = [replace(column, is_dropped=True) for n, column in enumerate(columns) if n not in kept]
    return _apply([columns[n] for n in kept], kernel.FILL, fills) + _apply(marked, kernel.IS_GAP) + empty


def _encoded(encoder: Any, columns: Traces, lenient: bool) -> Traces:
    """What the encoder makes of each category is not worked out here: `Features` asks the library."""
    features = []
    for column, categories in zip(columns, encoder.categories_, strict=True):
        if not column.encoded:
            codes = {code for code, _ in column.operations} - _CHECKS - {kernel.TO_FLOAT32}
            is_own = codes <= {kernel.FILL, kernel.IS_GAP} and not column.from_library
            require(is_own, "it encodes a column that it has computed")
            known = categories.tolist()
            takes_gaps = lenient or bool(codes) or any(map(is_missing, known))
            column = replace(column, keys=(*column.keys, *known), encoded=True, takes_gaps=takes_gaps)
        features.append(replace(column, takes_unseen=column.takes_unseen and lenient, mean=0.0))
    return features


def _one_hot(encoder: Any, columns: Traces) -> Traces:
    silent = encoder.handle_unknown in ("ignore", "infrequent_if_exist") and encoder.drop is None
    pairs = zip(_encoded(encoder, columns, silent), encoder._n_features_outs, strict=True)
    return [each for c, n in pairs for each in [replace(c, one_hot=True, is_dropped=not n)] * max(1, n)]


def _ordinal(encoder: Any, columns: Traces) -> Traces:
    return _encoded(encoder, columns, encoder.handle_unknown == "use_encoded_value")


def _target(encoder: Any, columns: Traces) -> Traces:
    count = len(encoder.encodings_) // len(columns)  # with several classes, one for each
    return [column for column in _encoded(encoder, columns, True) for _ in range(count)]


STEPS: dict[str, Callable[[Any, Traces], Traces]] = {
    "FunctionTransformer": _function,
    "StandardScaler": _standard,
    "RobustScaler": _robust,
    "MinMaxScaler": _min_max,
    "MaxAbsScaler": _max_abs,
    "PowerTransformer": _power,
    "Binarizer": _binarizer,
    "KBinsDiscretizer": _bins,
    "SimpleImputer": _imputer,
    "OneHotEncoder": _one_hot,
    "OrdinalEncoder": _ordinal,
    "TargetEncoder": _target,
    **dict.fromkeys(_SELECTORS, _selector),
}
#: These keep a sparse matrix's empty cells empty, and fill none.
TAKE_SPARSE = {"StandardScaler", "RobustScaler", "MaxAbsScaler", *_SELECTORS}

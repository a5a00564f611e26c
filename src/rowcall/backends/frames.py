"""Tensors as the pandas data frame that someone's code takes, and its results as arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Tensors, TensorSpec
from rowcall.tensors.casting import is_missing, with_missing_filled
from rowcall.tensors.column import Column, Kind, shows_quantity, with_named_bins
from rowcall.tensors.times import TimeType, with_times_as_text


def spec_like(label: Any, example: Any) -> TensorSpec:
    """For a pandas column. It takes a missing value unless it holds NumPy's integers or booleans."""
    dtype, name = example.dtype, str(label)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        takes_nan, is_quantity = dtype.kind == "f", shows_quantity(example)
        column = Column(label, "number", by_name=True, takes_missing=takes_nan, is_quantity=is_quantity)
        return TensorSpec(name, dtype, (None,)).with_column(column)
    values = np.asarray(getattr(with_named_bins(example).dtype, "categories", example), object).tolist()
    present = [value for value in values if not is_missing(value)]
    time, types = TimeType.of(example), set(map(type, present))
    kind: Kind = "number"
    if time:
        kind = "time"
    elif dtype.kind not in "biuf" and all(isinstance(value, str) for value in present):
        kind = "category" if hasattr(dtype, "categories") else "text"
    elif not all(isinstance(value, int | float | np.number) for value in present):
        raise InvalidInput(
            f"example {name!r}: expected numbers, booleans, strings or dates, got {present[0]!r:.40}"
        )
    elif dtype == np.dtype(object) and types in ({bool}, {int}):
        kind = "boolean" if bool in types else "integer"
    column = Column(
        label,
        kind,
        categories=tuple(present) if kind == "category" else ("",) * (kind == "text" and "" in present),
        by_name=True,
        takes_missing=True,
        had_gaps=len(present) < len(values),
        is_category=kind == "category",
        time=time,
        missing_values=(next(filter(is_missing, values), np.nan),),
        as_objects=kind in ("boolean", "integer"),
        pandas_dtype=dtype,
    )
    is_string = kind in ("time", "category", "text")
    return TensorSpec(name, str if is_string else float, (None,)).with_column(column)


def frame_of(specs: Sequence[TensorSpec], inputs: Tensors) -> Any:
    import pandas as pd

    labels = [spec.name if spec.column.name is None else spec.column.name for spec in specs]
    columns = [spec.column.to_pandas(inputs[spec.name], f"input {spec.name!r}") for spec in specs]
    return data_frame(pd.Index(labels), columns)  # which makes a MultiIndex of tuples


def data_frame(labels: Any, columns: Sequence[Any]) -> Any:
    """From columns of `Column.to_pandas`.

    pandas' constructor takes several times as long, and infers a string type for an array of objects.
    """
    import pandas as pd

    return pd.DataFrame._from_arrays(columns, labels, pd.RangeIndex(len(columns[0])), verify_integrity=False)


def as_output(values: Any) -> Any:
    """Dates become text, and a pandas column's missing values NaN or None. Anything else stays as it is."""
    kind = getattr(values, "dtype", None)
    if not type(values).__module__.startswith("pandas") or kind is None:
        return with_times_as_text(values) if isinstance(kind, np.dtype) and kind.kind == "M" else values
    if isinstance(kind, np.dtype) and kind.kind in "biuf":
        return values.to_numpy()
    if kind.kind in "biuf":  # a nullable type, in which a later row may be missing
        return with_missing_filled(values, np.dtype(float)) if values.hasnans else values.to_numpy()
    boxed = with_times_as_text(values)
    sample = (*getattr(kind, "categories", ()), *boxed)
    is_text = isinstance(next((value for value in sample if not is_missing(value)), ""), str | bytes)
    return with_missing_filled(boxed, np.dtype(str if is_text else float))

"""Tensors as the pandas data frame that someone's code takes, and its results as arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors import Array, Tensors, TensorSpec
from rowcall.tensors.casting import is_missing, with_missing_filled
from rowcall.tensors.column import Column
from rowcall.tensors.times import TimeType, with_times_as_text


@dataclass(frozen=True)
class FrameColumn:
    spec: TensorSpec
    label: Any
    dtype: Any = None  # its pandas type, if that is not the tensor's
    gap: Any = np.nan  # how a missing value is written among objects
    boxed: Any = None  # bool or int, for numbers that were such Python objects

    @classmethod
    def like(cls, label: Any, example: Any) -> "FrameColumn":
        """It takes a missing value if its type can hold one. NumPy's integers and booleans cannot."""
        kind, name = example.dtype, str(label)
        values = np.asarray(getattr(kind, "categories", example), object).tolist()
        present = [value for value in values if not is_missing(value)]
        time, strings = TimeType.of(example), [value for value in present if isinstance(value, str)]
        plain = isinstance(kind, np.dtype) and kind.kind in "biuf"
        if not (
            plain
            or time
            or strings == present
            or all(isinstance(v, int | float | np.number) for v in present)
        ):
            raise InvalidInput(
                f"example {name!r}: expected numbers, booleans, strings or dates, got {present[0]!r:.40}"
            )
        is_text = time or (strings == present and kind.kind not in "biuf")
        hints = Column(
            by_name=True,
            takes_missing=kind.kind == "f" if plain else "" not in strings,
            categories=frozenset(strings if hasattr(kind, "categories") else ()),
            time=time,
        )
        spec = TensorSpec(name, kind if plain else str if is_text else float, (None,)).with_column(hints)
        types = set(map(type, present))
        boxed = types.pop() if kind == np.dtype(object) and types in ({bool}, {int}) else None
        return cls(spec, label, None if plain else kind, next(filter(is_missing, values), np.nan), boxed)

    def series(self, array: Array) -> Any:
        import pandas as pd

        what, hints = f"input {self.spec.name!r}", self.spec.column
        if hints.time:
            times = hints.time.as_pandas(array, what)
            return times if self.dtype is None else times.astype(self.dtype)
        if self.boxed:
            items = [self.gap if value != value else self.boxed(value) for value in array.tolist()]
            if odd_ones := [old for old, new in zip(array, items, strict=True) if old == old and old != new]:
                raise InvalidInput(f"{what}: expected {self.boxed.__name__}, got {odd_ones[0]}")
            return pd.Series(items, dtype=object)
        if self.spec.is_string and hints.takes_missing:
            array = np.where(array == "", self.gap, array)
        values = pd.Series(
            list(array) if array.ndim > 1 else array, dtype=object if array.dtype.hasobject else None
        )
        if hasattr(self.dtype, "categories") and len(
            odd := values[~values.isin(self.dtype.categories)].dropna()
        ):
            raise InvalidInput(f"{what}: {odd.tolist()[0]!r} is not among the example's categories")
        try:
            return values if self.dtype is None else values.astype(self.dtype)
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"{what}: expected {self.dtype}, as in the example: {error}") from None


def frame_of(columns: list[FrameColumn], inputs: Tensors) -> Any:
    import pandas as pd

    return pd.DataFrame({column.label: column.series(inputs[column.spec.name]) for column in columns})


def as_output(values: Any) -> Any:
    """Dates become text, and a pandas column's missing values NaN or "". Anything else stays as it is."""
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

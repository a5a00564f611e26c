"""What a table's column is, beyond the type and shape of its tensor, and how its model gets it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rowcall.errors import InvalidInput
from rowcall.tensors.categorical import Categorical
from rowcall.tensors.times import TimeType

#: A "category" is one of a known list, and "text" is any string.
Kind = Literal["unknown", "unused", "number", "integer", "boolean", "category", "text", "time"]

#: What a text file writes for a missing value. pandas reads these so, and most models are trained on that.
MISSING_WORDS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan"}
)
#: The same among numbers, in lower case. There "nan" is a number, and a lone sign cannot be a name.
MISSING_NUMBER_WORDS = frozenset(map(str.lower, MISSING_WORDS)) - {"nan"} | {"?", "-"}
#: NumPy's letters for float32, float16, and the types that it joins with float32 to give float32.
SMALL_FLOATS = frozenset("fe")
SMALL_TYPES = SMALL_FLOATS | frozenset("?bBhH")
_SMALL_TYPES_AND_INTEGERS = SMALL_TYPES | frozenset(np.typecodes["AllInteger"])
BOOLEAN_DIGITS = {"False": "0", "false": "0", "FALSE": "0", "True": "1", "true": "1", "TRUE": "1"}


@dataclass(frozen=True)
class Column:
    """What a model says of a tensor beyond its type, most of all one that was trained on a table."""

    name: Any = None  # in the table of training, where pandas also allows a number
    kind: Kind = "unknown"
    categories: tuple[Any, ...] = ()  # those that it was trained on, in the order of their codes
    category_dtype: str | None = None  # where the library insists on one

    # What a caller may send.
    by_name: bool = False  # no column of another name can stand in
    underscores: bool = False  # an underscore in its name may have been a space in training
    columns: tuple[str, ...] = ()  # in a job, it is these columns and no others
    matrix_columns: tuple[str, ...] = ()  # a matrix's, in order. Data that has any of them is taken by name
    takes_missing: bool = False  # as NaN among floats, and as None among strings
    had_gaps: bool = False  # its example has a missing value
    takes_integers: bool = False  # among strings, 7 is the same as "7", and True as "1"
    is_quantity: bool = field(default=False, compare=False)  # it never held booleans, so it refuses them
    is_category: bool = False  # its strings are names from a short list, and not documents
    keeps_small_types: bool = False  # it is float64, but an array of one of `SMALL_TYPES` stays as it is
    keeps_integers: bool = False  # and so does an array of any integers
    time: TimeType | None = None  # its strings are dates or timestamps
    json_sample: bytes = b"[]"  # for the type `json`: a list of values that show its fields and their types
    is_arrow: bool = False  # a job makes this `json` output as an Arrow column, of the sample's type

    repeats: str | None = None  # for an output: another one that it gives again, in MLflow's form

    # How the model gets it.
    missing_values: tuple[Any, ...] = ()  # the objects that meant "missing" in training. The default is NaN
    as_objects: bool = False
    booleans_as_digits: bool = False
    pandas_dtype: Any = None
    unseen_is_missing: bool = False  # or else a value outside the categories of `pandas_dtype` is refused

    @property
    def kept_types(self) -> frozenset[str]:
        """The letters of the types that stay as they are, if it `keeps_small_types`."""
        return _SMALL_TYPES_AND_INTEGERS if self.keeps_integers else SMALL_TYPES

    @cached_property
    def known_strings(self) -> frozenset[str]:
        return frozenset(value for value in self.categories if isinstance(value, str))

    @cached_property
    def empty_is_missing(self) -> bool:
        """Some protocols have no null, so "" is one unless it is known, or a text that had no gaps."""
        return self.takes_missing and (self.kind != "text" or self.had_gaps) and "" not in self.known_strings

    def matrix_order(self, names: Sequence[Any]) -> tuple[str, ...]:
        """The matrix's columns among those of a table. It is empty if the table has none of their names."""
        absent = set(self.matrix_columns).difference(names)
        if 0 < len(absent) < len(self.matrix_columns):
            raise InvalidInput(f"the table lacks the example's column {min(absent)!r}")
        return () if absent else self.matrix_columns

    def to_numpy(self, values: Any, what: str) -> NDArray[Any]:
        """A checked tensor with the types and the missing values of training. It may be the same array."""
        if type(values) is Categorical:
            values = values.compacted()
            return np.asarray(self.to_numpy(values.dictionary, what).take(values.codes))
        array: NDArray[Any] = values
        if self.time:
            return self.time.as_numpy(array, what)
        if array.dtype.hasobject and self.kind in ("category", "text"):
            objects, missing = booleans_as_digits(array) if self.booleans_as_digits else array, array == None  # noqa: E711
            if self.kind == "category" and "" not in self.known_strings:
                missing |= array == ""
        elif self.as_objects:
            objects, missing = array.astype(object), array != array
            if self.kind in ("boolean", "integer"):
                with np.errstate(invalid="ignore"):
                    converted = array.astype(bool if self.kind == "boolean" else np.int64)
                exact = converted == array
                objects[exact] = converted[exact]
                if self.pandas_dtype is not None and (odd := array[~exact & ~missing]).size:
                    expected = "bool" if self.kind == "boolean" else "int"
                    raise InvalidInput(f"{what}: expected {expected}, got {odd[0]}")
        else:
            return array
        if not missing.any():
            return objects
        if len(self.missing_values) > 1:
            raise InvalidInput(
                f"{what}: a missing value is ambiguous, since the estimator learned "
                f"{' and '.join(map(repr, self.missing_values))} as different things: "
                "train it with one of them"
            )
        return np.where(missing, np.array(self.missing_values or [np.nan], object), objects)

    def to_pandas(self, values: Any, what: str) -> Any:
        """The same, as a column for `backends.frames.data_frame`, which copies an array."""
        import pandas as pd

        dtype = self.pandas_dtype
        if type(values) is Categorical and dtype is not None and not self.time:
            values = values.compacted()
            return self.to_pandas(values.dictionary, what).take(values.codes).reset_index(drop=True)
        if self.time:
            series = self.time.as_pandas(np.asarray(values), what)
        elif (array := self.to_numpy(values, what)).ndim == 1 and dtype is None:
            return array
        else:  # left to itself, pandas would infer a string type, and turn None into NaN
            series = pd.Series(
                list(array) if array.ndim > 1 else array, dtype=object if array.dtype.hasobject else None
            )
        if hasattr(dtype, "categories"):
            known = pd.Index([*map(str, dtype.categories)]) if holds_bins(dtype) else dtype.categories
            codes = known.astype(object).get_indexer(pd.Index(series, dtype=object))
            if not self.unseen_is_missing and len(odd := series[codes < 0].dropna()):
                raise InvalidInput(f"{what}: {odd.tolist()[0]!r} is not among the example's categories")
            return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
        try:
            return series if dtype is None else series.astype(dtype)
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"{what}: expected {dtype}, as in the example: {error}") from None


def holds_bins(dtype: object) -> bool:
    return type(getattr(dtype, "categories", None)).__name__ == "IntervalIndex"


def with_named_bins(values: Any) -> Any:
    """A column from `pd.cut` with its bins as text, such as "(0, 5]". Anything else stays as it is."""
    is_binned = holds_bins(getattr(values, "dtype", None)) and hasattr(values, "cat")
    return values.cat.rename_categories(str) if is_binned else values


def shows_quantity(numbers: Iterable[Any]) -> bool:
    """Whether these values, means or thresholds of training cannot come from a column of booleans."""
    # A tree sets missing values apart with a huge threshold.
    return any(isinstance(n, int | float | np.number) and 0.501 < abs(n - 0.5) < 1e30 for n in numbers)


def booleans_as_digits(texts: Any) -> Any:
    """An array of strings or a `Categorical`, with "1" in the place of "true" and "0" in that of "false"."""
    if type(texts) is Categorical:
        return Categorical(texts.codes, booleans_as_digits(texts.dictionary))
    items = texts.tolist()
    return np.fromiter(map(BOOLEAN_DIGITS.get, items, items), object, len(items))

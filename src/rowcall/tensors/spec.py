"""One tensor of a signature, and the check of a value against it."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from rowcall.errors import InvalidInput
from rowcall.tensors.casting import are_plain_strings, cast, with_integers_as_text, with_missing_filled
from rowcall.tensors.categorical import Categorical
from rowcall.tensors.column import Column, with_named_bins
from rowcall.tensors.json_values import JSON, json_texts, object_array, parsed
from rowcall.tensors.times import TimeType, with_times_as_text

Array = NDArray[Any]
Tensors = dict[str, Array]


def shape_text(shape: Sequence[int | None] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join('?' if n is None else str(n) for n in shape)}]"


@dataclass(frozen=True, init=False)
class TensorSpec:
    """One tensor of a signature.

    `dtype` is a NumPy number or bool type, or `str` or `bytes` for an object array of those. In `shape`,
    None (or -1) is a free axis; a `shape` of None leaves the rank free too. A type such as
    "datetime64[s]" makes it `str`, for ISO 8601 text. "json" holds a list, a dict or any other JSON value
    for each row, in an object array of shape (None,).
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None
    column: Column = field(default=Column(), repr=False, compare=False)
    # For a table's column of float64 or of strings: the Python type of one value.
    _cell_type: type | None = field(default=None, repr=False, compare=False)

    def __init__(self, name: str, dtype: DTypeLike, shape: Sequence[int | None] | None) -> None:
        resolved = JSON if isinstance(dtype, str) and dtype == "json" else np.dtype(dtype)
        unit = np.datetime_data(resolved.str)[0] if resolved.kind == "M" else None
        if unit in ("D", "s", "ms", "us", "ns"):
            object.__setattr__(self, "column", Column(time=TimeType(unit)))
            resolved = np.dtype(str)
        is_json = resolved.metadata == JSON.metadata
        if resolved.kind not in "biufUST" and not is_json:
            raise InvalidInput(
                f"tensor {name!r}: expected a number type, bool, str, bytes or 'json', got {resolved}"
            )
        if resolved.kind in "UST":
            resolved = np.dtype(bytes if resolved.kind == "S" else str)
        axes = None if shape is None else tuple(None if n is None or n < 0 else int(n) for n in shape)
        if is_json and axes != (None,):
            raise InvalidInput(f"tensor {name!r}: expected the shape (None,) for 'json', got {shape}")
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "dtype", JSON if is_json else resolved.newbyteorder("="))
        object.__setattr__(self, "shape", axes)
        if axes == (None,):
            object.__setattr__(self, "_cell_type", {"d": float, "U": str}.get(resolved.char))

    def __str__(self) -> str:
        return f"{self.name}: {self.type_name} {shape_text(self.shape)}"

    def with_column(self, column: Column) -> Self:
        spec = copy.copy(self)
        object.__setattr__(spec, "column", column)
        return spec

    def _check_times(self, text: Array) -> None:
        time, what = self.column.time, f"input {self.name!r}"
        if time and time.parse(text, what).null_count and not self.column.takes_missing:
            raise InvalidInput(f"{what}: expected {time}, got none")

    def _check_dictionary(self, value: Categorical) -> Categorical:
        try:
            return Categorical(value.codes, self.check(value.dictionary))
        except InvalidInput:  # perhaps for a value that none of these rows has
            value = value.compacted()
            return Categorical(value.codes, self.check(value.dictionary))

    @property
    def is_string(self) -> bool:
        return self.dtype.kind in "US"

    @property
    def is_json(self) -> bool:
        return self.dtype.hasobject

    @property
    def type_name(self) -> str:
        return "json" if self.is_json else self.dtype.name

    @property
    def has_rows(self) -> bool:
        """Whether axis 0 is free, and so may count rows."""
        return self.shape is None or self.shape[:1] == (None,)

    @property
    def is_whole(self) -> bool:
        """Whether it has no axis for rows, not even one that is fixed at 1."""
        return not self.has_rows and (self.shape or ())[:1] != (1,)

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(axis in (None, length) for axis, length in pairs)

    def shape_for(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The shape in which an input of `shape` is fed, or None if it is refused.

        One value a row may come as [N] or as [N, 1], whichever of the two is declared.
        """
        if self.shape is None or self.fits(shape):
            return shape
        other = shape[:1] if shape[1:] == (1,) else (*shape, 1)
        one_a_row = len(shape) in (1, 2) and self.shape[1:] in ((), (1,))
        return other if one_a_row and self.fits(other) else None

    def check(self, value: object) -> Array:
        """`value` as an array of this type and shape, with no value changed. It may share its memory."""
        if type(value) is Categorical and self.is_string and self.shape == (None,):
            return self._check_dictionary(value)  # type: ignore[return-value]
        if (
            self._cell_type is str
            and type(value) is np.ndarray
            and value.dtype.kind == "O"
            and value.ndim == 1
            and not self.column.time
            and are_plain_strings(value.tolist())
        ):
            return value
        column, what = self.column, f"input {self.name!r}"
        if column.is_quantity and _has_booleans(value):
            raise InvalidInput(f"{what}: expected a number, got a boolean")
        if column.time:
            value = with_times_as_text(value)
        elif self.is_string:
            value = with_named_bins(value)
        takes_none = column.takes_missing or column.time is not None  # `_check_times` has a better message
        dtype = self.dtype
        if column.keeps_small_types and not isinstance(value, list | tuple):
            with suppress(ValueError, TypeError):  # `cast` says what is wrong
                own = np.asarray(value).dtype.char
                dtype = np.dtype(own) if own in column.kept_types else dtype
        try:
            array = cast(value, dtype, what, takes_none=takes_none)
        except InvalidInput:
            if not (column.takes_missing or column.takes_integers):
                raise
            value = with_missing_filled(value, self.dtype) if column.takes_missing else value
            value = with_integers_as_text(value) if column.takes_integers else value
            array = cast(value, self.dtype, what, takes_none=takes_none)
        if column.empty_is_missing and self.dtype.kind == "U" and "" in array.ravel().tolist():
            array = np.where(array == "", np.array(None), array)
        if column.time:
            self._check_times(array)
        expected, shape = self.shape, array.shape
        # The first test settles the usual case, in which only the row axis is free, without a loop.
        if expected is None or (expected[1:] == shape[1:] and shape and expected[:1] == (None,)):
            return array
        if (fed := self.shape_for(shape)) is not None:
            return array if fed == shape else array.reshape(fed)
        hint = f"; one row has shape {shape_text((1, *shape))}" if (None, *shape) == expected else ""
        if hint and not shape and column.by_name:
            hint += ", and one record goes in a list"
        raise InvalidInput(
            f"input {self.name!r}: expected shape {shape_text(expected)}, got {shape_text(shape)}{hint}"
        )


def _has_booleans(value: Any) -> bool:
    with suppress(ValueError, TypeError, RuntimeError):  # `cast` says what is wrong
        array = np.asarray(value, object if isinstance(value, list | tuple) else None)
        kinds = map(type, array.ravel().tolist()) if array.dtype.hasobject else [array.dtype.type]
        return not {bool, np.bool_}.isdisjoint(kinds)
    return False


def small_types(tensors: Tensors, names: Iterable[str]) -> str:
    """The letters of these inputs' types, or "" if all are float64."""
    letters = "".join([tensors[name].dtype.char for name in names])
    return letters if letters.strip("d") else ""


def specs_of(tensors: Tensors) -> dict[str, TensorSpec]:
    """By name, the specs of these tensors with any number of rows. Objects are taken to be strings."""
    return {
        name: TensorSpec(name, str if array.dtype.hasobject else array.dtype, (None, *array.shape[1:]))
        for name, array in tensors.items()
    }


def json_spec(name: str, sample: Sequence[object]) -> TensorSpec:
    """`sample` holds some rows' values. Their fields give a column its type before any row has run."""
    hints = Column(json_sample=msgspec.json.encode(list(sample)))
    return TensorSpec(name, JSON, (None,)).with_column(hints)


def to_json_text(tensors: Tensors, specs: Iterable[TensorSpec]) -> Tensors:
    """The tensors, with each value of type `json` as the bytes of its text."""
    names = [spec.name for spec in specs if spec.is_json and spec.name in tensors]
    return tensors | {name: object_array(json_texts(tensors[name])) for name in names}


def from_json_text(tensors: Tensors, specs: Iterable[TensorSpec]) -> Tensors:
    """The reverse of `to_json_text`."""
    names = [spec.name for spec in specs if spec.is_json and spec.name in tensors]
    return tensors | {name: parsed(tensors[name], f"tensor {name!r}") for name in names}


def names_for(specs: Iterable[TensorSpec], names: Iterable[Any]) -> list[Any]:
    """For each input, the one of the caller's names that stands for it, or None."""
    present, found = set(names), list[Any]()
    underscored: dict[str, Any] = {}
    for spec in specs:
        if spec.name in present:
            found.append(spec.name)
        elif spec.name.isdecimal() and int(spec.name) in present:  # pandas numbers columns that have no names
            found.append(int(spec.name))
        elif spec.column.underscores:
            for name in () if underscored else present:
                key = str(name).replace(" ", "_")
                underscored[key] = None if key in underscored else name
            found.append(underscored.get(spec.name))
        else:
            found.append(None)
    return found

"""Which columns an estimator takes and in what form, from its fitted attributes and the user's example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from rowcall.backends.boosters.booster import categories_of
from rowcall.backends.boosters.libraries import kind_of
from rowcall.backends.sklearn.columns import (
    NUMBER,
    UNKNOWN,
    UNUSED,
    Inferred,
    columns_of,
    of_values,
    steps_of,
    trained_on,
)
from rowcall.errors import InvalidInput, Option
from rowcall.tensors import TensorSpec, listed
from rowcall.tensors.column import shows_quantity, with_named_bins
from rowcall.tensors.signature import column_names
from rowcall.tensors.times import TimeType, with_times_as_text

_REMEDY = "load it with ", Option("example"), ", a few real rows, or with a signature"


@dataclass(frozen=True)
class InputSchema:
    """The estimator gets a data frame, a matrix, or a flat array of its one column."""

    form: Literal["frame", "matrix", "flat"]
    names: list[str]  # in the order of training
    used: dict[str, Inferred]
    packed: str | None  # the one input that holds them all, unless each is an input of its own
    underscores: bool = False  # LightGBM has turned the spaces in the names into underscores


def schema_of(estimator: Any, inputs: Sequence[TensorSpec] | None, example: Any) -> InputSchema:
    (trained, count), given = trained_on(estimator), _given(inputs, example)
    booster = kind_of(steps_of(estimator)[0])
    spaced = {name.replace(" ", "_"): name for name in given}
    trained = trained and [name if name in given else spaced.get(name, name) for name in trained]
    matrix = next((name for name, array in given.items() if array.ndim == 2), None)
    named = bool(given) and matrix is None and (inputs is not None or is_table(example))
    width = given[matrix].shape[1] if matrix else len(given) if trained is None and named else count or 1
    if count not in (None, width):
        raise InvalidInput(f"the estimator takes {count} columns, but was described with {width}")
    inferred = columns_of(estimator, width)
    is_document = count is None and [column.kind for column in inferred] == ["text"]
    if count is None and not given and not is_document:
        raise InvalidInput("the estimator does not say which columns it takes: ", *_REMEDY)

    form: Literal["frame", "matrix", "flat"] = "flat" if count is None and not matrix else "matrix"
    if trained is not None or (count is None and named and not is_document):
        form = "frame"
    if trained is not None or named:
        names = list(given if trained is None else trained)
    else:
        names = ["text" if is_document else "X"] if form == "flat" else [f"x{n}" for n in range(width)]
    if matrix:
        given = dict(zip(names, given[matrix].T, strict=True))
    elif form == "matrix" and not named and not any(column.is_text for column in inferred):
        # Unused columns stay in the matrix, so that the used ones keep their places.
        inferred = [NUMBER if column == UNUSED else column for column in inferred]

    categories = categories_of(example)
    for name, column in zip(names, inferred, strict=True):
        if categories.get(name) and column.category_check:
            column.category_check(name, categories[name])
        if categories.get(name) and column.needs_categories and is_table(example):  # no signature has them
            given[name] = example[name]

    declared = inputs is not None
    if declared and matrix and form == "frame":  # it would take a data frame's columns in any order
        raise InvalidInput(
            Option("signature"), f": expected an input for each of {listed(names)}, got one matrix"
        )
    binary = {spec.name for spec in inputs or () if spec.dtype.kind == "S"}
    for name, column in zip(names, inferred, strict=True):
        if name in binary and column.kind == "unknown":  # it would get text, which matches no bytes
            raise InvalidInput(Option("signature"), f": expected numbers or strings in {name!r}, got bytes")
    used = {
        name: _typed(name, column, given.get(name), declared).settled()
        for name, column in zip(names, inferred, strict=True)
        if column != UNUSED or (name in given and (declared or (matrix and form == "matrix")))
    }
    if declared and (odd := given.keys() ^ used.keys()):
        raise InvalidInput(
            Option("signature"), f": expected the inputs {listed(used)}; see {listed(sorted(odd))}"
        )
    if unknown := [name for name, column in used.items() if column.kind == "unknown"]:
        raise InvalidInput(f"the estimator does not say what type {listed(unknown)} has: ", *_REMEDY)
    alike = len(used) == width and len({np.dtype(column.dtype) for column in used.values()}) == 1
    packed = (matrix or "X") if form == "matrix" and not named else None
    return InputSchema(form, names, used, packed if alike else None, bool(booster and booster.underscores))


def is_table(example: Any) -> bool:
    """Whether it has columns with names."""
    names = list(example) if isinstance(example, Mapping) else column_names(example) or []
    return bool(names) and all(isinstance(name, str) for name in names)


def _given(inputs: Sequence[TensorSpec] | None, example: Any) -> dict[str, Any]:
    """The user's columns, or their one matrix, as values that have the right type."""
    if inputs is not None:
        given = {spec.name: _sample_of(spec) for spec in inputs}
    elif is_table(example):
        given = {name: column_of(example[name]) for name in column_names(example) or example}
    else:
        given = {} if example is None else {"X": column_of(example)}
    for name, array in given.items():
        if array.ndim != 1 and (array.ndim != 2 or len(given) > 1):
            raise InvalidInput(f"{name!r}: expected a column of shape [?], or one matrix for all the columns")
    return given


def _sample_of(spec: TensorSpec) -> Any:
    shape = [length or 1 for length in spec.shape or ()]
    if spec.column.time:
        return np.zeros(shape, f"datetime64[{spec.column.time.unit}]")
    return np.full(shape, "a") if spec.is_string else np.ones(shape, spec.dtype)


def column_of(values: Any) -> Any:
    if isinstance(values, pd.Series):
        return values
    # NumPy would make text of the numbers in a list that also holds strings.
    return np.asarray(values, object) if (array := np.asarray(values)).dtype.kind == "U" else array


def _typed(name: str, inferred: Inferred, given: Any, declared: bool) -> Inferred:
    if inferred.needs_categories and not hasattr(getattr(given, "dtype", None), "categories"):
        raise InvalidInput(
            f"the estimator does not tell the categories of {name!r}: load it with ",
            Option("example"),
            ", a pandas frame whose category columns have the categories of training, in their order",
        )
    if given is not None and (inferred.kind in ("unknown", "unused") or inferred.example_decides):
        uses = {name: getattr(inferred, name) for name in ("feeds_vectorizer", "is_computed_on", "speller")}
        return replace(_as_given(name, given), is_dropped=inferred == UNUSED, **uses)
    if given is not None and declared:
        if inferred.is_text != (given.dtype.kind == "U"):
            expected = "strings" if inferred.is_text else "numbers"
            raise InvalidInput(Option("signature"), f": the estimator was trained on {expected} in {name!r}")
        return replace(inferred, dtype=str if inferred.is_text else given.dtype)
    if inferred.is_text or (inferred.kind == "boolean" and not inferred.as_objects):
        return replace(inferred, dtype=str if inferred.is_text else bool)
    if inferred.reaches_user_code and inferred.kind == "number" and not inferred.is_float32:
        if given is not None and given.dtype.kind in "iub":
            return _as_given(name, given)
        if given is None and not inferred.as_objects:
            return replace(inferred, dtype=np.int64) if inferred.is_integer else replace(UNKNOWN, dtype=float)
    if any(isinstance(value, int) and abs(value) >= 2**53 for value in inferred.values):
        return replace(inferred, dtype=np.int64)
    # Whole numbers in an example are no promise, but float32 changes what the estimator computes.
    narrow = inferred.is_float32 or (given is not None and given.dtype == np.float32)
    is_quantity = inferred.is_quantity or (given is not None and shows_quantity(given))
    return replace(inferred, dtype=np.float32 if narrow else float, is_quantity=is_quantity)


def _as_given(name: str, given: Any) -> Inferred:
    if time := TimeType.of(given):
        texts = tuple(
            text for text in dict.fromkeys(with_times_as_text(given)) if isinstance(text, str) and text
        )
        return Inferred(kind="time", values=texts or (time.sample,), time=time, dtype=str)
    restored = given.dtype if isinstance(given.dtype, pd.api.extensions.ExtensionDtype) else None
    values = np.asarray(getattr(with_named_bins(given).dtype, "categories", given))
    found = NUMBER if values.dtype.kind == "f" else of_values(values)
    if found == UNKNOWN:
        raise InvalidInput(
            f"example {name!r}: expected numbers, booleans, strings or dates, got {given.dtype}"
        )
    found = replace(
        found,
        values=tuple(dict.fromkeys(found.values)),
        missing_values=found.missing_values[-1:],
        is_float32=False,
        is_quantity=shows_quantity(values),
    )
    if hasattr(restored, "categories"):
        found = replace(found, values=tuple(values.tolist()))
    may_have_gaps = values.dtype.hasobject or (restored is not None and values.dtype.kind != "f")
    dtype = str if found.is_text else float if may_have_gaps else values.dtype
    return replace(found, dtype=dtype, pandas_dtype=restored)  # the user's code may rely on that type

"""Experiments at load, for what an estimator's fitted attributes cannot show."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from rowcall.backends.sklearn.input_schema import InputSchema, column_of, is_table
from rowcall.checks.closeness import OTHER_CONTAINER, difference
from rowcall.checks.neighbours import Run
from rowcall.checks.probe import probe_missing
from rowcall.errors import InvalidInput, Option
from rowcall.models.verdict import Verdict
from rowcall.tensors import Tensors, row_count
from rowcall.tensors.signature import column_names


def fills_from_others(run: Run, rows: Tensors, missing: Tensors) -> Verdict | None:
    def run_with_row_axis(inputs: Tensors) -> Tensors:  # some estimators drop it for a single row
        single = row_count(inputs) == 1
        return {
            name: a.reshape(1, -1) if single else a.reshape(len(a), -1) for name, a in run(inputs).items()
        }

    return probe_missing(run_with_row_axis, rows, missing, OTHER_CONTAINER)


def check_example(answers: Callable[[Any], Tensors], schema: InputSchema, example: Any, handed: Any) -> None:
    """Refuse if the example gets other answers after it has been turned into tensors and back (`handed`)."""
    try:
        own = _as_given(schema, example, handed)
        expected, again = answers(copy.deepcopy(own)), answers(copy.deepcopy(own))
    except Exception:  # it has no answer of its own for rows in that form, so none can be contradicted
        return
    if not _changed(expected, again) and (name := _changed(expected, answers(copy.deepcopy(handed)))):
        raise InvalidInput(
            Option("example"),
            f": the output {name!r} differs from the estimator's own{_cause(schema, own, handed)}. "
            "Give rows with the types and the missing values of training, or a signature",
        )


def _as_given(schema: InputSchema, example: Any, handed: Any) -> Any:
    """The example as its owner would pass it to the estimator."""
    if schema.form == "frame" and not is_table(example):
        example = _frame(schema, example)
    if not is_table(example):
        return example
    if schema.packed and schema.packed in (column_names(example) or example):
        return np.asarray(example[schema.packed])
    own = _frame(schema, handed)
    for name, inferred in schema.used.items():
        if isinstance(example, pd.DataFrame):
            column = example[name].reset_index(drop=True)
        else:  # no estimator takes this kind of table, so its way to write a gap means nothing to one
            column = pd.Series(values := column_of(example[name]), dtype=values.dtype).reset_index(drop=True)
            column = own[name] if (column.isna() | (column == "")).any() else column
        own[name] = column.astype(np.float32) if inferred.is_float32 else column
    if schema.form == "frame":
        return own
    return own.to_numpy()[:, 0] if schema.form == "flat" else own.to_numpy()


def _frame(schema: InputSchema, table: Any) -> Any:
    dtype = table.dtype if isinstance(table, np.ndarray) else None  # or pandas would turn None into NaN
    return pd.DataFrame(table, dtype=dtype, copy=True).set_axis(schema.names, axis=1)


def _cause(schema: InputSchema, own: Any, handed: Any) -> str:
    own, handed = _frame(schema, own), _frame(schema, handed)
    changes = [
        (given == got, f": in {name!r}, {given!r} would reach it as {got!r}")
        for name in schema.used
        for given, got in zip(own[name].tolist(), handed[name].tolist(), strict=True)
        if repr(given) != repr(got)
    ]
    # Another value is a likelier cause than the same one in another type.
    return min(changes, key=lambda change: change[0] is True, default=(False, ""))[1]


def _changed(before: Tensors, after: Tensors) -> str | None:
    """The first output that differs by more than rounding."""
    return next(
        (name for name, a in before.items() if difference(a.ravel(), after[name].ravel(), OTHER_CONTAINER)),
        None,
    )

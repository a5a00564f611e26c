"""Experiments at load, for what an estimator's fitted attributes cannot show."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from rowcall.backends.sklearn.input_schema import InputSchema, column_of, is_table
from rowcall.checks.closeness import OTHER_CONTAINER, difference
from rowcall.checks.probe import Run
from rowcall.errors import InvalidInput, Option, RowcallError
from rowcall.models.verdict import Verdict
from rowcall.tensors import Tensors, row_count, take_rows
from rowcall.tensors.signature import column_names

_MOST_HOLES = 64  # columns that are tried one by one. More are tried all at once


def fills_from_others(run: Run, rows: Tensors, gaps: Tensors) -> Verdict | None:
    """The verdict on a model whose answer for a row with a missing value depends on the rows beside it."""
    holes = [[(name, at)] for name, gap in gaps.items() for at in np.ndindex(gap.shape[1:])]
    for hole in holes if len(holes) <= _MOST_HOLES else [[(name, ()) for name in gaps]]:
        batch = take_rows(rows, [place % row_count(rows) for place in range(7)])
        for name, at in hole:
            batch[name][(slice(1, None, 2), *at)] = gaps[name].flat[0]
        if (together := _tried(run, batch)) is None:
            continue
        for place in (1, 3, 5):
            alone = _tried(run, single := take_rows(batch, [place]))
            if alone is None or _changed(alone, {n: a[place : place + 1] for n, a in together.items()}):
                if alone is not None and _changed(alone, run(single)):
                    return Verdict(
                        "coupled", "it is random: a row that ran twice got two answers", True, True
                    )
                reason = f"the answer for a row that lacks {hole[0][0]!r} depends on the rows beside it"
                return Verdict("coupled", reason, row_for_row=True)
    return None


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


def _tried(run: Run, rows: Tensors) -> Tensors | None:
    try:
        return run(rows)
    except RowcallError:
        return None


def _changed(before: Tensors, after: Tensors) -> str | None:
    """The first output that differs by more than rounding."""
    return next(
        (name for name, a in before.items() if difference(a.ravel(), after[name].ravel(), OTHER_CONTAINER)),
        None,
    )

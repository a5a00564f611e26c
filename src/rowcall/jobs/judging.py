"""Scored batches into an evaluation or a comparison."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from rowcall.data.batch import Batch
from rowcall.data.columns.arrow_types import is_text
from rowcall.data.columns.names import ColumnNames, Selector, name_list
from rowcall.data.dataset import ReadOptions
from rowcall.data.formats.parse_numbers import content_of
from rowcall.errors import BadData, Option
from rowcall.jobs.scorer import Scored
from rowcall.metrics import BadRow, Comparison, Evaluation, Metric, Options
from rowcall.metrics.options import RowLoss
from rowcall.metrics.task.labels import canonical
from rowcall.tensors import Array, TensorSpec, take_rows


class Settings(ReadOptions, total=False):
    """The keywords that every job which judges a model has. `Options` holds their defaults."""

    output: str | None
    task: str
    classes: Sequence[object] | str | None
    scores: str
    positive: object
    threshold: float | None


def sorted_out(
    metrics: Sequence[str | Metric | RowLoss] | None, settings: Settings
) -> tuple[Options, ReadOptions]:
    """How to judge, and how to read. An unknown keyword is left for the reader to refuse."""
    reading: Any = dict(settings)
    judging = {field.name: reading.pop(field.name) for field in fields(Options) if field.name in reading}
    return Options(metrics=metrics, **judging), reading


def label_type(
    schema: pa.Schema,
    label: Selector | None,
    outputs: Sequence[TensorSpec],
    classes: Sequence[object] | None,
    options: Options,
) -> DTypeLike | None:
    """A text file has no types, so a label that looks like a number is read as what the classes are."""
    columns = () if label is None else ColumnNames(schema.names).select(label, Option("label"))
    if len(columns) != 1 or options.task == "regression":
        return None
    field = schema.field(columns[0])
    if not is_text(field.type) or content_of(field) != "numbers":
        return None
    names = [] if classes is None else list(classes)
    if options.class_names is not None:
        names = [canonical(name) for name in options.class_names]
    elif any(spec.is_string for spec in outputs):
        return str
    if any(isinstance(name, str) for name in names):
        return str
    return np.int64 if names and all(isinstance(name, int | np.integer) for name in names) else None


def judge(evaluation: Evaluation, scored: Scored, label: Sequence[str], *, skip_bad: bool) -> None:
    """Count a batch. `label` is the label's columns, for messages."""
    batch = scored.batch
    for rows, outputs, labels, by in scored.answers:
        assert labels is not None
        with _placed(batch, rows, label):
            evaluation.update(
                outputs,
                labels,
                groups=None if by is None else np.where(by == "", np.array(None), by),
                dataset=batch.dataset,
                source=batch.source,
                positions=batch.numbers_of(rows),
                skip_bad=skip_bad,
            )
    evaluation.skipped += len(scored.errors)


def judge_both(comparison: Comparison, a: Scored, b: Scored, label: Sequence[str], *, skip_bad: bool) -> None:
    """Count the rows of one batch that both models answered."""
    batch = a.batch
    # The models may group the rows differently. For each row: which of B's answers has it, and where.
    which, place = np.full(len(batch), -1), np.zeros(len(batch), int)
    for index, answer in enumerate(b.answers):
        which[answer.rows], place[answer.rows] = index, np.arange(len(answer.rows))
    for answer in a.answers:
        for index in sorted(set(which[answer.rows].tolist()) - {-1}):
            shared = np.flatnonzero(which[answer.rows] == index)
            rows = answer.rows[shared]
            with _placed(batch, rows, label):
                comparison.update(
                    take_rows(answer.outputs, shared),
                    take_rows(b.answers[index].outputs, place[rows]),
                    None if answer.labels is None else answer.labels[shared],
                    source=batch.source,
                    positions=batch.numbers_of(rows),
                    skip_bad=skip_bad,
                )
    comparison.skipped += len(a.errors.keys() | b.errors.keys())


@contextmanager
def _placed(batch: Batch, rows: Array, label: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        where = batch.where(rows[error.position])
        if error.in_label:
            raise BadData(f"{where}, column {name_list(label)}: ", error) from None
        raise BadData(
            f"{where}: ", error, ". To go on past bad rows, give ", Option("on_error", "keep")
        ) from None

"""What `evaluate` and `compare` share: their settings, and how they read labels."""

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
from rowcall.jobs.scorer import KEEP_HINT
from rowcall.metrics import BadRow, Metric, Options
from rowcall.metrics.options import RowLoss
from rowcall.metrics.task.labels import canonical
from rowcall.tensors import Array, TensorSpec


class JudgingSettings(ReadOptions, total=False):
    """The keywords that `evaluate` and `compare` share. `Options` holds their defaults."""

    output: str | None
    task: str
    classes: Sequence[object] | str | None
    scores: str
    positive: object
    threshold: float | None


def split_settings(
    metrics: Sequence[str | Metric | RowLoss] | None, settings: JudgingSettings
) -> tuple[Options, ReadOptions]:
    """The options for metrics, and those for reading files. `DataSet` refuses an unknown keyword."""
    metrics = list(metrics) if isinstance(metrics, Iterator) else metrics  # every part reads them again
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
    """A text file has no types, so a label that looks like a number gets the type of the classes."""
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


@contextmanager
def naming_bad_row(batch: Batch, rows: Array, label: Sequence[str]) -> Iterator[None]:
    """Add the file and the row number to a `BadRow`. `label` is the label's columns."""
    try:
        yield
    except BadRow as error:
        where = batch.where(rows[error.position])
        if error.in_label:
            raise BadData(f"{where}, column {name_list(label)}: ", error) from None
        raise BadData(f"{where}: ", error, *KEEP_HINT) from None

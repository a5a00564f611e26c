"""What `evaluate` and `compare` share: their settings, the columns that they read, and their ending."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from rowcall.data.batch import Batch
from rowcall.data.columns.arrow_types import is_text
from rowcall.data.columns.mapping import ColumnMap, group_names
from rowcall.data.columns.names import ColumnNames, Selector, name_list
from rowcall.data.columns.select_columns import is_numeric
from rowcall.data.columns.to_numpy import by_shape
from rowcall.data.dataset import ReadOptions
from rowcall.data.formats.parse_numbers import content_of, mark_of
from rowcall.errors import (
    BadData,
    InvalidInput,
    ModelError,
    Option,
    RequirementNotMet,
    RowcallError,
    without_passwords,
)
from rowcall.jobs.row_values import columns_to_show, row_values
from rowcall.jobs.scorer import KEEP_HINT, Scorer
from rowcall.metrics import BadRow, ComparisonReport, Metric, Options, Report
from rowcall.metrics.formulas.names import as_list
from rowcall.metrics.options import RowLoss
from rowcall.metrics.requirements import requirements
from rowcall.metrics.task.labels import canonical
from rowcall.metrics.task.task import width_of
from rowcall.models.names import python_name
from rowcall.models.python_code import imported
from rowcall.tensors import Array, TensorSpec

log = logging.getLogger("rowcall")

AnyReport = TypeVar("AnyReport", Report, ComparisonReport)


class JudgingSettings(ReadOptions, total=False):
    """The keywords that `evaluate` and `compare` share. `Options` holds their defaults."""

    output: str | None
    task: str
    classes: Sequence[object] | str | None
    scores: str
    positive: object
    threshold: float | None


def split_settings(
    metrics: Sequence[str | Metric | RowLoss] | None, settings: JudgingSettings, **own: Any
) -> tuple[Options, ReadOptions]:
    """The options for metrics, and those for reading files."""
    metrics = [_imported(metric) for metric in as_list(metrics)]
    reading: Any = dict(settings)
    shared = [field.name for field in fields(Options) if field.name in JudgingSettings.__annotations__]
    judging = {name: reading.pop(name) for name in shared if name in reading}
    return Options(metrics=metrics, **judging, **own), reading


def _imported(metric: Any) -> Any:
    """The metric that "file.py:name" names, or an instance if that is a class. Any other as it is."""
    if not isinstance(metric, str) or not (named := python_name(metric)):
        return metric
    try:
        found = imported(named["module"], named["name"])
        return found() if isinstance(found, type) else found
    except (ModelError, TypeError) as error:
        raise InvalidInput(Option("metrics"), ": ", error) from error


class RoleColumns:
    """A data set's columns of weights and queries, and with a page those that show a listed row."""

    def __init__(self, schema: pa.Schema, options: Options, by: Selector | None) -> None:
        if by is None and (each := [r.text for r in requirements(options.require) if r.for_each_group]):
            raise InvalidInput(
                Option("require", each[0]), " needs groups: name their column with ", Option("by")
            )
        self._schema, self._shown = schema, list[str]()
        self._weight, self._query = (self._one(name, getattr(options, name)) for name in ("weight", "query"))
        if self._weight and not (is_numeric(field := schema.field(self._weight)) or content_of(field)):
            raise InvalidInput(Option("weight"), f": expected a column of numbers, got one of {field.type}")
        self.aside = tuple(name for name in (self._weight, self._query) if name is not None)

    def _one(self, option: str, selector: Selector | None) -> str | None:
        if selector is None:
            return None
        found = ColumnNames(self._schema.names).select(selector, Option(option))
        if len(found) != 1 or pa.types.is_nested(self._schema.field(found[0]).type):
            raise InvalidInput(
                Option(option), f": expected one column of single values, got {name_list(found)}"
            )
        return found[0]

    def show(self, *maps: ColumnMap) -> None:
        inputs = [name for columns in maps for names in columns.inputs.values() for name in names]
        self._shown = columns_to_show(self._schema, [*maps[0].by, *self.aside, *inputs], maps[0].label)

    def to_read(self, *maps: ColumnMap) -> list[str]:
        wanted = set(self._shown).union(*(columns.columns for columns in maps))
        return [name for name in self._schema.names if name in wanted]

    def keywords(self, batch: Batch, rows: Array, by: Array | None) -> dict[str, Any]:
        """What `update` takes about these rows of the batch, besides outputs and labels."""
        return {
            "groups": by,
            "weights": None if self._weight is None else _numbers(batch, self._weight)[rows],
            "queries": None if self._query is None else np.asarray(group_names(batch, self._query))[rows],
            "source": batch.source,
            "positions": batch.numbers_of(rows),
            "values": partial(row_values, batch, self._shown) if self._shown else None,
        }


def _numbers(batch: Batch, name: str) -> Array:
    """A column as doubles, with NaN for what is not one number."""
    numbers, mark = np.full(len(batch), np.nan), mark_of(batch.columns.schema.field(name))
    for rows, values in by_shape(batch.columns.column(name), numbers.dtype, mark)[0]:
        if values.size == len(rows):
            numbers[rows] = values.ravel()
    return numbers


def for_regressors(options: Options, scorers: Sequence[Scorer]) -> Options:
    """Several values from a regressor, such as quantiles, are not the scores of classes."""
    if options.metrics or options.task != "auto" or options.imply_classes or options.query:
        return options
    several = (s.is_regressor and any(width_of(spec) > 1 for spec in s.signature.outputs) for s in scorers)
    return replace(options, task="regression") if any(several) else options


def match_labels(
    schema: pa.Schema, label: Selector, classes: Sequence[object] | None, options: Options
) -> tuple[Selector, Options]:
    """Label columns named as the classes go in their order. Multi-label ones name a model's classes."""
    names = ColumnNames(schema.names)
    try:
        columns = names.select(label, Option("label"))
    except InvalidInput as error:
        hint = ". A list of different items names columns: give the labels themselves as an array"
        raise InvalidInput(error, hint * (isinstance(label, list | tuple) and len(label) > 1)) from None
    if options.task == "regression" or len(columns) < 2:
        return label, options
    if (classes := options.class_names or classes) is None:
        return label, replace(options, classes=columns) if options.task == "multilabel" else options
    found = tuple(names.find(str(name)) or "" for name in classes)
    return found if found != columns and sorted(found) == sorted(columns) else label, options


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


def page_path(report: str | os.PathLike[str] | None) -> Path | None:
    """Check the report's path first, so that a wrong one does not waste the whole job."""
    if report is None:
        return None
    path = Path(report).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir() or not path.parent.is_dir():
        raise InvalidInput(
            Option("report"), f": expected an .html file in a folder that exists, got {report}"
        )
    return path


def delivered(report: AnyReport, page: Path | None, title: str) -> AnyReport:
    """Write the page, if one is wanted. Then raise if the report does not meet a requirement."""
    if page is not None:
        try:
            page.write_text(report.html(title), encoding="utf-8")
        except OSError as error:
            raise RowcallError(f"cannot write {page}: {error.strerror}") from None
        log.info("wrote %s", without_passwords(str(page)))
    if failed := [verdict for verdict in report.requirements if verdict.failures]:
        unmet = RequirementNotMet("\n".join(f"{v.requirement} is not met: {v.summary}" for v in failed))
        unmet.report = report
        raise unmet
    return report

"""`rowcall.compare`"""

import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple, Unpack

import numpy as np
import pyarrow as pa

from rowcall.data.batch import Batch
from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.columns.names import Selector
from rowcall.data.dataset import DataSet
from rowcall.errors import InvalidInput, Option, RowcallError
from rowcall.jobs.given_labels import LabelValues, with_labels
from rowcall.jobs.job import Inputs, Job, ScoredByModel
from rowcall.jobs.judging import (
    JudgingSettings,
    RoleColumns,
    delivered,
    for_regressors,
    label_type,
    match_labels,
    naming_bad_row,
    page_path,
    split_settings,
)
from rowcall.jobs.local import run_locally
from rowcall.jobs.scorer import Scored, Scorer, within_limits
from rowcall.jobs.stored_predictions import with_data
from rowcall.metrics import Comparison, ComparisonReport, Metric, Options
from rowcall.metrics.options import RowLoss
from rowcall.models.keywords import checks_keywords
from rowcall.tensors import Array, Signature, listed, take_rows

log = logging.getLogger("rowcall")


@checks_keywords
def compare(
    model_a: object,
    model_b: object,
    data: object,
    *,
    label: Selector | LabelValues | None = None,
    metrics: Sequence[str | Metric | RowLoss] | None = None,
    inputs: Inputs = None,
    by: Selector | None = None,
    weight: str | None = None,
    query: str | None = None,
    require: str | Sequence[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    on_error: str = "stop",
    missing_as_nan: bool = False,
    processes: bool = False,
    output_b: str | None = None,
    tolerance: float = 1e-4,
    progress: Callable[[int, float], object] | None = None,
    **settings: Unpack[JudgingSettings],
) -> ComparisonReport:
    """Run both models on every row: how often they agree, where they differ most, and how fast each is.

    With a `label`, it adds each model's metrics and a paired test of the first. The options are `evaluate`'s.
    `require` may name `agreement`, B's metric as `f1`, A's as `a.f1`, and B's less A's as `change.f1`.
    """
    options, reading = split_settings(metrics, settings, weight=weight, query=query, require=require)
    data, label = with_labels(data, label)
    job = CompareJob(
        label, inputs, options, on_error, output_b, tolerance, missing_as_nan, by, page_path(report)
    )
    datasets = [DataSet(data, **reading)]
    model_a, model_b = (with_data(model, datasets[0], label, options) for model in (model_a, model_b))
    return run_locally(job, [model_a, model_b], datasets, processes=processes, progress=progress)


class TimedComparison(NamedTuple):
    comparison: Comparison
    rows: int
    #: The time of model A and of model B.
    seconds: Array


@dataclass
class CompareJob(Job[TimedComparison, ComparisonReport]):
    label: Selector | None
    inputs: Inputs
    options: Options
    on_error: str
    output_b: str | None
    tolerance: float
    missing_as_nan: bool = False
    by: Selector | None = None
    page: Path | None = None

    def plan(self, scorers: Sequence[Scorer], schemas: Mapping[str, pa.Schema]) -> None:
        (a, b), ((self._dataset, schema),) = scorers, schemas.items()
        models = a.signature.outputs, b.signature.outputs, a.classes, b.classes
        new = partial(
            Comparison,
            *models,
            labelled=self.label is not None,
            output_b=self.output_b,
            tolerance=self.tolerance,
        )
        # Making a comparison checks the options, and finds the task that they imply.
        options = replace(self.options, task=new(for_regressors(self.options, scorers)).task)
        classes = b.classes if a.classes is None else a.classes
        if (label := self.label) is not None:
            label, options = match_labels(schema, label, classes, options)
            # A model that lists no classes may answer in either order.
            if label is not self.label and options.classes is None and None in (a.classes, b.classes):
                raise InvalidInput(
                    "only one model lists its classes. Name the label's columns in that order: ",
                    Option("label", ",".join(label)),
                )
        kind = label_type(schema, label, a.signature.outputs, classes, options)
        self._roles = RoleColumns(schema, options, self.by)
        self._maps_by_model = []
        for name, own, other in (("A", a.signature, b.signature), ("B", b.signature, a.signature)):
            inputs = _own_inputs(self.inputs, own, other)
            with _naming_model(name):
                columns = ColumnMap(
                    schema,
                    own,
                    inputs=inputs,
                    label=label,
                    by=self.by,
                    aside=self._roles.aside,
                    keep=[],
                    label_type=kind,
                    missing_as_nan=self.missing_as_nan,
                )
            log.info("model %s: %s", name, columns)
            self._maps_by_model.append(columns)
        if self.page:
            self._roles.show(*self._maps_by_model)
        self._new_comparison = partial(new, options, by=columns.by)
        self._has_regressor = a.is_regressor or b.is_regressor
        self._title = f"{a.model_title} (A) and {b.model_title} (B) on {self._dataset}"

    @property
    def columns(self) -> dict[str, list[str]]:
        return {self._dataset: self._roles.to_read(*self._maps_by_model)}

    def score(
        self, scorers: Sequence[Scorer], batches: Iterable[Batch]
    ) -> Generator[ScoredByModel, None, None]:
        """One model at a time, so that each is timed while the other is idle."""
        for turn, batch in enumerate(within_limits(batches, *scorers)):
            scored = {}
            # The first model competes with the reader for the CPUs, so the order alternates.
            for side in (1, 0) if turn % 2 else (0, 1):
                scorer, columns = scorers[side], self._maps_by_model[side]
                feed = columns.feed(batch, labels=True, advise=self.on_error == "stop")
                began = perf_counter()
                with _naming_model("AB"[side]):
                    result = scorer.finish(scorer.start(batch, feed))
                scored[side] = replace(result, seconds=perf_counter() - began)
            yield scored[0], scored[1]

    def collect(self, results: Iterable[ScoredByModel], part: int) -> TimedComparison:
        comparison, rows, seconds = self._new_comparison(), 0, np.zeros(2)
        for a, b in results:
            self._count(comparison, a, b)
            rows += len(a.batch)
            seconds += a.seconds, b.seconds
        return TimedComparison(comparison, rows, seconds)

    def _count(self, comparison: Comparison, a: Scored, b: Scored) -> None:
        """Count the rows of one batch that both models answered."""
        batch = a.batch
        # The models may group the rows differently. For each row: which of B's groups has it, and where.
        which, place = np.full(len(batch), -1), np.zeros(len(batch), int)
        for index, group in enumerate(b.groups):
            which[group.rows], place[group.rows] = index, np.arange(len(group.rows))
        for group in a.groups:
            for index in sorted(set(which[group.rows].tolist()) - {-1}):
                shared = np.flatnonzero(which[group.rows] == index)
                rows = group.rows[shared]
                with naming_bad_row(batch, rows, self._maps_by_model[0].label):
                    comparison.update(
                        take_rows(group.outputs, shared),
                        take_rows(b.groups[index].outputs, place[rows]),
                        None if group.labels is None else group.labels[shared],
                        skip_bad=self.on_error == "keep",
                        **self._roles.keywords(batch, rows, None if group.by is None else group.by[shared]),
                    )
        comparison.skipped += len(a.errors.keys() | b.errors.keys())

    def merge(self, a: TimedComparison, b: TimedComparison) -> TimedComparison:
        return TimedComparison(a.comparison.merge(b.comparison), a.rows + b.rows, a.seconds + b.seconds)

    def finish(self, total: TimedComparison) -> ComparisonReport:
        for reader in total.comparison.readers:
            reader.sanity_checks.is_regressor = self._has_regressor
        rows, (seconds_a, seconds_b) = total.rows, total.seconds.tolist()
        report = total.comparison.report((rows / seconds_a, rows / seconds_b) if rows else None)
        rough = ["The speeds are rough: the models ran for under a second."] * (seconds_a + seconds_b < 1)
        return delivered(replace(report, notes=(*report.notes, *rough)), self.page, self._title)


@contextmanager
def _naming_model(model: str) -> Iterator[None]:
    try:
        yield
    except RowcallError as error:
        raise type(error)(f"model {model}: ", error) from error.__cause__


def _own_inputs(inputs: Inputs, own: Signature, other: Signature) -> Inputs:
    """One model's entries of `inputs`. Two models with one input each get the same columns."""
    if not isinstance(inputs, Mapping):
        return inputs
    ours, theirs = ([spec.name for spec in signature.inputs] for signature in (own, other))
    if unknown := [name for name in inputs if name not in ours + theirs]:
        known = listed(dict.fromkeys(ours + theirs))
        raise InvalidInput(Option("inputs"), f": neither model has the input {listed(unknown)}, only {known}")
    if len(ours) == len(theirs) == len(inputs) == 1:
        return {ours[0]: next(iter(inputs.values()))}
    return {name: selector for name, selector in inputs.items() if name in ours}

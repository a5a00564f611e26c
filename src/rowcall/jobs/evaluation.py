"""`rowcall.evaluate`"""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

import pyarrow as pa

from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.columns.names import ColumnNames, Selector, name_list
from rowcall.errors import BadData, InvalidInput, Option
from rowcall.jobs.explanations import explanations_of, with_reasons
from rowcall.jobs.given_labels import LabelValues, with_labels
from rowcall.jobs.interleave import open_datasets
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
from rowcall.jobs.scorer import Scorer
from rowcall.jobs.stored_predictions import with_data
from rowcall.metrics import Evaluation, Metric, Options, Report
from rowcall.metrics.options import RowLoss
from rowcall.metrics.task.threshold import Threshold
from rowcall.models.keywords import checks_keywords
from rowcall.tensors.explanations import asks_why

log = logging.getLogger("rowcall")


@checks_keywords
def evaluate(
    model: object,
    data: object,
    *,
    label: Selector | LabelValues,
    metrics: Sequence[str | Metric | RowLoss] | None = None,
    inputs: Mapping[str, Selector] | Selector | None = None,
    by: Selector | None = None,
    weight: str | None = None,
    query: str | None = None,
    require: str | Sequence[str] | None = None,
    cache: object = None,
    processes: bool = False,
    uneven: str = "relocate",
    on_error: str = "stop",
    missing_as_nan: bool = False,
    report: str | os.PathLike[str] | None = None,
    explain: bool = False,
    progress: Callable[[int, float], object] | None = None,
    **settings: Unpack[JudgingSettings],
) -> Report:
    """Judge the model's outputs against `label`, a column or an array, computing the metrics in one pass.

    A list is several data sets, each reported beside the total; `uneven` "stop_everyone" or "reset" gives
    each as many rows. `by` adds the metrics of each group, and `report` names an HTML page to write.
    `weight` is a column of row weights, and `query` one that names the rows to rank together. If the result
    fails a `require` such as "f1>=0.9" or "each:f1>=0.9", `RequirementNotMet` is raised with the report.
    `explain` adds `importance`, each column's mean absolute contribution, and the worst rows' reasons.
    `progress` is called with the rows and the fraction done. `settings` say how to judge (`output`, `task`,
    `classes`, `scores`, `positive`, `threshold`) and how to read the files. `processes` runs the model
    in worker processes. `missing_as_nan` feeds a missing value as NaN to a float input.
    """
    options, reading = split_settings(metrics, settings, weight=weight, query=query, require=require)
    if query is not None and uneven in ("stop_everyone", "reset"):
        raise InvalidInput(Option("uneven", uneven), " would cut or repeat the rows of a ", Option("query"))
    data, label = with_labels(data, label)
    job = EvaluateJob(
        label, inputs, by, options, on_error, page_path(report), missing_as_nan, asks_why(explain, None)
    )
    job.repeats_rows = uneven == "reset"
    datasets = open_datasets(data, reading)
    model = with_data(model, datasets[0], label, options)
    return run_locally(
        job, [model], datasets, processes=processes, cache=cache, uneven=uneven, progress=progress
    )


@dataclass
class EvaluateJob(Job[Evaluation, Report]):
    label: Selector
    inputs: Inputs
    by: Selector | None
    options: Options
    on_error: str
    page: Path | None
    missing_as_nan: bool = False
    explains: bool = False
    repeats_rows = False
    reads_labels = True

    def plan(self, scorers: Sequence[Scorer], schemas: Mapping[str, pa.Schema]) -> None:
        (scorer,) = scorers
        if self.label is None or (isinstance(self.label, Sized) and not len(self.label)):
            raise InvalidInput(
                Option("label"), f": expected the column with the right answers, got {self.label!r}"
            )
        model = scorer.signature.outputs, scorer.classes
        # Checked, and with the task that they imply.
        options = Evaluation(*model, for_regressors(self.options, scorers)).reader.options
        label, options = match_labels(next(iter(schemas.values())), self.label, scorer.classes, options)
        self.maps, self._roles = _column_maps(
            schemas, scorer, self.inputs, label, self.by, options, self.missing_as_nan
        )
        for dataset, roles in self._roles.items() if self.page else ():
            roles.show(self.maps[dataset])
        by = next(iter(self.maps.values())).by
        self._new_evaluation = partial(Evaluation, *model, options, page=self.page is not None, by=by)
        if self.explains:
            self._threshold = None if options.threshold is None else Threshold(*model, options)
            task = self._new_evaluation().reader.task_from_signature(label_width=1)
            codes = task.curve_codes if task and len(scorer.classes or ()) == 2 else None
            columns, positive = next(iter(self.maps.values())), codes[0] if codes else 1
            self._why = why = explanations_of(scorer, columns, self._threshold, positive)
            self._new_evaluation = partial(self._new_evaluation, explained=(why.names, why.scale))
        self._is_regressor = scorer.is_regressor
        self._title = f"{scorer.model_title} on {next(iter(schemas))}" + " and more" * (len(schemas) > 1)

    @property
    def columns(self) -> dict[str, list[str]]:
        return {dataset: roles.to_read(self.maps[dataset]) for dataset, roles in self._roles.items()}

    def collect(self, results: Iterable[ScoredByModel], part: int) -> Evaluation:
        evaluation = self._new_evaluation()
        for (scored,) in results:
            batch = scored.batch
            for group in scored.groups:
                rows, outputs, labels, by = group
                assert labels is not None
                keywords = self._roles[str(batch.dataset)].keywords(batch, rows, by)
                if self.explains:
                    outputs, _, keywords["contributions"] = self._why.split(outputs)
                    if values := keywords["values"]:
                        keywords["values"] = partial(
                            with_reasons, values, self._why, self._threshold, scored, group
                        )
                with naming_bad_row(batch, rows, self.maps[str(batch.dataset)].label):
                    evaluation.update(
                        outputs, labels, dataset=batch.dataset, skip_bad=self.on_error == "keep", **keywords
                    )
            evaluation.skipped += len(scored.errors)
        return evaluation

    def merge(self, a: Evaluation, b: Evaluation) -> Evaluation:
        return a.merge(b)

    def finish(self, total: Evaluation) -> Report:
        total.reader.sanity_checks.is_regressor = self._is_regressor
        total.has_intervals = not self.repeats_rows
        return delivered(total.report(), self.page, self._title)


def _column_maps(
    schemas: Mapping[str, pa.Schema],
    scorer: Scorer,
    inputs: Inputs,
    label: Selector,
    by: Selector | None,
    options: Options,
    missing_as_nan: bool,
) -> tuple[dict[str, ColumnMap], dict[str, RoleColumns]]:
    """Later data sets take the first one's columns by name, unless they have none of them."""
    roles: dict[str, RoleColumns] = {}
    maps: dict[str, ColumnMap] = {}
    for dataset, schema in schemas.items():
        first = next(iter(maps.values()), None)
        names = ColumnNames(schema.names)
        wanted = [name for columns in first.inputs.values() for name in columns] if first else []
        missing = [name for name in wanted if not names.find(name)]
        follows = first if len(missing) < len(wanted) else None
        if follows and missing:
            raise BadData(
                f"{dataset} lacks {name_list(missing)}, which {next(iter(maps))} has; "
                f"its columns are {name_list(schema.names)}"
            )
        prefix = f"{dataset}: " * (len(schemas) > 1)
        labels = follows.label if follows and all(map(names.find, follows.label)) else label
        try:
            roles[dataset] = RoleColumns(schema, options, by)
            maps[dataset] = ColumnMap(
                schema,
                scorer.signature,
                inputs=follows.inputs if follows else inputs,
                label=labels,
                by=by,
                aside=roles[dataset].aside,
                keep=[],
                missing_as_nan=missing_as_nan,
                label_type=label_type(schema, labels, scorer.signature.outputs, scorer.classes, options),
            )
        except InvalidInput as error:
            raise type(error)(prefix, error) from None
        if not follows:
            log.info("%s%s", prefix, maps[dataset])
    return maps, roles

"""`rowcall.evaluate`"""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import pyarrow as pa

from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.columns.names import ColumnNames, Selector, name_list
from rowcall.errors import BadData, InvalidInput, Option, RowcallError
from rowcall.jobs.interleave import open_datasets
from rowcall.jobs.job import Inputs, Job, ScoredByModel
from rowcall.jobs.judging import JudgingSettings, label_type, naming_bad_row, split_settings
from rowcall.jobs.local import run_locally
from rowcall.jobs.scorer import Scorer
from rowcall.jobs.stored_predictions import with_data
from rowcall.metrics import Evaluation, Metric, Options, Report
from rowcall.metrics.options import RowLoss

log = logging.getLogger("rowcall")


def evaluate(
    model: object,
    data: object,
    *,
    label: Selector,
    metrics: Sequence[str | Metric | RowLoss] | None = None,
    inputs: Mapping[str, Selector] | Selector | None = None,
    by: str | None = None,
    cache: object = None,
    processes: bool = False,
    uneven: str = "relocate",
    on_error: str = "stop",
    missing_as_nan: bool = False,
    report: str | os.PathLike[str] | None = None,
    progress: Callable[[int, float], object] | None = None,
    **settings: Unpack[JudgingSettings],
) -> Report:
    """Judge the model's outputs against the column `label`, computing all the metrics in one pass.

    A list is several data sets, each reported beside the total; `uneven` "stop_everyone" or "reset" gives
    each as many rows. `by` adds the metrics of each group, and `report` names an HTML page to write.
    `progress` is called with the rows and the fraction done. `settings` say how to judge (`output`, `task`,
    `classes`, `scores`, `positive`, `threshold`) and how to read the files. `processes` runs the model
    in worker processes. `missing_as_nan` feeds a missing value as NaN to a float input.
    """
    options, reading = split_settings(metrics, settings)
    job = EvaluateJob(label, inputs, by, options, on_error, page_path(report), missing_as_nan)
    datasets = open_datasets(data, reading)
    model = with_data(model, datasets[0], label, options)
    return run_locally(
        job, [model], datasets, processes=processes, cache=cache, uneven=uneven, progress=progress
    )


@dataclass
class EvaluateJob(Job[Evaluation, Report]):
    label: Selector
    inputs: Inputs
    by: str | None
    options: Options
    on_error: str
    page: Path | None
    missing_as_nan: bool = False
    reads_labels = True

    def plan(self, scorers: Sequence[Scorer], schemas: Mapping[str, pa.Schema]) -> None:
        (scorer,) = scorers
        self._new_evaluation = partial(
            Evaluation, scorer.signature.outputs, scorer.classes, self.options, page=self.page is not None
        )
        self._new_evaluation()  # checks the options
        self.maps = _column_maps(
            schemas, scorer, self.inputs, self.label, self.by, self.options, self.missing_as_nan
        )
        self._is_regressor = scorer.is_regressor
        self._title = f"{scorer.model_title} on {next(iter(schemas))}" + " and more" * (len(schemas) > 1)

    def collect(self, results: Iterable[ScoredByModel], part: int) -> Evaluation:
        evaluation = self._new_evaluation()
        for (scored,) in results:
            batch = scored.batch
            for rows, outputs, labels, by in scored.groups:
                assert labels is not None
                with naming_bad_row(batch, rows, self.maps[str(batch.dataset)].label):
                    evaluation.update(
                        outputs,
                        labels,
                        groups=None if by is None else np.where(by == "", np.array(None), by),
                        dataset=batch.dataset,
                        source=batch.source,
                        positions=batch.numbers_of(rows),
                        skip_bad=self.on_error == "keep",
                    )
            evaluation.skipped += len(scored.errors)
        return evaluation

    def merge(self, a: Evaluation, b: Evaluation) -> Evaluation:
        return a.merge(b)

    def finish(self, total: Evaluation) -> Report:
        total.reader.sanity_checks.is_regressor = self._is_regressor
        report = total.report()
        if self.page is not None:
            try:
                self.page.write_text(report.html(self._title), encoding="utf-8")
            except OSError as error:
                raise RowcallError(f"cannot write {self.page}: {error.strerror}") from None
            log.info("wrote %s", self.page)
        return report


def _column_maps(
    schemas: Mapping[str, pa.Schema],
    scorer: Scorer,
    inputs: Inputs,
    label: Selector,
    by: str | None,
    options: Options,
    missing_as_nan: bool,
) -> dict[str, ColumnMap]:
    """Later data sets take the first one's columns by name, unless they have none of them."""
    if label is None or (isinstance(label, Sized) and not len(label)):
        raise InvalidInput(Option("label"), f": expected the column with the right answers, got {label!r}")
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
            maps[dataset] = ColumnMap(
                schema,
                scorer.signature,
                inputs=follows.inputs if follows else inputs,
                label=labels,
                by=by,
                keep=[],
                missing_as_nan=missing_as_nan,
                label_type=label_type(schema, labels, scorer.signature.outputs, scorer.classes, options),
            )
        except InvalidInput as error:
            raise type(error)(prefix, error) from None
        if not follows:
            log.info("%s%s", prefix, maps[dataset])
    return maps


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

"""`rowcall.evaluate`"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import closing
from pathlib import Path
from typing import Unpack

import pyarrow as pa

from rowcall.data.columns.mapping import ColumnMap
from rowcall.data.columns.names import ColumnNames, Selector, name_list
from rowcall.engine.job_engine import JobEngine
from rowcall.errors import BadData, InvalidInput, Option, RowcallError
from rowcall.jobs.interleave import mixed, open_datasets
from rowcall.jobs.judging import Settings, judge, label_type, sorted_out
from rowcall.jobs.scorer import Scorer
from rowcall.metrics import Evaluation, Metric, Options, Report
from rowcall.metrics.options import RowLoss
from rowcall.models.model import Model, title_of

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
    report: str | os.PathLike[str] | None = None,
    progress: Callable[[int, float], object] | None = None,
    **settings: Unpack[Settings],
) -> Report:
    """Judge the model's outputs against the column `label`, computing all the metrics in one pass.

    A list is several data sets, each reported beside the total; `uneven` "stop_everyone" or "reset" gives
    each as many rows. `by` adds the metrics of each group, and `report` names an HTML page to write.
    `progress` is called with the rows and the fraction done. `settings` say how to judge (`output`, `task`,
    `classes`, `scores`, `positive`, `threshold`) and how to read the files. `processes` runs the model
    in worker processes.
    """
    options, reading = sorted_out(metrics, settings)
    page = page_path(report)
    datasets = open_datasets(data, reading)
    with JobEngine(model, processes=processes, cache=cache) as engine:
        scorer = Scorer(engine, on_error)
        evaluation = Evaluation(scorer.signature.outputs, scorer.classes, options, page=page is not None)
        maps = column_maps({d.name: d.schema for d in datasets}, scorer, inputs, label, by, options)
        rows = 0
        with (
            closing(mixed(datasets, {name: m.columns for name, m in maps.items()}, uneven)) as batches,
            closing(scorer.score(batches, lambda b: maps[str(b.dataset)].feed(b, labels=True))) as results,
        ):
            for scored in results:
                judge(evaluation, scored, maps[str(scored.batch.dataset)].label, skip_bad=scorer.keeps)
                rows += len(scored.batch)
                if progress:
                    progress(rows, scored.batch.done)
    result = evaluation.report()
    write_page(result, page, engine.model, list(maps))
    return result


def column_maps(
    schemas: Mapping[str, pa.Schema],
    scorer: Scorer,
    inputs: Mapping[str, Selector] | Selector | None,
    label: Selector,
    by: str | None,
    options: Options,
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
                label_type=label_type(schema, labels, scorer.signature.outputs, scorer.classes, options),
            )
        except InvalidInput as error:
            raise type(error)(prefix, error) from None
        if not follows:
            log.info("%s%s", prefix, maps[dataset])
    return maps


def page_path(report: str | os.PathLike[str] | None) -> Path | None:
    """Checked before the work, which a wrong name would waste."""
    if report is None:
        return None
    path = Path(report).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir() or not path.parent.is_dir():
        raise InvalidInput(
            Option("report"), f": expected an .html file in a folder that exists, got {report}"
        )
    return path


def write_page(report: Report, page: Path | None, model: Model, datasets: Sequence[str]) -> None:
    if page is None:
        return
    title = f"{title_of(model)} on {datasets[0]}" + " and more" * (len(datasets) > 1)
    try:
        page.write_text(report.html(title), encoding="utf-8")
    except OSError as error:
        raise RowcallError(f"cannot write {page}: {error.strerror}") from None
    log.info("wrote %s", page)

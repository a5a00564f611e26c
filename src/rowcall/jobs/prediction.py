"""`rowcall.predict`"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from rowcall.data.columns.names import Selector
from rowcall.data.dataset import DataSet, ReadOptions
from rowcall.data.files import check_not_read
from rowcall.data.output.frames import result_for, without_nameless_index
from rowcall.data.output.writer import names_a_folder
from rowcall.errors import Option
from rowcall.jobs.local import run_locally
from rowcall.jobs.predict_job import PredictJob, TableJob
from rowcall.models.keywords import checks_keywords


@checks_keywords
def predict(
    model: object,
    data: object,
    *,
    to: str | os.PathLike[str] | None = None,
    inputs: Mapping[str, Selector] | Selector | None = None,
    label: Selector | None = None,
    keep: Selector | None = None,
    on_error: str = "stop",
    missing_as_nan: bool = False,
    escape_formulas: bool = True,
    cache: object = None,
    processes: bool = False,
    resume: bool = False,
    top_k: int | None = None,
    output: str | None = None,
    classes: Sequence[object] | str | None = None,
    threshold: float | None = None,
    positive: object = None,
    scores: str = "auto",
    explain: bool = False,
    reasons: int | None = None,
    progress: Callable[[int, float], object] | None = None,
    **reading: Unpack[ReadOptions],
) -> Any:
    """The model's outputs for each row of `data`: a pandas or Polars frame for one, else an Arrow table.

    With `to`, they are written to that file, which appears only when complete, and the result counts them.

    `inputs` maps an input to its columns, `label` is a column that must not feed the model, and `keep`
    chooses those that pass through. `top_k` writes the best `classes` in place of the `output` of scores.
    `threshold` picks the class `positive` from that probability up; `scores` may be "logits".
    `explain` adds `base_value` and a `contribution_COLUMN` for each input column, and `reasons` lists up to
    that many columns that push most towards each answer.
    `progress` is called with the rows and the fraction done. `reading` says how to read the files.
    `processes` runs the model in worker processes. `missing_as_nan` feeds a missing value as NaN to a float
    input. `escape_formulas` puts an apostrophe before CSV text that a spreadsheet would run.
    A `to` that ends in a slash is a folder of parts, and `resume` keeps those that a killed job finished.
    """
    check_not_read(to, Option("to"), [model])
    dataset = DataSet(without_nameless_index(data) if to is None else data, **reading)
    job = (TableJob if to is None else PredictJob)(
        to or "",
        inputs,
        label,
        keep,
        on_error,
        top_k,
        output,
        classes,
        dataset.files,
        missing_as_nan,
        escape_formulas,
        threshold=threshold,
        positive=positive,
        scores=scores,
        explain=explain,
        reasons=reasons,
    )
    if names_a_folder(job.to, resume):
        from rowcall.jobs.parts.prediction import FolderJob, predict_locally

        job = FolderJob(job, dataset, reading, resume)
        return predict_locally(job, model, dataset, progress, processes=processes, cache=cache)
    written = run_locally(job, [model], [dataset], processes=processes, cache=cache, progress=progress)
    if isinstance(job, TableJob):
        return result_for(data, dataset.schema.names, job.table, len(job.kept))
    return written

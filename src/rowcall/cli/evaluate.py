"""`rowcall evaluate`"""

from typing import Annotated, Literal

import typer

from rowcall.cli import job_options as job
from rowcall.cli.options import (
    MODEL_HELP,
    AsJson,
    CacheDir,
    CacheNamespace,
    CacheSize,
    Example,
    Independence,
    Outputs,
    cache_from,
    load_model,
)
from rowcall.cli.terminal import job_named, show


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    data: job.Data,
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The column with the right answers.")],
    metrics: job.Metrics = None,
    as_json: AsJson = False,
    report: Annotated[
        str | None,
        typer.Option(metavar="FILE.html", help="Also write a page with curves and the worst rows."),
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Add the metrics of each group.")] = None,
    uneven: Annotated[
        Literal["relocate", "stop_everyone", "reset", "pass_none"],
        typer.Option(
            help="Count every row once (relocate, pass_none), or as many from each DATA as the shortest has "
            "(stop_everyone) or the longest (reset)."
        ),
    ] = "relocate",
    inputs: job.Inputs = None,
    on_error: job.OnError = "stop",
    output: job.Output = None,
    task: job.Task = "auto",
    classes: job.Classes = None,
    scores: job.Scores = "auto",
    positive: job.Positive = None,
    threshold: job.Threshold = None,
    spark: job.Spark = None,
    cache: CacheDir = None,
    cache_size: CacheSize = None,
    cache_namespace: CacheNamespace = None,
    format: job.Format = None,
    delimiter: job.Delimiter = None,
    decimal: job.Decimal = None,
    header_row: job.HeaderRow = None,
    no_quotes: job.NoQuotes = False,
    outputs: Outputs = None,
    independence: Independence = "auto",
    example: Example = None,
) -> None:
    """Judge a model against labels. Each DATA is reported as well as the total."""
    loaded = load_model(model, outputs, independence, example)
    with job_named(
        "evaluate", spark, **({} if uneven in ("relocate", "pass_none") else {"uneven": uneven})
    ) as run:
        result = run(
            loaded,
            data,
            label=label,
            metrics=metrics,
            report=report,
            by=by,
            inputs=job.inputs_from(inputs),
            on_error=on_error,
            output=output,
            task=task,
            classes=classes,
            scores=scores,
            positive=positive,
            threshold=threshold,
            cache=cache_from(cache, cache_size, cache_namespace),
            **job.reading_from(format, delimiter, decimal, header_row, no_quotes),
        )
    show(result, as_json)

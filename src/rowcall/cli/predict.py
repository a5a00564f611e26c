"""`rowcall predict`"""

from typing import Annotated

import typer

from rowcall.cli import job_options as job
from rowcall.cli.options import (
    MODEL_HELP,
    CacheDir,
    CacheNamespace,
    CacheSize,
    Example,
    Independence,
    Outputs,
    cache_from,
    load_model,
)
from rowcall.cli.terminal import job_named


def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    data: job.Data,
    to: Annotated[
        str,
        typer.Option(
            "-o",
            "--to",
            metavar="OUT",
            help="A .parquet, .csv, .tsv, .jsonl or .arrow file; with --spark, a folder.",
        ),
    ],
    inputs: job.Inputs = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A column that must not feed the model.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMNS", help="The columns to copy; '' for none. [default: all but the numeric inputs]"
        ),
    ] = None,
    on_error: job.OnError = "stop",
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Write the K best classes in place of all the scores.")
    ] = None,
    output: Annotated[str | None, typer.Option(metavar="NAME", help="The output that --top-k ranks.")] = None,
    classes: job.Classes = None,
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
    """Write a model's outputs for every row, in the order of the input."""
    loaded = load_model(model, outputs, independence, example)
    with job_named("predict", spark) as run:
        run(
            loaded,
            data,
            to=to,
            inputs=job.inputs_from(inputs),
            label=label,
            keep=keep and [columns for columns in keep if columns],
            on_error=on_error,
            top_k=top_k,
            output=output,
            classes=classes,
            cache=cache_from(cache, cache_size, cache_namespace),
            **job.reading_from(format, delimiter, decimal, header_row, no_quotes),
        )

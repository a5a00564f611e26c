"""`rowcall predict`"""

from typing import Annotated

import typer

from rowcall.cli import job_options as job
from rowcall.cli.options import JobConfig, ModelName, load_for_job
from rowcall.cli.terminal import job_function
from rowcall.data.formats import output_suffixes
from rowcall.errors import Option


def predict(
    *,
    model: ModelName,
    data: job.Data,
    to: Annotated[
        str,
        typer.Option(
            "-o",
            "--to",
            metavar="OUT",
            help=f"A {output_suffixes()} file, or FOLDER/ for parts. With --spark, always a folder.",
        ),
    ],
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the parts that a stopped job finished in FOLDER/.")
    ] = False,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A column that must not feed the model.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMNS", help="The columns to copy; '' for none. [default: all but the numeric inputs]"
        ),
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Write the K best classes in place of all the scores.")
    ] = None,
    output: Annotated[
        str | None, typer.Option(metavar="NAME", help="The scores, if there are several.")
    ] = None,
    classes: job.Classes = None,
    threshold: job.Threshold = None,
    positive: job.Positive = None,
    scores: job.Scores = "auto",
    explain: Annotated[
        bool, typer.Option("--explain", help="Add base_value, and each input column's contribution.")
    ] = False,
    reasons: Annotated[
        int | None, typer.Option(metavar="N", help="Add up to N columns that push most towards each answer.")
    ] = None,
    escape_formulas: Annotated[
        bool, typer.Option(help="In CSV, put an apostrophe before text that a spreadsheet would run.")
    ] = True,
    spark: job.Spark = None,
    reading: job.DataFlags,
    config: JobConfig,
) -> None:
    """Write a model's outputs for every row, in the order of the input."""
    from rowcall.cache.settings import cache_of
    from rowcall.data.files import check_not_read
    from rowcall.data.output.writer import names_a_folder, output_format

    check_not_read(to, Option("to"), [model, config.example])
    if not spark and "://" not in to and not names_a_folder(to, resume):
        output_format(to, to)  # refuses a wrong name before the model takes its time to load
    loaded = load_for_job(model, config, data, reading, label)
    with job_function("predict", spark, processes=config.processes) as run:
        run(
            loaded,
            data,
            to=to,
            resume=resume,
            label=label,
            keep=keep and [columns for columns in keep if columns],
            top_k=top_k,
            output=output,
            classes=classes,
            threshold=threshold,
            positive=positive,
            scores=scores,
            explain=explain,
            reasons=reasons,
            escape_formulas=escape_formulas,
            cache=cache_of(config),
            **reading.keywords(),
        )

"""`rowcall evaluate`"""

from typing import Annotated, Literal

import typer

from rowcall.cli import job_options as job
from rowcall.cli.options import AsJson, JobConfig, ModelName, load_for_job
from rowcall.cli.report_options import ReportFlags, showing_unmet
from rowcall.cli.terminal import job_function, show


def evaluate(
    *,
    model: ModelName,
    data: job.Data,
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The column with the right answers.")],
    judging: job.MetricFlags,
    as_json: AsJson = False,
    reporting: ReportFlags,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add each column's mean absolute contribution.")
    ] = False,
    uneven: Annotated[
        Literal["relocate", "stop_everyone", "reset", "pass_none"],
        typer.Option(
            help="Count every row once (relocate, pass_none), or as many from each DATA as the shortest has "
            "(stop_everyone) or the longest (reset)."
        ),
    ] = "relocate",
    spark: job.Spark = None,
    reading: job.DataFlags,
    config: JobConfig,
) -> None:
    """Judge a model against labels. Each DATA is reported as well as the total."""
    from rowcall.cache.settings import cache_of

    reporting.check_stdout()
    loaded = load_for_job(model, config, data, reading, label, reporting.columns)
    uneven_rows = None if uneven in ("relocate", "pass_none") else uneven
    with (
        showing_unmet(as_json),
        job_function("evaluate", spark, uneven=uneven_rows, processes=config.processes) as run,
    ):
        result = run(
            loaded,
            data,
            label=label,
            explain=explain,
            cache=cache_of(config),
            **vars(reporting),
            **vars(judging),
            **reading.keywords(),
        )
    show(result, as_json)

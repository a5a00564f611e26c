"""`rowcall optimize`"""

from dataclasses import replace
from typing import Annotated, Literal

import typer

import rowcall
from rowcall.cli import job_options as job
from rowcall.cli.groups import ConfigFlags
from rowcall.cli.options import AsJson, ModelName, load_named
from rowcall.cli.terminal import show, unwind_on_sigterm
from rowcall.models.config import LoadOptions, ModelConfig


def optimize(
    *,
    model: ModelName,
    data: Annotated[
        list[str] | None, typer.Argument(metavar="[DATA]...", help="Real rows to check the candidates on.")
    ] = None,
    level: Annotated[
        Literal["exact", "fast"], typer.Option(help="Keep the answers, or let them move within bounds.")
    ] = "fast",
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="Add each candidate's metrics.")] = None,
    as_json: AsJson = False,
    config: Annotated[ModelConfig, ConfigFlags(LoadOptions, optimize="fast")],
    judging: job.MetricFlags,
    reading: job.DataFlags,
) -> None:
    """Build, check and time faster forms of a model, and store the best for --optimize."""
    unwind_on_sigterm()
    report = rowcall.optimize(
        load_named(model, replace(config.without_search(), optimize="off")),
        data or None,
        level=level,
        label=label,
        min_cosine=config.min_cosine,
        min_agreement=config.min_agreement,
        max_difference=config.max_difference,
        example=config.example,
        **vars(judging),
        **reading.keywords(),
    )
    show(report, as_json)

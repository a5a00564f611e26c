"""`rowcall compare`"""

from typing import Annotated

import typer

import rowcall
from rowcall.cli import job_options as job
from rowcall.cli.groups import ConfigFlags
from rowcall.cli.options import MODEL_HELP, AsJson, load_for_job
from rowcall.cli.report_options import ReportFlags, showing_unmet
from rowcall.cli.terminal import progress_bar, show
from rowcall.errors import InvalidInput
from rowcall.models.config import LoadOptions, ModelConfig


def compare(
    *,
    model_a: Annotated[str, typer.Argument(metavar="MODEL_A", help=f"The current model. {MODEL_HELP}")],
    model_b: Annotated[str, typer.Argument(metavar="MODEL_B", help="The new model.")],
    data: job.Data,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Add each model's metrics and a paired test.")
    ] = None,
    judging: job.MetricFlags,
    as_json: AsJson = False,
    reporting: ReportFlags,
    min_agreement: Annotated[
        float, typer.Option(metavar="SHARE", help="Exit with status 1 if a smaller share of the rows agree.")
    ] = 0.0,
    tolerance: Annotated[
        float, typer.Option(help="Values agree within this, relative to those above 1.")
    ] = 1e-4,
    output_b: Annotated[
        str | None, typer.Option(metavar="NAME", help="MODEL_B's name for --output, if it differs.")
    ] = None,
    reading: job.DataFlags,
    # Its own --min-agreement is between the two models, so that bound of `fast` keeps its default.
    config: Annotated[ModelConfig, ConfigFlags(LoadOptions, "processes", min_agreement=None)],
) -> None:
    """Show whether a new model is safe to swap in: agreement, differences, speed and metrics."""
    if not 0 <= min_agreement <= 1:
        raise InvalidInput(f"--min-agreement: expected a share from 0 to 1, got {min_agreement:g}")
    if min_agreement:
        reporting.require = [*(reporting.require or ()), f"agreement>={min_agreement}"]
    reporting.check_stdout()
    a, b = (
        load_for_job(model, config, data, reading, label, reporting.columns) for model in (model_a, model_b)
    )
    with showing_unmet(as_json), progress_bar() as progress:
        result = rowcall.compare(
            a,
            b,
            data,
            label=label,
            tolerance=tolerance,
            output_b=output_b,
            progress=progress,
            processes=config.processes,
            **vars(reporting),
            **vars(judging),
            **reading.keywords(),
        )
    show(result, as_json)

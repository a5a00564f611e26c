"""What a job shows: a progress bar on standard error, and its report on standard output."""

import json
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import rowcall
from rowcall.cli.logs import log_through
from rowcall.errors import InvalidInput

if TYPE_CHECKING:
    from rowcall.jobs.optimization_report import OptimizationReport
    from rowcall.metrics import ComparisonReport, Report


def unwind_on_sigterm() -> None:
    """A scheduler's SIGTERM then acts as Ctrl-C does, which removes the unfinished files."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@contextmanager
def job_function(name: str, master: str | None, **local_only: object) -> Iterator[Callable[..., Any]]:
    """The job's function, ready to run here or on Spark."""
    local_only = {option: value for option, value in local_only.items() if value}
    if master is None:
        with progress_bar() as progress:
            yield partial(getattr(rowcall, name), progress=progress, **local_only)
        return
    if local_only:
        option = next(iter(local_only))
        raise InvalidInput(
            f"--{option}: not with --spark, which has its own workers and counts each row once"
        )
    from rowcall.spark.session import started

    with started(master):
        unwind_on_sigterm()
        yield getattr(rowcall.spark, name)


@contextmanager
def progress_bar() -> Iterator[Callable[[int, float], None] | None]:
    """Held while a job runs. Gives a `progress` callback that draws a bar, if there is a terminal."""
    unwind_on_sigterm()
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = BarColumn(), TaskProgressColumn(), "{task.description}", TimeRemainingColumn(), "left"
    console = Console(stderr=True, soft_wrap=True)
    with (
        Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar,
        log_through(sys.stderr),  # the bar has replaced it, so that notices appear above the bar
    ):
        task, began = bar.add_task("", total=1), monotonic()

        def advance(rows: int, done: float) -> None:
            speed = rows / (monotonic() - began)
            bar.update(task, completed=done, description=f"{rows:,} rows, {speed:,.0f} a second,")

        yield advance


def show(report: "Report | ComparisonReport | OptimizationReport", as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
        return
    from rich.cells import cell_len

    # Plain columns, never cut to the terminal's width: a truncated number would be wrong.
    for table in report.tables():
        lines = [table.header, *table.rows]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        if table.title:
            print(table.title)
        for first, *others in [table.header, ["-" * width for width in widths], *table.rows]:
            padded = (" " * (width - cell_len(c)) + c for c, width in zip(others, widths[1:], strict=True))
            print(first + " " * (widths[0] - cell_len(first)), *padded, sep="  ")
        print()
    for note in report.notes:
        print(note)

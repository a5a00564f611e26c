"""Options that `evaluate` and `compare` share, and how their result is shown."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

import typer

from rowcall.cli.stdout import require_stdout
from rowcall.cli.terminal import show
from rowcall.errors import RequirementNotMet


@dataclass(kw_only=True)
class ReportFlags:
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMNS", help="Add the results of each group: a, or a,b.")
    ] = None
    weight: Annotated[str | None, typer.Option(metavar="COLUMN", help="How much each row counts.")] = None
    query: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Rank each query's rows, for ndcg@K, mrr@K and recall@K."),
    ] = None
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CONDITION",
            help="Exit with status 1 unless 'f1>=0.9' holds, or 'each:f1>=0.9' in every group. "
            "Repeat it for several.",
        ),
    ] = None
    report: Annotated[
        str | None,
        typer.Option(metavar="FILE.html", help="Also write a page, with the worst rows' own values."),
    ] = None

    @property
    def columns(self) -> list[str] | None:
        """Those that may not be meant to feed the model."""
        return [*(self.by or ()), *filter(None, (self.weight, self.query))] or None

    def check_stdout(self) -> None:
        if self.report is None and not self.require:  # a page or an exit status is a result too
            require_stdout()


@contextmanager
def showing_unmet(as_json: bool) -> Iterator[None]:
    """A result that fails a requirement is shown before its error."""
    try:
        yield
    except RequirementNotMet as error:
        show(error.report, as_json)
        raise

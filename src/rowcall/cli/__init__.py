"""The `rowcall` command. A command imports what it needs when it runs, so that `--help` is quick."""

import gc
import sys
from typing import Annotated

import typer

import rowcall
from rowcall.cli import cache
from rowcall.cli.compare import compare
from rowcall.cli.evaluate import evaluate
from rowcall.cli.groups import flattened
from rowcall.cli.inspect import inspect
from rowcall.cli.logs import log, log_as_text, log_warnings_once
from rowcall.cli.optimize import optimize
from rowcall.cli.predict import predict
from rowcall.cli.serve import ServeCommand, serve
from rowcall.cli.split import split
from rowcall.cli.stdout import checked_stdout
from rowcall.errors import BadData, InvalidInput, RowcallError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
# Without `short_help`, the list of commands cuts each description off at the end of its line.
app.command(cls=ServeCommand, short_help=serve.__doc__)(flattened(serve))
for command in (predict, evaluate, compare, optimize, split, inspect):
    app.command(short_help=command.__doc__)(flattened(command))
app.add_typer(cache.app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"rowcall {rowcall.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run a trained model over rows."""


def main() -> None:
    gc.freeze()  # the modules stay, so the collector need not scan them while more load, or at exit
    log_as_text()
    log_warnings_once(messages=True)
    try:
        with checked_stdout():
            app(prog_name="rowcall")
    except RowcallError as error:
        log.error("%s", error)
        sys.exit(2 if isinstance(error, InvalidInput) and not isinstance(error, BadData) else 1)

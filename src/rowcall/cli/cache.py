"""`rowcall cache`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from rowcall.cli.options import AsJson
from rowcall.cli.stdout import require_stdout
from rowcall.errors import RowcallError
from rowcall.text import printable

app = typer.Typer(no_args_is_help=True, help="Look after a cache folder.")

Dir = Annotated[Path, typer.Argument(metavar="DIR")]


@app.command()
def stats(folder: Dir, as_json: AsJson = False) -> None:
    """Show the rows and bytes of each model."""
    from rowcall.cache import upkeep

    require_stdout()
    found = upkeep.survey(folder)
    order = sorted(found.rows, key=found.size.__getitem__, reverse=True)
    if as_json:
        models = [
            {"id": m, "model": found.labels.get(m), "rows": found.rows[m], "bytes": found.size[m]}
            for m in order
        ]
        print(json.dumps({"models": models, "disk_bytes": found.disk}, indent=2))
    else:
        print(f"{'rows':>13}  {'bytes':>15}  model")
        for model in order:
            label = printable(found.labels.get(model, model))
            print(f"{found.rows[model]:13,}  {found.size[model]:15,}  {label}")
        print(f"{sum(found.rows.values()):13,}  {found.disk:15,}  on disk in all")
    if found.problems:
        raise RowcallError(
            f"some rows are not counted, as files are damaged: run `rowcall cache check {folder}`"
        )


@app.command()
def check(
    folder: Dir, repair: Annotated[bool, typer.Option("--repair", help="Remove the damaged files.")] = False
) -> None:
    """Read every row, in a child process, and report damage."""
    from rowcall.cache import upkeep

    found = upkeep.survey(folder, thorough=True)
    for name, problem in found.problems.items():
        print(f"{name} is damaged: {problem}")
    if not found.problems:
        print(
            f"No damage in {sum(found.rows.values()):,} rows." if found.disk else f"{folder} holds no cache."
        )
    elif repair:
        print(f"Removed the damaged files: {upkeep.clear(folder, list(found.problems)):,} bytes.")
    else:
        raise RowcallError("the cache is damaged: add --repair to remove those files and keep the others")


@app.command()
def clear(folder: Dir) -> None:
    """Remove every row. Other files in the folder are left alone."""
    from rowcall.cache import upkeep

    print(f"Removed {upkeep.clear(folder):,} bytes.")

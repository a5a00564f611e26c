"""Options that `predict`, `evaluate` and `compare` share."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rowcall.errors import InvalidInput

if TYPE_CHECKING:
    from rowcall.data.dataset import Reading

Data = Annotated[
    list[str],
    typer.Argument(
        metavar="DATA...", help="Parquet, CSV, JSON Lines, Arrow or NumPy: files, folders, globs or URIs."
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input", metavar="NAME=COLUMNS", help="An input's columns: a,b,c or 'pixel*' or first:last."
    ),
]
OnError = Annotated[
    Literal["stop", "keep"], typer.Option(help="Stop at a bad row, or go on and report how many there were.")
]

Spark = Annotated[
    str | None, typer.Option(metavar="MASTER", help="Run on Spark: 'local[*]', spark://HOST:7077 or yarn.")
]

Format = Annotated[
    Literal["parquet", "csv", "jsonl", "arrow", "npy", "npz"] | None,
    typer.Option(help="What the data files hold. [default: from their names]"),
]
Delimiter = Annotated[
    str | None, typer.Option(metavar="CHAR", help="Between cells, or 'tab'. [default: from the file]")
]
Decimal = Annotated[str | None, typer.Option(metavar="MARK", help="'.' or ','. [default: from the file]")]
HeaderRow = Annotated[
    int | None, typer.Option(metavar="N", help="The row of column names, or 0. [default: from the file]")
]
NoQuotes = Annotated[bool, typer.Option("--no-quotes", help="Quotes are ordinary text.")]

Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metric",
        metavar="NAME",
        help="accuracy, top5, log_loss, precision, recall, f1, confusion, roc_auc, average_precision, mae, "
        "mse, rmse, r2, hit_ratio@5 or ndcg@5. Repeat it for several. [default: from the task]",
    ),
]
Output = Annotated[
    str | None, typer.Option(metavar="NAME", help="The output to judge, if there are several.")
]
Task = Annotated[Literal["auto", "classification", "regression"], typer.Option(help="What the model does.")]
Classes = Annotated[
    str | None, typer.Option(metavar="NAMES", help="The classes in the model's order: no,yes or 1..10.")
]
Scores = Annotated[Literal["auto", "probabilities", "logits"], typer.Option(help="What the scores are.")]
Positive = Annotated[
    str | None, typer.Option(metavar="CLASS", help="The class of the binary metrics. [default: the second]")
]
Threshold = Annotated[
    float | None, typer.Option(metavar="P", help="Predict the positive class from this probability up.")
]


def inputs_from(arguments: list[str] | None) -> dict[str, str] | str | None:
    """A model with one input needs no NAME."""
    if not arguments:
        return None
    if len(arguments) == 1 and "=" not in arguments[0]:
        return arguments[0]
    inputs = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    if len(inputs) < len(arguments):
        raise InvalidInput(f"--input: expected NAME=COLUMNS once for each input, got {' '.join(arguments)}")
    return inputs


def reading_from(
    format: str | None, delimiter: str | None, decimal: str | None, header_row: int | None, no_quotes: bool
) -> "Reading":
    return {
        "format": format,
        "delimiter": delimiter,
        "decimal": decimal,
        "header_row": header_row,
        "quotes": not no_quotes,
    }

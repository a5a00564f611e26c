"""Options that `predict`, `evaluate` and `compare` share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from rowcall.data.formats import FORMATS, or_list
from rowcall.models.config import checked
from rowcall.models.option_values import pairs

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[tuple(FORMATS)]
_TITLES = or_list(list(dict.fromkeys(format.title for format in FORMATS.values())))

Data = Annotated[
    list[str],
    typer.Argument(metavar="DATA...", help=f"{_TITLES}: files, folders, globs or URIs."),
]
Spark = Annotated[
    str | None,
    typer.Option(metavar="MASTER", help="Run on Spark: 'local[*]', spark://HOST, sc://HOST or yarn."),
]
Classes = Annotated[
    str | None, typer.Option(metavar="NAMES", help="The classes in the model's order: no,yes or 1..10.")
]
Scores = Annotated[Literal["auto", "probabilities", "logits"], typer.Option(help="What the scores are.")]
Positive = Annotated[
    str | None, typer.Option(metavar="CLASS", help="The positive class. [default: the second]")
]
Threshold = Annotated[
    float | None, typer.Option(metavar="P", help="Predict the positive class from this probability up.")
]


@dataclass(kw_only=True)
class DataFlags:
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", metavar="NAME=COLUMNS", help="An input's columns: a,b,c or 'pixel*' or first:last."
        ),
    ] = None
    on_error: Annotated[
        Literal["stop", "keep"],
        typer.Option(help="Stop at a bad row, or go on and report how many there were."),
    ] = "stop"
    missing_as_nan: Annotated[
        bool, typer.Option("--missing-as-nan", help="Feed a blank cell as NaN to a float input.")
    ] = False
    format: Annotated[
        FormatName | None,
        typer.Option(help="What the data files hold. [default: from their names]"),
    ] = None
    path_column: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Feed the files whose paths this column holds.")
    ] = None
    delimiter: Annotated[
        str | None, typer.Option(metavar="CHAR", help="Between cells, or 'tab'. [default: from the file]")
    ] = None
    decimal: Annotated[
        str | None, typer.Option(metavar="MARK", help="'.' or ','. [default: from the file]")
    ] = None
    header_row: Annotated[
        int | None, typer.Option(metavar="N", help="The row of column names, or 0. [default: from the file]")
    ] = None
    no_quotes: Annotated[bool, typer.Option("--no-quotes", help="Quotes are ordinary text.")] = False
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Of text files: cp1252, utf-16 and so on. [default: UTF-8]"),
    ] = None
    sheet: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A workbook's sheet. [default: the only one with values]"),
    ] = None

    def keywords(self) -> dict[str, Any]:
        keywords = vars(self) | {"inputs": self._columns()}
        return {"quotes": not keywords.pop("no_quotes")} | keywords

    def _columns(self) -> dict[str, str] | str | None:
        """A model with one input needs no NAME."""
        if not self.inputs:
            return None
        if len(self.inputs) == 1 and "=" not in self.inputs[0]:
            return self.inputs[0]
        return dict(
            checked("inputs", lambda given: pairs(given, "NAME=COLUMNS once for each input"), self.inputs)
        )


@dataclass(kw_only=True)
class MetricFlags:
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            metavar="NAME",
            help="accuracy, f1, roc_auc, mae, ndcg@10 or another name from docs/metrics.md, or your own as "
            "file.py:name. Repeat it for several. [default: from the task]",
        ),
    ] = None
    output: Annotated[
        str | None, typer.Option(metavar="NAME", help="The output to judge, if there are several.")
    ] = None
    task: Annotated[
        Literal["auto", "classification", "multilabel", "regression"],
        typer.Option(help="What the model does."),
    ] = "auto"
    classes: Classes = None
    scores: Scores = "auto"
    positive: Positive = None
    threshold: Threshold = None

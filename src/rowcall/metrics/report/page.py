"""The HTML report: figures as inline SVG, with no script and no other file."""

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

from rowcall.metrics.report.tables import Table, cell


class Shown(NamedTuple):
    """A value with small print, such as its interval, and with a `bar` from 0 to 1 long."""

    text: str
    small: str = ""
    bar: float | None = None


class Grid(NamedTuple):
    """A table of the page. Its first column names the rows, and stays in view."""

    title: str
    header: list[str]
    rows: Sequence[Sequence[str | Shown]]
    caption: str = ""
    #: The style of the rows that stand out, by their place: "marked" or "failed".
    styles: Mapping[int, str] = {}


class Line(NamedTuple):
    """One class's two curves, as SVG points in a square of side 100, and the areas under them."""

    name: str
    roc: str
    precision_recall: str
    roc_auc: str
    average_precision: str


class Calibration(NamedTuple):
    """For each bin with rows: its mean probability, share of hits, share of all rows, and number."""

    points: list[tuple[float, float, float, int]]
    of_class: str
    error: str


class Scatter(NamedTuple):
    """Its ticks are evenly spaced. The line of no error runs from the depth `start` to 100 - `start`."""

    name: str
    across: str
    up: str
    across_ticks: list[str]
    up_ticks: list[str]
    start: int
    points: list[str]


class ListedRow(NamedTuple):
    place: str
    facts: list[tuple[str, str]]
    pictures: list[tuple[str, str]]
    values: list[tuple[str, str]]
    more: int


class RowList(NamedTuple):
    """`source` is the part of their path that all the rows share."""

    title: str
    source: str
    rows: list[ListedRow]


class Figures(NamedTuple):
    classes: Sequence[str] = ()
    matrix: Sequence[list[int | float]] = ()
    lines: Sequence[Line] = ()
    calibration: Calibration | None = None
    scatters: Sequence[Scatter] = ()
    tables: Sequence[Table] = ()
    lists: Sequence[RowList] = ()


def render(template: str, **values: object) -> str:
    """`template` is a file beside this one. It escapes every value."""
    import jinja2

    source = resources.files(__package__).joinpath(template).read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source, {"cell": cell}).render(values)

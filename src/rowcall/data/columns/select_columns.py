"""Which columns feed which input, decided from a schema alone."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches

import pyarrow as pa

from rowcall.data.columns.arrow_types import element, is_bytes, is_number, is_text
from rowcall.data.columns.file_columns import is_file_struct, with_contents
from rowcall.data.columns.names import ColumnNames, Selector, name_list
from rowcall.data.columns.suggestions import likely_features, likely_run
from rowcall.data.columns.to_numpy import fitted
from rowcall.data.formats.pandas_frames import origin_of
from rowcall.data.formats.parse_numbers import content_of
from rowcall.errors import BadData, InvalidInput, Option
from rowcall.tensors import TensorSpec, listed
from rowcall.tensors.column_order import SAVED_INDEX, doubtful_feature, out_of_order
from rowcall.tensors.spec import names_for

Columns = tuple[str, ...]

_NO_FEATURES = ("index", "capture", "prediction")


@dataclass(frozen=True)
class _InputOption(Option):
    """The entry of `inputs` for the input that `value` names, with the columns to suggest, if any."""

    columns: str = ""

    def __str__(self) -> str:
        entry = {self.value: self.columns}
        return str(Option(self.name, entry)) if self.columns else f"{self.name}[{self.value!r}]"

    @property
    def flag(self) -> str:
        value = f"{self.value}={self.columns}" if self.columns else self.value
        return Option(self.name, value).flag


def choose_columns(
    schema: pa.Schema,
    specs: Sequence[TensorSpec],
    given: Mapping[str, Selector] | Selector | None,
    label: Columns,
    by: Columns,
) -> dict[str, Columns]:
    """The columns of each input: those `given`, else the one of its name, else the only ones that fit."""
    names, known = ColumnNames(schema.names), [spec.name for spec in specs]
    if all(spec.column.columns for spec in specs):
        given = None  # it is meant for the model with which stored predictions are compared
    if given is not None and not isinstance(given, Mapping):
        if len(specs) != 1:
            raise InvalidInput(
                Option("inputs"), f": expected NAME=COLUMNS, as the model has the inputs {listed(known)}"
            )
        given = {known[0]: given}
    selectors = given if isinstance(given, Mapping) else {}
    if unknown := [name for name in selectors if name not in known]:
        raise InvalidInput(
            Option("inputs"), f": the model has no input {listed(unknown)}, only {listed(known)}"
        )
    chosen: dict[str, Columns] = {}
    by_name = names.match([name for name in known if name not in selectors])
    for spec, alias in zip(specs, names_for(specs, schema.names), strict=True):
        own = by_name.get(spec.name) or alias
        is_named = spec.name not in selectors and any(map(names.find, spec.column.matrix_columns))
        if spec.column.columns or is_named:
            columns = names.select(spec.column.columns or spec.column.matrix_columns, Option("inputs"))
            if reason := _mismatch(schema, columns, spec):
                raise InvalidInput(reason)
            chosen[spec.name] = columns
            continue
        if spec.name in selectors:
            option = _InputOption("inputs", spec.name)
            columns = names.select(selectors[spec.name], option)
            if leaked := [name for name in columns if name in label]:
                raise InvalidInput(option, f" includes the label {name_list(leaked)}: leave it out")
            if reason := _mismatch(schema, columns, spec):
                raise InvalidInput(option, f": {reason}")
        elif own and own not in label and not _mismatch(schema, (own,), spec):
            columns = (own,)
        elif own in label and spec.column.by_name:
            raise InvalidInput(Option("label"), f": {own!r} is an input of the model. Name another column")
        else:
            if spec.is_string and not label and not by:
                _check_header(schema, known)
            taken = {*label, *filter(None, map(names.find, known)), *(n for c in chosen.values() for n in c)}
            alone = len(specs) == 1 and not spec.column.by_name
            absent = [name for name in known if not (name in selectors or names.find(name))]
            columns = _infer_columns(schema, spec, own, label, by, alone, taken, absent)
        check_order(columns, selectors.get(spec.name), _InputOption("inputs", spec.name))
        chosen[spec.name] = with_contents(schema, columns) if spec.is_string else columns
    return chosen


def check_order(columns: Columns, selector: Selector | None, option: Option | str) -> None:
    """Refuse numbered columns that are out of order, unless the user gave them by names or ranges."""
    terms = [selector] if isinstance(selector, str | int) else [] if selector is None else selector
    is_stated = len(terms) and all(term in columns or not re.search(r"[*?[]", str(term)) for term in terms)
    if not is_stated and (pair := out_of_order(columns)):
        raise InvalidInput(
            f"the order of the columns is in doubt, since {pair[0]!r} comes before {pair[1]!r} in the data. "
            "List them in the model's order with ",
            option,
            f". If that is the data's order, ranges such as '{columns[0]}:{columns[-1]}' will do",
        )


def _check_header(schema: pa.Schema, inputs: Sequence[str]) -> None:
    """Refuse to take a corpus's first text for the name of its column."""
    names = [field.name for field in schema if origin_of(field) == "corpus"]
    if names and not any(map(ColumnNames(names).find, inputs)):
        raise InvalidInput(
            f"the first line of the .txt file, {name_list(names):.80}, names no input of the model "
            f"({listed(inputs)}). If each line is one text, give ",
            Option("format", "lines"),
            ". If it is a header, give ",
            Option("header_row", 1),
        )


def row_shape(spec: TensorSpec) -> tuple[int | None, ...] | None:
    return None if spec.shape is None else spec.shape[1:]


def is_numeric(field: pa.Field) -> bool:
    return is_number(element(field.type)[0]) or content_of(field) in ("numbers", "lists")


def cell_shape(field: pa.Field) -> tuple[int | None, ...]:
    return (None,) if content_of(field) == "lists" else element(field.type)[1]


def holds_strings(field: pa.Field) -> bool:
    """Texts or files, and not the numbers of a text file."""
    return _is_string(field) and not is_numeric(field)


def _is_string(field: pa.Field) -> bool:
    kind = element(field.type)[0]
    return is_text(kind) or is_bytes(kind) or is_file_struct(kind)


def _converts(field: pa.Field, spec: TensorSpec) -> bool:
    kind = element(field.type)[0]
    if spec.column.time and (pa.types.is_timestamp(kind) or pa.types.is_date(kind)):
        return True
    convertible = pa.types.is_integer(kind) if spec.is_string else is_number(kind)
    return bool(convertible or _is_string(field) or kind == pa.null())


def _mismatch(schema: pa.Schema, columns: Columns, spec: TensorSpec) -> str | None:
    """Why the columns cannot feed the input. The length of a list is known only row by row."""
    fields = [schema.field(name) for name in columns]
    if spec.is_json:
        return None if len(fields) == 1 else f"the model takes {spec}, which is one column"
    for field in fields:
        if not _converts(field, spec):
            return f"the model takes {spec}, and the column {field.name!r} holds {field.type!s:.80}"
    shapes = [
        () if spec.is_string and content_of(field) == "lists" else cell_shape(field) for field in fields
    ]
    sizes = [tuple(n for n in shape if n is not None) for shape in shapes]
    if sizes != shapes:
        return None
    shape = sizes[0] if len(sizes) == 1 else (sum(map(math.prod, sizes)),)
    if columns and fitted(shape, row_shape(spec)) is not None:
        return None
    count = "x".join(map(str, shape or (1,)))
    return (
        f"the model takes {spec}, and a row has {count} value{'s' * (count != '1')} in {name_list(columns)}"
    )


def _infer_columns(
    schema: pa.Schema,
    spec: TensorSpec,
    own: str | None,
    label: Columns,
    by: Columns,
    alone: bool,
    taken: set[str],
    absent: list[str],
) -> Columns:
    """`own` is the column with the input's name. `taken` have another role, and so are never suggested.

    `absent` are all the inputs that no column is named after.
    """
    own = None if own in label else own
    # A single value with the input's name may be one of its features, as x is among x, y and z.
    if own and (cell_shape(schema.field(own)) or not _converts(schema.field(own), spec)):
        raise InvalidInput(
            f"cannot feed the column {own!r} to the input of its name: {_mismatch(schema, (own,), spec)}. "
            "Change that column, or name others with ",
            _InputOption("inputs", spec.name, "COLUMNS"),
        )
    free = [f for f in schema if f.name not in label and origin_of(f) not in _NO_FEATURES]
    free = [field for field in free if not SAVED_INDEX.fullmatch(field.name)]
    empty = [field.name for field in free if content_of(field) == "nothing" or field.type == pa.null()]
    # A header alone cannot tell numbers from text, and with no rows a wrong guess does no harm.
    if blank := bool(free) and all(content_of(field) == "nothing" for field in schema):
        usable = free
    elif spec.is_json:
        usable = [field for field in free if pa.types.is_nested(field.type)]
    elif spec.is_string:
        usable = _likeliest_strings([field for field in free if holds_strings(field)], spec)
    else:
        usable = [field for field in free if is_numeric(field)]
    scalars = tuple(field.name for field in usable if not cell_shape(field))
    # A column that groups or weighs the report may be a feature too, or may not.
    left_out = [set(), set(by), *({name} for name in by), *(set(by) - {name} for name in by)]
    options = [tuple(name for name in scalars if name not in names) for names in left_out]
    options += [(field.name,) for field in usable if cell_shape(field)]
    options = [option for option in dict.fromkeys(options) if option]
    fits = [option for option in options if not _mismatch(schema, option, spec)]
    if spec.is_string and None in (row_shape(spec) or (None,) * (spec.shape is None)):
        # Do not feed two text columns, such as a title and a review, as one row of two strings.
        fits = [option for option in fits if len(option) == 1]
    takes_scalars = fits and not blank and set(fits[0]) <= set(scalars)
    ambiguity = _ambiguity(free, empty, fits[0], spec) if takes_scalars else None
    if alone and len(fits) == 1 and not ambiguity:
        return fits[0]
    if blank:
        raise BadData(
            f"expected rows below the header, got no values; the columns are {name_list(schema.names)}"
        )
    kind = "text" if spec.is_string else "nested" if spec.is_json else "numeric"
    if own:
        reason = _mismatch(schema, (own,), spec)
    elif not alone:
        reason = "no column has its name"
        if also := [name for name in absent if name != spec.name]:
            reason += f". Also absent: {name_list(also)}"
    elif fits:
        reason = "it could take " + " or ".join(f"[{name_list(option)}]" for option in fits)
        reason += f", but {ambiguity}" if ambiguity else ""
    elif not scalars and options:
        reason = _mismatch(schema, options[0], spec)
    else:
        reason = f"the data has {len(usable)} {kind} column{'s' * (len(usable) != 1)}"
        reason += f" besides the label: {name_list([f.name for f in usable])}" if label and usable else ""
        if empty:
            reason += f", and no values in the first rows of {name_list(empty)}"
    if alone:
        guesses = list(reversed(fits or options))
    else:
        others = [field.name for field in usable if field.name not in taken]
        guesses = [(name,) for name in get_close_matches(spec.name, others, cutoff=0.7)]
        guesses += [] if spec.column.by_name or _row_size(spec) == 1 else [tuple(others)]
    example = _InputOption("inputs", spec.name, _example(schema, guesses, spec))
    hint = ", and the label, if there is one, with ", Option("label")
    raise InvalidInput(
        f"cannot tell which columns feed the input {spec}: {reason}. "
        f"The columns are {name_list(schema.names)}. Name the input's columns, as in ",
        example,
        *(() if label or spec.is_string or not alone else hint),
    )


def _likeliest_strings(fields: list[pa.Field], spec: TensorSpec) -> list[pa.Field]:
    """Files' contents come before their names, and for an input of one `bytes` a row, bytes before text."""
    if read := [field for field in fields if origin_of(field) == "file"]:
        return read
    if spec.dtype.kind == "S" and spec.shape == (None,):
        return [field for field in fields if is_file_struct(field.type) or is_bytes(field.type)] or fields
    return [field for field in fields if not is_file_struct(field.type)]


def _ambiguity(free: list[pa.Field], empty: list[str], taken: Columns, spec: TensorSpec) -> str | None:
    """Why the number of columns may match only by chance, such as an id in place of a feature."""
    if empty:
        return f"{name_list(empty)} may be meant too, with no values in the first rows"
    if not spec.is_string and (amounts := [field.name for field in free if content_of(field) == "amounts"]):
        return f"{name_list(amounts)} may be meant too, with units or signs that would have to be removed"
    if len(taken) > 1 and (folders := [f.name for f in free if f.name in taken and origin_of(f) == "folder"]):
        return f"the folder names do not say where {name_list(folders)} stands among them"
    if doubtful := doubtful_feature(taken, (field.name for field in free)):
        return f"{doubtful!r} looks like an identifier or a label, so a feature may be missing"
    return None


def _row_size(spec: TensorSpec) -> int:
    return math.prod(n or 1 for n in row_shape(spec) or ())


def _example(schema: pa.Schema, guesses: Sequence[Columns], spec: TensorSpec) -> str:
    """A selector for the first guess that would work, or else a placeholder."""
    size, names = _row_size(spec), ColumnNames(schema.names)
    for columns in map(likely_features, guesses):
        if spec.is_string and size == 1:
            columns = columns[:1]  # a label usually comes after its text
        elif len(columns) > size > 1:
            columns = tuple(likely_run(columns, schema.names, size))
        if not columns or _mismatch(schema, columns, spec):
            continue
        spans = []
        if len(columns) > 3 and not out_of_order(columns):
            spans = [f"{columns[0]}:{columns[-1]}", columns[0].rstrip("0123456789") + "*"]
        for selector in [*spans, *([",".join(columns)] if len(columns) <= 12 else [])]:
            with suppress(InvalidInput):
                if names.select(selector, Option("inputs")) == columns:
                    return selector
    return "COLUMNS"

"""A batch's columns as a model's inputs, labels and groups."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from rowcall.data.batch import Batch
from rowcall.data.columns.arrow_types import decoded, element, is_bytes, is_text, values_type
from rowcall.data.columns.categories import encoded
from rowcall.data.columns.file_columns import bytes_of, without_bytes
from rowcall.data.columns.missing import fill_missing, taking_nan
from rowcall.data.columns.names import ColumnNames, Selector, name_list
from rowcall.data.columns.select_columns import Columns, check_order, choose_columns, is_numeric, row_shape
from rowcall.data.columns.to_numpy import (
    by_shape,
    dense,
    fitted,
    natural_dtype,
    numbers_of,
    objects_of,
    positions,
)
from rowcall.data.formats.pandas_frames import origin_of
from rowcall.data.formats.parse_numbers import is_untyped, mark_of
from rowcall.data.output.to_text import as_text
from rowcall.errors import BadData, InvalidInput, Option
from rowcall.tensors import Array, Signature, Tensors, TensorSpec, cast, shape_text
from rowcall.tensors.categorical import Categorical
from rowcall.tensors.json_values import json_rows, object_array, parsed

#: For each shape of row: the positions of the rows in their batch, ascending, and their values.
Pieces = list[tuple[Array, Array]]

_NAN_HINT = ". If the model takes NaN for a missing value, give ", Option("missing_as_nan", True)


@dataclass(frozen=True)
class InputGroup:
    """Good rows of one shape, ready to be one request."""

    #: Their positions in the batch, ascending.
    rows: Array
    inputs: Tensors
    labels: Array | None = None
    #: Their values in the `by` column as text, or a tuple of them for several; None where there is none.
    by: Array | None = None


@dataclass(frozen=True)
class Feed:
    """Every row is in one of `groups` or in `errors`, except blank rows that the model cannot take."""

    groups: list[InputGroup]
    #: By position, ascending: an error that names the file, the row and the column.
    errors: dict[int, BadData]


class ColumnMap:
    """The role of each column. It is made and checked from a schema alone, and can be pickled.

    `inputs` maps an input's name to its columns. `keep` chooses the columns that pass through; by default,
    all but files' bytes and the numeric ones that feed the model. `label_type` is what labels are converted
    to; by default the column's own type, and float64 for numbers in a text file. `missing_as_nan` gives every
    float input NaN for a missing value. `aside` are columns that the job reads for itself, such as weights.
    """

    def __init__(
        self,
        schema: pa.Schema,
        signature: Signature,
        *,
        inputs: Mapping[str, Selector] | Selector | None = None,
        label: Selector | None = None,
        by: Selector | None = None,
        aside: Columns = (),
        keep: Selector | None = None,
        label_type: DTypeLike | None = None,
        missing_as_nan: bool = False,
    ) -> None:
        names = ColumnNames(schema.names)
        self.label: Columns = () if label is None else names.select(label, Option("label"))
        groups = () if by is None else names.select(by, Option("by"))
        kinds = [schema.field(name).type for name in groups]
        if any(pa.types.is_nested(kind) or pa.types.is_interval(kind) for kind in kinds):
            raise InvalidInput(Option("by"), f": expected columns of single values, got {name_list(groups)}")
        self.by = tuple(dict.fromkeys(groups))
        #: The columns of each input.
        self.inputs = choose_columns(schema, signature.inputs, inputs, self.label, (*self.by, *aside))
        self._specs = [taking_nan(spec) if missing_as_nan else spec for spec in signature.inputs]
        check_order(self.label, label, Option("label"))
        if keep is None:
            used = {
                name for spec in self._specs if spec.dtype.kind in "biuf" for name in self.inputs[spec.name]
            }
            kept = [field.name for field in schema if field.name not in used and origin_of(field) != "file"]
        else:
            kept = list(dict.fromkeys(names.select([] if keep == "" else keep, Option("keep"))))
        # Unless `keep` asks for it, a column of files that feeds the model passes on only their paths.
        fed = set[str]().union(*self.inputs.values()) if keep is None else set()
        types = ((name, schema.field(name).type) for name in kept)
        #: The columns that pass through.
        self.kept = pa.schema((name, without_bytes(kind) if name in fed else kind) for name, kind in types)
        needed = {*self.label, *groups, *aside, *kept}.union(*self.inputs.values())
        #: The columns to read.
        self.columns = [name for name in schema.names if name in needed]
        self._label_spec = None
        if self.label:
            own = _label_type([schema.field(name) for name in self.label])
            self._label_spec = TensorSpec("label", own if label_type is None else label_type, None)

    def __str__(self) -> str:
        if len(self.inputs) > 1 and all(columns == (name,) for name, columns in self.inputs.items()):
            return f"columns taken by name: {_column_summary(tuple(self.inputs))}"
        return "; ".join(f"{name} <- {_column_summary(columns)}" for name, columns in self.inputs.items())

    def _small_types(self, schema: pa.Schema) -> dict[int, np.dtype[Any]]:
        """By place, the inputs that keep their columns' type."""
        found = {}
        for place, spec in enumerate(self._specs):
            if spec.column.keeps_small_types:
                own = {natural_dtype(schema.field(name).type) for name in self.inputs[spec.name]}
                kept = spec.column.kept_types
                if all(dtype.char in kept for dtype in own) and np.result_type(*own).char in kept:
                    found[place] = np.result_type(*own)
        return found

    def feed(self, batch: Batch, *, labels: bool = False, advise: bool = False) -> Feed:
        """The batch as tensors. With `labels`, labels are converted too, and a row without one is bad.

        With `advise`, for an error that ends the job, a missing value's error names the option that feeds it.
        """
        errors = {row: BadData(f"{batch.where(row)}: {text}") for row, text in batch.problems.items()}
        if not len(batch):
            return Feed([], errors)
        tensors = [_tensor(batch, self.inputs[spec.name], spec, errors, advise) for spec in self._specs]
        for place, dtype in self._small_types(batch.columns.schema).items():
            tensors[place] = _narrowed(tensors[place], dtype)
        if labels and self._label_spec:
            tensors.append(_labels(batch, self.label, self._label_spec, errors))
        by = _groups(batch, self.by) if self.by else None
        groups = []
        for rows, arrays in _align(tensors, len(batch), errors):
            inputs = dict(zip(self.inputs, arrays, strict=False))
            truth = arrays[-1] if len(arrays) > len(inputs) else None
            groups.append(InputGroup(rows, inputs, truth, None if by is None else by[rows]))
        bad = [row for row in sorted(errors) if batch.number(row) not in batch.blank]
        return Feed(groups, {row: errors[row] for row in bad})


def _narrowed(pieces: Pieces, dtype: np.dtype[Any]) -> Pieces:
    """Values back in the type that they were widened from. An integer's row with a gap stays float64."""
    narrowed = []
    for rows, values in pieces:
        gaps = np.isnan(values).any(axis=tuple(range(1, values.ndim))) & (dtype.kind != "f")
        narrowed += [(rows[~gaps], values[~gaps].astype(dtype)), (rows[gaps], values[gaps])]
    return [piece for piece in narrowed if len(piece[0])]


def _column_summary(names: Columns) -> str:
    if len(names) <= 20:
        return name_list(names)
    return f"{name_list(names[:3])}, ..., {names[-1]!r} ({len(names)} columns)"


def _tensor(
    batch: Batch, names: Columns, spec: TensorSpec, errors: dict[int, BadData], advise: bool = False
) -> Pieces:
    if spec.is_json:
        return _json_values(batch, names[0], errors)
    if spec.shape == (None,) and len(names) == 1:
        quick = _category if spec.column.is_category and spec.is_string else _number
        if found := quick(batch, names, spec):
            return found
    for name in names if spec.column.is_quantity else ():
        for row in boolean_rows(decoded(batch.columns.column(name))):
            problem = f"{batch.where(row)}, column {name!r}: expected a number, got a boolean"
            errors.setdefault(row, BadData(problem))
    pieces = []
    for rows, values in _stack_columns(batch, names, spec, errors, advise):
        if (shape := fitted(values.shape[1:], row_shape(spec))) is not None:
            pieces.append((rows, np.ascontiguousarray(values).reshape(len(rows), *shape)))
            continue
        problem = f"expected a row of shape {shape_text(row_shape(spec))}, got {shape_text(values.shape[1:])}"
        for row in rows.tolist():
            errors.setdefault(row, BadData(f"{batch.where(row)}, column {name_list(names)}: {problem}"))
    return pieces


def boolean_rows(column: pa.Array) -> list[int]:
    """The rows that hold true or false."""
    if element(column.type)[0] == pa.bool_():
        return list(pc.indices_nonzero(column.is_valid()).to_pylist())
    if not is_text(column.type):
        return []
    text = column.cast(pa.large_string())
    if np.frombuffer(text.buffers()[2] or b"", np.uint8).max(initial=0) <= ord("9"):  # searching is slow
        return []
    return list(pc.indices_nonzero(pc.match_substring_regex(text, r"(?i)\b(true|false)\b")).to_pylist())


def _number(batch: Batch, names: Columns, spec: TensorSpec) -> Pieces:
    """The quick way for one column of integers or floats. Empty for any other column, or if a row is bad."""
    field = batch.columns.schema.field(names[0])
    if spec.is_string or not (pa.types.is_integer(field.type) or pa.types.is_floating(field.type)):
        return []
    column = batch.columns.column(names[0])
    column = fill_missing(column, field, spec) if column.null_count else column
    if column.null_count or is_text(column.type):
        return []
    try:
        return [(positions(len(batch)), cast(numbers_of(column), spec.dtype, ""))]
    except InvalidInput:
        return []


def _category(batch: Batch, names: Columns, spec: TensorSpec) -> Pieces:
    """A column of strings or integers as a `Categorical`. Empty for any other column, or if a row is bad."""
    field = batch.columns.schema.field(names[0])
    kind = values_type(field.type)
    if len(names) > 1 or spec.dtype.kind != "U" or spec.column.time:
        return []
    if not (is_text(kind) or pa.types.is_integer(kind)):
        return []
    codes, values = encoded(batch.columns.column(field.name))
    values = values if is_text(kind) else values.cast(pa.string())
    values = fill_missing(values, field, spec) if is_untyped(field) else values
    if values.null_count and not spec.column.takes_missing:
        return []
    column: Any = Categorical(codes, objects_of(values))
    return [(positions(len(batch)), column)]


def _json_values(batch: Batch, name: str, errors: dict[int, BadData]) -> Pieces:
    """A nested column's own values. Text is read as JSON."""
    column = decoded(batch.columns.column(name))
    values = object_array(column.to_pylist())
    for row, value in enumerate(values):
        try:
            cell = values[row : row + 1]
            cell[:] = json_rows(parsed(cell, "text") if value and is_text(column.type) else cell, "value")
        except InvalidInput as error:
            errors.setdefault(row, BadData(f"{batch.where(row)}, column {name!r}: {error}"))
    return [(positions(len(batch)), values)]


def _stack_columns(
    batch: Batch, names: Columns, spec: TensorSpec, errors: dict[int, BadData], advise: bool
) -> Pieces:
    schema = batch.columns.schema
    fields = [schema.field(name) for name in names]
    columns = [fill_missing(bytes_of(batch.columns.column(field.name)), field, spec) for field in fields]
    first, takes_none = fields[0], spec.column.takes_missing
    are_alike = len({c.type for c in columns}) == 1 and all(f.metadata == first.metadata for f in fields)
    if len(names) > 1 and are_alike:
        # Many columns of one type convert several times faster when concatenated first.
        try:
            values = dense(pa.concat_arrays(columns), spec.dtype, mark_of(first), takes_none)
        except InvalidInput:
            pass
        else:
            values = values.reshape(len(names), len(batch), -1).swapaxes(0, 1)
            return [(positions(len(batch)), values.reshape(len(batch), -1))]
    converted = []
    for field, column in zip(fields, columns, strict=True):
        pieces, problems = by_shape(column, spec.dtype, mark_of(field), takes_none)
        problems |= _bad_times(pieces, spec)
        converted.append(pieces)
        blanks = _blanks(column, field, spec, problems) if problems and advise else ()
        for row, problem in problems.items():
            where = f"{batch.where(row)}, column {field.name!r}: "
            errors.setdefault(row, BadData(where, problem, *(_NAN_HINT if row in blanks else ())))
    if len(names) == 1:
        return converted[0]
    return [
        (rows, np.concatenate([array.reshape(len(rows), -1) for array in arrays], axis=1))
        for rows, arrays in _align(converted, len(batch), errors)
    ]


def _blanks(column: pa.Array, field: pa.Field, spec: TensorSpec, bad: Iterable[int]) -> set[int]:
    """Those of the bad rows that would be good with NaN for their missing values."""
    if (lenient := taking_nan(spec)) is spec:
        return set()
    return set(bad) - by_shape(fill_missing(column, field, lenient), spec.dtype, mark_of(field))[1].keys()


def _bad_times(pieces: Pieces, spec: TensorSpec) -> dict[int, InvalidInput]:
    """The rows whose text is not a date or a timestamp as the input takes it."""
    problems: dict[int, InvalidInput] = {}
    for rows, values in pieces if spec.column.time else ():
        try:
            spec._check_times(values)
        except InvalidInput as error:
            if len(rows) == 1:
                problems[int(rows[0])] = error
            else:
                half = len(rows) // 2
                problems |= _bad_times([(rows[:half], values[:half]), (rows[half:], values[half:])], spec)
    return problems


def _align(
    tensors: list[Pieces], count: int, errors: Mapping[int, BadData]
) -> list[tuple[Array, list[Array]]]:
    """The good rows in groups within which every tensor has one shape, with each tensor's values."""
    good = np.delete(positions(count), list(errors)) if errors else positions(count)
    groups = [(good, [0] * len(tensors))] if len(good) else []
    for index, pieces in enumerate(tensors):
        if len(pieces) > 1:
            which = np.zeros(count, int)
            for number, (rows, _) in enumerate(pieces):
                which[rows] = number
            groups = [
                (rows[which[rows] == number], [*chosen[:index], number, *chosen[index + 1 :]])
                for rows, chosen in groups
                for number in np.unique(which[rows])
            ]
    aligned = []
    for rows, chosen in groups:
        found = (pieces[number] for pieces, number in zip(tensors, chosen, strict=True))
        aligned.append(
            (rows, [v if len(own) == len(rows) else v[own.searchsorted(rows)] for own, v in found])
        )
    return aligned


def _label_type(fields: list[pa.Field]) -> DTypeLike:
    if not all(map(is_numeric, fields)):
        return str
    kinds = [element(field.type)[0] for field in fields]
    return np.result_type(*(float if is_text(kind) else natural_dtype(kind) for kind in kinds))


def _labels(batch: Batch, names: Columns, spec: TensorSpec, errors: dict[int, BadData]) -> Pieces:
    pieces = _category(batch, names, spec) or _tensor(batch, names, spec, errors)
    for rows, values in pieces:
        if spec.is_string:
            strings = values.dictionary if isinstance(values, Categorical) else values
            # A space after the delimiter must not make a class of its own.
            strings.flat[:] = [label.strip() for label in strings.flat]
            missing = ~strings.astype(bool)
            missing = missing[values.codes] if isinstance(values, Categorical) else missing
        elif spec.dtype.kind == "f":
            missing = np.isnan(values)
        else:
            continue
        for row in rows[missing.reshape(len(rows), -1).any(axis=1)].tolist() if missing.any() else ():
            errors.setdefault(
                row, BadData(f"{batch.where(row)}, column {name_list(names)}: expected a label, got none")
            )
    return pieces


def _groups(batch: Batch, names: Columns) -> Any:
    """A `Categorical` of each row's group."""
    columns = [group_names(batch, name) for name in names]
    columns = [Categorical(c.codes, object_array([name or None for name in c.dictionary])) for c in columns]
    if len(columns) == 1:
        return columns[0]
    first = codes = np.zeros(len(batch), np.int64)
    for column in columns:
        pairs = codes * len(column.dictionary) + column.codes
        _, first, codes = np.unique(pairs, return_index=True, return_inverse=True)
    return Categorical(codes, object_array(list(zip(*(column[first] for column in columns), strict=True))))


def group_names(batch: Batch, name: str) -> Categorical:
    """A column's values as text; "" where there is none."""
    column = batch.columns.column(name)
    if is_bytes(element(column.type)[0]) and not isinstance(column.type, pa.BaseExtensionType):
        column = pa.array([(v or b"").decode(errors="backslashreplace") for v in column.to_pylist()])
    try:
        codes, values = encoded(column if is_text(values_type(column.type)) else as_text(column))
    except pa.ArrowException as error:  # such as a time zone that does not exist
        raise BadData(f"{batch.source}, column {name!r}: {error}") from None
    return Categorical(codes, object_array([(text or "").strip() for text in values.to_pylist()]))

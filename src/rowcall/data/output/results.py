"""The table that `predict` makes: the columns that pass through, then the outputs, then the errors."""

import json
import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from rowcall.data.batch import Batch
from rowcall.data.columns.arrow_types import check_fits, decoded, from_numpy, is_text, values_type
from rowcall.data.columns.file_columns import without_bytes
from rowcall.data.columns.names import normalized
from rowcall.data.columns.stored_classes import with_classes
from rowcall.data.columns.to_numpy import positions
from rowcall.data.output.nested import as_declared, declared_type
from rowcall.data.output.to_text import JsonText, as_text
from rowcall.errors import BadData, ModelError, Option
from rowcall.tensors import Array, Tensors, TensorSpec, shape_text
from rowcall.tensors.json_values import json_texts

#: For each group of a batch: the positions of its rows, and their outputs.
OutputGroups = Sequence[tuple[Array, Tensors]]


class ArrowOutput:
    """Stands in for the array of an output that `is_arrow`."""

    dtype = np.dtype(object)

    def __init__(self, column: pa.Array) -> None:
        self.column, self.shape = column, (len(column),)


class ResultTable:
    """Joins outputs to their input rows. With `flat`, an output of fixed size gets a column for each value.

    In `schema`, an output of unknown rank has the null type: only a batch with answers can tell. One of the
    type `json` is `JsonText`, unless `nested` gives it the type that its spec declares.
    """

    def __init__(
        self,
        kept: pa.Schema,
        outputs: Sequence[TensorSpec],
        *,
        errors: bool = False,
        flat: bool = False,
        nested: bool = False,
    ) -> None:
        self._kept = kept
        self._outputs = [(spec, _size(spec) if flat else None) for spec in outputs]
        self._errors = errors
        # Spreadsheets and SQL engines do not tell names apart by letter case.
        taken = set(map(normalized, kept.names))
        # Each batch has its own dictionary, but a file may hold only one.
        fields = [pa.field(field.name, values_type(field.type)) for field in kept]
        for spec, size in self._outputs:
            name, suffixes = spec.name, [f"_{i}" for i in range(size)] if size and size > 1 else [""]
            while any(normalized(name + suffix) in taken for suffix in suffixes):
                name = f"predicted_{name}"
            taken.update(normalized(name + suffix) for suffix in suffixes)
            if spec.is_json:
                is_nested = nested or spec.column.is_arrow
                kind = (
                    (declared_type(spec) or pa.string()) if is_nested else JsonText(spec.column.json_sample)
                )
            else:
                kind = pa.null() if spec.shape is None else _type(spec, 0 if size else len(spec.shape) - 1)
            classes = json.dumps(spec.column.categories, default=str) if spec.column.categories else None
            fields += [with_classes(pa.field(name + suffix, kind), classes) for suffix in suffixes]
        if errors:
            name = "error"
            while name in taken:
                name = f"row_{name}"
            fields.append(pa.field(name, pa.string()))
        self.schema = pa.schema(fields)

    def rows(self, batch: Batch, answers: OutputGroups, errors: Mapping[int, str]) -> pa.RecordBatch:
        """The batch's rows in their order. The outputs of a row without an answer are null."""
        columns = [_kept_column(batch, self.schema.field(i)) for i in range(len(self._kept))]
        order = _order(len(batch), answers)
        for spec, size in self._outputs:
            arrays = [_checked(spec, outputs[spec.name], len(rows)) for rows, outputs in answers]
            kind = self.schema.field(len(columns)).type
            if not arrays:
                made = [pa.nulls(0, kind)] * (size or 1)
            elif spec.column.is_arrow:
                made = [pa.concat_arrays([each.column for each in arrays]).cast(kind)]  # type: ignore[attr-defined]
            elif spec.is_json:
                made = [_json_column(spec, kind, np.concatenate(arrays))]
            else:
                made = _output_columns(spec, size, arrays)
            columns += made if order is None else [column.take(order) for column in made]
        if self._errors:
            texts = pa.array(map(errors.get, range(len(batch))), pa.string()) if errors else None
            columns.append(pa.nulls(len(batch), pa.string()) if texts is None else texts)
        return pa.RecordBatch.from_arrays(columns, names=self.schema.names)


def _order(count: int, answers: OutputGroups) -> pa.Array | None:
    """Each row's place among the answers, or None if every row is in its own place."""
    if len(answers) == 1 and np.array_equal(answers[0][0], positions(count)):
        return None
    origin, answered = np.full(count, -1), 0
    for rows, _ in answers:
        origin[rows] = np.arange(answered, answered + len(rows))
        answered += len(rows)
    return pa.array(origin, mask=origin < 0)


def as_answered(spec: TensorSpec, answers: OutputGroups) -> TensorSpec:
    """The output with the shape that these answers have, if the declared one is not true of them."""
    arrays = [outputs[spec.name] for _, outputs in answers]
    if all(spec.fits(array.shape) for array in arrays):
        return spec
    shapes = {array.shape[1:] for array in arrays}
    shape = (None, *shapes.pop()) if len(shapes) == 1 else None
    return TensorSpec(spec.name, spec.dtype, shape).with_column(spec.column)


def column_of(spec: TensorSpec, array: Array) -> pa.Array:
    """A tensor's rows as one column. JSON values stay text, whose type is the same for any rows."""
    if spec.is_json:
        return pa.array(json_texts(array), pa.string())
    return _output_columns(spec, None, [array])[0]


def _output_columns(spec: TensorSpec, size: int | None, arrays: list[Array]) -> list[pa.Array]:
    """One column, or `size` of them."""
    if size and (odd := [array for array in arrays if array.size != len(array) * size]):
        raise ModelError(
            f"output {spec.name!r}: expected {size} values a row, one for each column, got shape "
            f"{shape_text(odd[0].shape[1:])}. A Parquet or JSON Lines file takes rows of any length"
        )
    try:
        if size and size > 1:
            values = np.concatenate([array.reshape(len(array), size) for array in arrays])
            return [from_numpy(strip).cast(_type(spec, 0)) for strip in values.T]
        arrays = [array.ravel() if size else array for array in arrays]
        columns = [from_numpy(array).cast(_type(spec, array.ndim - 1)) for array in arrays]
        return [columns[0] if len(columns) == 1 else pa.concat_arrays(columns)]
    except (pa.ArrowException, UnicodeError) as error:
        raise ModelError(f"output {spec}: expected that type and one rank in every row: {error}") from None


def _json_column(spec: TensorSpec, kind: pa.DataType, values: Array) -> pa.Array:
    if not isinstance(kind, JsonText) and declared_type(spec):
        return as_declared(spec, values.tolist())
    text = column_of(spec, values)
    return kind.wrap_array(text) if isinstance(kind, JsonText) else text


def _size(spec: TensorSpec) -> int | None:
    """The number of values in a row of the output, if that is fixed."""
    return None if spec.shape is None else math.prod(n or 0 for n in spec.shape[1:]) or None


def _type(spec: TensorSpec, depth: int) -> pa.DataType:
    """Lists are never of fixed size: many Parquet readers fail on a null among those."""
    if depth > 0:
        return pa.list_(_type(spec, depth - 1))
    return {"U": pa.string(), "S": pa.binary()}.get(spec.dtype.kind) or pa.from_numpy_dtype(spec.dtype)


def _checked(spec: TensorSpec, array: Array, rows: int) -> Array:
    if array.shape[:1] != (rows,):
        shape = shape_text(array.shape)
        raise ModelError(f"output {spec.name!r}: expected one row for each of {rows} rows, got shape {shape}")
    return array


def _kept_column(batch: Batch, field: pa.Field) -> pa.Array:
    column = decoded(batch.columns.column(field.name))
    if column.type == field.type:
        return column
    if field.type == without_bytes(column.type):
        return column.cast(field.type)
    try:
        check_fits(column.type, field.type)
        return (as_text(column) if is_text(field.type) else column).cast(field.type)
    except pa.ArrowException as error:
        raise BadData(
            f"{batch.source}, column {field.name!r}: the other rows need it to be {field.type}, and as "
            f"{column.type} it does not fit ({error}). Leave it out with ",
            Option("keep"),
        ) from None

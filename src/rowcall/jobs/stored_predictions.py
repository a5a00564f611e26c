"""`column://NAME[,NAME...]`: a model whose answers are columns of the data."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowcall.data.columns.arrow_types import decoded, element, is_list, is_text
from rowcall.data.columns.names import ColumnNames, Selector, name_list
from rowcall.data.columns.select_columns import Columns, cell_shape, check_order, is_numeric
from rowcall.data.dataset import DataSet
from rowcall.data.formats.pandas_frames import with_origin
from rowcall.data.formats.parse_numbers import Mark, is_missing, is_numeral, mark_of, parse_cell
from rowcall.errors import InvalidInput, Option
from rowcall.metrics import Options
from rowcall.metrics.task.labels import canonical
from rowcall.models.model import Model, fingerprint_of
from rowcall.models.names import COLUMN
from rowcall.models.traits import Traits
from rowcall.tensors import Signature, Tensors, TensorSpec
from rowcall.tensors.signature import ColumnHints

_FEW = 20  # different whole numbers, which are classes however few rows hold them


class StoredPredictions(Model):
    """Gives its inputs back. Their hints say which columns they are."""

    independence = "independent"
    thread_safe = True
    traits = Traits(predictable_time=True)

    def __init__(self, name: str, specs: Sequence[TensorSpec], classes: Sequence[object] | None) -> None:
        self._name, self.classes = name, classes
        self.signature = Signature(specs, [TensorSpec(s.name, s.dtype, s.shape) for s in specs])
        self.fingerprint = fingerprint_of(b"", COLUMN, list(map(str, specs)))

    def run(self, inputs: Tensors) -> Tensors:
        return inputs

    def __repr__(self) -> str:
        return f"<{self._name}>"


def with_data(model: object, data: DataSet | pa.Schema, label: Selector | None, options: Options) -> object:
    """The model that a `column://` name means in this data. Any other model as it is.

    The first rows of a data set tell whole numbers from fractions. With a schema alone, the types do.
    """
    if not isinstance(model, str) or not model.startswith(COLUMN):
        return model
    schema = data.schema if isinstance(data, DataSet) else data
    names, selector = ColumnNames(schema.names), model.removeprefix(COLUMN)
    columns = names.select(selector, model)
    labels = () if label is None else names.select(label, Option("label"))
    if len(set(columns)) < len(columns) or set(columns) & set(labels):
        raise InvalidInput(f"{model}: expected each column once, and not the label, got {name_list(columns)}")
    sample = {name: list[object]() for name in columns}
    if isinstance(data, DataSet):
        for batch in data.head(columns):
            for name in columns[:2]:
                sample[name] += _values(batch.columns[name], mark_of(schema.field(name)))
        # They are no features of the model with which they are compared.
        data.schema = pa.schema(with_origin(f, "prediction") if f.name in columns else f for f in schema)
    first, *others = (_label_type(schema.field(name), sample[name], options) for name in columns[:2])
    if (
        len(labels) > 1 and len(columns) > 1
    ):  # a value for each target, or a score for each class of a one-hot label
        whole = all(pa.types.is_integer(schema.field(name).type) for name in columns)
        return StoredPredictions(model, [_numbers(schema, columns, np.int64 if whole else np.float64)], None)
    is_first_label = first is not None and (first is str or not any(others))
    scores = columns[is_first_label:]
    specs = [_spec("label", first, (None,), columns[:1])] if first and is_first_label else []
    specs += [_numbers(schema, scores, np.float64)] if scores else []
    classes = _classes(scores) if len(scores) > 1 and options.task != "regression" else None
    if classes is None:
        check_order(scores, selector, model)
    return StoredPredictions(model, specs, classes)


def _values(column: pa.Array, mark: Mark) -> list[object]:
    """Those that are not missing. Numerals become an int if they are written as one, and else a float."""
    if is_list(column.type) and pc.max(pc.list_value_length(column)).as_py() == 1:  # as `top_k=1` writes
        column = column.flatten()
    if element(column.type)[1]:
        return []
    values = decoded(column).drop_null().to_pylist()
    if is_text(element(column.type)[0]):
        values = [_parsed(text, mark) for text in values if not is_missing(text)]
    return [value for value in values if value == value]


def _parsed(text: str, mark: Mark) -> object:
    with suppress(InvalidInput):
        return parse_cell(text, mark)
    return 0.5 if is_numeral(text.strip()) else text  # one that is in doubt is no class


def _label_type(field: pa.Field, values: list[object], options: Options) -> type | None:
    """The type of the classes that the column holds, or None if it holds scores or amounts."""
    if options.task == "regression" or options.query is not None:
        return None
    if cell_shape(field) and (not values or is_text(field.type)):
        return None
    if not is_numeric(field) and 2 * sum(isinstance(value, str) for value in values) >= len(values):
        return str
    numbers = {value for value in values if not isinstance(value, str)}
    if not values:
        return None if is_text(field.type) or not _is_whole(element(field.type)[0]) else np.int64
    if not all(isinstance(canonical(number), int) for number in numbers):
        return None
    # pandas makes floats of classes when one is missing. But 0.0 and 1.0 may be probabilities.
    if numbers <= {0, 1} and not all(isinstance(number, int) for number in numbers):
        return None
    if len(numbers) > max(_FEW, len(values) / 2) and not options.imply_classes:
        return None
    return str if any(isinstance(value, str) for value in values) else np.int64


def _is_whole(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or kind == pa.bool_())


def _numbers(schema: pa.Schema, columns: Columns, dtype: type) -> TensorSpec:
    fields = [schema.field(name) for name in columns]
    if len(fields) > 1 and any(map(cell_shape, fields)):
        raise InvalidInput(
            f"{COLUMN}: expected one list of scores, or a column for each, got {name_list(columns)}"
        )
    row = (len(fields),) if len(fields) > 1 else cell_shape(fields[0])
    # A float32 0.7 lies below the double 0.7, and would miss that threshold.
    narrow = all(element(field.type)[0] == pa.float32() for field in fields)
    return _spec("scores", np.float32 if narrow else dtype, (None, *row), columns)


def _spec(name: str, dtype: type, shape: tuple[int | None, ...], columns: Columns) -> TensorSpec:
    return TensorSpec(name, dtype, shape)._with_hints(ColumnHints(columns=columns))


def _classes(columns: Columns) -> list[object] | None:
    """What is left of names such as p_cat and p_dog. Columns that count from 0 name no classes."""
    shared = os.path.commonprefix(columns)  # noqa: RUF071
    if not all(name[len(shared) :].isdigit() for name in columns):
        shared = re.sub(r"[^\W_]+$", "", shared)  # only whole words: cat and cow share none
    names = [canonical(name.removeprefix(shared.rstrip("0123456789"))) for name in columns]
    return None if names == list(range(len(names))) else list(names)

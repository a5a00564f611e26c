"""`column://NAME[,NAME...]`: a model whose answers are columns of the data."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowcall.data.columns.arrow_types import decoded, element, is_list, is_text
from rowcall.data.columns.names import ColumnNames, Selector, name_list, normalized
from rowcall.data.columns.select_columns import Columns, cell_shape, check_order, is_numeric
from rowcall.data.columns.stored_classes import shared_classes
from rowcall.data.columns.to_numpy import natural_dtype
from rowcall.data.dataset import DataSet
from rowcall.data.formats.pandas_frames import with_origin
from rowcall.data.formats.parse_numbers import Mark, is_missing, is_numeral, mark_of, parse_cell
from rowcall.errors import InvalidInput, Option
from rowcall.metrics import Options
from rowcall.metrics.task.labels import canonical, sort_labels, to_python
from rowcall.metrics.task.task import width_of
from rowcall.models.model import Model, fingerprint_of
from rowcall.models.names import COLUMN
from rowcall.models.traits import Traits
from rowcall.tensors import Signature, Tensors, TensorSpec
from rowcall.tensors.column import Column
from rowcall.tensors.top_k import label_output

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


def naming_classes(
    written: Sequence[TensorSpec], own: Sequence[TensorSpec], classes: Sequence[object] | None
) -> Sequence[TensorSpec]:
    """What `predict` writes, with the classes as the categories of the model's `own` label and scores."""
    if classes is None:
        return written
    scores = [s for s in own if width_of(s) == len(classes)] or [s for s in own if width_of(s) < 2]
    names = {"label", *(spec.name for spec in (*scores, label_output(own)) if spec and not spec.is_json)}
    categories = tuple(map(to_python, classes))
    return [
        s.with_column(replace(s.column, categories=categories)) if s.name in names else s for s in written
    ]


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
    sample = {name: list[object]() for name in (*columns[:2], *labels[:1])}
    if isinstance(data, DataSet):
        for batch in data.head(list(sample)):
            for name, values in sample.items():
                values += _values(batch.columns[name], mark_of(schema.field(name)))
        # They are no features of the model with which they are compared.
        data.schema = pa.schema(with_origin(f, "prediction") if f.name in columns else f for f in schema)
    if options.task != "regression" and (stored := shared_classes(schema, columns)):
        fields = map(schema.field, columns)
        specs = [_spec(f.name, natural_dtype(f.type).type, (None, *cell_shape(f)), (f.name,)) for f in fields]
        return StoredPredictions(model, specs, stored)
    if len(labels) > 1 and len(columns) > 1:  # a value for each column of the label
        columns = columns if options.classes is not None else _in_order_of(labels, columns)
        whole = all(pa.types.is_integer(schema.field(name).type) for name in columns)
        return StoredPredictions(model, [_numbers(schema, columns, np.int64 if whole else np.float64)], None)
    first, *others = (_label_type(schema.field(name), sample[name], options) for name in columns[:2])
    truth = sample[labels[0]] if len(labels) == 1 else []
    if first is np.int64 and not others and _are_points(sample[columns[0]], truth, options):
        first = None
    is_first_label = first is not None and (first is str or not any(others))
    scores = columns[is_first_label:]
    if is_first_label and len(scores) == 1 and _is_confidence(sample[scores[0]], sample[columns[0]]):
        raise InvalidInput(
            f"{model}: expected the score of the second class, but {scores[0]!r} is never below 0.5, like "
            f"that of the predicted class. Leave it out: {COLUMN}{columns[0]}"
        )
    classes: list[Any] | None = None
    if len(scores) > 1 and options.task != "regression":
        classes = _classes(scores, truth)
        # Of two classes the second is the positive one, so p1,p0 must mean the same as p0,p1.
        if options.classes is None and all(isinstance(name, int) for name in classes):
            scores, classes = tuple(scores[place] for place in np.argsort(classes)), sorted(classes)
    if classes is None or classes == list(range(len(scores))):  # columns that count from 0 name no classes
        classes = None
        check_order(scores, selector, model)
        # A text file stores no class names, but `predict` wrote the model's label before its scores.
        answer = columns[0] if is_first_label else ["", *schema.names][schema.names.index(scores[0])]
        has_answer = is_first_label or (answer.endswith("label") and answer not in labels)
        if has_answer and scores and options.class_names is None and isinstance(data, DataSet):
            classes = _classes_of_top_scores(data, answer, scores, truth)
    specs = [_spec("label", first, (None,), columns[:1])] if first and is_first_label else []
    specs += [_numbers(schema, scores, np.float64)] if scores else []
    return StoredPredictions(model, specs, classes)


def _classes_of_top_scores(
    data: DataSet, label: str, scores: Columns, truth: list[object]
) -> list[Any] | None:
    """The class of each score, where the first rows show it: a row's label is the class of its top score.

    A class that none of them was given needs the others to stand in sorted order, as libraries put them.
    """
    seen, width = set[tuple[int, Any]](), 0
    for batch in data.head([label, *scores]):
        answers, *cells = (_cells(batch.columns[n], mark_of(data.schema.field(n))) for n in (label, *scores))
        for answer, *row in zip(answers, *cells, strict=True):
            row = row[0] if isinstance(row[0], list) else row
            is_whole = len(row) > 1 and all(isinstance(score, int | float) for score in row)
            if is_whole and row.count(top := max(row)) == 1 and canonical(answer) is not None:
                seen.add((row.index(top), canonical(answer)))
                width = len(row)
    classes = [name for _, name in sorted(seen, key=lambda pair: pair[0])]
    if len(classes) < width:
        classes = sort_labels({*classes, *map(canonical, truth)} - {None})
    fits = width and len(set(classes)) == len(classes) == width and all(classes[n] == c for n, c in seen)
    return classes if fits and classes != list(range(width)) else None


def _cells(column: pa.Array, mark: Mark) -> list[Any]:
    return [_parsed(v, mark) if isinstance(v, str) else v for v in decoded(column).to_pylist()]


def _in_order_of(labels: Columns, columns: Columns) -> Columns:
    """p_dog,p_cat go with the label cat,dog by name. Names that do not all match leave the order as it is."""
    wanted, own = (_without_end(_without_start(list(map(normalized, names)))) for names in (labels, columns))
    if sorted(set(wanted)) != sorted(own):
        return columns
    return tuple(columns[own.index(stem)] for stem in wanted)


def _are_points(values: list[object], truth: list[object], options: Options) -> bool:
    """Whether whole numbers are scores, such as a credit score, rather than classes."""
    if options.scores != "auto":
        return True
    return bool(truth) and set(truth) <= {0, 1} and 2 * sum(v not in (0, 1) for v in values) > len(values)


def _is_confidence(scores: list[Any], answers: list[object]) -> bool:
    high = all(isinstance(score, int | float) and 0.5 <= score <= 1 for score in scores)
    return bool(scores) and high and len(set(answers)) > 1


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
    return TensorSpec(name, dtype, shape).with_column(Column(columns=columns))


def _classes(columns: Columns, truth: list[object]) -> list[Any]:
    """What is left of names such as p_cat and p_dog, cat_score and dog_score, or p1 and p2."""
    if truth and set(truth) <= set(columns):
        return list(columns)
    names = _without_start(columns)
    return list(map(canonical, _without_end(columns) if names == list(columns) else names))


def _without_start(names: Sequence[str]) -> list[str]:
    shared = os.path.commonprefix(names)  # noqa: RUF071
    if not all(name[len(shared) :].isdigit() for name in names):
        shared = re.sub(r"[^\W_]+$", "", shared)  # only whole words: cat and cow share none
    return [name.removeprefix(shared.rstrip("0123456789")) for name in names]


def _without_end(names: Sequence[str]) -> list[str]:
    return [name[::-1] for name in _without_start([name[::-1] for name in names])]

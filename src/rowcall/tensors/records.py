"""Records, each a dict that holds one row, as tensors."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rowcall.errors import InvalidInput, WrongInputs
from rowcall.tensors.casting import are_plain_strings

if TYPE_CHECKING:
    from rowcall.tensors.signature import TensorSpec

_FLOAT64, _OBJECT, _NONE = np.dtype(float), np.dtype(object), type(None)
_NUMBERS, _EXACT = {float, int, bool, _NONE}, 2**53


def from_records(specs: Sequence["TensorSpec"], records: Sequence[Any]) -> dict[str, NDArray[Any]]:
    """The checked inputs. Each record has every input's name and no other, and None is a missing value.

    An error names the record, counted from 0, and the field.
    """
    if len(records) == 1 and type(record := records[0]) is dict and len(record) == len(specs):
        try:
            return _from_one(specs, record)
        except (KeyError, InvalidInput):  # what follows knows other names, and says what is wrong
            pass
    try:
        plain = set(map(type, records)) == {dict} and set(map(len, records)) == {len(specs)}
        columns = [[record[spec.name] for record in records] for spec in specs] if plain else None
    except KeyError:
        columns = None
    if columns is None:
        rows = [_values(specs, record, number) for number, record in enumerate(records)]
        columns = [[row[place] for row in rows] for place in range(len(specs))]
    return {spec.name: _tensor(spec, values) for spec, values in zip(specs, columns, strict=True)}


def _from_one(specs: Sequence["TensorSpec"], record: dict[str, Any]) -> dict[str, NDArray[Any]]:
    """Most requests are one record, so its usual values are checked with no call at all."""
    tensors: dict[str, Any] = {}
    names, numbers = [], []
    for spec in specs:
        value, cell = record[name := spec.name], spec._cell_type
        kind = type(value)
        if cell is float and (kind is float or (kind is int and -_EXACT < value < _EXACT)):
            tensors[name] = None  # it keeps its place among the inputs
            names.append(name)
            numbers.append(value)
        elif cell is str is kind and value and value.isascii() and not spec.column.time:
            tensors[name] = np.array((value,), _OBJECT)
        else:
            tensors[name] = _tensor(spec, [value])
    tensors.update(zip(names, np.array(numbers, _FLOAT64)[:, None], strict=True))
    return tensors


def _values(specs: Sequence["TensorSpec"], record: object, number: int) -> list[Any]:
    if not isinstance(record, Mapping):
        raise InvalidInput(f"record {number}: expected fields with names, got a {type(record).__name__}")
    fields = [spec._name_in(record) for spec in specs]
    for field in record:
        if field not in fields:
            known = ", ".join(repr(spec.name) for spec in specs[:20]) + ", ..." * (len(specs) > 20)
            raise WrongInputs(f"record {number}, field {field!r:.80}: unknown; the model takes {known}")
    for spec, field in zip(specs, fields, strict=True):
        if field is None:
            remedy = "; give null (None) if it is missing" * spec.column.takes_missing
            raise InvalidInput(f"record {number}, field {spec.name!r}: expected it in every record{remedy}")
    return [record[field] for field in fields]


def _tensor(spec: "TensorSpec", values: list[Any]) -> NDArray[Any]:
    if not values:
        return np.empty(
            (0, *(n or 0 for n in (spec.shape or ())[1:])), object if spec.is_string else spec.dtype
        )
    if spec._cell_type:  # a table's column, in the usual types, needs little of the general check
        column = spec.column
        if spec._cell_type is str:
            if not column.time and are_plain_strings(values):
                return np.array(values, _OBJECT)
        elif (
            (kinds := set(map(type, values))) <= _NUMBERS
            and (column.takes_missing or _NONE not in kinds)
            and (int not in kinds or all(map(float(_EXACT).__gt__, map(abs, filter(None, values)))))
        ):
            return np.array(values, _FLOAT64)
    try:
        return spec.check(values)
    except InvalidInput as error:
        return _row_by_row(spec, values, error)


def _row_by_row(spec: "TensorSpec", values: list[Any], error: InvalidInput) -> NDArray[Any]:
    """Finds the record at fault. There may be none: values that are good alone are good together."""
    rows: list[NDArray[Any]] = []
    for number, value in enumerate(values):
        where = f"record {number}, field {spec.name!r}"
        if value is None and not (spec.column.takes_missing or spec.is_json):
            raise InvalidInput(f"{where}: expected a value, since the model takes no missing one here")
        try:
            rows.append(spec.check([value]))
        except InvalidInput as own:
            raise InvalidInput(where, str(own).removeprefix(f"input {spec.name!r}")) from None
        if (shape := rows[-1].shape[1:]) != (first := rows[0].shape[1:]):
            raise InvalidInput(f"{where}: expected shape {list(first)}, as in record 0, got {list(shape)}")
    if not spec.has_rows:
        raise error
    return np.concatenate(rows)

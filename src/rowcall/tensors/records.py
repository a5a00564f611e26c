"""Records, each a dict that holds one row, as tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowcall.errors import InvalidInput, WrongInputs
from rowcall.tensors.casting import are_plain_strings
from rowcall.tensors.spec import TensorSpec, names_for

_FLOAT64, _OBJECT, _NONE = np.dtype(float), np.dtype(object), type(None)
_NUMBERS, _EXACT = {float, int, bool, _NONE}, 2**53


class RecordReader:
    """Turns records into the checked inputs of these specs."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs, self._blank = specs, dict.fromkeys(spec.name for spec in specs)
        numbers = [spec for spec in specs if spec._cell_type is float]
        self._numbers = [spec.name for spec in numbers]
        self._others = [spec for spec in specs if spec._cell_type is not float]
        self._takes_missing = all(spec.column.takes_missing for spec in numbers)
        self._quantities = [spec.name for spec in numbers if spec.column.is_quantity]

    def __call__(self, records: Sequence[Any]) -> dict[str, NDArray[Any]]:
        """Each record has every input's name and no other, and None is a missing value.

        An error names the record, counted from 0, and the field.
        """
        specs = self._specs
        if len(records) == 1 and (tensors := self._from_one(records[0])):
            return tensors
        try:
            plain = set(map(type, records)) == {dict} and set(map(len, records)) == {len(specs)}
            columns = [[record[spec.name] for record in records] for spec in specs] if plain else None
        except KeyError:
            columns = None
        if columns is None:
            rows = [_values(specs, record, number) for number, record in enumerate(records)]
            columns = [[row[place] for row in rows] for place in range(len(specs))]
        return {spec.name: _tensor(spec, values) for spec, values in zip(specs, columns, strict=True)}

    def _from_one(self, record: Any) -> dict[str, Any] | None:
        """Most requests are one record. If its numbers are the usual kind, they are checked together."""
        if type(record) is not dict or record.keys() != self._blank.keys():
            return None
        numbers = list(map(record.get, self._numbers))
        if not _are_plain_numbers(numbers, self._takes_missing, map(record.get, self._quantities)):
            return None
        tensors = self._blank.copy()
        tensors.update(zip(self._numbers, np.array(numbers, _FLOAT64)[:, None], strict=False))
        for spec in self._others:
            value = record[spec.name]
            is_plain = (
                spec._cell_type is str is type(value) and value and value.isascii() and not spec.column.time
            )
            tensors[spec.name] = np.array((value,), _OBJECT) if is_plain else _tensor(spec, [value])
        return tensors


def _are_plain_numbers(values: list[Any], takes_missing: bool, quantities: Iterable[Any]) -> bool:
    """`quantities` are those of the values that may not be booleans."""
    return (
        (kinds := set(map(type, values))) <= _NUMBERS
        and (takes_missing or _NONE not in kinds)
        and (bool not in kinds or bool not in map(type, quantities))
        and (int not in kinds or all(map(float(_EXACT).__gt__, map(abs, filter(None, values)))))
    )


def _values(specs: Sequence[TensorSpec], record: object, number: int) -> list[Any]:
    if not isinstance(record, Mapping):
        kind = type(record).__name__
        raise InvalidInput(f"record {number}: expected fields with names, got a {kind}; {_takes(specs)}")
    taken = set(fields := names_for(specs, record))
    for field in record:
        if field not in taken:
            raise WrongInputs(f"record {number}, field {field!r:.80}: unknown; {_takes(specs)}")
    for spec, field in zip(specs, fields, strict=True):
        if field is None:
            remedy = "; give null (None) if it is missing" * spec.column.takes_missing
            raise InvalidInput(f"record {number}, field {spec.name!r}: expected it in every record{remedy}")
    return [record[field] for field in fields]


def _takes(specs: Sequence[TensorSpec]) -> str:
    return (
        "the model takes " + ", ".join(repr(spec.name) for spec in specs[:20]) + ", ..." * (len(specs) > 20)
    )


def _tensor(spec: TensorSpec, values: list[Any]) -> NDArray[Any]:
    if not values:
        return np.empty(
            (0, *(n or 0 for n in (spec.shape or ())[1:])), object if spec.is_string else spec.dtype
        )
    # A table's column, in the usual types, needs little of the general check.
    if spec._cell_type is str and not spec.column.time and are_plain_strings(values):
        return np.array(values, _OBJECT)
    quantities = values if spec.column.is_quantity else ()
    if spec._cell_type is float and _are_plain_numbers(values, spec.column.takes_missing, quantities):
        return np.array(values, _FLOAT64)
    try:
        return spec.check(values)
    except InvalidInput as error:
        return _row_by_row(spec, values, error)


def _row_by_row(spec: TensorSpec, values: list[Any], error: InvalidInput) -> NDArray[Any]:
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

"""A plan's features, made from a batch of inputs by the kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
from scipy import sparse

from rowcall.kernels import columns as kernel
from rowcall.optimizers.tabular.plan import (
    MAX_FLOAT,
    MAX_INTEGER,
    Features,
    Lookup,
    Number,
    OneHot,
    Operation,
    Predictor,
    columns_in,
    dtypes_of,
)
from rowcall.tensors import Array, Tensors, take_rows
from rowcall.tensors.categorical import Categorical

_REFUSED = -1  # the key of a value that is left to the library


class Columns:
    """Gives a matrix with a row, or slot, for each feature that is wanted.

    One-hot features get no slot of their own. They share one that holds the number of their lookup's key.
    """

    def __init__(self, features: Features, predictor: Predictor, wanted: Sequence[int]) -> None:
        specs, gaps = columns_in(features.inputs), predictor.zero_gaps
        numeric = {source: n for n, source in enumerate(n for n, s in enumerate(specs) if not s.is_string)}
        self._names = [spec.name for spec in features.inputs if not spec.is_string]
        self._has_matrix = any(len(spec.shape or ()) == 2 for spec in features.inputs)
        own = {*features.numbers}.union(*(lookup.tables for lookup in features.lookups))
        called = [f for f, number in features.numbers.items() if has_calls(number)]
        #: By feature.
        self.slots = {
            f: slot for slot, f in enumerate(dict.fromkeys([f for f in wanted if f in own] + called))
        }
        #: For each lookup: the slot of its key, how many keys it has, and its one-hot features.
        self.one_hots: list[tuple[int, int, OneHot]] = []
        self.width = len(self.slots) + len(features.lookups) + 1
        spare = self.width - 1  # a value that nothing reads is still checked, since the library may refuse it

        def load(source: int, slot: int) -> kernel.Instruction:
            return (
                kernel.LOAD,
                slot,
                MAX_INTEGER if specs[source].dtype.kind in "iu" else MAX_FLOAT,
                numeric[source],
            )

        program = [
            load(source, spare) for source in numeric.keys() - {n.source for n in features.numbers.values()}
        ]
        for feature, number in features.numbers.items():
            steps: list[Operation] = [
                *number.operations,
                *[(kernel.BOUND, MAX_FLOAT)] * bool(number.operations),
            ]
            steps += [(kernel.ZERO_IS_GAP, gaps[feature])] if feature in gaps else []
            steps += [] if predictor.takes_missing or feature < 0 else [(kernel.REFUSE_GAP, 0)]
            slot = self.slots.get(feature, spare)
            program += [load(number.source, slot), *((code, slot, operand, 0) for code, operand in steps)]

        tables, size, self._finders = [np.empty(0)], 0, []
        for place, lookup in enumerate(features.lookups):
            count, key_slot, one_hot = len(lookup.keys), len(self.slots) + place, lookup.one_hot
            zero = np.array([gaps.get(feature, -1) for feature in one_hot.features.tolist()])
            one_hot = replace(
                one_hot, on=_zeros_as_gaps(one_hot.on, zero), off=_zeros_as_gaps(one_hot.off, zero)
            )
            self.one_hots.append((key_slot, count, one_hot))
            by_slot, refused = {key_slot: np.arange(float(count))}, np.zeros(count, bool)
            for feature, table in lookup.tables.items():
                refused |= (np.abs(table) > MAX_FLOAT) | (np.isnan(table) & (not predictor.takes_missing))
                if feature in self.slots:
                    by_slot[self.slots[feature]] = _zeros_as_gaps(table, gaps.get(feature, -1))
            for slot, table in by_slot.items():
                program.append((kernel.LOOK_UP, slot, size, place))
                tables.append(table)
                size += count
            spec = specs[lookup.source]
            finder = (
                _StringKeys(lookup, refused) if spec.is_string else _NumberKeys(lookup, refused, spec.dtype)
            )
            column = lookup.source - specs.index(spec) if len(spec.shape or ()) == 2 else None
            self._finders.append((spec.name, column, finder))
        program.append((kernel.FILL, spare, 0, 0))
        self._program = kernel.Program(
            program, np.concatenate(tables), [count for _, count, _ in self.one_hots]
        )

    def blocks(self, inputs: Tensors, most_rows: int) -> Iterator[tuple[Array, Array]]:
        """The slots, of shape [slots, rows], and which rows are doubtful, for up to `most_rows` at a time."""
        if (rows := len(next(iter(inputs.values())))) > most_rows:
            for start in range(0, rows, most_rows):
                yield from self.blocks(take_rows(inputs, slice(start, start + most_rows)), most_rows)
            return
        if self._finders:
            found = [
                find(inputs[name] if n is None else inputs[name][:, n]) for name, n, find in self._finders
            ]
            keys = np.array(found, np.int32)
        else:
            keys = np.empty((0, rows), np.int32)
        yield self._program(self._numbers_of(inputs, rows), keys)

    def _numbers_of(self, inputs: Tensors, rows: int) -> Array:
        """The columns that are not strings, as float64 of shape [columns, rows]."""
        names = self._names
        if len(names) == 1:
            return inputs[names[0]].reshape(rows, -1).T.astype(float, copy=False)
        if not names:
            return np.empty((0, rows))
        arrays = map(inputs.__getitem__, names)
        if self._has_matrix:
            return np.concatenate([array.reshape(rows, -1).T for array in arrays], dtype=float)
        if rows == 1:  # joining takes twice as long for each array
            return np.fromiter(map(np.ndarray.item, arrays), float, len(names))[:, None]
        return np.concatenate([*arrays], dtype=float).reshape(-1, rows)


class MatrixColumns:
    """Stands in for `Columns` where the library makes all the features, as a sparse matrix too."""

    one_hots = ()

    def __init__(self, predictor: Predictor, wanted: Sequence[int]) -> None:
        self._wanted, self._takes_missing = np.array(wanted, int), predictor.takes_missing
        # Here a sparse matrix shows which cells it leaves out, and a zero that it stores is no gap.
        self._absent, gaps = (np.nan, {}) if predictor.sparse_gaps else (0.0, predictor.zero_gaps)
        self._zeros = np.array([gaps.get(feature, -1) for feature in wanted])[:, None] if gaps else None
        self.slots, self.width = {feature: slot for slot, feature in enumerate(wanted)}, len(wanted)

    def blocks(self, table: Any, most_rows: int) -> Iterator[tuple[Array, Array]]:
        limit = MAX_FLOAT if all(dtype.kind in "fb" for dtype in dtypes_of(table)) else MAX_INTEGER
        table = table.tocsr() if sparse.issparse(table) else np.asarray(table, float)
        for start in range(0, table.shape[0], most_rows):
            yield self._slots_of(table[start : start + most_rows], limit)

    def _slots_of(self, matrix: Any, limit: float) -> tuple[Array, Array]:
        values = matrix.data if sparse.issparse(matrix) else matrix
        refused = np.abs(values) > limit if self._takes_missing else ~(np.abs(values) <= limit)
        if sparse.issparse(matrix):
            doubtful = np.zeros(matrix.shape[0], bool)
            doubtful[matrix.tocoo().row[refused]] = True
            slots, cells = np.full((self.width, len(doubtful)), self._absent), matrix[:, self._wanted].tocoo()
            cells.sum_duplicates()
            slots[cells.col, cells.row] = cells.data
        else:
            doubtful, slots = np.asarray(refused.any(axis=1)), np.ascontiguousarray(matrix.T[self._wanted])
        return slots if self._zeros is None else _zeros_as_gaps(slots, self._zeros), doubtful


def has_calls(number: Number) -> bool:
    return any(isinstance(code, kernel.Call) for code, _ in number.operations)


def _zeros_as_gaps(values: Array, largest: Any) -> Array:
    return np.where(np.abs(values) <= largest, np.nan, values)


class _StringKeys:
    def __init__(self, lookup: Lookup, refused: Array) -> None:
        numbers = np.where(refused, _REFUSED, np.arange(len(refused))).tolist()
        self._other = numbers[-1] if lookup.takes_unseen else _REFUSED
        self._numbers = {None: _REFUSED, "": _REFUSED} | dict(zip(lookup.keys, numbers, strict=True))

    def __call__(self, column: Any) -> Any:
        if type(column) is Categorical and len(column) > len(column.dictionary):
            return np.array(self(column.dictionary), np.int32).take(column.codes)
        if len(values := column.tolist()) == 1:
            return (self._numbers.get(values[0], self._other),)
        return list(map(self._numbers.get, values, repeat(self._other)))


class _NumberKeys:
    def __init__(self, lookup: Lookup, refused: Array, dtype: Any) -> None:
        keys, numbers = np.array(lookup.keys, dtype), np.where(refused, _REFUSED, np.arange(len(refused)))
        self._other = numbers[-1] if lookup.takes_unseen else _REFUSED
        self._gap = numbers[keys != keys].max(initial=_REFUSED)
        order = keys.argsort()
        self._keys, self._numbers = keys[order], numbers[order]

    def __call__(self, column: Array) -> Array:
        places = self._keys[:-1].searchsorted(column)
        absent = np.where(column == column, self._other, self._gap)
        return np.where(self._keys.take(places) == column, self._numbers.take(places), absent)

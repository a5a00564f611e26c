"""From a model's inputs to the matrix that its last step takes, with the library's exact bits.

Numbers go through the same operations in the same order. Categories are looked up in what the library
itself made of them at load.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rowcall.optimizers.tabular.signals import Deferred, Unsupported, require
from rowcall.optimizers.tabular.trees import MAX_CELLS
from rowcall.tensors import Array, Tensors, TensorSpec, row_count

MAX_FLOAT = 3e38  # the libraries refuse what float32 cannot hold
MAX_INTEGER = 2**24  # some turn integers into float32, and some into float64
_UNSEEN = "\N{REPLACEMENT CHARACTER}unseen"


@dataclass(frozen=True)
class Trace:
    """How one feature is made from the model's input column `source`."""

    source: int
    text: bool
    operations: tuple[tuple[Any, Any], ...] = ()  # functions of the values and an operand
    encoded: bool = False  # it depends only on which of `keys` the value is, if any
    keys: tuple[Any, ...] = ()
    takes_gaps: bool = True
    takes_unseen: bool = True
    sparse: bool = False


def fill(values: Array, fills: Array) -> Array:
    return np.where(values != values, fills, values)


def is_gap(values: Array, _: Array) -> Array:
    return np.isnan(values).astype(float)


_INVERSES: dict[Any, Any] = {
    np.add: np.subtract,
    np.subtract: np.add,
    np.multiply: np.divide,
    np.divide: np.multiply,
}


def columns_in(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The input that holds each column: there is one for each, or one matrix for all."""
    shape = specs[0].shape or ()
    return list(specs) * (shape[1] or 1) if len(shape) == 2 else list(specs)


class _Lookup:
    """The features of one column of categories: a row of `table` for each of `keys`."""

    table: Array

    def __init__(self, spec: TensorSpec, traces: dict[int, Trace], only_known: bool) -> None:
        self.places = _index(list(traces))
        distinct = {id(trace.keys): trace for trace in traces.values()}.values()
        kinds = str if spec.is_string else int | float | np.number | np.bool_
        keys = [key for trace in distinct for key in trace.keys if isinstance(key, kinds) and key == key]
        keys = keys if spec.is_string else np.array(keys).astype(spec.dtype).tolist()
        if not only_known and all(trace.takes_gaps for trace in traces.values()):
            keys += [""] if spec.is_string else [np.nan] * (spec.dtype.kind == "f")
        self.keys, self._other = list(dict.fromkeys(keys)), None
        self._rows = {key if key == key else None: row for row, key in enumerate(self.keys)}
        if spec.is_string:
            self._rows.setdefault("", None)  # type: ignore[arg-type]
        else:
            self._rows.setdefault(None, None)  # type: ignore[arg-type]
        if not only_known and all(trace.takes_unseen for trace in traces.values()) and spec.dtype != bool:
            others = (f"{_UNSEEN}{n}" if spec.is_string else n for n in range(len(self.keys) + 1))
            self._other = len(self.keys)
            self.keys.append(next(other for other in others if other not in self._rows))

    def __call__(self, column: Array) -> Array:
        find, other = self._rows.get, self._other
        rows = [find(value if value == value else None, other) for value in column.tolist()]
        if None in rows:
            raise Deferred
        return self.table.take(rows, 0)  # type: ignore[arg-type]


class Features:
    """`library` makes the same matrix as this does, and `example` is a row that it takes."""

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        traces: Sequence[Trace],
        library: Callable[[Tensors], Array],
        example: Tensors,
        zero_is_gap: bool = False,
    ) -> None:
        """With `zero_is_gap` the library's matrix is sparse, and what it leaves out counts as missing."""
        require(all(trace.source >= 0 for trace in traces), "it takes a column that is not an input")
        self._zero_is_gap = zero_is_gap
        self._columns, self._width = columns_in(specs), len(traces)
        self._packed = specs[0].name if len(specs[0].shape or ()) == 2 else None
        numeric = [n for n, spec in enumerate(self._columns) if not spec.is_string]
        self._names = [self._columns[n].name for n in numeric]
        whole = [self._columns[n].dtype.kind in "iu" for n in numeric]
        self._limits = np.where(whole, MAX_INTEGER, MAX_FLOAT)
        self._numeric, self._example = {source: n for n, source in enumerate(numeric)}, example

        encoded: dict[int, dict[int, Trace]] = defaultdict(dict)
        alike: dict[tuple[Any, ...], dict[int, Trace]] = defaultdict(dict)
        for place, trace in enumerate(traces):
            if trace.encoded:
                encoded[trace.source][place] = trace
                continue
            spec = self._columns[trace.source]
            require(not trace.text, f"{spec.name!r} is text that no encoder takes")
            # A small integer becomes float32 too, once it shares a matrix with an encoder's float32.
            narrow = trace.operations and np.can_cast(spec.dtype, np.float32)
            require(not narrow, f"its steps may compute {spec.name!r} in float32")
            alike[tuple(operation for operation, _ in trace.operations)][place] = trace
        self._blocks = [
            (
                _index([self._numeric[trace.source] for trace in block.values()]),
                _index(list(block)),
                [
                    (f, np.array([t.operations[n][1] for t in block.values()], float))
                    for n, f in enumerate(kind)
                ],
            )
            for kind, block in alike.items()
        ]
        self._unchanged = list(traces) == [Trace(n, False) for n in range(len(self._columns))]
        self._lookups = self._tabulate(encoded, library) if encoded else {}

    def __call__(self, inputs: Tensors) -> Array:
        if self._names:
            if self._packed:
                numbers = inputs[self._packed].astype(float, copy=False)
            else:
                numbers = np.array([inputs[name] for name in self._names], float).T
            if np.count_nonzero(np.abs(numbers) > self._limits):
                raise Deferred
            if self._unchanged:
                return numbers
        matrix = np.empty((row_count(inputs), self._width))
        for sources, places, operations in self._blocks:
            values = numbers[:, sources]
            for operation, operands in operations:
                values = operation(values, operands)
            if operations and np.count_nonzero(np.abs(values) > MAX_FLOAT):
                raise Deferred
            matrix[:, places] = values
        for source, lookup in self._lookups.items():
            column = inputs[self._packed][:, source] if self._packed else inputs[self._columns[source].name]
            matrix[:, lookup.places] = lookup(column)
        if self._zero_is_gap:
            matrix[matrix == 0] = np.nan
        return matrix

    def inputs_near(self, matrix: Array, random: np.random.Generator) -> Tensors:
        """Inputs that give about these numeric features, with categories of every kind."""
        numbers = np.zeros((len(matrix), len(self._names)))
        for sources, places, operations in self._blocks:
            if all(operation is not is_gap for operation, _ in operations):
                values = matrix[:, places]
                for operation, operands in reversed(operations):
                    values = _INVERSES[operation](values, operands) if operation in _INVERSES else values
                numbers[:, sources] = values
        columns: dict[int, Any] = {
            source: numbers[:, n] if self._columns[source].dtype.kind == "f" else np.nan_to_num(numbers[:, n])
            for source, n in self._numeric.items()
        }
        for source, lookup in self._lookups.items():
            columns[source] = [lookup.keys[n] for n in random.integers(len(lookup.keys), size=len(matrix))]
        return self._inputs(columns, len(matrix))

    def _inputs(self, columns: dict[int, Any], rows: int) -> Tensors:
        """The example, with these columns in the place of its own."""
        inputs = {name: array[:1].repeat(rows, axis=0) for name, array in self._example.items()}
        for source, values in columns.items():
            array = inputs[self._columns[source].name]
            (array[:, source] if self._packed else array)[:] = values
        return inputs

    def _tabulate(
        self, encoded: dict[int, dict[int, Trace]], library: Callable[[Tensors], Array]
    ) -> dict[int, _Lookup]:
        for only_known in (False, True):
            lookups = {n: _Lookup(self._columns[n], traces, only_known) for n, traces in encoded.items()}
            rows = max(len(lookup.keys) for lookup in lookups.values())
            require(rows * self._width <= MAX_CELLS, "it has too many categories")
            columns = {
                n: [each.keys[row % len(each.keys)] for row in range(rows)] for n, each in lookups.items()
            }
            with suppress(Exception):  # then gaps and unseen categories are left to the library
                matrix = library(self._inputs(columns, rows))
                for lookup in lookups.values():
                    lookup.table = matrix[: len(lookup.keys), lookup.places].astype(float)
                return lookups
        raise Unsupported("its steps refuse some of their own categories")


def _index(places: list[int]) -> Any:
    """A slice where possible, which is several times as fast as a list."""
    start = places[0]
    return (
        slice(start, start + len(places))
        if places == [*range(start, start + len(places))]
        else np.array(places)
    )

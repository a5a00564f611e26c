"""From what each step does to a column, to the plan of a model's features.

Numbers go through the library's operations in its order. Categories are looked up in what the library itself
made of them at load.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rowcall.optimizers.tabular.plan import (
    MAX_CELLS,
    Features,
    Lookup,
    Number,
    OneHot,
    Operation,
    Steps,
    columns_in,
)
from rowcall.optimizers.tabular.signals import Unsupported, require
from rowcall.tensors import Array, Tensors, TensorSpec

_UNSEEN = "\N{REPLACEMENT CHARACTER}unseen"


@dataclass(frozen=True)
class Trace:
    """How one feature is made from the model's input column `source`."""

    source: int
    text: bool
    operations: tuple[Operation, ...] = ()
    encoded: bool = False  # it depends only on which of `keys` the value is, if any
    one_hot: bool = False
    keys: tuple[Any, ...] = ()
    takes_gaps: bool = True
    takes_unseen: bool = True
    is_float32: bool = False  # in the step that is being traced
    is_sparse: bool = False  # as that step gets it
    is_dropped: bool = False
    from_library: bool = False  # `source` is an output of a branch that is not converted
    mean: float = 0.0


def with_categories(traces: list[Trace], features: Sequence[Any], takes_unseen: bool = True) -> list[Trace]:
    """A booster encodes the categories of a data frame itself."""
    return [
        replace(trace, encoded=True, keys=feature.categories, takes_unseen=takes_unseen)
        if feature.kind == "category"
        else trace
        for trace, feature in zip(traces, features, strict=True)
    ]


def features_of(specs: Sequence[TensorSpec], traces: Sequence[Trace], library: Steps) -> Features:
    """`library` makes the same features. The traces that are dropped come last."""
    require(all(trace.source >= 0 for trace in traces), "it takes a column that is not an input")
    columns, numbers = columns_in(specs), {}
    encoded: dict[int, dict[int, Trace]] = defaultdict(dict)
    means = np.array([trace.mean for trace in traces if not trace.is_dropped])
    for place, trace in enumerate(traces):
        spec, feature = columns[trace.source], -place - 1 if trace.is_dropped else place
        if trace.encoded:
            encoded[trace.source][feature] = trace
            continue
        require(not trace.text, f"{spec.name!r} is text that no encoder takes")
        numbers[feature] = Number(trace.source, trace.operations)
    if not encoded:
        return Features(specs, numbers, [], means)
    for only_known in (False, True):
        tables = {source: _Table(columns[source], own, only_known) for source, own in encoded.items()}
        with suppress(Exception):  # then gaps and unseen categories are left to the library
            rows = max(len(table.keys) for table in tables.values())
            is_dense = isinstance(library.matrix(library.example), np.ndarray)
            step = max(1, MAX_CELLS // len(traces)) if is_dense else rows
            for start in range(0, rows, step):
                places = range(start, min(rows, start + step))
                keys = {n: [t.keys[place % len(t.keys)] for place in places] for n, t in tables.items()}
                matrix = library.matrix(with_columns(library.example, columns, keys, len(places)))
                for table in tables.values():
                    table.add(matrix[: max(0, len(table.keys) - start)], start)
            return Features(specs, numbers, [table.lookup(source) for source, table in tables.items()], means)
    raise Unsupported("its steps refuse some of their own categories")


def with_columns(
    example: Tensors, specs: Sequence[TensorSpec], columns: dict[int, Any], rows: int
) -> Tensors:
    """The example's first row again and again, with these columns in the place of its own."""
    inputs = {name: array[:1].repeat(rows, axis=0) for name, array in example.items()}
    for source, values in columns.items():
        array = inputs[specs[source].name]
        (array[:, source] if array.ndim == 2 else array)[:] = values
    return inputs


class _Table:
    """Gathers what the library makes of each key of one column, without holding a wide matrix."""

    def __init__(self, spec: TensorSpec, traces: dict[int, Trace], only_known: bool) -> None:
        distinct = {id(trace.keys): trace for trace in traces.values()}.values()
        kinds = str if spec.is_string else int | float | np.number | np.bool_
        keys = [key for trace in distinct for key in trace.keys if isinstance(key, kinds) and key == key]
        known = dict.fromkeys(keys if spec.is_string else np.array(keys).astype(spec.dtype).tolist())
        self.keys: list[Any] = list(known)
        if not only_known and all(trace.takes_gaps for trace in traces.values()):
            self.keys += [None] if spec.is_string else [np.nan] * (spec.dtype.kind == "f")
        lenient = all(trace.takes_unseen for trace in traces.values())
        self._takes_unseen = lenient and not only_known and spec.dtype != bool
        if self._takes_unseen:
            others = (f"{_UNSEEN}{n}" if spec.is_string else n for n in range(len(known) + 1))
            self.keys.append(next(other for other in others if other not in known))
        self._plain = [f for f, trace in traces.items() if f >= 0 and not trace.one_hot]
        self._one_hot = np.array([f for f, trace in traces.items() if f >= 0 and trace.one_hot], int)
        self._off = np.zeros(len(self._one_hot))
        self._blocks: list[Array] = []
        self._cells: list[tuple[Array, Array, Array]] = []  # the keys, features and values that are not `off`

    def add(self, matrix: Any, start: int) -> None:
        """The features of the keys from `start` on."""
        plain, one_hot = matrix[:, self._plain], matrix[:, self._one_hot]
        if isinstance(matrix, np.ndarray):
            self._off = self._off if start else one_hot[0]
            keys, features = np.nonzero(one_hot != self._off)
            values = one_hot[keys, features]
        else:
            plain, cells = plain.toarray(), one_hot.tocoo()
            keys, features, values = cells.row, cells.col, cells.data
        self._blocks.append(plain)
        self._cells.append((start + keys, features, values))

    def lookup(self, source: int) -> Lookup:
        keys, features, values = (np.concatenate(arrays) for arrays in zip(*self._cells, strict=True))
        on = self._off.astype(float)
        on[features] = values
        require((on[features] == values).all(), "a one-hot feature has more than two values")
        ends = np.bincount(features, minlength=len(on)).cumsum()
        by_feature = np.split(keys[features.argsort(kind="stable")], ends)[:-1]
        one_hot = OneHot(self._one_hot, on, self._off.astype(float), by_feature)
        tables = dict(zip(self._plain, np.concatenate(self._blocks).astype(float).T, strict=True))
        return Lookup(source, self.keys, self._takes_unseen, tables, one_hot)

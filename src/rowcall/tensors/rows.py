"""Rows lie along axis 0 of every tensor of a request."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowcall.errors import InvalidInput
from rowcall.tensors.categorical import Categorical
from rowcall.tensors.json_values import length_array, text_lengths
from rowcall.tensors.spec import Array, Tensors, shape_text

_UNIT = 16  # characters, or about four tokens
_LONGEST = 4096  # characters of a row that count, since a text model cuts longer texts


class _ByCost(NamedTuple):
    order: Array  # the rows, the cheapest first
    totals: Array  # element `n` is the cost of the first `n` of them


class Rows:
    """Inputs that passed a signature's check. They are measured once, here, and never checked again.

    `size` is roughly their memory in bytes. `cost` is what batches are sized by: one unit for each row, and
    more for the text of its documents. A category is not a document.
    """

    __slots__ = ("_costs", "_sorted", "cost", "count", "size", "tensors")

    def __init__(
        self, tensors: Tensors, count: int, size: int, cost: int, costs: Array | None = None
    ) -> None:
        self.tensors, self.count, self.size, self.cost = tensors, count, size, cost
        self._costs = costs  # of each row, unless all cost the same
        self._sorted: _ByCost | None = None

    @classmethod
    def measure(cls, tensors: Tensors, count: int, documents: Collection[str] = ()) -> "Rows":
        """`documents` names the tensors whose text takes the model longer the longer it is."""
        if not documents or not count:
            return cls(tensors, count, size_in_bytes(tensors), count)
        size = size_in_bytes({name: array for name, array in tensors.items() if name not in documents})
        size += sum([tensors[name].nbytes for name in documents])
        if count == 1:  # NumPy would take longer than the rest of a small request
            length = sum([sum(text_lengths(np.asarray(tensors[name]))) for name in documents])
            return cls(tensors, 1, size + length, 1 + min(length, _LONGEST) // _UNIT)
        lengths = np.zeros(count, int)
        for name in documents:
            if tensors[name].size:
                lengths += length_array(tensors[name]).reshape(count, -1).sum(axis=1)
        costs = 1 + np.minimum(lengths, _LONGEST) // _UNIT
        cost = int(costs.sum())
        return cls(tensors, count, size + int(lengths.sum()), cost, costs if cost > count else None)

    def take(self, rows: slice | Sequence[int] | Array) -> "Rows":
        """Some of the rows. Their size is their share of the cost."""
        count = len(range(self.count)[rows] if isinstance(rows, slice) else rows)
        costs = None if self._costs is None else self._costs[rows]
        cost = self.cost * count // self.count if costs is None else int(costs.sum())
        return Rows(take_rows(self.tensors, rows), count, self.size * cost // self.cost, cost, costs)

    @property
    def order(self) -> Array | None:
        """The rows from the cheapest up, which is how the next three methods count. None if all are alike."""
        return None if self._costs is None else self._by_cost().order

    def part(self, start: int, stop: int) -> "Rows":
        return self.take(slice(start, stop) if self.order is None else self.order[start:stop])

    def cost_from(self, start: int) -> int:
        """The cost of the rows from `start` on."""
        if not start or self._costs is None:
            return self.cost - start
        return self.cost - int(self._by_cost().totals[start])

    def count_within(self, start: int, cost: int) -> int:
        """How many rows from `start` on fit in `cost`: at least one."""
        if self._costs is None:
            return cost
        totals = self._by_cost().totals
        return max(1, int(totals.searchsorted(totals[start] + cost, "right")) - 1 - start)

    def _by_cost(self) -> _ByCost:
        if self._sorted is None:
            assert self._costs is not None
            order = self._costs.argsort(kind="stable")
            self._sorted = _ByCost(order, np.concatenate([[0], self._costs[order].cumsum()]))
        return self._sorted


def row_count(tensors: Tensors) -> int:
    """The number of rows, which all the tensors must share."""
    try:
        (rows,) = set(map(len, tensors.values())) or {0}
    except (TypeError, ValueError):  # a scalar has no length
        shapes = ", ".join(f"{name!r} of shape {shape_text(a.shape)}" for name, a in tensors.items())
        raise InvalidInput(f"expected the same number of rows in every input, got {shapes}") from None
    return rows


def loose_row_count(tensors: Tensors) -> int:
    """For tensors that need not agree on axis 0: the first one's length, or 1 if all are scalars."""
    return next((len(array) for array in tensors.values() if array.ndim), 1)


def take_rows(tensors: Tensors, rows: slice | Sequence[int] | Array) -> Tensors:
    """Some rows of every tensor: views for a slice, copies otherwise."""
    return {name: array[rows] for name, array in tensors.items()}


def join_rows(parts: Sequence[Tensors]) -> Tensors:
    """The rows of all the parts, in order, in new arrays."""
    return {name: _joined([part[name] for part in parts]) for name in parts[0]}


def _joined(arrays: list[Any]) -> Any:
    if type(arrays[0]) is Categorical and all(type(array) is Categorical for array in arrays):
        return Categorical.joined(arrays)
    return np.concatenate(arrays)


def size_in_bytes(tensors: Tensors) -> int:
    """Roughly the memory that the tensors hold, the text of their strings included."""
    size = 0
    for array in tensors.values():
        size += array.nbytes
        if array.dtype.hasobject:
            size += sum(text_lengths(array.dictionary if isinstance(array, Categorical) else array))
    return size


def row_shapes(tensors: Tensors) -> tuple[object, ...]:
    """Rows with the same shapes and types can be in one batch. An input may come in several types."""
    return tuple([(array.shape[1:], array.dtype) for array in tensors.values()])


def misaligned(outputs: Tensors, rows: int) -> str | None:
    """What shows that the outputs do not hold one row for each of `rows` input rows, if anything does."""
    for name, array in outputs.items():
        if not array.ndim or len(array) != rows:
            return f"output {name!r} has shape {shape_text(array.shape)} for {rows} input rows"
    return None

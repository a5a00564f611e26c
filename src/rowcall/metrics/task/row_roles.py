"""Each row's group, weight and query."""

from typing import NamedTuple

import numpy as np

from rowcall.errors import InvalidInput, Option
from rowcall.metrics.options import Options
from rowcall.metrics.task.labels import as_matrix, as_numbers, distinct, group_name
from rowcall.tensors import Array

_LARGEST_WEIGHT = 1e70  # A weighted sum of squares must stay finite.


class RowRoles(NamedTuple):
    groups: Array | None = None
    weights: Array | None = None
    queries: Array | None = None

    def checked(self, options: Options, rows: int) -> "RowRoles":
        """With a flat array of doubles for the weights, and a flat one for the queries."""
        for option, values in zip(("by", "weight", "query"), self, strict=True):
            if option != "by" and (values is None) != (getattr(options, option) is None):
                raise InvalidInput("expected ", Option(option), " and its values for each batch, or neither")
            if values is not None and (len(values) != rows or (option != "by" and values.size != rows)):
                problem = f": expected one value for each of {rows} rows, got {values.size}"
                raise InvalidInput(Option(option), problem)
        if not rows:
            return RowRoles()
        weights = None if self.weights is None else as_numbers(as_matrix(self.weights))[:, 0]
        return RowRoles(self.groups, weights, None if self.queries is None else as_matrix(self.queries)[:, 0])

    def problems(self, options: Options) -> dict[int, str]:
        """The bad rows, by position."""
        found: dict[int, str] = {}
        if self.queries is not None:
            names, indices = distinct(self.queries)
            missing = np.array([group_name(name) in (None, "") for name in names])[indices]
            problem = f"column {options.query!r}: expected a query, got none"
            found |= dict.fromkeys(np.flatnonzero(missing).tolist(), problem)
        if (weights := self.weights) is not None:
            for row in np.flatnonzero(~((weights >= 0) & (weights < _LARGEST_WEIGHT))).tolist():
                got = "no number" if np.isnan(weights[row]) else f"{weights[row]:g}"
                found[row] = f"column {options.weight!r}: expected a weight from 0 up, got {got}"
        return found

    def take(self, rows: Array) -> "RowRoles":
        return RowRoles(*(None if values is None else values[rows] for values in self))

"""Categories that a model never saw. Most libraries answer for them without a word."""

import logging
import threading
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rowcall.models.traits import counting
from rowcall.tensors import Tensors
from rowcall.tensors.casting import is_missing
from rowcall.tensors.categorical import Categorical

log = logging.getLogger("rowcall")

_MOST_NAMED = 3  # columns in the notice
_FEW_ROWS = 64  # up to here, it is quicker to look at every value than to find the distinct ones
_counting = threading.Lock()  # not in the counter, which is pickled with its model


class UnseenCategories:
    """`known` holds the categories of some columns. A missing value is not an unseen category."""

    def __init__(self, title: str, known: Mapping[str, Collection[Any]]) -> None:
        self._title, self._count = title, 0
        self._known = {name: frozenset({*values, "", None}) for name, values in known.items()}

    def counters(self) -> dict[str, int]:
        return {"unseen_categories": self._count} if self._known else {}

    def count(self, columns: Tensors) -> None:
        """For rows that have been answered: a batch that fails is run again in parts."""
        found = {}
        for name, known in self._known.items() if counting.get() else ():
            values = columns[name]
            distinct = values.tolist() if len(values) <= _FEW_ROWS else _distinct(values)
            if known.issuperset(distinct):
                continue
            new = {value for value in set(distinct) - known if not is_missing(value)}
            if new and (rows := _rows_with(new, values)).size:
                found[name] = rows
        if not found:
            return
        with _counting:
            first, self._count = not self._count, self._count + sum(map(len, found.values()))
        if first:
            # A category may be a person's name or address, so the log gets only the columns.
            log.warning(
                "%s never saw some categories in %s, and its answers for those rows may be poor; "
                "others are only counted",
                self._title,
                ", ".join(map(repr, list(found)[:_MOST_NAMED])) + ", ..." * (len(found) > _MOST_NAMED),
            )


def _distinct(values: Any) -> Any:
    """At least those of the rows."""
    if type(values) is Categorical:
        return (values if len(values) < len(values.dictionary) else values.dictionary).tolist()
    return (np.unique(values) if values.dtype.kind in "biuf" else values).tolist()


def _rows_with(wanted: set[Any], values: Any) -> Any:
    if values.dtype.kind in "biuf":
        return values[np.isin(values, np.array(list(wanted), values.dtype))]
    if type(values) is Categorical and len(values.dictionary) <= len(values):
        return values[_among(wanted, values.dictionary).take(values.codes)]
    return values[_among(wanted, values)]


def _among(wanted: set[Any], values: Any) -> Any:
    return np.fromiter(map(wanted.__contains__, values.tolist()), bool, len(values))

"""Categories that a model never saw. Most libraries answer for them without a word."""

import logging
import reprlib
import threading
from collections.abc import Collection, Mapping
from typing import Any

from rowcall.models.traits import counting
from rowcall.tensors import Tensors

log = logging.getLogger("rowcall")

_MOST_NAMED = 3  # columns in the notice, and values of each
_counting = threading.Lock()  # not in the counter, which is pickled with its model


class UnseenCategories:
    """`known` holds the categories of some columns. A missing value is not an unseen category."""

    def __init__(self, title: str, known: Mapping[str, Collection[Any]]) -> None:
        self._title, self._count = title, 0
        self._known = {name: frozenset({*values, ""}) for name, values in known.items()}

    def counters(self) -> dict[str, int]:
        return {"unseen_categories": self._count} if self._known else {}

    def count(self, columns: Tensors) -> None:
        """For rows that have been answered: a batch that fails is run again in parts."""
        found = {}
        for name, known in self._known.items() if counting.get() else ():
            values = columns[name].tolist()
            if not known.issuperset(values) and (new := [v for v in values if v not in known and v == v]):
                found[name] = new
        if not found:
            return
        with _counting:
            first, self._count = not self._count, self._count + sum(map(len, found.values()))
        if first:
            log.warning(
                "%s never saw some categories, and its answers for those rows may be poor: %s; "
                "others are only counted",
                self._title,
                "; ".join(self._describe(*pair) for pair in list(found.items())[:_MOST_NAMED]),
            )

    def _describe(self, name: str, values: list[Any]) -> str:
        new, known = list(dict.fromkeys(values)), sorted(self._known[name] - {""}, key=str)
        return f"{name!r} has {_some(new)}, and was trained on {_some(known)}"


def _some(values: list[Any]) -> str:
    return ", ".join(map(reprlib.repr, values[:_MOST_NAMED])) + ", ..." * (len(values) > _MOST_NAMED)

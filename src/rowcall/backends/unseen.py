"""Categories that a model never saw. Most libraries answer for them without a word."""

import logging
import re
import threading
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from rowcall.errors import BadCategory, Option
from rowcall.models.traits import counting
from rowcall.tensors import Tensors
from rowcall.tensors.casting import is_missing
from rowcall.tensors.categorical import Categorical

log = logging.getLogger("rowcall")

ANY_SPELLING = "any spelling"  # in the fingerprint of a model that was loaded with `check_spelling=False`
_MOST_NAMED = 3  # columns in the notice
_FEW_ROWS = 64  # up to here, it is quicker to look at every value than to find the distinct ones
_counting = threading.Lock()  # not in the counter, which is pickled with its model
_INTEGER = re.compile(r"\+?(-?)0*?([1-9]\d*|0)(?:\.0*)?")

#: Among some values, finds one that the model knows only in another spelling, and gives both spellings.
Speller = Callable[[list[Any]], tuple[str, str] | None]


def plainly_spelt(text: str) -> str:
    """In one Unicode form, without spaces around it, and with "007" or "7.0" as "7"."""
    number = _INTEGER.fullmatch(text := unicodedata.normalize("NFKC", text).strip())
    return number[1] + number[2] if number else text


class UnseenCategories:
    """`known` holds the categories of some columns. A missing value is not an unseen category.

    One that is a known category in another spelling is refused. `spellers` find those in the columns whose
    categories cannot be listed.
    """

    def __init__(
        self,
        title: str,
        known: Mapping[str, Collection[Any]],
        spellers: Mapping[str, Speller] | None = None,
        *,
        check_spelling: bool = True,
    ) -> None:
        self._title, self._count = title, 0
        self.check_spelling, self._spellers = check_spelling, spellers or {}
        self._spellings: dict[str, dict[str, str]] = {}  # made when a column first has an unseen category
        self._known = {name: frozenset({*values, "", None}) for name, values in known.items()}

    def counters(self) -> dict[str, int]:
        return {"unseen_categories": self._count} if self._known else {}

    def count(self, columns: Tensors) -> None:
        """For rows that have been answered: a batch that fails is run again in parts."""
        found = {}
        for name, speller in self._spellers.items() if self.check_spelling and counting.get() else ():
            values: Any = columns[name]
            if speller(_distinct(values)) and (pair := speller(values.tolist())):
                raise _misspelt(name, *pair)
        for name, known in self._known.items() if counting.get() else ():
            values = columns[name]
            distinct = values.tolist() if len(values) <= _FEW_ROWS else _distinct(values)
            if known.issuperset(distinct):
                continue
            new = {value for value in set(distinct) - known if not is_missing(value)}
            if new and (rows := _rows_with(new, values)).size:
                found[name] = rows
                if self.check_spelling and rows.dtype.hasobject:
                    self._refuse_other_spellings(name, rows.tolist())
        if not found:
            return
        with _counting:
            first, self._count = not self._count, self._count + sum(map(len, found.values()))
        if first:
            # A category may be a person's name or address, so the log gets only the columns.
            log.warning(
                "%s never saw some categories in %s, and its answers for those rows may be poor. "
                "Later ones are counted, with no notice",
                self._title,
                ", ".join(map(repr, list(found)[:_MOST_NAMED])) + ", ..." * (len(found) > _MOST_NAMED),
            )

    def _refuse_other_spellings(self, name: str, values: list[Any]) -> None:
        if name not in self._spellings:
            known = sorted(each for each in self._known[name] if isinstance(each, str) and each)
            self._spellings[name] = {plainly_spelt(each).casefold(): each for each in known}
        for value in dict.fromkeys(values):
            if right := self._spellings[name].get(plainly_spelt(str(value)).casefold()):
                raise _misspelt(name, value, right)


def _misspelt(name: str, value: str, right: str) -> BadCategory:
    return BadCategory(
        f"input {name!r}: the model knows the category {right!r:.80}, but not {value!r:.80}. Spell it as in "
        "training or, if it is another category, load the model with ",
        Option("check_spelling", False),
        column=name,
    )


def _distinct(values: Any) -> Any:
    """The values that the rows have. There may be repeats, and values that no row has."""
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

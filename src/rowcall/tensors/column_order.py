"""The rules for columns that are taken by position, which the jobs and the server share."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

#: What a data frame's index is called once it has been saved. Row numbers are never features.
SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
#: As in id, customer_id and PassengerId. A column without a name is most often row numbers too.
IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?(id|uuid)|index)|.*[a-z]I[dD]|Unnamed: \d+")
_NUMBER = re.compile(r"[0-9]{1,18}")


def doubtful_feature(features: Sequence[str], columns: Iterable[str]) -> str | None:
    """An identifier or a label among the features, which may only fill the place of a missing feature.

    Where all the `columns` are identifiers, nothing else can be meant. Nor do several fit by chance, such as
    a user's and an item's.
    """
    if all(map(IDENTIFIER.fullmatch, columns)):
        return None
    identifiers = list(filter(IDENTIFIER.fullmatch, features))
    labels = (name for name in features if name.lower() in ("label", "target"))
    return identifiers[0] if len(identifiers) == 1 else next(labels, None)


def out_of_order(names: Sequence[str]) -> tuple[str, str] | None:
    """Two columns that are numbered alike, of which the higher comes first."""
    for family in families(names):
        # With two numbers, either may be the one that runs faster. Only an order as text is then suspect.
        if len(_NUMBER.findall(family[0])) == 1 or family == sorted(family):
            for first, second in pairwise(family):
                if _numbers(first) > _numbers(second):
                    return first, second
    return None


def _numbers(name: str) -> list[int]:
    return list(map(int, _NUMBER.findall(name)))


def families(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that differ only in their numbers."""
    groups = defaultdict(list)
    for name in names:
        groups[tuple(_NUMBER.split(name))].append(name)
    return [family for family in groups.values() if len(family) > 1]

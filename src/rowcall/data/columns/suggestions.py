"""What the names of columns suggest: which are features, and in what order."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

_NUMBER = re.compile(r"[0-9]{1,18}")
_NOT_FEATURE = re.compile(
    r"(.*[_ ])?(id|uuid|label|target)s?|index|key|class|truth|y|y_true|outcome|path|file_?name|url", re.I
)


def likely_features(names: Iterable[str]) -> tuple[str, ...]:
    """Without those that are plainly an identifier or a label. Beside an x, y is a coordinate."""
    names = list(names)
    return tuple(n for n in names if not _NOT_FEATURE.fullmatch(n) or (n == "y" and "x" in names))


def likely_run(offered: Sequence[str], names: Sequence[str], size: int) -> Sequence[str]:
    """`size` of the `offered` columns: numbered alike, else adjacent in `names`, else the last ones."""
    runs = [list(run) for taken, run in groupby(names, set(offered).__contains__) if taken]
    return next((run for run in [*_families(offered), *runs[::-1]] if len(run) == size), offered[-size:])


def out_of_order(names: Sequence[str]) -> tuple[str, str] | None:
    """Two columns that are numbered alike, of which the higher comes first."""
    for family in _families(names):
        # With two numbers, either may be the one that runs faster. Only an order as text is then suspect.
        if len(_NUMBER.findall(family[0])) == 1 or family == sorted(family):
            for first, second in pairwise(family):
                if _numbers(first) > _numbers(second):
                    return first, second
    return None


def _numbers(name: str) -> list[int]:
    return list(map(int, _NUMBER.findall(name)))


def _families(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that differ only in their numbers."""
    families = defaultdict(list)
    for name in names:
        families[tuple(_NUMBER.split(name))].append(name)
    return [family for family in families.values() if len(family) > 1]

"""What the names of columns suggest: which are features."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from rowcall.tensors.column_order import IDENTIFIER, families

_NOT_FEATURE = re.compile(
    r"(.*[_ ])?(id|uuid|label|target)s?|index|key|class|truth|y|y_true|outcome|path|file_?name|url", re.I
)


def likely_features(names: Iterable[str]) -> tuple[str, ...]:
    """Without those that are plainly an identifier or a label. Beside an x, y is a coordinate."""
    names = list(names)
    others = {name for name in names if _NOT_FEATURE.fullmatch(name) or IDENTIFIER.fullmatch(name)}
    return tuple(name for name in names if name not in others or (name == "y" and "x" in names))


def likely_run(offered: Sequence[str], names: Sequence[str], size: int) -> Sequence[str]:
    """`size` of the `offered` columns: numbered alike, else adjacent in `names`, else the last ones."""
    runs = [list(run) for taken, run in groupby(names, set(offered).__contains__) if taken]
    return next((run for run in [*families(offered), *runs[::-1]] if len(run) == size), offered[-size:])

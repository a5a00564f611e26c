"""Column names, matched as people type them."""

import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase

from rowcall.errors import InvalidInput, Option
from rowcall.tensors import listed

Selector = str | Sequence[str]


def normalized(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _squashed(name: str) -> str:
    """Without spaces and underscores, except between digits, where they tell x_1_11 from x_11_1."""
    return re.sub(r"(?<![0-9]) | (?![0-9])", "", normalized(name.replace("_", " "))) or name


def name_list(names: Sequence[str]) -> str:
    """Names for a message. A long list is shortened."""
    return listed(names) if len(names) <= 20 else f"{listed(names[:12])}, ..., {listed(names[-4:])}"


class ColumnNames:
    """The columns of one source."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(names)
        self._alike: dict[str, list[str]] = {}
        for name in names:
            self._alike.setdefault(_squashed(name), []).append(name)

    def find(self, name: str) -> str | None:
        """The column called `name`: exactly, else apart from case, else from spaces and underscores too."""
        alike = self._alike.get(_squashed(name), [])
        if len(alike) > 1:
            alike = (
                [other for other in alike if other == name]
                or [other for other in alike if normalized(other) == normalized(name)]
                or alike
            )
        if len(alike) > 1:
            raise InvalidInput(f"expected one column called {name!r}, got {listed(alike)}")
        return alike[0] if alike else None

    def match(self, names: Sequence[str]) -> dict[str, str]:
        """The column of each name that has one. No column stands for two, so the closest name gets it."""
        found = {name: column for name in names if (column := self.find(name)) is not None}
        claims: dict[str, list[str]] = {}
        for name, column in found.items():
            claims.setdefault(column, []).append(name)
        for column, rivals in claims.items():
            if len(rivals) > 1:
                closest = [name for name in rivals if name == column] or [
                    name for name in rivals if normalized(name) == normalized(column)
                ]
                found = {n: c for n, c in found.items() if c != column or [n] == closest}
        return found

    def select(self, selector: Selector, option: Option | str) -> tuple[str, ...]:
        """The columns that names, globs and FIRST:LAST ranges choose, in the order given."""
        chosen: list[str] = []
        for term in [selector] if isinstance(selector, str | int) else selector:
            # A column's own name may hold a comma, a colon or a star.
            for part in [str(term)] if self.find(str(term)) else str(term).split(","):
                if not (found := self._expand(part)):
                    raise InvalidInput(
                        option, f": no column matches {part!r}; the columns are {name_list(self._names)}"
                    )
                chosen += found
        return tuple(chosen)

    def _expand(self, term: str) -> list[str]:
        if (name := self.find(term)) is not None:
            return [name]
        for colon in re.finditer(":", term):
            if (first := self.find(term[: colon.start()])) and (last := self.find(term[colon.end() :])):
                return self._names[self._names.index(first) : self._names.index(last) + 1]
        return [name for name in self._names if fnmatchcase(normalized(name), normalized(term))]

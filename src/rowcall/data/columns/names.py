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


def name_list(names: Sequence[str]) -> str:
    """Names for a message. A long list is shortened."""
    return listed(names) if len(names) <= 20 else f"{listed(names[:12])}, ..., {listed(names[-4:])}"


class ColumnNames:
    """The columns of one source."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(names)
        self._alike: dict[str, list[str]] = {}
        for name in names:
            self._alike.setdefault(normalized(name), []).append(name)

    def find(self, name: str) -> str | None:
        """The column called `name`: exactly, or else apart from letter case and spaces."""
        alike = self._alike.get(normalized(name), [])
        if len(alike := [other for other in alike if other == name] or alike) > 1:
            raise InvalidInput(f"expected one column called {name!r}, got {listed(alike)}")
        return alike[0] if alike else None

    def select(self, selector: Selector, option: Option) -> tuple[str, ...]:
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

"""Where a model, or a part of one, runs."""

import re
from dataclasses import dataclass

from rowcall.errors import InvalidInput

_LOCAL = re.compile(r"(?P<kind>[a-z0-9_][\w.-]*)(?::(?P<index>\d+))?", re.ASCII)
_URL = re.compile(r"\w+://\S+")


@dataclass(frozen=True)
class Device:
    """Any kind may be named, a vendor's number too: only running checks it.

    Another host is of the kind "remote", and `host` is its URL.
    """

    kind: str | int = "cpu"
    index: int | None = None
    host: str | None = None

    @classmethod
    def parse(cls, text: object) -> "Device":
        """From "cpu", "cuda:1", a URL or a number."""
        if isinstance(text, Device):
            return text
        word = str(text).strip()
        if _URL.fullmatch(word):
            return cls("remote", host=word)
        if text is None or (match := _LOCAL.fullmatch(word.lower())) is None:
            raise InvalidInput(f"expected a device such as 'cpu', 'cuda:1' or a URL, got {text!r}")
        kind = int(match["kind"]) if match["kind"].isdigit() else match["kind"]
        return cls(kind, None if match["index"] is None else int(match["index"]))

    def __str__(self) -> str:
        return self.host or (str(self.kind) if self.index is None else f"{self.kind}:{self.index}")

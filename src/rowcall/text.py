"""Names from a user's files, as a terminal or a page shows them."""

import re

# Control characters, line separators, the overrides of text direction, and what UTF-8 or XML cannot hold.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """The text as typed, in any script, with an escape for each character that could steer a terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def quoted(name: object) -> str:
    """As `repr`, which would also escape the spaces and joiners that names in many scripts have."""
    return f"'{printable(name)}'" if isinstance(name, str) else repr(name)

"""A file as a request carries it: its own bytes, or those as base64."""

import base64
import binascii
import re
from contextlib import suppress

from rowcall.errors import InvalidInput, Option

_DATA_URL = re.compile(rb"data:[\w/+.;=-]*;base64,")
_TEXT = re.compile(rb"[^\x00-\x08\x0e-\x1f]*")  # every image and sound has a control byte early on
_NAMES_A_FILE = re.compile(rb"\w+://.*|.*\.\w{3,4}\s*")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def file_bytes(data: bytes) -> bytes:
    """JSON cannot hold bytes, so text is base64, alone or in a `data:` URL."""
    if not _TEXT.fullmatch(data, 0, 4096):
        return data
    if len(data) < 4096 and _NAMES_A_FILE.fullmatch(data):
        came = data.decode(errors="replace")
        raise InvalidInput(
            f"expected a file's contents, got {came!r:.80}: no URL or path is opened, except by a job with ",
            Option("path_column", "COLUMN"),
        )
    prefix = _DATA_URL.match(data)
    text = data[prefix.end() if prefix else 0 :].translate(_URL_SAFE, b" \t\r\n=")
    with suppress(binascii.Error):
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    return data

"""JSON as inference clients write it: with bare NaN and Infinity, and not to be trusted."""

import re
from typing import Literal, TypeVar

import msgspec

from rowcall.errors import InvalidInput

MAX_DEPTH = 64
MAX_OBJECTS = 16_384

T = TypeVar("T")

# An unclosed string matches too, or each quote inside it would start another scan to the end.
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?'
STRINGS = re.compile(_STRING, re.DOTALL)
# A stretch with no bare token, or all from one up to the next string: few matches, however many tokens.
_STRETCHES = re.compile(rb'(?:[^"NI-]++|-(?!I)|%b)++|([^"]++)' % _STRING, re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ALL_SQUARE = bytes.maketrans(b"{}", b"[]")


class Special(msgspec.Struct):
    """What a bare token is rewritten to. Being an object, it passes for no string and no integer."""

    token: Literal["NaN", "Infinity", "-Infinity"] = msgspec.field(name="")

    def __float__(self) -> float:
        return float(self.token)


def decode(decoder: msgspec.json.Decoder[T], text: bytes) -> T:
    """Raises `msgspec.ValidationError` for JSON of the wrong structure, and `InvalidInput` for the rest."""
    if text.count(b"[") + text.count(b"{") > MAX_DEPTH:
        _check_structure(text)
    try:
        try:
            return decoder.decode(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return decoder.decode(_STRETCHES.sub(_without_tokens, text, 2 * MAX_OBJECTS))
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"expected UTF-8 JSON: {error}") from None


def _without_tokens(stretch: re.Match[bytes]) -> bytes:
    if stretch.lastindex is None:
        return stretch[0]
    text = stretch[0].replace(b"NaN", b'{"":"NaN"}').replace(b"Infinity", b'{"":"Infinity"}')
    return text.replace(b'-{"":"I', b'{"":"-I')


def _check_structure(text: bytes) -> None:
    brackets = STRINGS.sub(b"", text).translate(None, _NOT_BRACKETS)
    if (objects := brackets.count(b"{")) > MAX_OBJECTS:
        raise InvalidInput(f"expected at most {MAX_OBJECTS:,} JSON objects in a request, got {objects:,}")
    brackets = brackets.translate(_ALL_SQUARE)
    if b"[" * (MAX_DEPTH + 1) not in brackets:
        for _ in range(MAX_DEPTH):
            brackets = brackets.replace(b"[]", b"")  # each pass takes off the innermost level
        if b"[]" not in brackets and brackets.count(b"[") <= MAX_DEPTH:
            return
    raise InvalidInput(f"expected JSON nested at most {MAX_DEPTH} deep, got deeper")

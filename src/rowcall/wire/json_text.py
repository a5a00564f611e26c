"""Decodes untrusted JSON within limits, with the bare NaN and Infinity that clients write, and encodes it."""

import codecs
import json
import math
import re
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

from rowcall.errors import InvalidInput

MAX_DEPTH = 64
MAX_OBJECTS = 16_384

T = TypeVar("T")

# An unclosed string matches too. Otherwise each quote inside it would start another scan to the end.
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?'
# Matches either text with no bare token, or (in group 1) everything from a token to the next string. So
# there are few matches even when there are many tokens.
_SEGMENTS = re.compile(rb'(?:[^"NI-]++|-(?!I)|%b)++|([^"]++)' % _STRING, re.DOTALL)
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'[]{},"'))
_ALL_SQUARE = bytes.maketrans(b"{}", b"[]")


class NonFinite(msgspec.Struct):
    """What a bare token is rewritten to. It is a JSON object, so it is never taken for a string or an int."""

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
            return decoder.decode(_SEGMENTS.sub(_without_tokens, text, 2 * MAX_OBJECTS))
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"expected UTF-8 JSON: {error}") from None


def decode_any(text: bytes) -> Any:
    """Any JSON value, as Python's own types. The caller limits how many there are."""
    text = text.removeprefix(codecs.BOM_UTF8)
    if text.count(b"[") + text.count(b"{") > MAX_DEPTH:
        _check_depth(punctuation(text).replace(b",", b""))
    try:
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:
            if b"NaN" not in text and b"Infinity" not in text:
                raise
            return json.loads(text.decode(), parse_float=_finite)
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidInput(f"expected UTF-8 JSON: {error}") from None


def encode(value: object) -> bytes:
    """Names may be NumPy's strings. Where a file's name is not UTF-8, the odd bytes become question marks."""
    try:
        return encode_utf8(value)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(value, enc_hook=_builtin)
        return json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def punctuation(text: bytes) -> bytes:
    """The brackets, braces and commas outside strings. No object is made for any string."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Taking out two adjacent quotes leaves every other mark on its side of the quotes.
    marks = text.translate(None, _NOT_PUNCTUATION).replace(b'""', b"")
    if b'"' not in marks:
        return marks
    codes = np.frombuffer(marks, np.uint8)
    quotes = codes == ord('"')
    return bytes(codes[~(np.logical_xor.accumulate(quotes) | quotes)])


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"{text:.40} is out of range")
    return value


def _builtin(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, msgspec.Raw):
        return json.loads(bytes(value))
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


encode_utf8 = msgspec.json.Encoder(enc_hook=_builtin).encode  # raises for a string that is not UTF-8


def _without_tokens(segment: re.Match[bytes]) -> bytes:
    if segment.lastindex is None:
        return segment[0]
    text = segment[0].replace(b"NaN", b'{"":"NaN"}').replace(b"Infinity", b'{"":"Infinity"}')
    return text.replace(b'-{"":"I', b'{"":"-I')


def _check_structure(text: bytes) -> None:
    brackets = punctuation(text).replace(b",", b"")
    if (objects := brackets.count(b"{")) > MAX_OBJECTS:
        raise InvalidInput(f"expected at most {MAX_OBJECTS:,} JSON objects in a request, got {objects:,}")
    _check_depth(brackets)


def _check_depth(brackets: bytes) -> None:
    brackets = brackets.translate(_ALL_SQUARE)
    if b"[" * (MAX_DEPTH + 1) not in brackets:
        for _ in range(MAX_DEPTH):
            brackets = brackets.replace(b"[]", b"")  # each pass takes off the innermost level
        if b"[]" not in brackets and brackets.count(b"[") <= MAX_DEPTH:
            return
    raise InvalidInput(f"expected JSON nested at most {MAX_DEPTH} deep, got deeper")

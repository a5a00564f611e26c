"""Numbers written as text.

Text files are read as text, so that a column which only passes through stays as typed. A field's metadata
says whether the column seems to hold numbers, and how their decimals are marked.
"""

import json
import math
import re
import reprlib
from collections.abc import Iterable, Sequence
from enum import Enum

import pyarrow as pa
import pyarrow.compute as pc

from rowcall.data.columns.arrow_types import common_type, element, is_number, is_text
from rowcall.errors import InvalidInput, Option
from rowcall.tensors.column import MISSING_NUMBER_WORDS


class Mark(Enum):
    POINT = b"point"  # 1,234.5
    COMMA = b"comma"  # 1.234,5
    PLAIN = b"plain"  # 1.234 is a decimal, as programs write it, and nothing says what 1,234 is.
    EITHER = b"either"  # Nothing says what 1.234 or 1,234 is, but 1.5 and 1,5 are clear.


# Allows any padding, because Arrow trims the no-break space but its regex engine does not match it as one.
_AMBIGUOUS = r"^[^0-9.,]*[1-9][0-9]{0,2}[.,][0-9]{3}[^0-9]*$"
# A number with an exponent has no thousands, so the mark in 1,634e5 is its decimal one.
_NUMBER = r"[-+]?(([0-9]+(D[0-9]*)?|D[0-9]+)(e[-+]?[0-9]+)?|[1-9][0-9]{0,2}(G[0-9]{3})+(D[0-9]*)?)"
_POINT = re.compile(_NUMBER.replace("G", "[,' \u00a0\u202f]").replace("D", r"\."), re.I)
_COMMA = re.compile(_NUMBER.replace("G", "[.' \u00a0\u202f]").replace("D", ","), re.I)
_WORDS = {"true": 1, "false": 0} | {
    s + w: float(s + w) for s in ("", "+", "-") for w in ("nan", "inf", "infinity")
}
# The typographic minus, and the full-width minus, point and digits that East Asian keyboards type.
_TO_ASCII = {0x2212: "-"} | {ord(c) + 0xFEE0: c for c in "-.0123456789"}
_AMOUNT = re.compile(r"[-+]?[$€£¥<>] ?[-+]?[0-9][0-9.,]*|[-+]?[0-9][0-9.,]*\s?([%$€£¥]|°?[a-zA-Z]{1,3})")


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING_NUMBER_WORDS


def text_field(name: str, sample: Sequence[str], mark: Mark = Mark.PLAIN) -> pa.Field:
    """A text column. It counts as numbers if half of the values in `sample` are, so one typo is a bad row."""
    values = [cell.strip() for cell in sample if not is_missing(cell)]
    holds = b"text"
    if not values:
        holds = b"nothing"
    elif 2 * sum(v.isdigit() or is_numeral(v) for v in values) >= len(values):
        holds = b"numbers"
    elif 2 * sum(bool(re.match(r"\[+\s*-?[0-9].*\]$", v)) for v in values) >= len(values):
        holds = b"lists"
    elif 2 * sum(bool(_AMOUNT.fullmatch(v)) for v in values) >= len(values):
        holds = b"amounts"
    return pa.field(name, pa.string(), metadata={b"rowcall.holds": holds, b"rowcall.mark": mark.value})


def widen_field(field: pa.Field, kind: pa.DataType) -> pa.Field:
    """`field` with a type that also holds `kind`. Numbers that must become text still count as numbers."""
    common = common_type(field.type, kind)
    inner, shape = element(field.type)
    if is_text(common) and is_number(inner):
        return field.with_type(common).with_metadata({b"rowcall.holds": b"lists" if shape else b"numbers"})
    return field.with_type(common)


def content_of(field: pa.Field) -> str:
    """What a text column seems to hold: "numbers", "lists", "amounts" (5%), "text" or, so far, "nothing"."""
    return str((field.metadata or {}).get(b"rowcall.holds", b"text").decode(errors="replace"))


def is_untyped(field: pa.Field) -> bool:
    """Whether the column is text only because its file has no types."""
    return b"rowcall.holds" in (field.metadata or {})


def mark_of(field: pa.Field) -> Mark:
    stated = (field.metadata or {}).get(b"rowcall.mark")
    return next((mark for mark in Mark if mark.value == stated), Mark.PLAIN)


def is_numeral(text: str) -> bool:
    text = text.translate(_TO_ASCII)
    return bool(_POINT.fullmatch(text) or _COMMA.fullmatch(text)) or text.lower() in _WORDS


def marks_in(cells: Iterable[str]) -> set[Mark]:
    """The decimal marks of the cells that can be read as a number in only one way."""
    marks = set()
    for cell in map(str.strip, cells):
        if not cell.isdigit() and (point := bool(_POINT.fullmatch(cell))) != bool(_COMMA.fullmatch(cell)):
            marks.add(Mark.POINT if point else Mark.COMMA)
    return marks


def as_marked(number: str, mark: Mark) -> str:
    """A number as Python writes it, in the form that a column with this mark reads as the same number."""
    if mark is Mark.COMMA:
        return number.replace(".", ",")
    return f"{number}0" if mark is Mark.EITHER and re.match(_AMBIGUOUS, number) else number


def parse_column(text: pa.Array, mark: Mark) -> pa.Array | None:
    """The column as numbers, at Arrow's speed, or None where `parse_cell` must look at each cell."""
    if mark is Mark.COMMA and pc.any(pc.match_substring(text, ".")).as_py():
        return None
    if mark is Mark.EITHER and pc.any(pc.match_substring_regex(text, _AMBIGUOUS)).as_py():
        return None
    if mark in (Mark.COMMA, Mark.EITHER):
        text = pc.replace_substring(text, ",", ".")
    # A cast that fails is slow, as it goes on to the end, so the first few cells choose which one to try.
    for kind, trim in ((pa.float64(), False), (pa.float64(), True), (pa.bool_(), True)):
        try:
            (pc.utf8_trim_whitespace(text[:8]) if trim else text[:8]).cast(kind)
            numbers = (pc.utf8_trim_whitespace(text) if trim else text).cast(kind)
        except pa.ArrowInvalid:
            continue
        # From 2^53 up, a double may have dropped an integer's last digits.
        exact = kind == pa.bool_() or not (pc.max(pc.abs(numbers)).as_py() or 0) >= 2**53
        return numbers if exact else None
    return None


def parse_cell(cell: str, mark: Mark) -> object:
    """A number, or a list of numbers written as in JSON."""
    text = cell.strip().translate(_TO_ASCII)
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.startswith("["):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise InvalidInput(f"expected a list such as [1, 2], got {reprlib.repr(cell)}") from None
    point, comma = _POINT.fullmatch(text), _COMMA.fullmatch(text)
    if not point and not comma:
        raise InvalidInput(f"expected a number, got {reprlib.repr(cell) if text else 'an empty cell'}")
    if re.match(_AMBIGUOUS, text) and (mark is Mark.EITHER or (mark is Mark.PLAIN and "," in text)):
        raise InvalidInput(
            f"{cell!r} may be a decimal or a number of thousands: give ",
            Option("decimal", "."),
            " or ",
            Option("decimal", ","),
        )
    decimal = "," if mark is Mark.COMMA or (mark is Mark.EITHER and not point) else "."
    if not (comma if decimal == "," else point):
        raise InvalidInput(
            f"expected a number with {decimal!r} as its decimal mark (", Option("decimal"), f"), got {cell!r}"
        )
    digits = re.sub(f"[^-+0-9eE{decimal}]", "", text).replace(",", ".")
    if math.isinf(number := float(digits)):
        raise InvalidInput(f"expected a number that fits in 64 bits, got {reprlib.repr(cell)}")
    return int(digits) if digits.lstrip("+-").isdigit() else number

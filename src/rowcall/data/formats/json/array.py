"""A JSON array as JSON Lines, a chunk at a time, so that one reader serves both."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from rowcall.errors import InvalidInput

_SPACE = re.compile(r"[ \t\r\n]*")
_AFTER_ITEM = re.compile(r"[ \t\r\n]*([,\]])")
# Only where an item ends is wanted, so its numbers are not converted.
_scan = json.JSONDecoder(parse_float=len, parse_int=len).raw_decode

_CUT = "got the end of the file"

Chunks = Iterable[tuple[bytes, float]]


def items_as_lines(chunks: Chunks, name: str, longest: int) -> Iterator[tuple[bytes, float]]:
    """Each item on a line of its own, as it was written. `chunks` start with the array's bracket."""
    decoder, text = codecs.getincrementaldecoder("utf-8")(), ""
    rows, is_open, is_closed = 0, False, False
    for chunk, done in chain(chunks, [(b"", 1.0)]):
        text += decoder.decode(chunk, final=not chunk)
        place, lines, problem = 0 if is_open else text.index("[") + 1, [], ""
        is_open = True
        while not is_closed and not problem:
            place = space.end() if (space := _SPACE.match(text, place)) else place
            if is_closed := not rows and text.startswith("]", place):
                place += 1
                break
            try:
                end = _scan(text, place)[1]
            except json.JSONDecodeError as error:
                problem = f"got {text[error.pos : error.pos + 40]!r}" if error.pos < len(text) else _CUT
            except RecursionError:
                problem = "got a value that is nested too deeply"
            else:
                if after := _AFTER_ITEM.match(text, end):
                    # A line end is never part of a string.
                    lines.append(text[place:end].replace("\n", " ") + "\n")
                    place, rows, is_closed = after.end(), rows + 1, after[1] == "]"
                else:
                    rest = text[end:].strip()[:40]
                    problem = f"got {rest!r} in place of a comma" if rest else _CUT
        if lines:
            yield "".join(lines).encode(), done
        text = text[place:].lstrip()
        if is_closed and text:
            raise InvalidInput(
                f"{name}: expected one array, or one object on each line, got {text[:40]!r} after an array"
            )
        # Until the file ends, an item that does not parse may only be incomplete.
        if problem and (not chunk or len(text) > longest):
            limit = f", in items of at most {longest >> 20} MiB" if chunk else ""
            raise InvalidInput(f"{name}, row {rows + 1}: expected a valid JSON array{limit}, {problem}")

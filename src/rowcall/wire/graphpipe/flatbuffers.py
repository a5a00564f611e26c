"""The part of FlatBuffers that GraphPipe uses. The format's own library trusts every offset, and is slow."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rowcall.errors import InvalidInput

_U16, _I32, _U32, _I64, _U8 = map(struct.Struct, ("<H", "<i", "<I", "<q", "<B"))


class FlatReader:
    """Tables are given by their positions. The bounds of every read are checked, and so is their total."""

    def __init__(self, body: bytes | memoryview) -> None:
        self.body = body
        self.reads: list[tuple[int, int]] | None = None  # if set, collects the spans that were read
        self._budget = 8 * len(body)  # many offsets may point at one string

    def root(self) -> int:
        return self._number(_U32, 0)

    def byte(self, table: int, slot: int) -> int:
        return self._number(_U8, place) if (place := self._field(table, slot)) else 0

    def long(self, table: int, slot: int) -> int:
        return self._number(_I64, place) if (place := self._field(table, slot)) else 0

    def child(self, table: int, slot: int) -> int | None:
        return place + self._number(_U32, place) if (place := self._field(table, slot)) else None

    def span(self, table: int, slot: int, width: int = 1) -> tuple[int, int]:
        """Where a vector's elements start, and how many there are. They are not read."""
        place = self.child(table, slot)
        if place is None:
            return 0, 0
        count = self._number(_U32, place)
        self._charge(place + 4, count * width)
        return place + 4, count

    def children(self, table: int, slot: int, limit: int) -> list[int]:
        start, count = self.span(table, slot, 4)
        if count > limit:
            raise InvalidInput(f"expected a list of at most {limit:,}, got {count:,}")
        return [place + self._number(_U32, place) for place in range(start, start + 4 * count, 4)]

    def longs(self, table: int, slot: int, limit: int) -> list[int]:
        start, count = self.span(table, slot, 8)
        if count > limit:
            raise InvalidInput(f"expected at most {limit} axes, got {count:,}")
        return [self._number(_I64, place) for place in range(start, start + 8 * count, 8)]

    def string(self, place: int) -> bytes:
        return bytes(self._read(place + 4, self._number(_U32, place)))

    def text(self, place: int | None) -> str:
        try:
            return "" if place is None else self.string(place).decode()
        except UnicodeDecodeError:
            raise InvalidInput("expected names and texts in UTF-8, got other bytes") from None

    def _field(self, table: int, slot: int) -> int:
        slots = table - self._number(_I32, table)
        if 4 + 2 * slot >= self._number(_U16, slots):
            return 0
        offset = self._number(_U16, slots + 4 + 2 * slot)
        return offset and table + offset

    def _number(self, kind: struct.Struct, place: int) -> int:
        return int(kind.unpack(self._read(place, kind.size))[0])

    def _read(self, start: int, size: int) -> bytes | memoryview:
        self._charge(start, size)
        if self.reads is not None:
            self.reads.append((start, start + size))
        return self.body[start : start + size]

    def _charge(self, start: int, size: int) -> None:
        if start < 0 or start + size > len(self.body):
            raise InvalidInput(
                f"expected offsets within the message's {len(self.body):,} bytes, got {start:,} + {size:,}"
            )
        self._budget -= size
        if self._budget < -4096:
            raise InvalidInput("expected a message that decodes to at most 8 times its size, got more")


@dataclass(frozen=True)
class FlatTable:
    """Fields in slot order; None leaves one out. A number is written in 8 bytes, whatever its width."""

    fields: Sequence["Value | int | None"]


@dataclass(frozen=True)
class FlatVector:
    data: bytes
    width: int = 1


Value: TypeAlias = FlatTable | FlatVector | str | bytes | Sequence["Value"]


def build(root: FlatTable) -> tuple[bytes, list[tuple[int, int]]]:
    """The message, and the span of each vector of single bytes in it, in order."""
    out, spans = bytearray(4), []

    def align(size: int, ahead: int = 0) -> None:
        out.extend(bytes(-(len(out) + ahead) % size))

    def link(place: int, value: Value) -> None:
        _U32.pack_into(out, place, write(value) - place)

    def write(value: Value) -> int:
        """A value is written before the values that it refers to, since offsets point forward."""
        links: list[tuple[int, Value]] = []
        if isinstance(value, FlatTable):
            offsets = [0 if field is None else 8 + 8 * slot for slot, field in enumerate(value.fields)]
            align(2)
            slots = len(out)
            out.extend(
                struct.pack(f"<{2 + len(offsets)}H", 4 + 2 * len(offsets), 8 + 8 * len(offsets), *offsets)
            )
            align(8)
            start = len(out)
            out.extend(_I64.pack(start - slots))
            for field in value.fields:
                if not isinstance(field, int | None):
                    links.append((len(out), field))
                out.extend(_I64.pack(field if isinstance(field, int) else 0))
        else:
            align(8 if isinstance(value, FlatVector) else 4, ahead=4)
            start = len(out)
            if isinstance(value, FlatVector):
                out.extend(_U32.pack(len(value.data) // value.width))
                out.extend(value.data)
                if value.width == 1:
                    spans.append((start + 4, len(out)))
            elif isinstance(value, str | bytes):
                data = value.encode(errors="replace") if isinstance(value, str) else value
                out.extend(_U32.pack(len(data)) + data + b"\0")
            else:
                out.extend(_U32.pack(len(value)) + bytes(4 * len(value)))
                links = [(start + 4 + 4 * index, item) for index, item in enumerate(value)]
        for place, item in links:
            link(place, item)
        return start

    link(0, root)
    return bytes(out), spans

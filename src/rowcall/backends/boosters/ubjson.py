"""Reads the part of Universal Binary JSON that XGBoost writes. Its own reader trusts every length."""

import struct
from typing import Any

import numpy as np

_FORMATS = dict(zip("iUIulmLMdD", "bBhHiIqQfd", strict=True))
_NUMBERS = {marker: struct.Struct(f">{code}") for marker, code in _FORMATS.items()}
_CONSTANTS = {"T": True, "F": False, "Z": None}


class Reader:
    """Strings come as text, and arrays of one type as NumPy's. Bad bytes raise `ValueError`."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = memoryview(data), 0

    def value(self) -> Any:
        marker = chr(self._take(1)[0])
        if number := _NUMBERS.get(marker):
            return number.unpack(self._take(number.size))[0]
        if marker == "S":
            return self._text()
        if marker == "[":
            return self._array()
        if marker == "{":
            members = {}
            while not self._skips(b"}"):
                key = self._text()
                members[key] = self.value()
            return members
        if marker not in _CONSTANTS:
            raise ValueError(f"byte {self._at - 1:,} starts no value")
        return _CONSTANTS[marker]

    def _array(self) -> Any:
        number = _NUMBERS[chr(self._take(1)[0])] if self._skips(b"$") else None
        if not self._skips(b"#"):
            raise ValueError(f"the array at byte {self._at:,} has no length")
        count = self.value()
        if number:
            return np.frombuffer(self._take(count * number.size), number.format)
        return [self.value() for _ in range(count)]

    def _text(self) -> str:
        return str(self._take(self.value()), errors="replace")

    def _skips(self, marker: bytes) -> bool:
        found = self._data[self._at : self._at + 1] == marker
        self._at += found
        return found

    def _take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._data) - self._at:
            raise ValueError("it is cut short")
        self._at += size
        return self._data[self._at - size : self._at]

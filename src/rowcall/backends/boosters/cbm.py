"""CatBoost follows the indices in a .cbm file unchecked, so one that is wrong would end the process.

After its magic, the file has the trees and then any tables of category statistics. Each is a FlatBuffer that
follows its length, and whose fields are known by their places in CatBoost's schema.
"""

import re
from typing import Any

import numpy as np

from rowcall.backends.boosters.tree_checks import require, within

_MOST_COLUMNS, _MOST_DEPTH = 2**22, 16
_BUCKET = np.dtype([("hash", "<u8"), ("row", "<u4")])
_EMPTY = 2**64 - 1
_HEADLESS_DICTIONARY = re.compile(rb"MMapDictionary\0\0.{8}\0{8}", re.S)  # its size, and its header's


class _Table:
    """Reading outside the buffer raises `ValueError`."""

    def __init__(self, data: memoryview, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + self._read(pointer, "<u4")
        layout = self._at - self._read(self._at, "<i4")
        self._fields = self._values(layout + 4, "<u2", self._read(layout, "<u2") // 2 - 2).tolist()

    def number(self, field: int, default: int = 0, dtype: str = "<i4") -> int:
        return self._read(at, dtype) if (at := self._place(field)) else default

    def array(self, field: int, dtype: Any = "<i4") -> Any:
        start, count = self._vector(field)
        return self._values(start, dtype, count)

    def table(self, field: int) -> "_Table":
        require(bool(at := self._place(field)), "its layout")
        return _Table(self._data, at)

    def tables(self, field: int) -> list["_Table"]:
        start, count = self._vector(field)
        return [_Table(self._data, start + 4 * place) for place in range(count)]

    def _place(self, field: int) -> int:
        return self._at + self._fields[field] if field < len(self._fields) and self._fields[field] else 0

    def _vector(self, field: int) -> tuple[int, int]:
        if not (at := self._place(field)):
            return 0, 0
        start = at + self._read(at, "<u4")
        return start + 4, self._read(start, "<u4")

    def _read(self, at: int, dtype: str) -> int:
        return int(self._values(at, dtype, 1)[0])

    def _values(self, at: int, dtype: Any, count: int) -> Any:
        end = at + count * np.dtype(dtype).itemsize
        require(0 <= at <= end <= len(self._data), "its layout")
        return np.frombuffer(self._data[at:end], dtype)


def check_catboost(data: bytes) -> None:
    """It raises `ValueError` for a damaged file."""
    rest = memoryview(data)[4:]

    def take(size: int) -> memoryview:
        nonlocal rest
        if size > len(rest):
            raise ValueError("it is cut short")
        taken, rest = rest[:size], rest[size:]
        return taken

    def count() -> int:
        return int.from_bytes(take(4), "little")

    core, classes = _Table(trees := take(count())), {}
    if len(core.array(3)) and b"static_provider_v1" in bytes(trees):  # among the names of the later parts
        classes = dict(_statistics(_Table(take(count()))) for _ in range(count()))
    if _HEADLESS_DICTIONARY.search(rest):
        raise ValueError(
            "CatBoost cannot save text features again once it has loaded or copied them. Save the model as "
            ".cbm right after training and load that file, or load a function that calls it"
        )
    _check_trees(core.table(1), _check_features(core.table(1), classes))


def _check_features(trees: _Table, classes: dict[object, int]) -> int:
    """Gives the number of conditions that a tree may test."""
    numbers, categories, columns = trees.tables(5), trees.tables(4), list[int]()
    for features, first in ((numbers, 1), (categories, 0), (trees.tables(12), 0), (trees.tables(18), 0)):
        own, flat = ([each.number(field, -1) for each in features] for field in (first, first + 1))
        in_order = all(places == sorted(set(places)) for places in (own, flat))
        require(in_order and within(np.subtract(flat, own), 0, _MOST_COLUMNS), "its list of columns")
        columns += flat
        require(within(own, 0, _MOST_COLUMNS) and len(set(columns)) == len(columns), "its list of columns")
    used = {each.number(0, -1) for each in categories if each.number(3, 1, "u1")}
    one_hots, statistics = trees.tables(6), trees.tables(7)
    require({each.number(0, -1) for each in one_hots} <= used, "a list of categories")
    for each in (each.table(0) for each in statistics):
        key = _key(base := each.table(0))
        sound = set(base.table(0).array(0).tolist()) <= used and 0 <= each.number(1) < classes.get(key, 0)
        require(sound, "a statistic of categories")
    lists = (numbers, 3), (trees.tables(13), 3), (one_hots, 1), (statistics, 1)
    return sum(len(each.array(field)) for features, field in lists for each in features)


def _check_trees(trees: _Table, conditions: int) -> None:
    scores, values = trees.number(0), len(trees.array(8, "<f8"))
    splits, sizes, starts = (trees.array(field).astype(np.int64) for field in (1, 2, 3))
    steps, leaves = trees.array(10, "<2u2").reshape(-1, 2), trees.array(11, "<u4")
    require(0 < scores <= max(values, len(trees.array(16, "<f8")), 1), "the number of its classes")
    require(within(splits, 0, max(conditions, bool(len(steps)))), "a tree's condition")
    is_whole = np.array_equal(starts, sizes.cumsum() - sizes) and sizes.sum() == len(splits)
    if not len(steps) and not len(leaves):  # each tree tests one condition on each level
        is_whole = is_whole and within(sizes, 0, _MOST_DEPTH + 1) and (2**sizes).sum() * scores == values
    else:
        is_whole = is_whole and within(sizes, 1, len(splits) + 1)
        require(bool(is_whole) and len(steps) == len(leaves) == len(splits), "a tree")
        left_in_tree = (starts + sizes).repeat(sizes) - np.arange(len(steps))
        is_whole = (steps.max(axis=1) < left_in_tree).all()
        is_whole &= within(leaves[steps.min(axis=1) == 0], 0, values - scores + 1)
    require(bool(is_whole) and len(trees.array(9, "<f8")) in (0, values // scores), "a tree")


def _statistics(table: _Table) -> tuple[object, int]:
    """What the table is for, and how many classes it counts."""
    base, index, classes = table.table(0), table.array(1, "u1"), table.number(4)
    kind, buckets = base.number(1, dtype="u1"), index[: len(index) - len(index) % 12].view(_BUCKET)
    size = 4 * classes if kind < 2 else 8 if kind < 4 else 4  # counts by class, a mean, or one count
    rows = buckets["row"][buckets["hash"] != _EMPTY]
    # A search goes round the buckets until it finds its hash or an empty one.
    sound = len(rows) < len(buckets) and len(buckets).bit_count() == 1 and size > 0
    require(sound and within(rows, 0, len(table.array(2, "u1")) // size), "a table of categories")
    return _key(base), max(classes, 1) if kind < 2 else _MOST_COLUMNS


def _key(base: _Table) -> object:
    parts = (base.table(0).array(field, dtype).tobytes() for field, dtype in enumerate(("<i4", "<i8", "<i8")))
    return *parts, base.number(1, dtype="u1"), base.number(2)

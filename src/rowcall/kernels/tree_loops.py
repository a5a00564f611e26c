"""Three loops that add up decision trees, and the columns of integers that they test.

Every split is one test, `(column & mask) > bound`, and a row that passes it goes right.
- A number becomes its bin: the count of its thresholds that lie below it, which loses nothing. That is stored
  twice, with a gap as 0 and as the largest integer, and a split reads the copy that sends gaps its way.
- A category's code becomes words, with one bit for each set of categories that some split tests.

Leaves are added tree by tree in the type of the scores, so that a sum has the bits of a plain loop.
Indices are unsigned, or Numba would test each one for a negative value, and no loop would be vectorised.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types, uint32, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from rowcall.kernels.compiler import kernels_by_type, step
from rowcall.tensors import Array

WALK, DESCEND, SWEEP = range(3)
SWEPT_ROWS = 256  # the state of so many rows fits in a CPU's vector registers
SCRATCH_ROWS = 5
_BYTES = "mask", "bound", "first", "right"
MAX_CODE = 1 << 24  # float32 holds the whole numbers up to this

#: A feature that is compared with thresholds. `grid` and `cuts` are where its own start in those arrays.
BINNED = np.dtype(
    [
        ("low", "f8"),
        ("scale", "f8"),
        *((name, "u4") for name in ("feature", "cells", "grid", "cuts", "steps")),
    ],
    align=True,
)
#: A feature that is tested for sets. It has `width` words for each code up to `other`, and then for a gap.
CODED = np.dtype([(name, "u4") for name in ("feature", "column", "width", "words", "other")], align=True)
#: A split's children are `child` and the node after it. A leaf has no mask, and `bound` is its number.
NODE = np.dtype([(name, "u4") for name in ("column", "mask", "bound", "child")], align=True)
#: `splits` and `leaves` are where its own start. It adds to the score `target` and to those after it.
TREE = np.dtype([(name, "u4") for name in ("target", "leaves", "splits", "split_count")], align=True)
#: One byte of a column: `(column >> shift & mask) - start`, held between 0 and 255.
PLANE = np.dtype([(name, "u4") for name in ("column", "shift", "mask", "start")], align=True)
#: A split for the sweep. `first` and `right` number the leftmost leaves of it and of its right child.
SPLIT = np.dtype([("plane", "u4"), *((name, "u1") for name in _BYTES)], align=True)


@kernels_by_type
def add_trees(
    features: Array,
    doubtful: Array,
    loop: int,
    columns: Array,
    room: Array,
    totals: Array,
    binned: Array,
    cuts: Array,
    coded: Array,
    integers: Array,
    trees: Array,
    nodes: Array,
    planes: Array,
    splits: Array,
    leaves: Array,
    base: Array,
    scores: Array,
) -> None:
    """Fill `scores`, of shape [rows, scores], from `features`, of shape [features, rows].

    `columns`, `room` and `totals` hold a block of rows while it works: `Forest` says how large they are.
    A row whose category is no code is marked in `doubtful`.
    """
    rows, block, scratch = len(scores), columns.shape[1], columns[-SCRATCH_ROWS:]
    for begin in range(0, rows, block):
        end = min(rows, begin + block)
        count = uint64(end - begin)
        for n in range(len(binned)):
            values = features[binned[n].feature, begin:end]
            _bin(values, binned[n], integers, cuts, columns[2 * n], columns[2 * n + 1])
        for each in coded:
            _look_up(
                features[each.feature, begin:end], each, integers, scratch[0], columns, doubtful[begin:end]
            )
        for score in range(uint64(len(base))):
            for row in range(count):
                totals[score, row] = base[score]
        if loop == SWEEP:
            _sweep(columns, room, planes, trees, splits, leaves, totals, count)
        elif loop == DESCEND:
            _descend(columns, trees, nodes, leaves, totals, count, scratch)
        else:
            _walk(columns, trees, nodes, leaves, totals, count)
        for score in range(uint64(len(base))):
            for row in range(count):
                scores[uint64(begin) + row, score] = totals[score, row]


@step
def _bin(values: Array, own: Any, grid: Array, cuts: Array, low: Array, high: Array) -> None:
    """An even grid over the thresholds gives a first bin, and a binary search with no branch ends there."""
    count, origin, scale, last = uint64(len(values)), own.low, own.scale, own.cells - 1.0
    first_cell, first_cut = uint64(own.grid), uint64(own.cuts)
    for row in range(count):
        cell = (values[row] - origin) * scale
        cell = cell if cell > 0.0 else 0.0  # also for a gap
        low[row] = np.int32(cell if cell < last else last)
    for row in range(count):
        low[row] = grid[first_cell + uint64(low[row])]
    for remaining in range(own.steps, 0, -1):
        half = uint32(1 << (remaining - 1))
        probe = first_cut + uint64(half) - uint64(1)
        for row in range(count):
            low[row] += half * uint32(cuts[probe + uint64(low[row])] < values[row])
    for row in range(count):
        high[row] = low[row] if values[row] == values[row] else uint32(0xFFFFFFFF)


@step
def _look_up(values: Array, own: Any, words: Array, places: Array, columns: Array, doubtful: Array) -> None:
    count, other, width = uint64(len(values)), np.float64(own.other), own.width
    for row in range(count):
        value = values[row]
        is_code = (value >= 0.0) & (value < MAX_CODE) & (value == np.floor(value))
        doubtful[row] |= (value == value) & ~is_code
        places[row] = np.int32((value if value < other else other) if is_code else other + 1.0) * width
    for word in range(uint64(width)):
        column, first = columns[uint64(own.column) + word], uint64(own.words) + word
        for row in range(count):
            column[row] = words[first + uint64(places[row])]


@step
def _walk(columns: Array, trees: Array, nodes: Array, leaves: Array, totals: Array, count: int) -> None:
    """One row after another, which has no fixed cost."""
    for row in range(count):
        for tree in range(uint64(len(trees))):
            node = nodes[tree]
            while node.mask:
                node = nodes[
                    uint64(node.child) + uint64((columns[node.column, row] & node.mask) > node.bound)
                ]
            for score in range(uint64(leaves.shape[1])):
                totals[uint64(trees[tree].target) + score, row] += leaves[node.bound, score]


@step
def _descend(
    columns: Array, trees: Array, nodes: Array, leaves: Array, totals: Array, count: int, scratch: Array
) -> None:
    """All the rows go down one level at a time, with no branch to mispredict. Those at a leaf drop out."""
    reached = scratch[0]
    for tree in range(uint64(len(trees))):
        rows, at, next_rows, next_at = scratch[1], scratch[2], scratch[3], scratch[4]
        for row in range(count):
            rows[row], at[row] = row, tree
        moving = count
        while moving:
            kept = uint64(0)
            for place in range(moving):
                row, node = rows[place], nodes[at[place]]
                column, mask, bound, child = node.column, node.mask, node.bound, node.child
                next_rows[kept], next_at[kept] = row, child + ((columns[column, row] & mask) > bound)
                reached[row] = bound
                kept += uint64(mask != 0)
            moving, rows, at, next_rows, next_at = kept, next_rows, next_at, rows, at
        for score in range(uint64(leaves.shape[1])):
            total = totals[uint64(trees[tree].target) + score]
            for row in range(count):
                total[row] += leaves[reached[row], score]


@step
def _sweep(
    columns: Array,
    room: Array,
    planes: Array,
    trees: Array,
    splits: Array,
    leaves: Array,
    totals: Array,
    count: int,
) -> None:
    """Every row takes every split, as one byte of a vector. A tree has at most 256 leaves.

    A row's state is the leftmost leaf of the subtree that it has reached. Parents come before their children,
    so a row is at a split just when its state is that split's leftmost leaf.
    """
    tested = room[-np.int64(room.ctypes.data) & 63 :]  # a vector that spans two cache lines is read twice
    for n, plane in enumerate(planes):
        column, own = columns[plane.column], tested[n * SWEPT_ROWS :]
        shift, mask, start = plane.shift, plane.mask, plane.start
        for row in range(uint64(SWEPT_ROWS)):
            value = uint32(uint32(column[row] >> shift) & mask)
            own[row] = min(uint32(max(value, start) - start), uint32(255))
    at, n = tested[len(planes) * SWEPT_ROWS :], 0
    while n < len(trees):
        # Four trees of one score are added in one pass, which spares the totals three loads and three stores.
        group = trees[n : n + 4]
        if len(group) < 4 or not group[0].target == group[1].target == group[2].target == group[3].target:
            group = group[:1]
        for place, tree in enumerate(group):
            _take_splits(tested, splits, tree.splits, tree.split_count, at[place * SWEPT_ROWS :])
        for score in range(uint64(leaves.shape[1])):
            total, first = totals[uint64(group[0].target) + score], leaves[group[0].leaves :, score]
            if len(group) == 1:
                for row in range(count):
                    total[row] += first[at[row]]
                continue
            second, third = leaves[group[1].leaves :, score], leaves[group[2].leaves :, score]
            fourth, apart = leaves[group[3].leaves :, score], uint64(SWEPT_ROWS)
            for row in range(count):
                partial = (
                    total[row] + first[at[row]] + second[at[row + apart]] + third[at[row + apart + apart]]
                )
                total[row] = partial + fourth[at[row + apart + apart + apart]]
        n += len(group)


@intrinsic  # type: ignore[untyped-decorator]
def _take_splits(_: Any, tested: Any, splits: Any, start: Any, count: Any, at: Any) -> Any:
    """The sweep's inner loop, for one tree. As Python, on vectors with a byte for each row, it is:

        at = 0
        for pair in splits[start : start + count].reshape(-1, 2):
            before = at
            for split in pair:
                passes = (tested[split.plane] & split.mask) > split.bound
                at = where(passes & (before == split.first), split.right, at)

    Both splits of a pair are of one level, so the second need not wait for the first.
    Numba would keep `at` in memory, which takes four times as long. LLVM divides these vectors into whatever
    registers the CPU has.
    """
    vector = ir.VectorType(ir.IntType(8), SWEPT_ROWS)

    def build(context: Any, code: Any, signature: Any, arguments: Any) -> None:
        def address(argument: int, kind: Any) -> Any:
            array = context.make_array(signature.args[argument])(context, code, arguments[argument])
            return code.bitcast(array.data, kind.as_pointer())

        def read(number: Any, name: str) -> Any:
            kind, offset = SPLIT.fields[name]  # type: ignore[index, misc]
            split = code.gep(address(1, ir.ArrayType(ir.IntType(8), SPLIT.itemsize)), [number])
            place = cgutils.gep_inbounds(code, split, 0, offset)
            return code.load(code.bitcast(place, ir.IntType(8 * kind.itemsize).as_pointer()))

        def for_each_row(byte: Any) -> Any:
            lone = code.insert_element(vector(None), byte, ir.IntType(32)(0))
            return code.shuffle_vector(lone, lone, ir.VectorType(ir.IntType(32), SWEPT_ROWS)(None))

        state = cgutils.alloca_once_value(code, vector(None))
        start, end, two = arguments[2], code.add(arguments[2], arguments[3]), ir.IntType(64)(2)
        with cgutils.for_range_slice(code, start, end, two) as (pair, _):
            before = after = code.load(state)
            for number in pair, code.add(pair, pair.type(1)):
                mask, bound, first, right = (for_each_row(read(number, name)) for name in _BYTES)
                plane = code.load(code.gep(address(0, vector), [read(number, "plane")]), align=1)
                passes = code.icmp_unsigned(">", code.and_(plane, mask), bound)
                after = code.select(code.and_(passes, code.icmp_unsigned("==", before, first)), right, after)
            code.store(after, state)
        code.store(code.load(state), address(4, vector), align=1)

    return types.void(tested, splits, types.int64, types.int64, at), build

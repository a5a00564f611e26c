"""Trees laid out for the loops of `tree_loops`, and the choice among those loops."""

from typing import Any

import numpy as np

from rowcall.kernels import tree_loops as loops
from rowcall.kernels.trees import BadTrees, Trees
from rowcall.tensors import Array

_ALL_BITS = 0xFFFFFFFF
_CELLS_A_CUT, _MOST_CELLS = 8, 1 << 14  # of the grid that finds a number's bin
_MOST_WORDS = 1 << 28  # 1 GiB of bits, one for each category and each set of them
_BLOCK_CELLS = 1 << 18  # columns times rows. A large tree is read from memory once for each block
_FEW_ROWS = 16  # for fewer, a level's fixed cost is more than the branches that it saves
_NO_ROOM = np.empty(0, np.uint8)  # only the sweep needs any


class Forest:
    """Adds the trees to `base`, in their order and in the type of `base`. It can be pickled."""

    def __init__(self, trees: Trees, base: Array) -> None:
        if trees.targets.min() < 0 or trees.targets.max() + trees.value.shape[1] > len(base):
            raise BadTrees("a tree adds to a score that the model does not have")
        is_split, nodes = trees.child >= 0, np.zeros(len(trees.child), loops.NODE)
        self.width = int(trees.feature.max()) + 1 if is_split.any() else 0
        binned, cuts, grid = _bins(trees, np.flatnonzero(is_split & (trees.member_set < 0)), nodes)
        coded, words = _words(trees, np.flatnonzero(trees.member_set >= 0), nodes, 2 * len(binned), len(grid))
        self._columns = 2 * len(binned) + int(coded["width"].sum()) + loops.SCRATCH_ROWS
        self._most_rows = 64 + _BLOCK_CELLS // (self._columns + 3)  # in a block

        tree_of, first, counts = _number_leaves(trees)
        table = np.zeros(len(counts), loops.TREE)
        table["target"], table["leaves"] = trees.targets, counts.cumsum() - counts
        leaf = (table["leaves"][tree_of] + first)[~is_split]
        nodes["child"], nodes["bound"][~is_split] = trees.child.clip(0), leaf
        leaves = np.empty((len(leaf), trees.value.shape[1]), base.dtype)
        leaves[leaf] = trees.value[~is_split]

        #: Those that can run these trees. The last is the fastest for many rows.
        self.loops = [loops.WALK, loops.DESCEND, *[loops.SWEEP] * int(counts.max() <= 256)]
        swept = _in_pairs(trees, tree_of) if loops.SWEEP in self.loops else np.empty(0, int)
        planes, splits = _bytes(nodes[swept])
        splits["first"], splits["right"] = first[swept], first[trees.child[swept] + 1]
        table["split_count"] = np.bincount(tree_of[swept], minlength=len(table))
        table["splits"] = table["split_count"].cumsum() - table["split_count"]

        # One step of a walk takes about as long as sweeping a whole block through one split.
        # A walk adds a leaf for each tree too, and the sweep makes each plane for a whole block.
        steps, sweep = np.log2(counts).sum() + len(counts), len(splits) + 8 * len(planes)
        self._walked_rows = sweep / steps if len(splits) else _FEW_ROWS
        self._room = (len(planes) + 5) * loops.SWEPT_ROWS
        self._base, integers = np.array(base), np.concatenate([grid, words])
        tests, layouts = (binned, cuts, coded, integers), (nodes, planes, splits, leaves)
        self._arrays = *tests, table, *layouts, self._base
        self._without_trees = *tests, table[:0], *layouts, self._base[:0]
        self.nodes = nodes

    def __call__(self, features: Array, doubtful: Array, loop: int | None = None) -> Array:
        """The scores, of shape [rows, scores], for float64 features of shape [features, rows].

        A row whose category is not a whole number from 0 to 2^24 is marked in `doubtful`.
        """
        rows, base = self._rows_of(features, doubtful), self._base
        if loop is None:
            loop = loops.WALK if rows <= self._walked_rows else self.loops[-1]
        if loop == loops.SWEEP:
            block, room = loops.SWEPT_ROWS, np.empty(self._room, np.uint8)
        else:
            block, room = min(rows, self._most_rows) or 1, _NO_ROOM
        columns = np.empty((self._columns, block), np.uint32)
        totals, scores = np.empty((len(base), block), base.dtype), np.empty((rows, len(base)), base.dtype)
        loops.add_trees[base.dtype](features, doubtful, loop, columns, room, totals, *self._arrays, scores)
        return scores

    def columns_of(self, features: Array, doubtful: Array, room: int) -> Array:
        """The integers that `nodes` test, of shape [columns, room]. `room` is at least the number of rows."""
        columns = np.zeros((self._columns, room), np.uint32)
        none = np.empty((self._rows_of(features, doubtful), 0), self._base.dtype)  # no totals and no scores
        add_trees = loops.add_trees[none.dtype]
        add_trees(features, doubtful, loops.DESCEND, columns, _NO_ROOM, none, *self._without_trees, none)
        return columns

    def _rows_of(self, features: Array, doubtful: Array) -> int:
        if len(features) < self.width or features.shape[1] != (rows := len(doubtful)):
            raise ValueError(f"expected {self.width} features for {len(doubtful)} rows, got {features.shape}")
        return rows


def _by_feature(trees: Trees, splits: Array) -> list[tuple[int, Array]]:
    features = trees.feature[splits]
    order = features.astype(np.min_scalar_type(features.max(initial=0))).argsort(kind="stable")
    distinct, starts = np.unique(features[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(splits[order], starts[1:]), strict=False))


def _bins(trees: Trees, splits: Array, nodes: Array) -> tuple[Array, Array, Array]:
    """Write the tests of the splits that have a threshold. Returns their features, cuts and grids."""
    binned: list[tuple[Any, ...]] = []
    all_cuts, grids, cut_count, cell_count = [np.empty(0)], [np.empty(0, int)], 0, 0
    for feature, own in _by_feature(trees, splits):
        cuts, nodes["bound"][own] = np.unique(trees.threshold[own], return_inverse=True)
        if np.isnan(cuts[-1]):
            raise BadTrees("a threshold is not a number")
        nodes["column"][own], nodes["mask"][own] = 2 * len(binned) + ~trees.missing_left[own], _ALL_BITS
        # The loop finds a value's cell by the same arithmetic, so a cut in a lower cell lies below the value.
        usual = cuts[np.abs(cuts) < 1e38]
        low, high = (usual[0], usual[-1]) if len(usual) else (0.0, 0.0)
        cells = min(_CELLS_A_CUT * len(cuts), _MOST_CELLS)
        scale = cells / (high - low) if high - low > 1e-100 else 1.0
        with np.errstate(over="ignore"):
            counts = np.bincount(((cuts - low) * scale).clip(0, cells - 1).astype(int), minlength=cells)
        steps = int(counts.max()).bit_length()
        binned.append((low, scale, feature, cells, cell_count, cut_count, steps))
        all_cuts += [cuts, np.full(1 << steps, np.inf)]
        grids.append(counts.cumsum() - counts)
        cut_count, cell_count = cut_count + len(cuts) + (1 << steps), cell_count + cells
    return np.array(binned, loops.BINNED), np.concatenate(all_cuts), np.concatenate(grids).astype(np.uint32)


def _words(trees: Trees, splits: Array, nodes: Array, column: int, start: int) -> tuple[Array, Array]:
    """The same for the splits that have a set. Their columns and words are numbered from those given."""
    coded, tables = [], [np.empty(0, np.uint32)]
    for feature, own in _by_feature(trees, splits):
        kinds = trees.member_set[own] * 4 + trees.inverted[own] * 2 + trees.missing_left[own]
        tests, bit = np.unique(kinds, return_inverse=True)
        nodes["column"][own], nodes["mask"][own] = column + bit // 32, 1 << bit % 32
        sets = [trees.sets[number] for number in (tests // 4).tolist()]
        codes, owner = np.concatenate(sets), np.repeat(np.arange(len(sets)), list(map(len, sets)))
        other, width = int(codes.max(initial=0)) + 1, -(-len(tests) // 32)
        if codes.min(initial=0) < 0 or other > loops.MAX_CODE or start + (other + 2) * width > _MOST_WORDS:
            raise BadTrees("a category's code is out of range")
        table = np.empty((other + 2, width), np.uint32)
        table[:-1], table[-1] = _packed(tests & 2 == 0), _packed(tests & 1 == 0)
        members = np.zeros_like(table)
        np.bitwise_or.at(members, (codes, owner // 32), (1 << owner % 32).astype(np.uint32))
        coded.append((feature, column, width, start, other))
        tables.append((table ^ members).ravel())
        column, start = column + width, start + table.size
    return np.array(coded, loops.CODED), np.concatenate(tables)


def _packed(bits: Array) -> Array:
    return np.packbits(np.pad(bits, (0, -len(bits) % 32)), bitorder="little").view("<u4")


def _number_leaves(trees: Trees) -> tuple[Array, Array, Array]:
    """Each node's tree, the number of its leftmost leaf in that tree, and each tree's count of leaves."""
    levels, child, roots = trees.splits_by_level(), trees.child, len(trees.targets)
    counts, first, tree_of = np.ones(len(child), int), np.zeros(len(child), int), np.arange(len(child))
    for splits in reversed(levels):
        counts[splits] = counts[child[splits]] + counts[child[splits] + 1]
    for splits in levels:
        left = child[splits]
        first[left], first[left + 1] = first[splits], first[splits] + counts[left]
        tree_of[left] = tree_of[left + 1] = tree_of[splits]
    return tree_of, first, counts[:roots]


def _in_pairs(trees: Trees, tree_of: Array) -> Array:
    """The splits, by tree and by level. A level with an odd number has its last twice, which does no harm."""
    levels = []
    for splits in trees.splits_by_level():
        counts, times = np.unique(tree_of[splits], return_counts=True)[1], np.ones(len(splits), int)
        times[counts.cumsum() - 1] += counts % 2
        levels.append(splits.repeat(times))
    splits = np.concatenate(levels)
    return splits[tree_of[splits].argsort(kind="stable")]


def _bytes(nodes: Array) -> tuple[Array, Array]:
    """The same tests on single bytes: a window of 255 bins, or eight of a word's bits."""
    is_bin, splits = nodes["mask"] == _ALL_BITS, np.zeros(len(nodes), loops.SPLIT)
    part = np.where(is_bin, nodes["bound"] // 255, np.log2(nodes["mask"]).astype(int) // 8)
    keys = nodes["column"].astype(np.int64) << 32 | part
    _, firsts, splits["plane"] = np.unique(keys, return_index=True, return_inverse=True)
    splits["mask"] = np.where(is_bin, 255, nodes["mask"] >> 8 * part * ~is_bin)
    splits["bound"] = nodes["bound"] % 255
    planes, is_bin, part = np.zeros(len(firsts), loops.PLANE), is_bin[firsts], part[firsts]
    planes["column"], planes["mask"] = nodes["column"][firsts], np.where(is_bin, _ALL_BITS, 255)
    planes["shift"], planes["start"] = 8 * part * ~is_bin, 255 * part * is_bin
    return planes, splits

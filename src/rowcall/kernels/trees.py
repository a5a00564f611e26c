"""Decision trees of any library, as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from rowcall.tensors import Array


class BadTrees(ValueError):
    """The arrays are no trees: an index is out of range, or a node has two parents."""


@dataclass(frozen=True)
class Tree:
    """Each array has an entry for each node. Node 0 is the root, and a leaf's `left` is negative."""

    left: Array
    right: Array
    feature: Array
    threshold: Array
    missing_left: Array
    value: Array  # [nodes, scores]: what a leaf adds to the score `target`, and to those after it
    cover: Array  # the weight of the training rows that reached it, as the library's own TreeSHAP counts it
    target: int = 0
    members: dict[int, Any] = field(default_factory=dict)  # by node: the codes of its set of categories


@dataclass(frozen=True)
class Trees:
    """The nodes that a row can reach, level by level: the roots, then their children in pairs, and so on.

    A row goes left if its feature is at most the threshold, or is one of the codes `sets[member_set]`.
    """

    targets: Array  # of each tree
    level_starts: Array
    child: Array  # the left one, or -1 for a leaf
    feature: Array
    threshold: Array
    missing_left: Array
    member_set: Array  # -1 where a threshold decides
    inverted: Array  # the set holds the codes that go right
    sets: Sequence[Array]
    value: Array
    cover: Array

    @classmethod
    def of(cls, trees: Sequence[Tree], width: int, *, members_go_right: bool = False) -> "Trees":
        """Checks every index. The trees take `width` features."""
        names = [each.name for each in fields(Tree)[:7]]
        sizes = np.array([len(tree.left) for tree in trees])
        if not sizes.all() or any(len(getattr(t, name)) != len(t.left) for t in trees for name in names):
            raise BadTrees("a tree has no nodes, or its arrays differ in length")
        left, right, feature, threshold, missing_left, value, cover = (
            np.concatenate([getattr(tree, name) for tree in trees]) for name in names
        )
        roots = sizes.cumsum() - sizes
        is_split, size, offset = left >= 0, np.repeat(sizes, sizes), np.repeat(roots, sizes)
        sound = (left < size) & (right >= 0) & (right < size) & (feature >= 0) & (feature < width)
        children = np.stack([left + offset, right + offset], axis=1)
        levels, seen = [roots], len(roots)
        while len(parents := levels[-1][is_split[levels[-1]]]) and seen <= len(left):
            if not sound[parents].all():
                raise BadTrees("a split points outside its tree or the features")
            levels.append(children[parents].ravel())
            seen += len(levels[-1])
        if np.bincount(order := np.concatenate(levels)).max() > 1:
            raise BadTrees("the nodes do not form trees")

        member_set, numbers = np.full(len(left), -1), dict[bytes, int]()
        for root, tree in zip(roots.tolist(), trees, strict=True):
            for node, codes in tree.members.items():
                if not 0 <= node < len(tree.left):
                    raise BadTrees("a set of categories belongs to no node")
                member_set[root + node] = numbers.setdefault(
                    np.asarray(codes, np.int64).tobytes(), len(numbers)
                )
        is_split = is_split[order]
        return cls(
            targets=np.array([tree.target for tree in trees]),
            level_starts=np.cumsum([0, *map(len, levels)]),
            child=np.where(is_split, len(roots) + 2 * (is_split.cumsum() - 1), -1),
            feature=np.where(is_split, feature[order], 0).astype(np.int64),
            threshold=threshold[order].astype(float),
            missing_left=missing_left[order].astype(bool),
            member_set=np.where(is_split, member_set[order], -1),
            inverted=np.full(len(order), members_go_right),
            sets=[np.frombuffer(codes, np.int64) for codes in numbers],
            value=value[order],
            cover=cover[order].astype(float),
        )

    def features(self) -> list[int]:
        """Those that some split tests."""
        return [int(feature) for feature in np.flatnonzero(np.bincount(self.feature[self.child >= 0]))]

    def splits_by_level(self) -> list[Array]:
        levels = zip(self.level_starts[:-1], self.level_starts[1:], strict=True)
        return [start + np.flatnonzero(self.child[start:stop] >= 0) for start, stop in levels]


def codes_in(bitset: Array) -> Array:
    """The bits that are set in these words of 32."""
    return np.flatnonzero(np.unpackbits(bitset.astype("<u4").view(np.uint8), bitorder="little"))


def as_if_float32(threshold: Any, *, strict: bool = False) -> Array:
    """The largest doubles that, rounded to float32, are at most `threshold`, or below it if `strict`.

    A library that rounds its features first then takes the same side as one that compares them with these.
    """
    with np.errstate(over="ignore"):
        wide, rounded = np.asarray(threshold, float), np.asarray(threshold, np.float32)
        too_high = rounded >= wide if strict else rounded > wide
        last = np.where(too_high, np.nextafter(rounded, np.float32(-np.inf)), rounded)
        middle = (last.astype(float) + np.nextafter(last, np.float32(np.inf))) / 2
        return np.asarray(np.where(middle.astype(np.float32) == last, middle, np.nextafter(middle, -np.inf)))

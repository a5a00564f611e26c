"""Trees laid out for the loops of `shap_loops`."""

import numpy as np
from numpy.polynomial.legendre import leggauss

from rowcall.kernels import shap_loops as loops
from rowcall.kernels.forest import Forest
from rowcall.kernels.trees import Trees
from rowcall.tensors import Array

FEW_ROWS = 3  # take less time one by one than a whole vector of rows


class TreeShap:
    """Each feature of `trees` is a player, and adds to the one of `width` sums that `groups` gives it.

    `forest` has the same nodes, whose tests may read other features. It can be pickled.
    """

    def __init__(self, trees: Trees, forest: Forest, groups: Array, width: int) -> None:
        if not ((groups >= 0) & (groups < width)).all():
            raise ValueError("a feature adds to no contribution")
        child, levels, roots = trees.child, trees.splits_by_level(), len(trees.targets)
        splits = np.flatnonzero(child >= 0)
        pairs = child[splits, None] + [0, 1]
        # Each node's part of its parent's training weight.
        share, cover = np.ones(len(child)), trees.cover[pairs].clip(1e-300)
        share[pairs] = cover / cover.sum(axis=1, keepdims=True)
        earlier = _earlier(trees, splits, pairs)

        is_leaf = child[pairs] < 0
        goes_down, mean = np.zeros(len(child), int), trees.value.astype(float)
        goes_down[splits] = ~is_leaf.all(axis=1)
        count = goes_down + (child >= 0)  # of the steps in each subtree
        for own in reversed(levels):
            left, right = child[own], child[own] + 1
            count[own] += count[left] + count[right]
            mean[own] = share[left, None] * mean[left] + share[right, None] * mean[right]
        start, place, players = np.zeros((3, len(child)), int)
        tree, z = np.arange(len(child)), np.ones(len(child))
        start[:roots] = count[:roots].cumsum() - count[:roots]
        for depth, own in enumerate(levels, 1):
            for side, nodes in enumerate([child[own], child[own] + 1]):
                start[nodes] = start[own] + goes_down[own] + side * count[child[own]]
                place[nodes], tree[nodes] = 2 * depth + side, tree[own]
                z[nodes], players[nodes] = z[earlier[own]] * share[nodes], players[own] + (earlier[own] == 0)

        table = np.zeros(roots, loops.TREE)
        table["start"], table["stop"], table["target"] = start[:roots], count[:roots].cumsum(), trees.targets
        np.maximum.at(table["points"], tree, (players + 1) // 2)
        most = table["points"].max()
        rules = np.zeros((most + 1, 2, most + loops.POINTS), np.float32)
        rules[:, 0] = 0.5  # with no weight, it fills up a vector
        for points in range(1, most + 1):
            rules[points, :, :points] = (leggauss(points) + np.array([[1], [0]])) / 2

        visit = np.zeros(len(splits), loops.STEP)
        for name in "column", "mask", "bound":
            visit[name] = forest.nodes[name][splits]
        visit["group"], visit["place"] = groups[trees.feature[splits]], place[splits]
        visit["earlier"], visit["z"] = place[earlier[splits]], z[earlier[splits]]
        visit["share"], visit["flags"] = (
            share[pairs[:, 0]],
            is_leaf @ [loops.LEFT_IS_LEAF, loops.RIGHT_IS_LEAF],
        )
        steps, up = np.zeros(count[:roots].sum(), loops.STEP), (start + count - 1)[splits]
        steps[start[splits]], steps["flags"] = visit, loops.DOWN
        steps[up] = visit
        # Leaves are measured from their tree's mean, and in units of the largest, to keep float32's digits.
        values = (mean[pairs] - mean[tree[pairs]]) * is_leaf[:, :, None]
        self._unit = float(np.abs(values).max(initial=0)) or 1.0
        leaves = np.zeros((mean.shape[1], len(steps), 2), np.float32)
        leaves[:, up] = values.transpose(2, 0, 1) / self._unit

        #: The trees' sum for each score, averaged over the rows of training.
        self.mean = np.zeros(trees.targets.max() + mean.shape[1])
        np.add.at(self.mean, trees.targets[:, None] + np.arange(mean.shape[1]), mean[:roots])
        self._forest, self._width, self._arrays = forest, width, (table, steps, leaves, rules)
        self._room = int(place.max() + 2) * len(rules) * loops.ROWS + 16

    def __call__(self, features: Array, doubtful: Array, score: int) -> Array:
        """The contributions to one score, of shape [width, rows]. The arguments are those of the forest."""
        rows, add, room = len(doubtful), loops.add_for_one, np.empty(self._room, np.float32)
        if rows > FEW_ROWS:
            rows, add = -(-rows // loops.ROWS) * loops.ROWS, loops.add_for_many
        columns, totals = self._forest.columns_of(features, doubtful, rows), np.zeros((self._width, rows))
        add(columns, *self._arrays, score, room, totals)
        return totals[:, : len(doubtful)] * self._unit


def _earlier(trees: Trees, splits: Array, pairs: Array) -> Array:
    """For each split, the child by which its path left the last split on the same feature. Or else 0."""
    parent, earlier = np.full(len(trees.child), -1), np.zeros(len(trees.child), int)
    parent[pairs] = splits[:, None]
    above = splits
    while len(splits := splits[has_parent := parent[above] >= 0]):
        above = above[has_parent]
        found = trees.feature[parent[above]] == trees.feature[splits]
        earlier[splits[found]] = above[found]
        splits, above = splits[~found], parent[above[~found]]
    return earlier

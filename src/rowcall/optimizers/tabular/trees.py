"""Decision trees of any library as one `TreeEnsemble` operator on ONNX Runtime."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from rowcall.backends.onnx.session import open_session
from rowcall.device import Device
from rowcall.optimizers.tabular.signals import Deferred, require
from rowcall.tensors import Array

MAX_NODES, MAX_TREES = 250_000, 3_000  # a graph of more takes too long to build
MAX_DEPTH = 500  # ONNX Runtime reads a tree by recursion, with up to 1 KB of stack for each level
MAX_CELLS = 1 << 22  # in a lookup table, or in an array that a batch needs
_MAX_CODE = 1 << 24  # float32 holds the whole numbers up to this


@dataclass
class Tree:
    """Each array has an entry for each node. Node 0 is the root, and a leaf's `left` is negative."""

    left: Array
    right: Array
    feature: Array
    threshold: Array
    missing_left: Array
    value: Array  # [nodes], added to the score `target`; or [nodes, scores]
    target: int = 0
    members: Mapping[int, frozenset[int]] = field(default_factory=dict)  # the category codes that go left


def constant(value: Any, target: int) -> Tree:
    """The operator has no tree without a split."""
    zeros = np.zeros(3, int)
    children = np.array([1, -1, -1]), np.array([2, -1, -1])
    return Tree(*children, zeros, zeros, zeros, np.array([value] * 3), target)


def codes_in(bitset: Array) -> frozenset[int]:
    """The bits that are set in these words of 32."""
    bits = np.unpackbits(bitset.astype("<u4").view(np.uint8), bitorder="little")
    return frozenset(np.flatnonzero(bits).tolist())


def require_size(nodes: int, trees: int = 0) -> None:
    require(nodes <= MAX_NODES, f"its trees have more than {MAX_NODES:,} nodes")
    require(trees <= MAX_TREES, f"it has more than {MAX_TREES:,} trees")


class TreeGraph:
    """Adds up the trees in their order and in `dtype`, as the libraries do, so that the bits are theirs.

    A row goes left if its value is at most the threshold, or below it if `strict`. With `rounds`, the value
    is first rounded to float32.
    """

    def __init__(
        self,
        trees: Sequence[Tree],
        width: int,
        *,
        dtype: type = np.float64,
        rounds: bool = False,
        strict: bool = False,
    ) -> None:
        require_size(sum(len(tree.left) for tree in trees), len(trees) - len({t.target for t in trees}))
        trees = [tree if tree.left[0] >= 0 else constant(tree.value[0], tree.target) for tree in trees]
        self.width, self.dtype, self._rounds = width, dtype, rounds
        sizes = [len(tree.left) for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        left, right, feature, threshold, missing_left, value = (
            np.concatenate([getattr(tree, name) for tree in trees])
            for name in ("left", "right", "feature", "threshold", "missing_left", "value")
        )
        splits, offsets = left >= 0, np.repeat(roots, sizes)
        left, right, feature = left + offsets, right + offsets, feature.astype(np.int64)
        parents = np.bincount(np.concatenate([roots, left[splits], right[splits]]))
        require(parents.max() == 1, "its nodes do not form trees")
        level = roots
        for _ in range(MAX_DEPTH):
            if len(level := level[splits[level]]):
                level = np.concatenate([left[level], right[level]])
        require(not splits[level].any(), f"it has a tree of more than {MAX_DEPTH} levels")
        threshold = threshold.astype(dtype)
        members = {
            root + n: s for root, tree in zip(roots, trees, strict=True) for n, s in tree.members.items()
        }
        self._nodes = (
            roots,
            splits,
            left,
            right,
            feature.copy(),
            threshold,
            np.isin(np.arange(len(left)), [*members]),
        )
        self._tables = _replace_memberships(members, feature, threshold, width)
        columns = width + sum(table.shape[1] for table in self._tables.values())

        # A leaf of the operator holds one number. For several it holds its own index, with a score a tree.
        self._leaves = value[~splits] if value.ndim == 2 else None
        weights = value[~splits] if value.ndim == 1 else np.arange((~splits).sum())
        targets = [tree.target for tree in trees] if value.ndim == 1 else range(len(trees))
        self.row_cells = columns + (len(trees) * value.shape[1] if value.ndim == 2 else 0)
        place = np.where(splits, splits.cumsum(), (~splits).cumsum()) - 1  # among the splits, or the leaves
        lists = {
            "tree_roots": place[roots],
            "nodes_featureids": feature[splits],
            "nodes_truenodeids": place[left[splits]],
            "nodes_trueleafs": ~splits[left[splits]],
            "nodes_falsenodeids": place[right[splits]],
            "nodes_falseleafs": ~splits[right[splits]],
            "nodes_missing_value_tracks_true": missing_left[splits],
            "leaf_targetids": np.repeat(targets, sizes)[~splits],
        }
        tensors = {
            "nodes_modes": np.full(splits.sum(), strict, np.uint8),
            "nodes_splits": threshold[splits],
            "leaf_weights": weights.astype(dtype),
        }
        self.scores = max(targets) + 1
        self._proto = _serialized(lists, tensors, columns, self.scores)
        self._open()

    def __call__(self, matrix: Array) -> Array:
        """The scores, of shape [rows, scores]."""
        if self._rounds:
            matrix = matrix.astype(np.float32)
        if self._tables:
            columns = [table.take(_codes(matrix[:, n], len(table)), 0) for n, table in self._tables.items()]
            matrix = np.concatenate([matrix, *columns], axis=1, dtype=self.dtype)
        scores: Array = self._session.run(["y"], {"x": np.ascontiguousarray(matrix, self.dtype)}, None)[0]
        if self._leaves is None:
            return scores
        return np.asarray(np.add.reduce(self._leaves.take(scores.T.astype(np.intp), 0), 0))

    def hard_rows(self, count: int, random: np.random.Generator) -> Array:
        """Each follows a path down one tree, and lies on or beside the thresholds that it meets."""
        roots, splits, left, right, feature, threshold, categorical = self._nodes
        matrix = random.integers(0, 3, (count, self.width)).astype(float)
        rows, nodes = np.arange(count), random.choice(roots, count)
        while len(rows):
            value = np.clip(threshold[nodes], -1e30, 1e30).astype(float)  # infinite where only gaps go right
            side = random.integers(-1, 2, len(rows))
            wide = np.spacing(np.abs(value).astype(np.float32))
            value += side * np.where(random.random(len(rows)) < 0.5, wide, np.spacing(np.abs(value)))
            matrix[rows, feature[nodes]] = np.where(categorical[nodes], 0, value)
            nodes = np.where(side > 0, right[nodes], left[nodes])
            rows, nodes = rows[splits[nodes]], nodes[splits[nodes]]
        for column, table in self._tables.items():
            matrix[:, column] = random.integers(0, len(table), count)
        return matrix

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_session", "_nodes")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def _open(self) -> None:
        # The checks of the session's Python wrapper take as long as a hundred trees.
        self._session = open_session(Path("trees"), self._proto, {}, Device(), threads=1)._sess


def _replace_memberships(
    members: Mapping[int, frozenset[int]], feature: Array, threshold: Array, width: int
) -> dict[int, Array]:
    """Turn each test for a set of categories into a plain split of a further column, which is 0 for members.

    ONNX Runtime's own test copies the subtree for each member. Returns those columns for each feature, with
    a row for each code, then one for any higher code, and one for a missing value.
    """
    uses: dict[int, dict[frozenset[int], list[int]]] = defaultdict(lambda: defaultdict(list))
    for node, codes in members.items():
        uses[int(feature[node])][codes].append(node)
    tables, cells = {}, 0
    for column, sets in uses.items():
        height = max(max(codes, default=0) for codes in sets) + 3
        require((cells := cells + height * len(sets)) <= MAX_CELLS, "it has too many categorical splits")
        tables[column] = table = np.ones((height, len(sets)), np.float32)
        for n, (codes, nodes) in enumerate(sets.items()):
            table[list(codes), n], feature[nodes], threshold[nodes] = 0, width + n, 0.5
        table[-1], width = np.nan, width + len(sets)
    return tables


def _codes(column: Array, height: int) -> list[int]:
    values = column.tolist()
    if not all(value != value or (0 <= value < _MAX_CODE and value % 1 == 0) for value in values):
        raise Deferred
    return [min(int(value), height - 2) if value == value else -1 for value in values]


def _serialized(lists: Mapping[str, Array], tensors: Mapping[str, Array], columns: int, scores: int) -> bytes:
    kind = helper.np_dtype_to_tensor_dtype(tensors["leaf_weights"].dtype)
    graph = helper.make_graph(
        [helper.make_node("TreeEnsemble", ["x"], ["y"], domain="ai.onnx.ml", n_targets=scores)],
        "trees",
        [helper.make_tensor_value_info("x", kind, [None, columns])],
        [helper.make_tensor_value_info("y", kind, [None, scores])],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 5)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    attributes = model.graph.node[0].attribute
    for name, array in lists.items():  # `make_attribute` would look at each item's type
        attributes.add(name=name, type=AttributeProto.INTS, ints=array.astype(np.int64).tolist())
    for name, array in tensors.items():
        attributes.add(name=name, type=AttributeProto.TENSOR, t=numpy_helper.from_array(array))
    return bytes(model.SerializeToString())

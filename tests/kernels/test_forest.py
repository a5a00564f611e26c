"""Each loop against a plain walk in Python, on generated trees."""

from dataclasses import replace

import numpy as np
import pytest

from rowcall.kernels import tree_loops
from rowcall.kernels.forest import Forest
from rowcall.kernels.trees import BadTrees, Tree, Trees, as_if_float32

NUMBERS, WIDTH = 4, 6  # the last two features are categories
SPREADS = [
    lambda random, size: random.normal(size=size),
    lambda random, size: random.integers(-3, 4, size) / 2,
    lambda random, size: random.choice([-1, 1], size) * 10 ** random.uniform(-300, 300, size),
    lambda random, size: random.choice([-np.inf, np.inf, 0.0, 5e-324, 1.7e308, -1.7e308], size),
]


def random_tree(random, leaves, scores, target, codes):
    left, open_nodes = [-1], [0]
    for _ in range(leaves - 1):
        left[open_nodes.pop(random.choice([-1, random.integers(len(open_nodes))]))] = len(left)
        open_nodes += [len(left), len(left) + 1]
        left += [-1, -1]
    left, size = np.array(left), len(left)
    feature = random.integers(WIDTH, size=size)
    threshold = np.choose(feature % NUMBERS, [spread(random, size) for spread in SPREADS])
    coded = np.flatnonzero((feature >= NUMBERS) & (left >= 0)).tolist()
    members = {n: random.integers(codes, size=random.integers(codes)) for n in coded}
    values = random.normal(size=(size, scores)).astype(np.float32)
    return Tree(
        left, left + 1, feature, threshold, random.random(size) < 0.5, values, np.ones(size), target, members
    )


def leaf_of(tree, row, members_go_right):
    node = 0
    while tree.left[node] >= 0:
        value = row[tree.feature[node]]
        if value != value:
            goes_left = tree.missing_left[node]
        elif node in tree.members:
            goes_left = (value in tree.members[node]) != members_go_right
        else:
            goes_left = value <= tree.threshold[node]
        node = tree.left[node] if goes_left else tree.right[node]
    return tree.value[node]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("count", "leaves", "scores", "codes", "rows"),
    [
        (3, 1, 1, 2, 5),
        (1, 2, 1, 2, 1),
        (9, 20, 1, 5, 257),
        (7, 31, 3, 40, 600),
        (22, 256, 1, 300, 300),  # over 255 thresholds of one feature, and over 32 sets
        (3, 257, 1, 9, 255),
        (2, 3000, 2, 700, 300),
    ],
)
def test_each_loop_gives_the_bits_of_a_plain_walk(dtype, count, leaves, scores, codes, rows):
    random, members_go_right = np.random.default_rng(leaves), dtype is np.float32
    trees = [random_tree(random, leaves, scores, n % 2, codes) for n in range(count)]
    matrix = random.integers(codes + 2, size=(rows, WIDTH)).astype(float)
    for feature, spread in enumerate(SPREADS):
        cuts = np.concatenate([spread(random, 9), *(t.threshold[t.feature == feature] for t in trees)])
        near = random.choice(cuts, rows)
        matrix[:, feature] = np.nextafter(
            near, np.choose(random.integers(3, size=rows), [-np.inf, near, np.inf])
        )
    matrix[random.random(matrix.shape) < 0.1] = np.nan
    base = random.normal(size=scores + 1).astype(dtype)
    right = np.tile(base, (rows, 1))
    for tree in trees:
        right[:, tree.target :][:, :scores] += [leaf_of(tree, row, members_go_right) for row in matrix]

    forest = Forest(Trees.of(trees, WIDTH, members_go_right=members_go_right), base)
    assert (tree_loops.SWEEP in forest.loops) == (leaves <= 256)
    for loop in [None, *forest.loops]:
        doubtful = np.zeros(rows, bool)
        np.testing.assert_array_equal(forest(matrix.T.copy(), doubtful, loop), right, strict=True)
        assert not doubtful.any()


STUMP = Tree(
    *map(np.array, ([1, -1, -1], [2, -1, -1], [0, 0, 0], [0.5, 0, 0], [True] * 3, [[0.0], [1.0], [2.0]])),
    cover=np.array([2, 1, 1]),
)


def test_a_category_that_is_no_code_is_doubtful():
    forest = Forest(Trees.of([replace(STUMP, members={0: [1]})], 1), np.zeros(1))
    values, doubtful = np.array([[1, 7, np.nan, -1, 1.5, 2.0**24, np.inf]]), np.zeros(7, bool)
    assert forest(values, doubtful)[:3, 0].tolist() == [1, 2, 1]
    assert doubtful.tolist() == [False] * 3 + [True] * 4


@pytest.mark.parametrize(
    "fault",
    [
        {"left": np.array([3, -1, -1])},
        {"right": np.array([-1, -1, -1])},
        {"right": np.array([1, -1, -1])},
        {"left": np.array([0, -1, -1])},
        {"left": np.array([1, 0, 0]), "right": np.array([2, 1, 2])},
        {"feature": np.array([1, 0, 0])},
        {"feature": np.array([-1, 0, 0])},
        {"threshold": np.array([0.5])},
        {"threshold": np.array([np.nan, 0, 0])},
        {"target": 1},
        {"target": -1},
        {"value": np.zeros((3, 2))},
        {"members": {0: [-1]}},
        {"members": {0: [2**40]}},
        {"members": {3: [1]}},
    ],
)
def test_indices_are_checked(fault):
    with pytest.raises(BadTrees):
        Forest(Trees.of([replace(STUMP, **fault)], 1), np.zeros(1))


@pytest.mark.parametrize("strict", [False, True])
def test_a_threshold_for_values_that_are_rounded_to_float32(strict):
    random = np.random.default_rng(0)
    thresholds = random.normal(size=2000) * 10 ** random.uniform(-46, 37, 2000)
    thresholds = np.concatenate([thresholds, thresholds.astype(np.float32), [0.0, 1.0, -1.0, 0.5]])
    last = as_if_float32(thresholds, strict=strict)
    goes_left = np.less if strict else np.less_equal
    assert goes_left(last.astype(np.float32), thresholds).all()
    assert not goes_left(np.nextafter(last, np.inf).astype(np.float32), thresholds).any()

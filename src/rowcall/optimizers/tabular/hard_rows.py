"""Rows on which a fault would show: on and beside thresholds, with gaps and unseen categories."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rowcall.kernels import columns as kernel
from rowcall.kernels.trees import Trees
from rowcall.optimizers.tabular.plan import Ensemble, Features, Predictor, columns_in
from rowcall.optimizers.tabular.scorers import gains_of
from rowcall.optimizers.tabular.tracing import with_columns
from rowcall.tensors import Array, Tensors

ROWS = 192

_INVERSES: dict[Any, Any] = {kernel.ADD: np.subtract, kernel.MULTIPLY: np.divide, kernel.DIVIDE: np.multiply}


def hard_features(predictor: Predictor, features: Sequence[int]) -> Array:
    """A column for each of these features. One row in four has gaps."""
    random, scorer = np.random.default_rng(0), predictor.scorer
    if isinstance(scorer, Ensemble):
        places = np.full(predictor.width, len(features))
        places[features] = np.arange(len(features))
        matrix = _along_paths(scorer.trees, places, len(features) + 1, random)[:, :-1]
    else:  # of several sizes, up to the largest that it answers
        sizes = 10 ** random.uniform(-1, 4, (ROWS, 1)) / max(1, len(features))
        matrix = random.normal(size=(ROWS, len(features))) * sizes / gains_of(scorer)[features].clip(1e-6)
    gaps = random.random(matrix.shape) < random.random((ROWS, 1)) ** 2
    gaps[ROWS // 4 :] = False
    return np.where(gaps, np.nan, matrix)


def hard_inputs(features: Features, predictor: Predictor, example: Tensors) -> Tensors:
    """Inputs that give about those numeric features, with categories of every kind."""
    specs, random = columns_in(features.inputs), np.random.default_rng(1)
    numbers = {
        f: n for f, n in features.numbers.items() if f >= 0 and kernel.IS_GAP not in dict(n.operations)
    }
    columns: dict[int, Any] = {}
    for number, values in zip(numbers.values(), hard_features(predictor, list(numbers)).T, strict=True):
        for code, operand in reversed(number.operations):
            if isinstance(code, kernel.Call):  # many take only positive numbers
                values = np.where(np.arange(ROWS) % 4, np.abs(values) + random.random(ROWS), values)
            elif code in (kernel.IS_ABOVE, kernel.GAP_FROM) and abs(operand) < 1e30:
                values = np.where(np.isnan(values), values, _beside(np.full(ROWS, float(operand)), random)[0])
            elif code in _INVERSES:
                values = _INVERSES[code](values, operand)
        columns[number.source] = values if specs[number.source].dtype.kind == "f" else np.nan_to_num(values)
    for lookup in features.lookups:
        places = [
            len(lookup.keys) - 1,
            max(0, len(lookup.keys) - 2),
            *random.integers(len(lookup.keys), size=62),
        ]
        columns[lookup.source] = [lookup.keys[n] for n in random.permutation(places * (ROWS // len(places)))]
    return with_columns(example, specs, columns, ROWS)


def _beside(values: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """Each value, or its neighbour in float32 or float64, and on which side that lies: -1, 0 or 1."""
    side, wide = random.integers(-1, 2, len(values)), np.spacing(np.abs(values).astype(np.float32))
    return values + side * np.where(random.random(len(values)) < 0.5, wide, np.spacing(np.abs(values))), side


def _along_paths(trees: Trees, places: Array, width: int, random: np.random.Generator) -> Array:
    """Each row follows a path down one tree, and lies on or beside the thresholds that it meets."""
    matrix = random.integers(0, 3, (ROWS, width)).astype(float)
    rows, nodes = np.arange(ROWS), random.integers(len(trees.targets), size=ROWS)
    while len(rows := rows[is_split := trees.child[nodes] >= 0]):
        nodes = nodes[is_split]
        threshold = trees.threshold[nodes].clip(-1e30, 1e30)  # infinite where only gaps go right
        matrix[rows, places[trees.feature[nodes]]], side = _beside(threshold, random)
        nodes = trees.child[nodes] + (side > 0)
    for feature in np.unique(trees.feature[coded := trees.member_set >= 0]):
        sets = np.unique(trees.member_set[coded & (trees.feature == feature)])
        codes = np.concatenate([[0], *(trees.sets[number] for number in sets)])
        # A code above all of these may be one that the library's own encoder never gives.
        matrix[:, places[feature]] = (random.choice(codes, ROWS) - random.integers(2, size=ROWS)).clip(0)
    return matrix

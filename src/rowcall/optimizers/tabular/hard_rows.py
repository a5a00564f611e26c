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

_INVERSES: dict[int, Any] = {kernel.ADD: np.subtract, kernel.MULTIPLY: np.divide, kernel.DIVIDE: np.multiply}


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
    numbers = {f: n for f, n in features.numbers.items() if (kernel.IS_GAP, 0) not in n.operations}
    columns: dict[int, Any] = {}
    for number, values in zip(numbers.values(), hard_features(predictor, list(numbers)).T, strict=True):
        for code, operand in reversed(number.operations):
            values = _INVERSES[code](values, operand) if code in _INVERSES else values
        columns[number.source] = values if specs[number.source].dtype.kind == "f" else np.nan_to_num(values)
    for lookup in features.lookups:
        places = [
            len(lookup.keys) - 1,
            max(0, len(lookup.keys) - 2),
            *random.integers(len(lookup.keys), size=62),
        ]
        columns[lookup.source] = [lookup.keys[n] for n in random.permutation(places * (ROWS // len(places)))]
    return with_columns(example, specs, columns, ROWS)


def _along_paths(trees: Trees, places: Array, width: int, random: np.random.Generator) -> Array:
    """Each row follows a path down one tree, and lies on or beside the thresholds that it meets."""
    matrix = random.integers(0, 3, (ROWS, width)).astype(float)
    rows, nodes = np.arange(ROWS), random.integers(len(trees.targets), size=ROWS)
    while len(rows := rows[is_split := trees.child[nodes] >= 0]):
        nodes = nodes[is_split]
        value = trees.threshold[nodes].clip(-1e30, 1e30)  # infinite where only gaps go right
        side, wide = random.integers(-1, 2, len(rows)), np.spacing(np.abs(value).astype(np.float32))
        value += side * np.where(random.random(len(rows)) < 0.5, wide, np.spacing(np.abs(value)))
        matrix[rows, places[trees.feature[nodes]]] = value
        nodes = trees.child[nodes] + (side > 0)
    if len(coded := np.unique(trees.feature[trees.member_set >= 0])):
        codes = np.concatenate([[0], *trees.sets])
        matrix[:, places[coded]] = random.choice(codes, (ROWS, len(coded))) + random.integers(
            2, size=(ROWS, 1)
        )
    return matrix

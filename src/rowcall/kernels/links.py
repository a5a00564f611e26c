"""From raw scores, of shape [rows, scores], to probabilities and labels.

`exp` is C's, as in the boosters and SciPy. NumPy has its own, which differs in the last bit.
"""

import math
from typing import Any

import numpy as np
from numba import uint64

from rowcall.kernels.compiler import kernels_by_type, step
from rowcall.tensors import Array

_LARGEST_POWER = np.float32(88.7)  # XGBoost stops here, so that float32 does not overflow


def exp(scores: Array) -> Array:
    values = np.array(scores, order="C")
    _exp[values.dtype](values.ravel(), False)
    return values


def sigmoid(scores: Array) -> Array:
    values = np.array(scores, order="C")
    _exp[values.dtype](values.ravel(), True)
    return values


def two_classes(scores: Array) -> Array:
    """The probabilities of both classes, from the log-odds of the second."""
    both = np.empty((scores.size, 2), scores.dtype)
    _two_classes[both.dtype](scores.ravel(), both)
    return both


def best_classes(scores: Array, doubtful: Array, lead: float) -> Array:
    """The column of each row's first best score. A lone score is for the second of two classes.

    A row is marked in `doubtful` unless that score is ahead of the others by at least `lead`.
    """
    if len(scores) != len(doubtful) or not scores.shape[1]:
        raise ValueError(f"expected scores for {len(doubtful)} rows, got shape {scores.shape}")
    best = np.empty(len(scores), np.int32)
    _best_classes[scores.dtype](np.ascontiguousarray(scores), lead, best, doubtful)
    return best


@step
def _sigmoid(score: Any, scores: Array) -> Any:
    """In the type of `scores`. Only XGBoost's are float32."""
    one, power = scores.dtype.type(1), -score
    if scores.itemsize == 4 and power > _LARGEST_POWER:
        power = _LARGEST_POWER
    return one / (one + math.exp(power))


@kernels_by_type
def _exp(values: Array, as_sigmoid: bool) -> None:
    for n in range(uint64(len(values))):
        values[n] = _sigmoid(values[n], values) if as_sigmoid else math.exp(values[n])


@kernels_by_type
def _two_classes(scores: Array, both: Array) -> None:
    one = scores.dtype.type(1)
    for row in range(uint64(len(scores))):
        second = _sigmoid(scores[row], scores)
        both[row, 0], both[row, 1] = one - second, second


@kernels_by_type
def _best_classes(scores: Array, lead: float, best: Array, doubtful: Array) -> None:
    width = scores.shape[1]
    for row in range(uint64(len(scores))):
        place, first, second = 0, scores[row, 0] * (-1.0 if width == 1 else 1.0), -np.inf
        for column in range(1, max(width, 2)):
            score = scores[row, uint64(min(column, width - 1))]
            place = column if score > first else place
            first, second = max(first, score), max(second, min(first, score))
        best[row] = place
        doubtful[row] |= not first - second >= lead

"""What a model does to its raw scores, and a network between its layers."""

import numpy as np

from rowcall.kernels.links import exp, sigmoid, two_classes
from rowcall.tensors import Array

__all__ = ["exp", "native_softmax", "over", "relu", "sigmoid", "softmax", "times", "two_classes"]


def relu(values: Array) -> Array:
    return np.maximum(values, 0)


def softmax(values: Array) -> Array:
    powers = np.exp(values - np.maximum.reduce(values, axis=1, keepdims=True))
    return np.asarray(powers / np.add.reduce(powers, axis=1, keepdims=True))


def native_softmax(values: Array) -> Array:
    """The boosters' own, which sums from left to right in float64."""
    powers = exp(values - np.maximum.reduce(values, axis=1, keepdims=True))
    return np.asarray(powers / powers.cumsum(axis=1, dtype=float)[:, -1:].astype(values.dtype))


def times(factor: float, values: Array) -> Array:
    return values * factor


def over(divisor: float, values: Array) -> Array:
    return values / divisor

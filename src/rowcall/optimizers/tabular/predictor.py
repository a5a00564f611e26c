"""A model's last step: from a matrix of features to scores, and from those to its outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import expit

from rowcall.optimizers.tabular.signals import Deferred
from rowcall.tensors import Array, Tensors

Link = Callable[[Array], Array]

sigmoid: Link = expit

_CLEAR = 1e-5  # two scores that are closer leave the label to the library
_MAX_TERMS = 1e5  # in a sum of larger terms, another order may move the result by 1e-9


class Scorer(Protocol):
    """From [rows, width] features to [rows, scores] of `dtype`."""

    dtype: type
    width: int
    row_cells: int  # the values that it holds for each row while it runs

    def __call__(self, matrix: Array) -> Array: ...

    def hard_rows(self, count: int, random: np.random.Generator) -> Array:
        """Features on which a fault of the conversion would show."""


@dataclass(frozen=True)
class Predictor:
    raw: Scorer
    links: Sequence[Link] = ()  # applied to the raw scores in turn
    output: str = "prediction"  # or "probabilities" or "scores", which come with a "label"
    takes_missing: bool = False
    exact_ties: bool = False  # its probabilities have the library's bits, and the library takes their argmax
    sparse_gaps: bool = False  # what a sparse matrix leaves out is missing, and not 0

    def __call__(self, matrix: Array) -> Tensors:
        """`matrix` has no infinity. A label is given as its place among the classes."""
        if not self.takes_missing and np.count_nonzero(matrix != matrix):
            raise Deferred
        values = self.raw(matrix)
        for link in self.links:
            values = link(values)
        if self.output == "prediction":
            return {"prediction": values}
        ranked = np.concatenate([-values, values], axis=1) if values.shape[1] == 1 else values
        if not self.exact_ties and not _smallest_lead(ranked) > _CLEAR:
            raise Deferred
        return {"label": ranked.argmax(1), self.output: values}


def _smallest_lead(scores: Array) -> float:
    """Of a row's best score over its second."""
    if len(scores) == 1:  # a list is several times as fast
        *_, second, best = sorted(scores.tolist()[0])
        return float(best - second)
    ranked = np.sort(scores, axis=1)
    return float((ranked[:, -1] - ranked[:, -2]).min())


class Layers:
    """A linear model, or a network with `activation` between its layers."""

    dtype: type = np.float64

    def __init__(
        self, weights: Sequence[Array], biases: Sequence[Array], activation: Link, relative: bool = False
    ) -> None:
        """With `relative`, the result is only needed to 1e-9 of its own size."""
        self._layers = [
            (np.array(w, float), np.array(b, float)) for w, b in zip(weights, biases, strict=True)
        ]
        self._activation, self._relative = activation, relative
        self.width, self.row_cells = len(weights[0]), sum(len(w) for w in weights)
        self._gain = np.ones(weights[-1].shape[1])  # the most that each input moves the scores
        for w, _ in reversed(self._layers):
            self._gain = np.abs(w) @ self._gain

    def __call__(self, matrix: Array) -> Array:
        values = matrix
        for n, (weights, bias) in enumerate(self._layers):
            values = (self._activation(values) if n else values) @ weights + bias
        terms = np.abs(matrix) @ self._gain
        if np.count_nonzero(terms > _MAX_TERMS) and (
            not self._relative or (terms > _MAX_TERMS * np.abs(values).min(axis=1).clip(1)).any()
        ):
            raise Deferred
        return values

    def hard_rows(self, count: int, random: np.random.Generator) -> Array:
        """Of several sizes, up to the largest that it answers."""
        sizes = 10 ** random.uniform(-1, 4, (count, 1)) / self.width
        return np.asarray(random.normal(size=(count, self.width)) * sizes / np.maximum(self._gain, 1e-6))


def identity(values: Array) -> Array:
    return values


def relu(values: Array) -> Array:
    return np.maximum(values, 0)


def both_classes(second: Array) -> Array:
    return np.concatenate((1 - second, second), 1)


def exp(values: Array) -> Array:
    """C's, as in the boosters. NumPy calls it for complex numbers, and its own differs in the last bit."""
    if np.count_nonzero(values > 80):  # near the end of float32
        raise Deferred
    return np.array(np.exp(values + 0j).real)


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

"""One batch of outputs with its labels, and what each row adds to a metric.

A row's measures come from that row alone, by operations that round the same in any batch.
"""

from functools import cached_property

import numpy as np

from rowcall.metrics.accumulators.curves import probability_keys, score_keys
from rowcall.metrics.accumulators.sums import for_row_work, row_sums, square_terms
from rowcall.metrics.task.labels import Label
from rowcall.metrics.task.task import LOGITS, Task
from rowcall.tensors import Array

# As in scikit-learn, a probability is kept this far from 0 and 1, so that a loss is finite.
_EPSILON = float(np.finfo(np.float64).eps)
_LEAST_LOSS, _MOST_LOSS = -np.log(1 - _EPSILON), -np.log(_EPSILON)
THRESHOLDS = [step / 20 for step in range(1, 20)]
_TARGETS_DRAWN = 4
_CALIBRATION_EDGES = np.linspace(0, 1, 11)[1:-1]


def log_loss(probabilities: Array) -> Array:
    with np.errstate(divide="ignore"):
        loss: Array = -np.log(np.maximum(probabilities, 0))
    return loss.clip(_LEAST_LOSS, _MOST_LOSS)


class Classified:
    """Rows of a classifier under one interpretation of its scores. Codes index `names`."""

    def __init__(
        self,
        task: Task,
        interpretation: str,
        names: list[Label],
        truth: Array,
        predicted_codes: Array | None,
        scores: Array,
    ) -> None:
        self.names, self.truth = names, truth
        self._task, self._predicted_codes, self._given = task, predicted_codes, scores
        self._are_logits = interpretation == LOGITS

    @cached_property
    def _scores(self) -> Array:
        """One column for each class: a single score is the second class's."""
        if self._given.shape[1] > 1:
            return self._given
        score = self._given[:, 0].astype(np.float64)
        return for_row_work(np.stack([np.zeros_like(score) if self._are_logits else 1 - score, score]).T)

    def _at(self, matrix: Array, columns: Array) -> Array:
        picked: Array = matrix[np.arange(len(matrix)), columns]
        return picked

    @cached_property
    def _true_class_score(self) -> Array:
        return self._at(self._scores, self.truth)

    @cached_property
    def _rank(self) -> Array:
        """The true class's place, from 1, behind every class that ties with it."""
        rank: Array = (self._scores >= self._true_class_score[:, None]).sum(axis=1, dtype=np.int32)
        return rank

    @cached_property
    def _softmax(self) -> tuple[Array, Array]:
        """Numerators and denominators."""
        powers = self._scores.astype(np.float64)
        with np.errstate(over="ignore", under="ignore"):
            powers -= self._scores.max(axis=1).astype(np.float64)[:, None]
            np.exp(powers, out=powers)
        return powers, row_sums(powers)

    def _probability(self, codes: Array | int) -> Array:
        matrix = self._softmax[0] if self._are_logits else self._scores
        picked = matrix[:, codes] if isinstance(codes, int) else self._at(matrix, codes)
        return picked / self._softmax[1] if self._are_logits else picked.astype(np.float64)

    @property
    def _by_top_score(self) -> bool:
        return self._predicted_codes is None and self._task.options.threshold is None

    @cached_property
    def answer(self) -> Array:
        """The class that the model picks, whatever the label."""
        if self._predicted_codes is not None:
            return self._predicted_codes
        if (threshold := self._task.options.threshold) is None:
            return np.asarray(self._scores.argmax(axis=1))
        (positive,) = self._task.curve_codes
        return np.where(self._probability(positive) >= self._rounded(threshold), positive, 1 - positive)

    def _rounded(self, thresholds: float | list[float]) -> Array:
        """A float32 0.7 lies below the double 0.7, yet is meant to reach it."""
        return np.asarray(thresholds, np.float64 if self._are_logits else self._given.dtype).astype(
            np.float64
        )

    @cached_property
    def predicted(self) -> Array:
        """The answer that is judged: of classes that tie for the top score, a wrong one."""
        if not self._by_top_score:
            return self.answer
        predicted = self.answer.copy()
        tied = np.flatnonzero((predicted == self.truth) & (self._rank > 1))
        rivals = self._scores[tied]
        rivals[np.arange(len(tied)), self.truth[tied]] = -np.inf
        predicted[tied] = rivals.argmax(axis=1)
        return predicted

    @cached_property
    def correct(self) -> Array:
        correct: Array = self._rank == 1 if self._by_top_score else self.answer == self.truth
        return correct

    @cached_property
    def loss(self) -> Array:
        return log_loss(self._probability(self.truth))

    def measure(self, name: str, k: int) -> Array:
        if name == "top":
            return self._rank <= k
        if name == "gain":
            # Classes that tie share the gains of the places that they fill.
            ahead = (self._scores > self._true_class_score[:, None]).sum(axis=1)
            k = min(k, len(self.names))
            running = np.concatenate([[0], np.cumsum(1 / np.log2(np.arange(k) + 2))])
            gain: Array = running[np.minimum(self._rank, k)] - running[np.minimum(ahead, k)]
            return np.asarray(gain / (self._rank - ahead))
        if name == "brier":
            codes = self._task.curve_codes
            return np.asarray(sum((self._probability(code) - (self.truth == code)) ** 2 for code in codes))
        return self.loss if name == "loss" else self.correct

    def binned(self, name: str) -> tuple[int, Array, list[Array]]:
        """The number of bins, each row's bin by its probability, and what it adds there besides itself."""
        if self._task.positive is None:
            probability, hit = self._probability(self._scores.argmax(axis=1)), self._rank == 1
        else:
            (positive,) = self._task.curve_codes
            probability, hit = self._probability(positive), self.truth == positive
        if name == "thresholds":
            return len(THRESHOLDS) + 1, self._rounded(THRESHOLDS).searchsorted(probability, "right"), [hit]
        return len(_CALIBRATION_EDGES) + 1, _CALIBRATION_EDGES.searchsorted(probability), [hit, probability]

    def ranking(self, code: int) -> tuple[Array, Array]:
        """Integers in the order of the rows' probabilities of one class, and whether each is of it."""
        if self._are_logits and len(self.names) == 2:
            # The margin keeps apart confident rows whose probabilities would all round to 1.
            margin = self._scores[:, code].astype(np.float64) - self._scores[:, 1 - code]
            return score_keys(margin), self.truth == code
        return probability_keys(self._probability(code)), self.truth == code

    @property
    def severity(self) -> Array:
        return self.loss if self._task.score_output else (~self.correct).astype(np.float64)

    def describe(self, row: int) -> tuple[Label, Label]:
        return self.names[self.truth[row]], self.names[self.predicted[row]]

    def score(self, row: int) -> float | None:
        """A row's probability of the positive class, or else of the class that the model picks."""
        if self._task.score_output is None:
            return None
        code = self.answer[row] if self._task.positive is None else self._task.curve_codes[0]
        return float(
            self._softmax[0][row, code] / self._softmax[1][row]
            if self._are_logits
            else self._scores[row, code]
        )

    def named(self, code: int) -> Label:
        return self.names[code]


class Regressed:
    """Rows of a regressor: matrices of doubles of one shape."""

    def __init__(self, targets: Array, values: Array) -> None:
        self._targets, self._values = targets, values

    def measure(self, name: str, k: int) -> Array:
        if name == "target":
            return self._targets
        if name == "target_squared":
            return square_terms(self._targets)
        if name == "points":
            return np.hstack([self._targets[:, :_TARGETS_DRAWN], self._values[:, :_TARGETS_DRAWN]])
        if name == "zero":
            return np.asarray(self._targets == 0)
        error: Array = np.abs(self._values - self._targets)
        if name == "relative":
            return np.asarray(error / np.maximum(np.abs(self._targets), _EPSILON))
        return error if name == "error" else error * error

    @cached_property
    def severity(self) -> Array:
        """Each row's mean absolute error."""
        return np.asarray(row_sums(self.measure("error", 0)) / self._targets.shape[1])

    def describe(self, row: int) -> tuple[Label, Label]:
        if self._targets.shape[1] == 1:
            return float(self._targets[row, 0]), float(self._values[row, 0])
        return row_text(self._targets[row]), row_text(self._values[row])


def row_text(values: Array) -> str:
    """The start of one row of a tensor."""
    first = values.ravel()[:4].tolist()
    return ", ".join(map(_value_text, first)) + ", ..." * (values.size > len(first))


def _value_text(value: object) -> str:
    if not isinstance(value, float):
        return f"{value!s:.60}"
    return f"{value:.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.7g}"
